// For few rows of A, when the rows of B are contiguous. The kernel sweeps along four rows of B at a
// time, read where they lie, which memory serves as plain streams. Sums wait in L1 between sweeps.
#pragma once

#include "cpu/nest/nest.h"
#include "cpu/nest/prefetch.h"

namespace fastgemm::cpu {
namespace {

constexpr int kSweepDepth = 4;

// Sets or adds to chain[kRows][kSweepPanel] the products with kDepth rows of B.
template <int kRows, int kDepth, class T>
FASTGEMM_NOINLINE void sweep(WordRows a, int64_t a_step, const T* b, int64_t b_stride, int64_t cols,
                             float* chain, bool resume, RunStream<kSweepDepth> ahead) {
  Vec factors[kRows][kDepth];
  FASTGEMM_UNROLL for (int i = 0; i < kRows; ++i) {
    FASTGEMM_UNROLL for (int k = 0; k < kDepth; ++k)
      factors[i][k] = splat(a.from(i).data[k * a_step]);
  }
  const auto step = [&](int64_t col, int64_t count, bool adds) __attribute__((always_inline)) {
    Vec values[kDepth];
    ahead.advance();
    FASTGEMM_UNROLL for (int k = 0; k < kDepth; ++k)
      values[k] = load(b + k * b_stride + col, count);
    FASTGEMM_UNROLL for (int i = 0; i < kRows; ++i) {
      Vec sum = adds ? load(chain + i * kSweepPanel + col) : Vec{};
      FASTGEMM_UNROLL for (int k = 0; k < kDepth; ++k)
        sum = fma(factors[i][k], values[k], sum);
      store(chain + i * kSweepPanel + col, sum);
    }
  };
  const int64_t whole = cols / kLanes * kLanes;
  if (resume) {
    for (int64_t col = 0; col < whole; col += kLanes) step(col, kLanes, true);
  } else {
    for (int64_t col = 0; col < whole; col += kLanes) step(col, kLanes, false);
  }
  if (whole < cols) step(whole, cols - whole, resume);
}

// A K block is one chain of the outer-product kernel, so the two give the same bits. In the lane
// order it is a segment of the dot kernel, and has a chain for each lane.
class SweepRoute {
 public:
  static constexpr int kStripRows = kGeometry.dot_rows, kRowUnit = 1;

  SweepRoute(const Plan& plan, const Task&)
      : rows_(plan.mc),
        lanes_(plan.lane_order ? kLanes : 1),
        chains_(scratch<float>(Slot::b, (plan.lane_order * kLaneBits + 1) * kChain)) {}

  void load_a(const Panel&, const Lines& lines) { a_ = rows_as_words<Fp32Words>(lines, Slot::a); }

  void load_b(const Panel& panel, const Panel& next, int64_t strips) {
    b_ = panel.lines();
    ahead_ = {b_, next.lines(), rows_, strips, panel.cols, b_.matrix.col_stride * lanes_, kLanes};
  }

  // `chains_` is a stack of the lane tree's subtrees.
  void multiply(int64_t row, const SumTile& tile, bool accumulate) {
    const RunStream ahead = ahead_.take_strip();
    float* top = chains_;
    for (int lane = 0; lane < lanes_; ++lane, top += kChain) {
      with_type(b_.matrix.dtype, [&](auto type) {
        with_count<kStripRows>(tile.rows, [&](auto count) {
          const int64_t offset = lane * b_.matrix.col_stride * sizeof(type);
          sum_chain<count(), decltype(type)>(a_.from(row), lane, top, ahead.shifted(offset));
        });
      });
      for (int level = 0; lane >> level & 1; ++level, top -= kChain)
        add(top, {top - kChain, kSweepPanel, tile.rows, tile.cols}, true);
    }
    add(chains_, tile, accumulate);
  }

 private:
  static constexpr int64_t kChain = kStripRows * kSweepPanel;

  static FASTGEMM_INLINE void add(const float* chain, const SumTile tile, bool accumulate) {
    for (int64_t i = 0; i < tile.rows; ++i, chain += kSweepPanel) {
      float* const sums = tile.at(i, 0);
      for (int64_t col = 0; col < tile.cols; col += kLanes)
        store(sums + col, accumulate ? load(sums + col) + load(chain + col) : load(chain + col));
    }
  }

  template <int kRows, class T>
  void sum_chain(WordRows a, int lane, float* chain, const RunStream<kSweepDepth>& ahead) {
    const int64_t stride = b_.matrix.col_stride, steps = ceil_div(b_.depth - lane, lanes_);
    if (steps == 0) std::fill_n(chain, kChain, 0.f);
    for (int64_t step = 0; step < steps;) {
      const bool whole = step + kSweepDepth <= steps;
      const int64_t k = lane + step * lanes_;
      const T* b = static_cast<const T*>(b_.matrix.data) + k * stride;
      const auto kernel = whole ? sweep<kRows, kSweepDepth, T> : sweep<kRows, 1, T>;
      kernel({a.data + k, a.stride}, lanes_, b, stride * lanes_, b_.count, chain, step > 0,
             ahead.group(step / kSweepDepth));
      step += whole ? kSweepDepth : 1;
    }
  }

  const int64_t rows_, lanes_;
  float* const chains_;
  WordRows a_{};
  Lines b_{};
  RunStream<kSweepDepth> ahead_;
};

inline void run(SweepRule, const Plan& plan, const Task& task) { run_nest<SweepRoute>(plan, task); }

}  // namespace
}  // namespace fastgemm::cpu
