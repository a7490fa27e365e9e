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
FASTGEMM_NOINLINE void sweep(WordRows a, const T* b, int64_t b_stride, int64_t cols, float* chain,
                             bool resume, RunStream<kSweepDepth> ahead) {
  Vec factors[kRows][kDepth];
  FASTGEMM_UNROLL for (int i = 0; i < kRows; ++i) {
    FASTGEMM_UNROLL for (int k = 0; k < kDepth; ++k)
      factors[i][k] = splat(a.from(i).data[k]);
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

// A K block is one chain of the outer-product kernel, so the two give the same bits.
class SweepRoute {
 public:
  static constexpr int kStripRows = kGeometry.dot_rows, kRowUnit = 1;

  SweepRoute(const Plan& plan, const Task&)
      : rows_(plan.mc), chain_(scratch<float>(Slot::b, kStripRows * kSweepPanel)) {}

  void load_a(const Panel&, const Lines& lines) { a_ = rows_as_words<Fp32Words>(lines, Slot::a); }

  void load_b(const Panel& panel, const Panel& next, int64_t strips) {
    b_ = panel.lines();
    ahead_ = {b_, next.lines(), rows_, strips, panel.cols, b_.matrix.col_stride, kLanes};
  }

  void multiply(int64_t row, const SumTile& tile, bool accumulate) {
    with_type(b_.matrix.dtype, [&](auto type) {
      with_count<kStripRows>(tile.rows,
                             [&](auto count) { sum_chain<count(), decltype(type)>(a_.from(row)); });
    });
    for (int64_t i = 0, cols = tile.cols; i < tile.rows; ++i) {
      const float* const chain = chain_ + i * kSweepPanel;
      float* const sums = tile.at(i, 0);
      for (int64_t col = 0; col < cols; col += kLanes) {
        store(sums + col, accumulate ? load(sums + col) + load(chain + col) : load(chain + col));
      }
    }
  }

 private:
  template <int kRows, class T>
  void sum_chain(WordRows a) {
    const int64_t stride = b_.matrix.col_stride;
    const RunStream ahead = ahead_.take_strip();
    for (int64_t k = 0; k < b_.depth;) {
      const bool whole = k + kSweepDepth <= b_.depth;
      const T* b = static_cast<const T*>(b_.matrix.data) + k * stride;
      const auto kernel = whole ? sweep<kRows, kSweepDepth, T> : sweep<kRows, 1, T>;
      kernel({a.data + k, a.stride}, b, stride, b_.count, chain_, k > 0,
             ahead.group(k / kSweepDepth));
      k += whole ? kSweepDepth : 1;
    }
  }

  const int64_t rows_;
  float* const chain_;
  WordRows a_{};
  Lines b_{};
  RunStream<kSweepDepth> ahead_;
};

inline void run(SweepRule, const Plan& plan, const Task& task) { run_nest<SweepRoute>(plan, task); }

}  // namespace
}  // namespace fastgemm::cpu
