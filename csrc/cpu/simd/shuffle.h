// Transposition and sums across lanes, for any vector width, from one kind of shuffle.
#pragma once

#include "cpu/simd/vector.h"

namespace fastgemm::cpu {
namespace {

constexpr int kLaneBits = __builtin_ctz(kLanes);

// Levels 0 and 1 move single elements within 128 bits; higher levels move whole 128-bit units.
// Both are single cheap instructions on every target.
constexpr int deal_index(int level, int odd, int lane) {
  const int unit = level < 2 ? 1 : 4, span = level < 2 ? 4 : kLanes;
  const int half = span / 2, within = lane % span % half;
  return (lane % span >= half ? kLanes : 0) + lane / span * span +
         (within / unit * 2 + odd) * unit + within % unit;
}

template <int kLevel, int kOdd, int... kLane>
FASTGEMM_INLINE Vec deal(Vec a, Vec b, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, deal_index(kLevel, kOdd, kLane)...);
#else
  return __builtin_shuffle(a, b, Ints{deal_index(kLevel, kOdd, kLane)...});
#endif
}

// The even (or odd) units of `a`, then those of `b`.
template <int kLevel, int kOdd>
FASTGEMM_INLINE Vec deal(Vec a, Vec b) {
  return deal<kLevel, kOdd>(a, b, std::make_integer_sequence<int, kLanes>{});
}

template <int... kLane>
FASTGEMM_INLINE Ints swap_middle_lanes(Ints v, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(v, v, (kLane % 4 % 3 ? kLane ^ 3 : kLane)...);
#else
  return __builtin_shuffle(v, Ints{(kLane % 4 % 3 ? kLane ^ 3 : kLane)...});
#endif
}

// Each four lanes in the order 0, 2, 1, 3.
FASTGEMM_INLINE Ints swap_middle_lanes(Ints v) {
  return swap_middle_lanes(v, std::make_integer_sequence<int, kLanes>{});
}

template <int kLevel = 0>
FASTGEMM_INLINE void transpose(Vec (&v)[kLanes]) {
  if constexpr (kLevel < kLaneBits) {
    FASTGEMM_UNROLL for (int i = 0; i < kLanes; ++i) {
      if (i >> kLevel & 1) continue;
      const Vec a = v[i], b = v[i + (1 << kLevel)];
      v[i] = deal<kLevel, 0>(a, b);
      v[i + (1 << kLevel)] = deal<kLevel, 1>(a, b);
    }
    transpose<kLevel + 1>(v);
  }
}

// Lane i of the result is the sum of the lanes of v[i], for i < kCount <= kLanes. Whatever kCount
// and i are, the order is the same tree: ((0 + 1) + (2 + 3)) + ...
template <int kCount, int kLevel = 0>
FASTGEMM_INLINE Vec sum_each(const Vec* v) {
  if constexpr (kLevel == kLaneBits) {
    return v[0];
  } else {
    constexpr int kLeft = (kCount + 1) / 2;
    Vec folded[kLeft];
    FASTGEMM_UNROLL for (int i = 0; i < kLeft; ++i) {
      const Vec a = v[2 * i], b = v[std::min(2 * i + 1, kCount - 1)];
      folded[i] = deal<kLevel, 0>(a, b) + deal<kLevel, 1>(a, b);
    }
    return sum_each<kLeft, kLevel + 1>(folded);
  }
}

// Every lane of the result holds the sum, or the largest, of all lanes.
template <int kLevel = 0>
FASTGEMM_INLINE Vec sum_all(Vec v) {
  if constexpr (kLevel < kLaneBits)
    return sum_all<kLevel + 1>(deal<kLevel, 0>(v, v) + deal<kLevel, 1>(v, v));
  return v;
}

template <int kLevel = 0>
FASTGEMM_INLINE Vec max_all(Vec v) {
  if constexpr (kLevel < kLaneBits)
    return max_all<kLevel + 1>(max(deal<kLevel, 0>(v, v), deal<kLevel, 1>(v, v)));
  return v;
}

}  // namespace
}  // namespace fastgemm::cpu
