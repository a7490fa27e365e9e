// The sums of squares behind the storage rule. A double holds the square of any fp32 value.
#pragma once

#include "cpu/simd/vector.h"

namespace fastgemm::cpu {
namespace {

// `given` and `kept` are one contiguous row each. The sums of `columns` are padded to whole
// vectors.
inline Squares<double> add_squares(const Matrix& given, const Matrix& kept, int64_t count,
                                   const Squares<double*>& columns) {
  using Half = float __attribute__((vector_size(sizeof(Vec) / 2)));
  using Wide = double __attribute__((vector_size(sizeof(Vec))));
  Squares<Wide> row{};
  with_type(given.dtype, [&](auto given_type) {
    with_type(kept.dtype, [&](auto kept_type) {
      const auto* const given_values = static_cast<const decltype(given_type)*>(given.data);
      const auto* const kept_values = static_cast<const decltype(kept_type)*>(kept.data);
      const auto add = [](Vec values, Wide& total, double* sums) __attribute__((always_inline)) {
        FASTGEMM_UNROLL for (int lane = 0; lane < kLanes; lane += kLanes / 2) {
          const Half half = load_bits<Half>(reinterpret_cast<const float*>(&values) + lane);
          const Wide wide = __builtin_convertvector(half, Wide), squares = wide * wide;
          total += squares;
          store_bits(sums + lane, load_bits<Wide>(sums + lane) + squares);
        }
      };
      Squares<Wide> totals{};
      for (int64_t i = 0; i < count; i += kLanes) {
        const Vec value = load(given_values + i, count - i);
        add(value, totals.values, columns.values + i);
        add(load(kept_values + i, count - i) - value, totals.errors, columns.errors + i);
      }
      row = totals;
    });
  });
  Squares<double> sums{};
  for (int lane = 0; lane < kLanes / 2; ++lane)
    sums.values += row.values[lane], sums.errors += row.errors[lane];
  return sums;
}

}  // namespace
}  // namespace fastgemm::cpu
