// Rounds values to block-scaled int16 and gathers the sums that the guard needs, lane by lane.
// The lanes may be parts of one line, to be merged at the end, or each a line of its own.
#pragma once

#include "cpu/simd/activation.h"
#include "cpu/simd/shuffle.h"

namespace fastgemm::cpu {
namespace {

// The first pass over a block.
struct BlockSize {
  Vec squares{}, peak{}, total{};

  FASTGEMM_INLINE BlockSize() {}
  FASTGEMM_INLINE void add(Vec value) {
    squares = fma(value, value, squares);
    peak = max(abs(value), peak);
    total += abs(value);
  }
  FASTGEMM_INLINE void add(const BlockSize& other) {
    squares += other.squares;
    peak = max(other.peak, peak);
    total += other.total;
  }
  FASTGEMM_INLINE void merge_lanes() {
    squares = sum_all(squares), peak = max_all(peak), total = sum_all(total);
  }

  // The value of one int16 unit; not finite if the block is not. Values whose squares underflow
  // are missing from the norm, and the floor makes them round to zero.
  FASTGEMM_INLINE Vec step() const {
    return max(max(peak * (1 / kBlockPeak), splat(0x1p-60f)), sqrt(squares) * (1 / kBlockNorm));
  }
};

class SlackTally {
 public:
  FASTGEMM_INLINE SlackTally() {}

  FASTGEMM_INLINE void start_block(Vec step, Vec largest_step, float budget) {
    inverse_ = 1 / step;
    weight_ = step / largest_step;
    budget_ = splat(budget);
    const Vec ratio = largest_step * inverse_;
    FASTGEMM_UNROLL for (int l = 0; l < kSlackLevelCount; ++l)
      levels_[l] = ratio * kSlackLevels[l];
  }

  // Returns the rounded value in steps, plus kRoundingBias: its low 16 bits are the int16.
  // `source` is what the value was before any balancing, which may have underflowed.
  FASTGEMM_INLINE Vec round(Vec value, Vec source) {
    const Vec exact = value * inverse_, biased = exact + kRoundingBias;
    // The floor keeps the error of a tiny value from vanishing: it may be all that a sum holds.
    const Vec error =
        source != 0 ? max(abs(exact - (biased - kRoundingBias)), splat(0x1p-14f)) : Vec{};
    const Vec slack = fma(abs(exact), budget_, -error);
    sums_[0] = fma(min(slack, Vec{}), weight_, sums_[0]);
    FASTGEMM_UNROLL for (int l = 0; l < kSlackLevelCount; ++l)
      sums_[l + 1] = fma(min(slack, levels_[l]), weight_, sums_[l + 1]);
    return biased;
  }

  FASTGEMM_INLINE void merge_lanes() {
    FASTGEMM_UNROLL for (int l = 0; l <= kSlackLevelCount; ++l)
      sums_[l] = sum_all(sums_[l]);
  }

  Slack summary(int lane) const {
    Slack slack;
    const float deficit = -sums_[0][lane];
    if (deficit == 0) return slack;
    slack.deficit = deficit * (1 + kSummarySlop);
    for (int l = 0; l < kSlackLevelCount; ++l) {
      const float upper = sums_[l + 1][lane],
                  thickness = kSlackLevels[l] - (l ? kSlackLevels[l - 1] : 0);
      slack.filled[l] = (upper - sums_[l][lane] - kSummarySlop * (upper + 2 * deficit)) / thickness;
    }
    return slack;
  }

 private:
  Vec inverse_{}, weight_{}, budget_{};
  Vec levels_[kSlackLevelCount] = {};    // in steps of this block
  Vec sums_[kSlackLevelCount + 1] = {};  // of the slacks, clipped at 0 and at each level
};

class SpreadTally {
 public:
  // Any positive `mean` gives a valid summary; the true mean magnitude gives a useful one.
  FASTGEMM_INLINE explicit SpreadTally(Vec mean) : mean_(mean) { count_in(splat(1)); }

  // Magnitudes from here on are multiples of `unit`.
  FASTGEMM_INLINE void count_in(Vec unit) {
    unit_ = unit;
    const Vec mean = mean_ / unit;
    FASTGEMM_UNROLL for (int l = 0; l < kSpreadLevelCount; ++l)
      levels_[l] = mean * kSpreadLevels[l];
  }

  FASTGEMM_INLINE void add(Vec magnitude) {
    total_ = fma(magnitude, unit_, total_);
    FASTGEMM_UNROLL for (int l = 0; l < kSpreadLevelCount; ++l)
      clipped_[l] = fma(min(magnitude, levels_[l]), unit_, clipped_[l]);
  }

  FASTGEMM_INLINE void merge_lanes() {
    total_ = sum_all(total_);
    FASTGEMM_UNROLL for (int l = 0; l < kSpreadLevelCount; ++l)
      clipped_[l] = sum_all(clipped_[l]);
  }

  // `peak` is at least the largest magnitude.
  Spread summary(int lane, float peak) const {
    const float total = total_[lane], mean = mean_[lane];
    if (total == 0) return {};
    if (!(mean > 0x1p-100f && total < 0x1p120f)) return Spread::unknown();
    const float raised = (1 + kSummarySlop) / mean, lowered = (1 - kSummarySlop) / mean;
    Spread spread;
    spread.peak = peak * raised;
    for (int l = 0; l < kSpreadLevelCount; ++l) {
      spread.clipped[l] = clipped_[l][lane] * lowered;
      spread.excess[l] = total * raised - spread.clipped[l];
    }
    return spread;
  }

 private:
  Vec mean_, unit_, total_{};
  Vec levels_[kSpreadLevelCount], clipped_[kSpreadLevelCount] = {};
};

}  // namespace
}  // namespace fastgemm::cpu
