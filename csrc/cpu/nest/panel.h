// A panel of B, in whichever form B is stored: how it is packed, and how it is prefetched.
#pragma once

#include "cpu/nest/decode.h"
#include "cpu/nest/outer_tile.h"

namespace fastgemm::cpu {
namespace {

struct Panel {
  const Problem* problem;
  int64_t batch_index;
  int64_t col, cols;  // no columns: there is no such panel
  int64_t k, depth;
  Range block;  // the columns that the nest sweeps before it moves on along K

  // Only for a panel that is one piece.
  Lines lines() const { return {problem->b_from(batch_index, k, col).transposed(), cols, depth}; }

  // The part of the problem's weight that it covers.
  Range features() const { return span(problem->weight.first_feature, !problem->backward); }
  Range inputs() const { return span(problem->weight.first_input, problem->backward); }
  Range span(int64_t first, bool of_columns) const {
    return of_columns ? Range{first + col, first + col + cols}
                      : Range{first + k, first + k + depth};
  }

  // Calls visit(piece) for each part that lies within one piece of B.
  template <class Visitor>
  FASTGEMM_INLINE void each_piece(Visitor visit) const {
    Panel piece = *this;
    do {
      if (problem->pieces == Pieces::of_columns)
        piece.cols = std::min(kPiece - piece.col % kPiece, col + cols - piece.col);
      if (problem->pieces == Pieces::of_rows) piece.depth = std::min(kPiece, k + depth - piece.k);
      visit(piece);
    } while (problem->pieces == Pieces::of_rows ? (piece.k += piece.depth) < k + depth
                                                : (piece.col += piece.cols) < col + cols);
  }
};

template <class Words>
OuterOperands<> packed_panel(const Panel& panel, int64_t chain, bool lane_order = false) {
  const int64_t words = ceil_div(panel.depth, Words::kDepth), padded = round_up(words, kLanes);
  const int64_t slab_size = slab_words(words);
  Word* packed = scratch<Word>(Slot::b, slab_size * ceil_div(panel.cols, kLanes));
  if (panel.problem->decodes_b()) {
    decode_panel(panel.problem->weight, panel.features(), panel.inputs(), panel.problem->backward,
                 packed, slab_size);
  } else {
    panel.each_piece([&](const Panel& piece) {
      const int64_t corner =
          (piece.col - panel.col) / kLanes * slab_size + (piece.k - panel.k) * kLanes;
      pack_panel<Words>(piece.lines(), packed + corner, slab_size, lane_order);
    });
  }
  if (lane_order) return {{}, packed, kLanes, slab_size, padded, padded / kLanes, true};
  return {{}, packed, kLanes, slab_size, words, chain};
}

// Brings in what packed_panel will read.
inline Prefetcher prefetcher_for(const Panel& panel, int64_t calls) {
  const Problem& problem = *panel.problem;
  if (panel.cols == 0) return {};
  if (problem.weight.format == FormatId::dense) return Prefetcher::of(panel.lines(), calls);
  const Runs runs =
      format_of(problem.weight).runs(problem.weight, panel.features(), panel.inputs());
  return {runs.first, runs.count, runs.bytes, runs.stride, calls};
}

}  // namespace
}  // namespace fastgemm::cpu
