// Outer products in floating point, on each panel of B in turn.
#pragma once

#include "cpu/nest/nest.h"

namespace fastgemm::cpu {
namespace {

// Each panel of B, usually as a packed copy, stays in L2 while all the strips of A pass by.
template <class Words>
class OuterRoute {
 public:
  static constexpr int kStripRows = kOuterRows, kRowUnit = 1;

  OuterRoute(const Plan& plan, const Task&) : plan_(plan) {}

  void load_a(const Panel&, const Lines& lines) {
    if (!plan_.lane_order) {
      a_ = rows_as_words<Words>(lines, Slot::a, would_crowd_l1(lines, plan_.nc));
      return;
    }
    const int64_t stride = padded_stride(lines.depth);
    Word* packed = scratch<Word>(Slot::a, lines.count * stride);
    Lines rows = lines;
    if (!lines.contiguous()) {  // two transpositions beat gathering single elements
      const WordRows copy = rows_as_words<Fp32Words>(lines, Slot::plain_a);
      rows.matrix = {const_cast<Word*>(copy.data), Dtype::f32, 0, copy.stride, 1};
    }
    pack_lines_in_lane_order(rows, packed, stride);
    a_ = {packed, stride};
  }

  void load_b(const Panel& panel, const Panel& next, int64_t strips) {
    if (plan_.b_in_place && panel.cols % kLanes == 0) {
      const Matrix b = panel.lines().matrix;
      operands_ = {{},         static_cast<const Word*>(b.data), b.col_stride, kLanes, panel.depth,
                   plan_.chain};
    } else {
      operands_ = packed_panel<Words>(panel, plan_.chain, plan_.lane_order);
    }
    ahead_ =
        prefetcher_for(next, strips * ceil_div(panel.cols, kOuterCols) * prefetch_calls(operands_));
  }

  void multiply(int64_t row, const SumTile& tile, bool accumulate) {
    operands_.a = a_.from(row);
    outer_strip<Words>(operands_, tile, accumulate, ahead_);
  }

 private:
  const Plan& plan_;
  WordRows a_{};
  OuterOperands<> operands_{};
  Prefetcher ahead_;
};

inline void run(OuterRule, const Plan& plan, const Task& task) {
  (plan.bf16_pairs ? run_nest<OuterRoute<PairWords>> : run_nest<OuterRoute<Fp32Words>>)(plan, task);
}

}  // namespace
}  // namespace fastgemm::cpu
