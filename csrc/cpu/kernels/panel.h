// A panel of B, in whichever form B is stored: how it is packed, and how it is prefetched.
#pragma once

#include "cpu/kernels/int16_features.h"
#include "cpu/kernels/outer_tile.h"

namespace fastgemm::cpu {
namespace {

constexpr int64_t kStoredStepBytes = kStoredPanel * sizeof(F16);

struct Panel {
  const Problem* problem;
  int64_t batch_index;
  int64_t col, cols;  // no columns: there is no such panel
  int64_t k, depth;
  Range block;  // the columns that the nest sweeps before it moves on along K

  // Only for a panel that is one piece.
  Lines lines() const { return {problem->b_from(batch_index, k, col).transposed(), cols, depth}; }

  // Calls visit(piece) for each part that lies within one stored panel.
  template <class Visitor>
  FASTGEMM_INLINE void each_piece(Visitor visit) const {
    Panel piece = *this;
    do {
      if (problem->panels == Panels::of_columns)
        piece.cols = std::min(kStoredPanel - piece.col % kStoredPanel, col + cols - piece.col);
      if (problem->panels == Panels::of_rows)
        piece.depth = std::min(kStoredPanel, k + depth - piece.k);
      visit(piece);
    } while (problem->panels == Panels::of_rows ? (piece.k += piece.depth) < k + depth
                                                : (piece.col += piece.cols) < col + cols);
  }
};

// As pack_panel does. The features are the columns of B, or in the backward pass its rows.
FASTGEMM_NOINLINE void decode_int16(const Panel& panel, Word* to, int64_t slab_size) {
  const Int16Weight weight(panel.problem->int16_weight);
  const bool backward = panel.problem->panels == Panels::of_rows;
  const Range cols{panel.col, panel.col + panel.cols}, rows{panel.k, panel.k + panel.depth};
  const Range features = backward ? rows : cols, inputs = backward ? cols : rows;
  for (int64_t feature = 0; feature < features.size(); feature += kLanes) {
    const Int16Features source(weight, features.begin + feature);
    for (int64_t input = 0; input < inputs.size(); input += kLanes) {
      Vec v[kLanes];
      source.each(v, inputs.begin + input, inputs.size() - input);
      if (backward) transpose(v);
      Word* const corner = backward ? to + input / kLanes * slab_size + feature * kLanes
                                    : to + feature / kLanes * slab_size + input * kLanes;
      FASTGEMM_UNROLL for (int i = 0; i < kLanes; ++i)
        store(corner + i * kLanes, v[i]);
    }
  }
}

template <class Words>
OuterOperands<> packed_panel(const Panel& panel, int64_t chain, bool lane_order = false) {
  const int64_t words = ceil_div(panel.depth, Words::kDepth), padded = round_up(words, kLanes);
  const int64_t slab_size = slab_words(words);
  Word* packed = scratch<Word>(Slot::b, slab_size * ceil_div(panel.cols, kLanes));
  if (panel.problem->int16_weight) {
    decode_int16(panel, packed, slab_size);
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
  if (problem.panels == Panels::none && !problem.int16_weight)
    return Prefetcher::of(panel.lines(), calls);
  const bool backward = problem.panels == Panels::of_rows;
  const int64_t feature = backward ? panel.k : panel.col, input = backward ? panel.col : panel.k;
  const int64_t features = backward ? panel.depth : panel.cols,
                inputs = backward ? panel.cols : panel.depth;
  if (!problem.int16_weight) {
    return {panel.lines().matrix.data, ceil_div(features, kStoredPanel), inputs * kStoredStepBytes,
            problem.b.batch_stride * size_of(Dtype::f16), calls};
  }
  const Int16Weight weight(problem.int16_weight);
  return {weight.values(feature / kGroup) + input * kGroup, ceil_div(features, kGroup),
          inputs * kGroup * 2, (weight.values(1) - weight.values(0)) * 2, calls};
}

}  // namespace
}  // namespace fastgemm::cpu
