// Reads fp16 panels where they are stored, and widens them in registers. It gives the bits that the
// outer route gives on them.
#pragma once

#include "cpu/nest/nest.h"

namespace fastgemm::cpu {
namespace {

// One row by a whole piece. Up to four chains take turns, each with the sums that outer_tile has.
FASTGEMM_NOINLINE void halves_in_four_streams(const OuterOperands<F16>& in, float* out,
                                              bool accumulate) {
  constexpr int kVectors = kPiece / kLanes, kTurn = 4;
  for (int64_t first = 0; first < in.words; first += 4 * kLongChain) {
    const int64_t end = std::min(first + 4 * kLongChain, in.words);
    Vec chains[4][kVectors] = {};
    for (int64_t turn = first; turn < std::min(first + kLongChain, end); turn += kTurn) {
      for (int64_t start = turn, chain = 0; start < end; start += kLongChain, ++chain) {
        Vec sums[kVectors];
        FASTGEMM_UNROLL for (int j = 0; j < kVectors; ++j)
          sums[j] = chains[chain][j];
        for (int64_t k = start; k < std::min(start + kTurn, end); ++k) {
          FASTGEMM_UNROLL for (int j = 0; j < kVectors; ++j)
            sums[j] =
                fma(broadcast_word(in.a.data + k), load(in.b + k * kPiece + j * kLanes), sums[j]);
        }
        FASTGEMM_UNROLL for (int j = 0; j < kVectors; ++j)
          chains[chain][j] = sums[j];
      }
    }
    for (int64_t chain = 0; first + chain * kLongChain < end; ++chain, accumulate = true) {
      FASTGEMM_UNROLL for (int j = 0; j < kVectors; ++j)
        store(out + j * kLanes,
              accumulate ? chains[chain][j] + load(out + j * kLanes) : chains[chain][j]);
    }
  }
}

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
      if (kPrefersFourStreams && part.rows == 1 && part.cols == kPiece &&
          operands.words > kLongChain)
        return halves_in_four_streams(operands, part.sums, accumulate);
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
