// Loads, stores and conversions for each element type, on top of one instruction set's primitives.
#pragma once

namespace fastgemm::cpu {
namespace {

constexpr int kLanes = kGeometry.lanes;

using Unsigned16 = uint16_t __attribute__((vector_size(sizeof(Vec))));
using Unsigned32 = uint32_t __attribute__((vector_size(sizeof(Vec))));

enum class F16 : uint16_t {};
enum class Bf16 : uint16_t {};

// Calls visit(T{}) with the element type of `dtype`.
template <class Visitor>
FASTGEMM_INLINE void with_type(Dtype dtype, Visitor&& visit) {
  if (dtype == Dtype::f32) return visit(float{});
  if (dtype == Dtype::f16) return visit(F16{});
  return visit(Bf16{});
}

// Calls visit(std::integral_constant<int, count>) for a count from 1 to kMost.
template <int kMost, class Visitor>
FASTGEMM_INLINE void with_count(int64_t count, Visitor&& visit) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_count<kMost - 1>(count, visit);
  }
  visit(std::integral_constant<int, kMost>{});
}

// Left to itself, gcc works out all of a tile's addresses before the loop along K and spills them,
// which costs as much as eight steps.
template <class T>
FASTGEMM_INLINE void hide_from_optimizer(T*& pointer) {
  asm volatile("" : "+r"(pointer));
}

FASTGEMM_INLINE Vec splat(float value) { return value - Vec{}; }
FASTGEMM_INLINE Vec abs(Vec v) { return Vec(Ints(v) & 0x7fffffff); }

template <class V>
FASTGEMM_INLINE V load_bits(const void* from) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

// All ones in the first `count` lanes, at most kLanes, and zeros in the rest.
FASTGEMM_INLINE Ints first_lanes(int64_t count) {
  static constexpr int32_t kOnesThenZeros[32] = {-1, -1, -1, -1, -1, -1, -1, -1,
                                                 -1, -1, -1, -1, -1, -1, -1, -1};
  return load_bits<Ints>(kOnesThenZeros + 16 - count);
}

template <class V>
FASTGEMM_INLINE void store_bits(void* to, V v) {
  std::memcpy(to, &v, sizeof v);
}

// kLanes elements of type T as they lie in memory.
template <class T>
using Raw = std::conditional_t<sizeof(T) == 4, Vec, Halves>;

FASTGEMM_INLINE Vec decode(float, Vec raw) { return raw; }
FASTGEMM_INLINE Vec decode(F16, Halves raw) { return from_f16(raw); }
FASTGEMM_INLINE Vec decode(Bf16, Halves raw) { return Vec(widen(raw) << 16); }

FASTGEMM_INLINE Vec encode(float, Vec v) { return v; }
FASTGEMM_INLINE Halves encode(F16, Vec v) { return to_f16(v); }
FASTGEMM_INLINE Halves encode(Bf16, Vec v) {
  const Ints bits = v == v ? Ints(v) : 0x7fc00000;
  return narrow((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

template <class T>
FASTGEMM_INLINE Vec load(const T* from) {
  return decode(T{}, load_bits<Raw<T>>(from));
}

// The first `count` elements that fit in a V, `stride` apart, then zeros.
template <class V, class T>
FASTGEMM_INLINE V load_run(const T* from, int64_t count, int64_t stride = 1) {
  constexpr int64_t kCapacity = sizeof(V) / sizeof(T);
  if (stride == 1)
    return count >= kCapacity ? load_bits<V>(from) : load_first<V>(from, count * sizeof(T));
  T gathered[kCapacity] = {};
  for (int64_t i = 0; i < std::min(count, kCapacity); ++i) gathered[i] = from[i * stride];
  return load_bits<V>(gathered);
}

template <class T>
FASTGEMM_INLINE Vec load(const T* from, int64_t count, int64_t stride = 1) {
  return decode(T{}, load_run<Raw<T>>(from, count, stride));
}

// kBf16Instructions: the processor may round to bf16 itself.
template <bool kBf16Instructions = false, class T, class V>
FASTGEMM_INLINE void store(T* to, V v, int64_t count = kLanes, int64_t stride = 1) {
  Raw<T> raw;
  if constexpr (kBf16Instructions && std::is_same_v<T, Bf16>) {
    raw = to_bf16(v);
  } else {
    raw = encode(T{}, v);
  }
  if (std::is_same_v<T, float> && stride == 1 && count >= kLanes) {
    // After a memcpy the compiler would reload every pointer and size that it holds in memory.
    typedef float Unaligned __attribute__((vector_size(sizeof(Vec)), aligned(4)));
    *reinterpret_cast<Unaligned*>(to) = v;
    return;
  }
  if (stride == 1)
    return count >= kLanes ? store_bits(to, raw) : store_first(to, raw, count * sizeof(T));
  T scattered[kLanes];
  store_bits(scattered, raw);
  for (int64_t i = 0; i < std::min<int64_t>(count, kLanes); ++i) to[i * stride] = scattered[i];
}

}  // namespace
}  // namespace fastgemm::cpu
