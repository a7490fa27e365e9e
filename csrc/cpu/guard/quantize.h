// Turns one K block of fp32 rows, or of an fp32 panel, into int16 words, scales and guard
// summaries.
#pragma once

#include "cpu/guard/tally.h"
#include "cpu/nest/outer_tile.h"

namespace fastgemm::cpu {
namespace {

// When both operands are rounded, each may use half of the budget.
constexpr float kSharedBudget = kErrorBudget / 2;

// The first pass over a whole line.
struct LineSize {
  Vec steps[kMostBlocks];
  Vec largest_step{}, step_total{};
  BlockSize whole;

  FASTGEMM_INLINE LineSize() {}
  FASTGEMM_INLINE void add(int64_t block, const BlockSize& size) {
    steps[block] = size.step();
    largest_step = max(steps[block], largest_step);
    step_total += steps[block];
    whole.add(size);
  }
  bool finite(int lane) const { return step_total[lane] < std::numeric_limits<float>::infinity(); }
};

// One row of A. kStoredB: B is a stored int16 weight, so it has no error, and may have a `balance`.
template <bool kStoredB, bool kBalanced = false>
FASTGEMM_NOINLINE LineStats quantize_row(const float* row, const float* balance, int64_t depth,
                                         int16_t* values, float* scales) {
  const int64_t blocks = ceil_div(depth, kScaleBlock);
  const auto each_vector = [&](int64_t block, auto&& visit) __attribute__((always_inline)) {
    const auto at = [&](int64_t k, int64_t count) __attribute__((always_inline)) {
      const Vec source = load(row + k, count);
      visit(k, kBalanced ? source * load(balance + k, count) : source, source);
    };
    const int64_t end = std::min((block + 1) * kScaleBlock, depth);
    int64_t k = block * kScaleBlock;
    for (; k + kLanes <= end; k += kLanes) at(k, kLanes);
    if (k < end) at(k, end - k);
  };

  LineSize line;
  for (int64_t block = 0; block < blocks; ++block) {
    BlockSize size;
    each_vector(block,
                [&](int64_t, Vec value, Vec) __attribute__((always_inline)) { size.add(value); });
    if constexpr (kStoredB) size.total = Vec{};
    size.merge_lanes();
    line.add(block, size);
  }
  if (!line.finite(0)) return {.finite = false};

  SlackTally slack;
  SpreadTally spread(line.whole.total / static_cast<float>(depth));
  for (int64_t block = 0; block < blocks; ++block) {
    scales[block] = line.steps[block][0];
    slack.start_block(line.steps[block], line.largest_step,
                      kStoredB ? kErrorBudget : kSharedBudget);
    each_vector(block, [&](int64_t k, Vec value, Vec source) __attribute__((always_inline)) {
      store_bits(values + k, narrow(Ints(slack.round(value, source))));
      if constexpr (!kStoredB) spread.add(abs(value));
    });
  }
  slack.merge_lanes();
  if constexpr (kStoredB) return {slack.summary(0), Spread::unknown()};
  spread.merge_lanes();
  return {slack.summary(0), spread.summary(0, line.whole.peak[0])};
}

// One slab of a packed fp32 panel, whose depth must be padded with zeros to an even number.
// `words` gets [pair][kLanes] and `scales` gets [block][kLanes].
FASTGEMM_NOINLINE LineStats quantize_columns(const float* panel, int64_t depth, Word* words,
                                             float* scales) {
  const int64_t blocks = ceil_div(depth, kScaleBlock);
  LineSize line;
  for (int64_t block = 0; block < blocks; ++block) {
    BlockSize even, odd;
    for (int64_t k = block * kScaleBlock; k < std::min((block + 1) * kScaleBlock, depth); k += 2) {
      even.add(load(panel + k * kLanes));
      odd.add(load(panel + (k + 1) * kLanes));
    }
    even.add(odd);
    line.add(block, even);
  }

  SlackTally slack;
  SpreadTally spread(line.whole.total / static_cast<float>(depth));
  for (int64_t block = 0; block < blocks; ++block) {
    const Vec step = line.steps[block];
    store(scales + block * kLanes, step);
    slack.start_block(step, line.largest_step, kSharedBudget);
    spread.count_in(step);
    const auto round = [&](int64_t k) __attribute__((always_inline)) {
      const Vec value = load(panel + k * kLanes), biased = slack.round(value, value);
      spread.add(abs(biased - kRoundingBias));  // A's errors meet the rounded values
      return Ints(biased);
    };
    for (int64_t k = block * kScaleBlock; k < std::min((block + 1) * kScaleBlock, depth); k += 2) {
      const Ints first = round(k), second = round(k + 1);
      store_bits(words + k / 2 * kLanes, (first & 0xffff) | second << 16);
    }
  }

  LineStats all;
  const Vec peak = line.whole.peak + line.largest_step / 2;
  for (int lane = 0; lane < kLanes; ++lane)
    all.merge({slack.summary(lane), spread.summary(lane, peak[lane]), line.finite(lane)});
  return all;
}

}  // namespace
}  // namespace fastgemm::cpu
