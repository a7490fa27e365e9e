// AVX-512 (F, BW, DQ, VL) primitives. isa/portable.h documents them.
#pragma once

namespace fastgemm::cpu {
namespace {

// Both tiles hold 24 accumulators and 5 operands in the 32 registers.
constexpr Geometry kGeometry{.lanes = 16, .dot_rows = 6, .outer_rows = 6, .outer_cols = 64};
constexpr bool kHasVnni = true, kHasBf16Dot = true;

using Vec = float __attribute__((vector_size(64)));
using Ints = int32_t __attribute__((vector_size(64)));
using Halves = uint16_t __attribute__((vector_size(32)));

FASTGEMM_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
FASTGEMM_INLINE Vec min(Vec a, Vec b) { return _mm512_min_ps(a, b); }
FASTGEMM_INLINE Vec max(Vec a, Vec b) { return _mm512_max_ps(a, b); }
FASTGEMM_INLINE Vec sqrt(Vec a) { return _mm512_sqrt_ps(a); }
FASTGEMM_INLINE Ints widen(Halves h) { return Ints(_mm512_cvtepu16_epi32(__m256i(h))); }
FASTGEMM_INLINE Halves narrow(Ints i) { return Halves(_mm512_cvtepi32_epi16(__m512i(i))); }
FASTGEMM_INLINE Vec from_f16(Halves h) { return _mm512_cvtph_ps(__m256i(h)); }
FASTGEMM_INLINE Halves to_f16(Vec v) {
  return Halves(_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

template <class V>
FASTGEMM_INLINE V load_first(const void* from, int64_t bytes) {
  const uint32_t mask = (1ull << bytes / 2) - 1;
  if constexpr (sizeof(V) == 64) {
    return V(_mm512_maskz_loadu_epi16(mask, from));
  } else {
    return V(_mm256_maskz_loadu_epi16(mask, from));
  }
}

template <class V>
FASTGEMM_INLINE void store_first(void* to, V v, int64_t bytes) {
  const uint32_t mask = (1ull << bytes / 2) - 1;
  if constexpr (sizeof(V) == 64) {
    _mm512_mask_storeu_epi16(to, mask, __m512i(v));
  } else {
    _mm256_mask_storeu_epi16(to, mask, __m256i(v));
  }
}

// Optional instructions are written as assembly, so that the compiler cannot use them elsewhere.
template <bool kVnni>
FASTGEMM_INLINE Ints dot_int16(Ints a, Ints b, Ints sum) {
  if constexpr (!kVnni) return sum + Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

FASTGEMM_INLINE Ints dot_int8(Ints unsigned_bytes, Ints signed_bytes, Ints sum) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(unsigned_bytes), "v"(signed_bytes));
  return sum;
}

FASTGEMM_INLINE Ints dot_small_int8(Ints unsigned_bytes, Ints signed_bytes, Ints sum) {
  const __m512i pairs = _mm512_maddubs_epi16(__m512i(unsigned_bytes), __m512i(signed_bytes));
  return dot_int16<false>(Ints(pairs), Ints{} + 0x10001, sum);
}

FASTGEMM_INLINE uint32_t lanes_with_large_pairs(Ints bytes) {
  const __m512i sums = _mm512_maddubs_epi16(_mm512_set1_epi8(1), __m512i(bytes));
  const __m512i excess = _mm512_subs_epu16(_mm512_abs_epi16(sums), _mm512_set1_epi16(128));
  return _mm512_test_epi32_mask(excess, excess);
}

FASTGEMM_INLINE Ints pack_bytes(const Ints (&v)[4]) {
  const __m512i mixed = _mm512_packs_epi16(_mm512_packs_epi32(__m512i(v[0]), __m512i(v[1])),
                                           _mm512_packs_epi32(__m512i(v[2]), __m512i(v[3])));
  constexpr Ints kOrder{0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  return Ints(_mm512_permutexvar_epi32(__m512i(kOrder), mixed));
}

FASTGEMM_INLINE Ints nearest_ints(Vec v) { return Ints(_mm512_cvtps_epi32(v)); }

FASTGEMM_INLINE Ints look_up(const std::array<uint8_t, 16>& table, Ints nibbles) {
  const __m128i entries = _mm_loadu_si128(reinterpret_cast<const __m128i*>(table.data()));
  return Ints(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(entries), __m512i(nibbles)));
}

// Like dot_bf16, it takes subnormals for zero.
FASTGEMM_INLINE Halves to_bf16(Vec v) {
  Halves rounded;
  asm("vcvtneps2bf16 %1, %0" : "=v"(rounded) : "v"(v));
  return rounded;
}

FASTGEMM_INLINE Vec dot_bf16(Vec a, Vec b, Vec sum) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

}  // namespace
}  // namespace fastgemm::cpu
