// The formats that kernels multiply in. A word is the 32 bits of one vector lane.
#pragma once

#include "cpu/simd/vector.h"

namespace fastgemm::cpu {
namespace {

// One fp32 value a word, widened from any element type.
struct Fp32Words {
  static constexpr int kDepth = 1;  // elements along K in a word
  static constexpr Dtype kNative = Dtype::f32;
  using Sum = Vec;

  template <class Visitor>
  static FASTGEMM_INLINE void with_source(Dtype dtype, Visitor&& visit) {
    with_type(dtype, visit);
  }
  // A vector of words from the first `count` elements along K.
  template <class T>
  static FASTGEMM_INLINE Vec along(const T* from, int64_t count, int64_t stride = 1) {
    return load(from, count, stride);
  }
  // One word from each of `count` adjacent lines that have `depth` elements left.
  template <class T>
  static FASTGEMM_INLINE Vec across(const T* from, int64_t count, int64_t /*depth*/,
                                    int64_t /*stride*/) {
    return load(from, count);
  }
  static FASTGEMM_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) { return fma(a, b, sum); }
};

// Two consecutive bf16 values a word.
struct Bf16Words {
  static constexpr int kDepth = 2;
  static constexpr Dtype kNative = Dtype::bf16;
  using Sum = Vec;

  template <class Visitor>
  static FASTGEMM_INLINE void with_source(Dtype, Visitor&& visit) {
    visit(Bf16{});
  }
  static FASTGEMM_INLINE Vec along(const Bf16* from, int64_t count, int64_t stride = 1) {
    return load_run<Vec>(from, count, stride);
  }
  static FASTGEMM_INLINE Vec across(const Bf16* from, int64_t count, int64_t depth,
                                    int64_t stride) {
    const Ints second = depth > 1 ? widen(load_run<Halves>(from + stride, count)) << 16 : Ints{};
    return Vec(widen(load_run<Halves>(from, count)) | second);
  }
  template <class V>
  static FASTGEMM_INLINE V multiply_add(V a, V b, V sum) {
    return dot_bf16(a, b, sum);
  }
};

// A plan never asks for instructions that the set lacks; this only keeps them uncompiled.
using PairWords = std::conditional_t<kHasBf16Dot, Bf16Words, Fp32Words>;

// Two consecutive int16 values a word. quantize.h makes them.
template <bool kVnni>
struct Int16Words {
  using Sum = Ints;
  static FASTGEMM_INLINE Ints multiply_add(Vec a, Vec b, Ints sum) {
    return dot_int16<kVnni>(Ints(a), Ints(b), sum);
  }
};

// sums[i][j] += row(i) * col(j). The shorter side of the tile waits in registers while the other
// passes through one.
template <class Words, int kRows, int kCols, class Row, class Col>
FASTGEMM_INLINE void multiply_pairs(typename Words::Sum (&sums)[kRows][kCols], Row row, Col col) {
  constexpr bool kHoldRows = kRows < kCols;
  constexpr int kHeld = kHoldRows ? kRows : kCols, kPassing = kHoldRows ? kCols : kRows;
  Vec held[kHeld];
  FASTGEMM_UNROLL for (int h = 0; h < kHeld; ++h)
    held[h] = kHoldRows ? row(h) : col(h);
  FASTGEMM_UNROLL for (int p = 0; p < kPassing; ++p) {
    const Vec passing = kHoldRows ? col(p) : row(p);
    FASTGEMM_UNROLL for (int h = 0; h < kHeld; ++h) {
      auto& sum = sums[kHoldRows ? h : p][kHoldRows ? p : h];
      sum = Words::multiply_add(held[h], passing, sum);
    }
  }
}

// Packed words are addressed as floats, whatever they hold, and only ever copied as bits.
using Word = float;

FASTGEMM_INLINE Vec broadcast_word(const Word* word) {
  return Vec(load_bits<int32_t>(word) + Ints{});
}

}  // namespace
}  // namespace fastgemm::cpu
