// What verdict.h needs to decide whether int16 arithmetic keeps the "high" bound. docs/guard.md has
// the proof.
//
// Rounding a line x to int16 costs sum |error_k| * |w_k| against any line w, and the bound allows
// budget * sum |x_k| * |w_k|. So it holds when sum slack_k * |w_k| >= 0, where
// slack_k = budget * |x_k| - |error_k|. A few sums over each line bound that from below for the
// worst pairing of slacks with weights, without a look at the pairs themselves.
#pragma once

#include <algorithm>

#include "core/matrix.h"

namespace fastgemm::cpu {

constexpr int64_t kScaleBlock = 256;  // elements along K that share a scale
// A block is scaled to this L2 norm at most. Rounding adds up to sqrt(256) / 2 = 8, which leaves it
// under 46340 = sqrt(2^31): by Cauchy-Schwarz no int32 sum over two such blocks can overflow.
constexpr float kBlockNorm = 46320;
constexpr float kBlockPeak = 32760;

// The guard judges a stored weight's K in equal chunks of whole blocks, 2048 elements at most.
constexpr int64_t guard_chunk(int64_t k) {
  const int64_t blocks = ceil_div(k > 0 ? k : 1, kScaleBlock);
  return ceil_div(blocks, ceil_div(blocks, 8)) * kScaleBlock;
}

// Of the bound of 2^-9, a sixteenth is kept for fp32 rounding.
constexpr float kErrorBudget = 0x1p-9f * 15 / 16;

constexpr int kSlackLevelCount = 3;
constexpr float kSlackLevels[kSlackLevelCount] = {0.5f, 2, 16};  // in the line's largest step
constexpr int kSpreadLevelCount = 4;
constexpr float kSpreadLevels[kSpreadLevelCount] = {1.f / 32, 0.25f, 1, 3};  // in the line's mean

// Covers the rounding of the fp32 sums that the summaries are made of.
constexpr float kSummarySlop = 0x1p-11f;
// Beats every real count or sum, yet stays finite through the arithmetic below.
constexpr float kUnbounded = 0x1p60f;

// How much room the rounding of a line leaves. The default describes a line without error.
struct Slack {
  float deficit = 0;  // sum of the negative slacks' magnitudes, each at most 1/2
  // How many elements fill the layer between one level and the one below, counting fractions.
  float filled[kSlackLevelCount] = {kUnbounded, kUnbounded, kUnbounded};

  // Makes this a summary of both lines: whatever it covers, each of them covers.
  void merge(const Slack& other) {
    deficit = std::max(deficit, other.deficit);
    for (int l = 0; l < kSlackLevelCount; ++l) filled[l] = std::min(filled[l], other.filled[l]);
  }
};

// How evenly the magnitudes of a line are spread. The default describes a line of zeros.
// Stored inside int16 weights: a change here or to kSpreadLevels changes that format.
struct Spread {
  float clipped[kSpreadLevelCount] = {kUnbounded, kUnbounded, kUnbounded,
                                      kUnbounded};  // sum min(|w|, level)
  float excess[kSpreadLevelCount] = {};             // sum max(|w| - level, 0)
  float peak = 0;

  // Bounds nothing, so it passes only beside a line that has no deficit.
  static Spread unknown() {
    constexpr float kHuge = 0x1p120f;
    return {{}, {kHuge, kHuge, kHuge, kHuge}, kHuge};
  }

  void merge(const Spread& other) {
    peak = std::max(peak, other.peak);
    for (int l = 0; l < kSpreadLevelCount; ++l) {
      clipped[l] = std::min(clipped[l], other.clipped[l]);
      excess[l] = std::max(excess[l], other.excess[l]);
    }
  }
};

// What the guard knows of one or more lines of an operand, over one K block.
struct LineStats {
  Slack slack;
  Spread spread;
  bool finite = true;  // false: NaN, infinity, or values whose squares overflow

  void merge(const LineStats& other) {
    slack.merge(other.slack);
    spread.merge(other.spread);
    finite &= other.finite;
  }
};

}  // namespace fastgemm::cpu
