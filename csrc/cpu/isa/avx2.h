// AVX2, FMA and F16C primitives. isa/portable.h documents them.
#pragma once

#include "cpu/isa/unmasked.h"

namespace fastgemm::cpu {
namespace {

// Both tiles hold 12 accumulators and up to 4 operands in the 16 registers.
constexpr Geometry kGeometry{.lanes = 8, .dot_rows = 3, .outer_rows = 6, .outer_cols = 16};
constexpr bool kHasVnni = true, kHasBf16Dot = false;

using Vec = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));
using Halves = uint16_t __attribute__((vector_size(16)));

FASTGEMM_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
FASTGEMM_INLINE Vec min(Vec a, Vec b) { return _mm256_min_ps(a, b); }
FASTGEMM_INLINE Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
FASTGEMM_INLINE Vec sqrt(Vec a) { return _mm256_sqrt_ps(a); }
FASTGEMM_INLINE Ints widen(Halves h) { return Ints(_mm256_cvtepu16_epi32(__m128i(h))); }
FASTGEMM_INLINE Vec from_f16(Halves h) { return _mm256_cvtph_ps(__m128i(h)); }
FASTGEMM_INLINE Halves to_f16(Vec v) {
  return Halves(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

FASTGEMM_INLINE Halves narrow(Ints i) {
  const __m256i low = __m256i(i & 0xffff);
  return Halves(_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}

// Not vmaskmovps, which is very slow beside an unmapped page, and under QEMU faults there.
template <class V>
  requires(sizeof(V) == 32)
FASTGEMM_INLINE V load_first(const void* from, int64_t bytes) {
  if (bytes < 16) return V(_mm256_zextsi128_si256(load_first<__m128i>(from, bytes)));
  const auto* const halves = static_cast<const char*>(from);
  const __m128i low = _mm_loadu_si128(reinterpret_cast<const __m128i*>(halves));
  return V(_mm256_set_m128i(load_first<__m128i>(halves + 16, bytes - 16), low));
}

// vpdpwssd and vpdpbusd, in their AVX-VNNI form.
template <bool kVnni>
FASTGEMM_INLINE Ints dot_int16(Ints a, Ints b, Ints sum) {
  if constexpr (!kVnni) return sum + Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
  asm("fastgemm_vex_ymm 0x52, %0, %1, %2" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
}

FASTGEMM_INLINE Ints dot_int8(Ints unsigned_bytes, Ints signed_bytes, Ints sum) {
  asm("fastgemm_vex_ymm 0x50, %0, %1, %2" : "+x"(sum) : "x"(unsigned_bytes), "x"(signed_bytes));
  return sum;
}

// The ones are read from memory, since the tile leaves no register for them.
FASTGEMM_INLINE Ints dot_small_int8(Ints unsigned_bytes, Ints signed_bytes, Ints sum) {
  static constexpr Ints kOnes = Ints{} + 0x10001;
  Ints pairs;
  asm("vpmaddubsw %3, %2, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0"
      : "+x"(sum), "=x"(pairs)
      : "x"(unsigned_bytes), "x"(signed_bytes), "m"(kOnes));
  return sum;
}

FASTGEMM_INLINE uint32_t lanes_with_large_pairs(Ints bytes) {
  const __m256i sums = _mm256_maddubs_epi16(_mm256_set1_epi8(1), __m256i(bytes));
  const Ints excess = Ints(_mm256_subs_epu16(_mm256_abs_epi16(sums), _mm256_set1_epi16(128)));
  return _mm256_movemask_ps(Vec(excess > 0));
}

FASTGEMM_INLINE Ints pack_bytes(const Ints (&v)[4]) {
  const __m256i mixed = _mm256_packs_epi16(_mm256_packs_epi32(__m256i(v[0]), __m256i(v[1])),
                                           _mm256_packs_epi32(__m256i(v[2]), __m256i(v[3])));
  return Ints(_mm256_permutevar8x32_epi32(mixed, __m256i(Ints{0, 4, 1, 5, 2, 6, 3, 7})));
}

FASTGEMM_INLINE Ints nearest_ints(Vec v) { return Ints(_mm256_cvtps_epi32(v)); }

FASTGEMM_INLINE Ints look_up(const std::array<uint8_t, 16>& table, Ints nibbles) {
  const __m128i entries = _mm_loadu_si128(reinterpret_cast<const __m128i*>(table.data()));
  return Ints(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(entries), __m256i(nibbles)));
}

}  // namespace
}  // namespace fastgemm::cpu
