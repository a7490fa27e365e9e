// The routes that run the outer-product kernel in floating point.
#pragma once

#include "cpu/kernels/nest.h"

namespace fastgemm::cpu {
namespace {

// Packs each panel of B, which then stays in L2 while all the strips of A pass by.
template <class Words>
class OuterRoute {
 public:
  static constexpr int kStripRows = kOuterRows, kRowUnit = 1;

  OuterRoute(const Plan& plan, const Task&) : plan_(plan) {}

  void load_a(const Panel&, const Lines& lines) {
    if (!plan_.lane_order) {
      a_ = rows_as_words<Words>(lines, Slot::a);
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
    operands_ = packed_panel<Words>(panel, plan_.chain, plan_.lane_order);
    ahead_ = {};
    if (next.cols == 0) return;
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

// Reads the stored panels of an fp16 weight in place, and widens them in registers. It gives the
// bits that OuterRoute gives on those panels.
class StoredPanelRoute {
 public:
  static constexpr int kStripRows = kOuterRows, kRowUnit = 1;

  StoredPanelRoute(const Plan& plan, const Task&) : plan_(plan) {}

  void load_a(const Panel&, const Lines& lines) { a_ = rows_as_words<Fp32Words>(lines, Slot::a); }

  void load_b(const Panel& panel, const Panel& next, int64_t strips) {
    panel_ = panel;
    const int vectors = tile_vectors<F16>(std::min<int64_t>(plan_.mc, kStripRows));
    const int64_t passes = strips * ceil_div(panel.cols, vectors * kLanes);
    // A panel that spans several stored ones has all of K, so it too is contiguous.
    const int64_t next_bytes = ceil_div(next.cols, kStoredPanel) * next.depth * kStoredStepBytes;
    ahead_ = passes <= ceil_div(panel.cols, kStoredPanel)
                 ? Stream::leading(panel.lines().matrix.data, kLeadBytes, kStoredStepBytes)
                 : Stream::over(next.lines().matrix.data, next_bytes, passes * panel.depth);
  }

  void multiply(int64_t row, const SumTile& tile, bool accumulate) {
    OuterOperands<F16> operands{a_.from(row), nullptr, 0, 0, panel_.depth, plan_.chain};
    panel_.each_piece([&](const Panel& piece) {
      operands.b = static_cast<const F16*>(piece.lines().matrix.data);
      const SumTile part{tile.at(0, piece.col - panel_.col), tile.stride, tile.rows, piece.cols};
      outer_strip<Fp32Words>(operands, part, accumulate, ahead_);
    });
  }

 private:
  const Plan& plan_;
  WordRows a_{};
  Panel panel_{};
  Stream ahead_;
};

}  // namespace
}  // namespace fastgemm::cpu
