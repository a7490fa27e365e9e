// The rotation that spreads outliers over a chunk (the idea is QuaRot's): signs, then a Hadamard
// transform, on one block after another. If that leaves a tail, one more block ends with the chunk
// and overlaps the one before. docs/formats.md defines it.
#pragma once

#include "cpu/simd/shuffle.h"

namespace fastgemm::cpu {
namespace {

// Those of whole blocks, then those of the tail's.
alignas(64) constexpr auto kRotationSigns = [] {
  std::array<float, 2 * kRotationBlock> signs{};
  uint32_t state = 1;
  for (float& sign : signs) sign = (state = state * 1664525 + 1013904223) >> 31 ? -1 : 1;
  return signs;
}();

// The blocks of a padded chunk.
struct Rotation {
  int64_t length, block;
  float gain;  // which keeps the norm

  explicit Rotation(int64_t length)
      : length(length),
        block(std::min<int64_t>(kRotationBlock, std::bit_floor<uint64_t>(length))),
        gain(1 / std::sqrt(static_cast<float>(block))) {}

  int64_t whole() const { return length & -block; }
  int64_t tail_start() const { return length - block; }
  bool has_tail() const { return whole() < length; }
};

template <int kCount>
FASTGEMM_INLINE void butterflies(Vec (&v)[kCount]) {
  FASTGEMM_UNROLL for (int level = 0; level < __builtin_ctz(kCount); ++level) {
    FASTGEMM_UNROLL for (int i = 0; i < kCount; ++i) {
      if (i >> level & 1) continue;
      const Vec a = v[i], b = v[i + (1 << level)];
      v[i] = a + b;
      v[i + (1 << level)] = a - b;
    }
  }
}

constexpr int kRadix = kLanes == 16 ? 16 : 8;  // vectors that the registers hold, with room to work

// The levels from `stride` up of the transform over `count` vectors, a power of two.
template <int kCount = kRadix>
inline void transform_vectors(float* data, int64_t count, int64_t stride = 1) {
  for (; stride * kCount <= count; stride *= kCount) {
    for (int64_t group = 0; group < count; group += stride * kCount) {
      for (float* at = data + group * kLanes; at < data + (group + stride) * kLanes; at += kLanes) {
        Vec v[kCount];
        FASTGEMM_UNROLL for (int i = 0; i < kCount; ++i)
          v[i] = load(at + i * stride * kLanes);
        butterflies(v);
        FASTGEMM_UNROLL for (int i = 0; i < kCount; ++i)
          store(at + i * stride * kLanes, v[i]);
      }
    }
  }
  if constexpr (kCount > 2) transform_vectors<kCount / 2>(data, count, stride);
}

template <int kLevel, int... kLane>
FASTGEMM_INLINE Vec lane_butterflies(Vec v, std::integer_sequence<int, kLane...> lanes) {
#if defined(__clang__)
  const Vec partners = __builtin_shufflevector(v, v, (kLane ^ 1 << kLevel)...);
#else
  const Vec partners = __builtin_shuffle(v, Ints{(kLane ^ 1 << kLevel)...});
#endif
  v = fma(v, Vec{(kLane >> kLevel & 1 ? -1.f : 1.f)...}, partners);
  if constexpr (kLevel + 1 < kLaneBits) return lane_butterflies<kLevel + 1>(v, lanes);
  return v;
}

// to = the transform of the block whose vectors source(offset) gives, with their signs and gain.
template <class Source>
FASTGEMM_INLINE void rotate_block(const Rotation& rotation, float* to, Source source) {
  const auto start = [&](int64_t at) __attribute__((always_inline)) {
    return lane_butterflies<0>(source(at), std::make_integer_sequence<int, kLanes>{});
  };
  if (rotation.block < kRadix * kLanes) {
    for (int64_t at = 0; at < rotation.block; at += kLanes) store(to + at, start(at));
    return transform_vectors(to, rotation.block / kLanes);
  }
  for (int64_t at = 0; at < rotation.block; at += kRadix * kLanes) {
    Vec v[kRadix];
    FASTGEMM_UNROLL for (int i = 0; i < kRadix; ++i)
      v[i] = start(at + i * kLanes);
    butterflies(v);
    FASTGEMM_UNROLL for (int i = 0; i < kRadix; ++i)
      store(to + at + i * kLanes, v[i]);
  }
  if (kRadix * kLanes < kRotationBlock) transform_vectors(to, rotation.block / kLanes, kRadix);
}

// One block of a slab, in which each lane is a line of its own. Every instruction set takes the
// same steps, and so gives the same bits.
inline void rotate_slab_block(const Rotation& rotation, bool is_tail, bool inverse, float* slab) {
  const float* const signs = kRotationSigns.data() + is_tail * kRotationBlock;
  if (inverse) transform_vectors(slab, rotation.block);
  for (int64_t i = 0; i < rotation.block; ++i)
    store(slab + i * kLanes, load(slab + i * kLanes) * (signs[i] * rotation.gain));
  if (!inverse) transform_vectors(slab, rotation.block);
}

}  // namespace
}  // namespace fastgemm::cpu
