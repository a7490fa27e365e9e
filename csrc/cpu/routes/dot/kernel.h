// Dot products along K. The weight's rows are read where they lie and widened in registers, so
// nothing is packed but the few rows of A.
#pragma once

#include "cpu/nest/nest.h"
#include "cpu/nest/prefetch.h"

namespace fastgemm::cpu {
namespace {

template <int kRows, class Words, class T>
struct DotTile {
  Vec sums[kRows][kDotCols];

  // One vector of each row and column; `count` elements of them exist.
  FASTGEMM_INLINE void step(const WordRows& a, const T* const (&b)[kDotCols], int64_t word,
                            int64_t count) {
    const auto row = [&](int i) __attribute__((always_inline)) {
      return load(a.data + i * a.stride + word, ceil_div(count, Words::kDepth));
    };
    const auto col = [&](int j) __attribute__((always_inline)) {
      return Words::along(b[j] + word * Words::kDepth, count);
    };
    multiply_pairs<Words>(sums, row, col);
  }

  template <int kFirstRow = 0>
  FASTGEMM_INLINE void flush(float* to, int64_t stride, bool accumulate) const {
    using Quad = float __attribute__((vector_size(16)));
    constexpr int kGroupRows = std::min(kLanes / kDotCols, kRows - kFirstRow);
    Vec group[kGroupRows * kDotCols];
    FASTGEMM_UNROLL for (int i = 0; i < kGroupRows * kDotCols; ++i)
      group[i] = sums[kFirstRow + i / kDotCols][i % kDotCols];
    const Vec totals = sum_each<kGroupRows * kDotCols>(group);
    FASTGEMM_UNROLL for (int i = 0; i < kGroupRows; ++i) {
      float* line = to + (kFirstRow + i) * stride;
      const Quad quad = load_bits<Quad>(reinterpret_cast<const float*>(&totals) + i * kDotCols);
      store_bits(line, accumulate ? load_bits<Quad>(line) + quad : quad);
    }
    if constexpr (kFirstRow + kGroupRows < kRows)
      flush<kFirstRow + kGroupRows>(to, stride, accumulate);
  }
};

// One strip against a whole panel. The lanes are added up after every `chain` words.
template <int kRows, class Words, class T>
FASTGEMM_NOINLINE void dot_strip(WordRows a, const Lines& b, int64_t chain, const SumTile& sums,
                                 bool accumulate, const RunStream<kDotCols>& stream) {
  constexpr int64_t kRun = kLanes * Words::kDepth;
  const int64_t whole = b.depth / kRun * kLanes, rest = b.depth % kRun;
  for (int64_t col = 0; col < b.count; col += kDotCols) {
    const T* lines[kDotCols];  // past the last column, that one again
    FASTGEMM_UNROLL for (int j = 0; j < kDotCols; ++j) {
      lines[j] = static_cast<const T*>(b.matrix.data) +
                 std::min(col + j, b.count - 1) * b.matrix.row_stride;
    }
    RunStream ahead = stream.group(col / kDotCols);
    for (int64_t first = 0; first * Words::kDepth < b.depth; first += chain) {
      DotTile<kRows, Words, T> tile{};
      for (int64_t word = first, end = std::min(first + chain, whole); word < end; word += kLanes) {
        ahead.advance();
        tile.step(a, lines, word, kRun);
      }
      if (rest && first + chain > whole) tile.step(a, lines, whole, rest);
      tile.flush(sums.at(0, col), sums.stride, accumulate || first > 0);
    }
  }
}

template <class Words>
class DotRoute {
 public:
  static constexpr int kStripRows = kGeometry.dot_rows, kRowUnit = 1;

  DotRoute(const Plan& plan, const Task&) : plan_(plan) {}

  void load_a(const Panel&, const Lines& lines) {
    a_ = rows_as_words<Words>(lines, Slot::a, plan_.pack_a);
  }

  void load_b(const Panel& panel, const Panel& next, int64_t strips) {
    b_ = panel.lines();
    ahead_ = {b_,
              next.lines(),
              plan_.mc,
              strips,
              panel.depth,
              b_.matrix.row_stride,
              kLanes * Words::kDepth};
  }

  void multiply(int64_t row, const SumTile& sums, bool accumulate) {
    Words::with_source(b_.matrix.dtype, [&](auto type) {
      with_count<kStripRows>(sums.rows, [&](auto count) {
        dot_strip<count(), Words, decltype(type)>(a_.from(row), b_, plan_.chain, sums, accumulate,
                                                  ahead_.take_strip());
      });
    });
  }

 private:
  const Plan& plan_;
  WordRows a_{};
  Lines b_{};
  RunStream<kDotCols> ahead_;
};

inline void run(DotRule, const Plan& plan, const Task& task) {
  (plan.bf16_pairs ? run_nest<DotRoute<PairWords>> : run_nest<DotRoute<Fp32Words>>)(plan, task);
}

}  // namespace
}  // namespace fastgemm::cpu
