// The primitives that the kernels are written in, on 128-bit compiler vectors: SSE2, NEON or
// scalar.
#pragma once

#include "cpu/isa/unmasked.h"

namespace fastgemm::cpu {
namespace {

#if defined(__aarch64__)  // 32 registers
constexpr Geometry kGeometry{.lanes = 4, .dot_rows = 6, .outer_rows = 6, .outer_cols = 16};
#else
constexpr Geometry kGeometry{.lanes = 4, .dot_rows = 2, .outer_rows = 6, .outer_cols = 8};
#endif
constexpr bool kHasVnni = false, kHasBf16Dot = false;

using Vec = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));
using Halves = uint16_t __attribute__((vector_size(8)));

// Both give `b` when either is NaN.
FASTGEMM_INLINE Vec min(Vec a, Vec b) { return a < b ? a : b; }
FASTGEMM_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
FASTGEMM_INLINE Vec sqrt(Vec a) {
  return Vec{std::sqrt(a[0]), std::sqrt(a[1]), std::sqrt(a[2]), std::sqrt(a[3])};
}
// Zero extension, and truncation to the low 16 bits.
FASTGEMM_INLINE Ints widen(Halves h) {
#if defined(__x86_64__)  // gcc would take the lanes one by one
  return Ints(_mm_unpacklo_epi16(_mm_cvtsi64_si128(int64_t(h)), __m128i{}));
#else
  return __builtin_convertvector(h, Ints);
#endif
}
FASTGEMM_INLINE Halves narrow(Ints i) { return __builtin_convertvector(i, Halves); }

#if defined(__aarch64__)
FASTGEMM_INLINE Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
FASTGEMM_INLINE Vec from_f16(Halves h) { return vcvt_f32_f16(vreinterpret_f16_u16(h)); }
FASTGEMM_INLINE Halves to_f16(Vec v) { return vreinterpret_u16_f16(vcvt_f16_f32(v)); }
#else
FASTGEMM_INLINE Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }

FASTGEMM_INLINE Vec from_f16(Halves h) {
  const Ints bits = widen(h), magnitude = bits & 0x7fff;
  const Ints normal = (magnitude << 13) + (112 << 23);
  const Ints subnormal = Ints(__builtin_convertvector(magnitude, Vec) * 0x1p-24f);
  const Ints value = magnitude < 0x400    ? subnormal
                     : magnitude < 0x7c00 ? normal
                                          : normal | 0x7f800000;
  return Vec(value | (bits & 0x8000) << 16);
}

// Rounds to nearest, ties to even.
FASTGEMM_INLINE Halves to_f16(Vec v) {
  const Ints whole = Ints(v) & 0x7fffffff;
  const Ints magnitude = whole < 0x47800000 ? whole : 0x47800000;  // 65536 becomes infinity
  const Ints normal = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const Ints subnormal = Ints(Vec(magnitude) + 0.5f) & 0x7ff;  // the sum has a last place of 2^-24
  const Ints value = whole > 0x7f800000 ? 0x7e00 : magnitude < 0x38800000 ? subnormal : normal;
  return narrow(value | (Ints(v) >> 16 & 0x8000));
}
#endif

// Adds to each lane the products of both its int16 halves.
template <bool kVnni>
FASTGEMM_INLINE Ints dot_int16(Ints a, Ints b, Ints sum) {
#if defined(__x86_64__)
  return sum + Ints(_mm_madd_epi16(__m128i(a), __m128i(b)));
#else
  return sum + (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
#endif
}

// The sets that may have VNNI also have:
//   dot_int8                adds to each lane the products of its four bytes
//   dot_small_int8          the same without VNNI, where no pair of the signed bytes is large
//   lanes_with_large_pairs  a bit for each lane with a pair that sums to over 128 in magnitude
//   pack_bytes              takes the low byte of each lane of four vectors

// For values under 2^22. Ties go to the even integer.
FASTGEMM_INLINE Ints nearest_ints(Vec v) { return (Ints(v + 0x1.8p23f) & 0x7fffff) - 0x400000; }

// Replaces each byte, which is under 16, by that entry of the table.
FASTGEMM_INLINE Ints look_up(const std::array<uint8_t, 16>& table, Ints nibbles) {
#if defined(__aarch64__)
  return Ints(vqtbl1q_u8(vld1q_u8(table.data()), uint8x16_t(nibbles)));
#else  // SSE2 has no such shuffle, so each bit of the index chooses between halves of the table
  using Bytes = int8_t __attribute__((vector_size(16)));
  Bytes entries[16];
  FASTGEMM_UNROLL for (int i = 0; i < 16; ++i)
    entries[i] = Bytes{} + static_cast<int8_t>(table[i]);
  FASTGEMM_UNROLL for (int bit = 0; bit < 4; ++bit) {
    const Bytes is_set = Bytes(nibbles << (7 - bit)) < 0;
    FASTGEMM_UNROLL for (int i = 0; i < 8 >> bit; ++i)
      entries[i] = entries[2 * i] ^ (is_set & (entries[2 * i] ^ entries[2 * i + 1]));
  }
  return Ints(entries[0]);
#endif
}

}  // namespace
}  // namespace fastgemm::cpu
