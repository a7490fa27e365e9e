// Softmax of one row, in place.
#pragma once

#include "cpu/simd/activation.h"
#include "cpu/simd/shuffle.h"

namespace fastgemm::cpu {
namespace {

// Only the first `visible` scores count; the rest, up to `count`, get zero. So does a row of minus
// infinity, as in PyTorch's attention. The row must be padded to whole vectors.
inline void softmax_row(float* scores, int64_t visible, int64_t count) {
  const int64_t padded = round_up(count, kLanes);
  std::fill(scores + visible, scores + padded, -std::numeric_limits<float>::infinity());
  Vec peak = splat(std::numeric_limits<float>::lowest()), total{};
  for (int64_t i = 0; i < padded; i += kLanes) peak = max(load(scores + i), peak);
  peak = max_all(peak);
  for (int64_t i = 0; i < padded; i += kLanes) {
    const Vec weight = exp_of_negative(load(scores + i) - peak);
    store(scores + i, weight);
    total += weight;
  }
  const Vec inverse = 1 / max(splat(1), sum_all(total));
  for (int64_t i = 0; i < padded; i += kLanes) store(scores + i, load(scores + i) * inverse);
}

}  // namespace
}  // namespace fastgemm::cpu
