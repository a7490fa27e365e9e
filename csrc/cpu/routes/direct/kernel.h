// For small or thin fp32 products, where copying would cost more than multiplying: outer products
// that read both operands where they lie, in the outer kernel's order. B's rows are contiguous.
#pragma once

#include "cpu/nest/nest.h"

namespace fastgemm::cpu {
namespace {

// Covers all the rows of `out`, whose count is a multiple of kRows, and kVectors vectors of each.
template <int kRows, int kVectors>
FASTGEMM_NOINLINE void direct_tiles(const Matrix& a, const Matrix& b, int64_t depth, int64_t chain,
                                    const SumTile& out, bool accumulate) {
  const int64_t a_stride = a.row_stride, a_step = a.col_stride, b_step = b.row_stride;
  const int64_t last = out.cols - (kVectors - 1) * kLanes, stored = out.padded ? kLanes : last;
  const int64_t rows = out.rows, stride = out.stride;
  for (int64_t row = 0; row < rows; row += kRows) {
    const float* a_at = static_cast<const float*>(a.data) + row * a_stride;
    const float* b_at = static_cast<const float*>(b.data);
    for (int64_t done = 0; done < depth; done += chain) {
      Vec tile[kRows][kVectors] = {};
      for (int64_t left = std::min(chain, depth - done); left > 0; --left) {
        const auto row_at = [&](int i) __attribute__((always_inline)) {
          return splat(a_at[i * a_stride]);
        };
        const auto col_at = [&](int j) __attribute__((always_inline)) {
          return load(b_at + j * kLanes, j == kVectors - 1 ? last : kLanes);
        };
        multiply_pairs<Fp32Words>(tile, row_at, col_at);
        a_at += a_step, b_at += b_step;
      }
      float* line = out.at(row, 0);
      FASTGEMM_UNROLL for (int i = 0; i < kRows; ++i, line += stride) {
        hide_from_optimizer(line);
        FASTGEMM_UNROLL for (int j = 0; j < kVectors; ++j) {
          const int64_t count = j == kVectors - 1 ? stored : kLanes;
          if (accumulate || done > 0) tile[i][j] += load(line + j * kLanes, count);
          store(line + j * kLanes, tile[i][j], count);
        }
      }
    }
  }
}

class DirectRoute {
 public:
  static constexpr int kStripRows = kDirectStrip, kRowUnit = kOuterRows;

  DirectRoute(const Plan& plan, const Task&) : chain_(plan.chain) {}

  void load_a(const Panel&, const Lines& lines) { a_ = lines.matrix; }

  void load_b(const Panel& panel, const Panel&, int64_t) {
    b_ = panel.lines().matrix.transposed();
    depth_ = panel.depth;
  }

  void multiply(int64_t row, const SumTile& strip, bool accumulate) {
    for (int64_t first = 0; first < strip.rows;) {
      const int64_t left = strip.rows - first;
      SumTile part = strip.row_slice(first, left < kOuterRows ? left : left - left % kOuterRows);
      const Matrix a = a_.from(0, row + first, 0);
      with_count<kOuterRows>(part.rows, [&](auto rows) {
        for (int64_t col = 0; col < strip.cols; col += kOuterCols, part.sums += kOuterCols) {
          part.cols = std::min<int64_t>(kOuterCols, strip.cols - col);
          with_count<kOuterVectors>(ceil_div(part.cols, kLanes), [&](auto vectors) {
            direct_tiles<decltype(rows)::value, vectors()>(a, b_.from(0, 0, col), depth_, chain_,
                                                           part, accumulate);
          });
        }
      });
      first += part.rows;
    }
  }

 private:
  const int64_t chain_;
  Matrix a_, b_;
  int64_t depth_ = 0;
};

inline void run(DirectRule, const Plan& plan, const Task& task) {
  run_nest<DirectRoute>(plan, task);
}

}  // namespace
}  // namespace fastgemm::cpu
