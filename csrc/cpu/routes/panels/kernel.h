// Reads fp16 panels where they are stored, and widens them in registers. It gives the bits that the
// outer route gives on them.
#pragma once

#include "cpu/nest/nest.h"

namespace fastgemm::cpu {
namespace {

class PanelsRoute {
 public:
  static constexpr int kStripRows = kOuterRows, kRowUnit = 1;

  PanelsRoute(const Plan& plan, const Task&) : plan_(plan) {}

  void load_a(const Panel&, const Lines& lines) {
    a_ = rows_as_words<Fp32Words>(lines, Slot::a, would_crowd_l1(lines, plan_.nc));
  }

  void load_b(const Panel& panel, const Panel& next, int64_t strips) {
    panel_ = panel;
    const int vectors = tile_vectors<F16>(std::min<int64_t>(plan_.mc, kStripRows));
    const int64_t passes = strips * ceil_div(panel.cols, vectors * kLanes);
    // A panel that spans several pieces has all of K, so it too is contiguous.
    const int64_t next_bytes = ceil_div(next.cols, kPiece) * next.depth * kStepBytes;
    ahead_ = passes <= ceil_div(panel.cols, kPiece)
                 ? Stream::leading(panel.lines().matrix.data, kLeadBytes, kStepBytes)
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
  static constexpr int64_t kStepBytes = kPiece * sizeof(F16);

  const Plan& plan_;
  WordRows a_{};
  Panel panel_{};
  Stream ahead_;
};

inline void run(PanelsRule, const Plan& plan, const Task& task) {
  run_nest<PanelsRoute>(plan, task);
}

}  // namespace
}  // namespace fastgemm::cpu
