// A few huge activations would make the step of their blocks too coarse for all the others, as in
// the input of most language models' heads. They are taken out of the row and multiplied in fp32.
#pragma once

#include "cpu/guard/verdict.h"
#include "cpu/simd/shuffle.h"

namespace fastgemm::cpu {
namespace {

struct Outliers {
  static constexpr int kMost = 32;
  int count;
  int32_t places[kMost];
  float values[kMost];
};

// Whether the guard would refuse a row beside weights of a usual, Laplace-distributed kind.
inline bool is_at_risk(const LineStats& row, int64_t depth) {
  Spread usual{.peak = 10};
  FASTGEMM_UNROLL for (int l = 0; l < kSpreadLevelCount; ++l) {
    usual.excess[l] = depth * std::exp(-kSpreadLevels[l]);
    usual.clipped[l] = depth - usual.excess[l];
  }
  return row.finite && !covers(LaneStats(row), LaneStats({.spread = usual}), depth)[0];
}

// Splits `row` into `outliers` and `rest`. Finds none if there are too many to be worth it.
inline void split_outliers(const float* row, const float* balance, int64_t depth,
                           Outliers& outliers, float* rest) {
  Vec totals{};
  for (int64_t k = 0; k < depth; k += kLanes) {
    const Vec factors = balance ? load(balance + k, depth - k) : splat(1);
    const Vec magnitudes = abs(load(row + k, depth - k)) * factors;
    store(rest + k, magnitudes);
    totals += magnitudes;
  }
  const float threshold = 8 * sum_all(totals)[0] / depth;
  const int64_t most = std::min<int64_t>(Outliers::kMost, depth / 24);
  outliers.count = 0;
  for (int64_t k = 0; k < depth; ++k) {
    if (rest[k] <= threshold) continue;
    if (outliers.count == most) {
      outliers.count = 0;
      return;
    }
    outliers.places[outliers.count] = k;
    outliers.values[outliers.count++] = row[k];
  }
  std::copy_n(row, depth, rest);
  for (int i = 0; i < outliers.count; ++i) rest[outliers.places[i]] = 0;
}

}  // namespace
}  // namespace fastgemm::cpu
