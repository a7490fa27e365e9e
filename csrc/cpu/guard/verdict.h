// The guard's test, on a vector of rows at a time.
#pragma once

#include "cpu/simd/vector.h"

namespace fastgemm::cpu {
namespace {

// The summaries of kLanes lines, one in each lane.
struct LaneStats {
  Vec deficit, filled[kSlackLevelCount];
  Vec clipped[kSpreadLevelCount], excess[kSpreadLevelCount], peak;
  Ints finite;

  // Of the same line in every lane.
  FASTGEMM_INLINE explicit LaneStats(const LineStats& line) {
    each_field(line, [](Vec& field, float value) { field = splat(value); });
    finite = Ints{} - line.finite;
  }

  FASTGEMM_INLINE void set(int lane, const LineStats& line) {
    each_field(line, [lane](Vec& field, float value) { field[lane] = value; });
    finite[lane] = -line.finite;
  }

 private:
  template <class Visitor>
  FASTGEMM_INLINE void each_field(const LineStats& line, Visitor visit) {
    visit(deficit, line.slack.deficit), visit(peak, line.spread.peak);
    for (int l = 0; l < kSlackLevelCount; ++l) visit(filled[l], line.slack.filled[l]);
    for (int l = 0; l < kSpreadLevelCount; ++l)
      visit(clipped[l], line.spread.clipped[l]), visit(excess[l], line.spread.excess[l]);
  }
};

// True only if sum slack_k * |w_k| >= 0 for all lines of `depth` elements that have the slack of
// `rounded` and the spread of `other`.
FASTGEMM_INLINE Ints covers(const LaneStats& rounded, const LaneStats& other, float depth) {
  Vec loss = rounded.deficit * other.peak, gain{};
  FASTGEMM_UNROLL for (int l = 0; l < kSpreadLevelCount; ++l)
    loss = min(rounded.deficit * kSpreadLevels[l] + other.excess[l] / 2, loss);
  FASTGEMM_UNROLL for (int layer = 0; layer < kSlackLevelCount; ++layer) {
    const Vec unfilled = max(Vec{}, depth - rounded.filled[layer]);
    Vec lightest{};
    FASTGEMM_UNROLL for (int l = 0; l < kSpreadLevelCount; ++l)
      lightest = max(other.clipped[l] - kSpreadLevels[l] * unfilled, lightest);
    gain += (kSlackLevels[layer] - (layer ? kSlackLevels[layer - 1] : 0)) * lightest;
  }
  return gain >= loss;
}

FASTGEMM_INLINE Ints keeps_bound(const LaneStats& rows, const LaneStats& cols, float depth) {
  return rows.finite & cols.finite & covers(rows, cols, depth) &
         ((cols.deficit == 0) | covers(cols, rows, depth));
}

}  // namespace
}  // namespace fastgemm::cpu
