// The int16 route: the outer-product kernel on block-scaled words, for a stored int16 weight or for
// ordinary operands that are rounded on the fly. Rows that the guard refuses take the fp32 kernel.
#pragma once

#include "cpu/kernels/outer.h"
#include "cpu/kernels/outliers.h"
#include "cpu/kernels/quantize.h"

namespace fastgemm::cpu {
namespace {

template <bool kVnni>
class Int16Route {
 public:
  static constexpr int kStripRows = kOuterRows, kRowUnit = 1;

  Int16Route(const Plan& plan, const Task& task)
      : counts_(*task.counts),
        stored_(task.problems[0].int16_weight && task.problems[0].panels == Panels::none),
        stride_(padded_stride(plan.kc / 2)),
        words_(scratch<Word>(Slot::a, plan.mc * stride_)),
        scales_(scratch<float>(Slot::a_scales, plan.mc * kMostBlocks)),
        summaries_(scratch<Summary>(Slot::a_summaries, plan.mc)),
        outliers_(scratch<Outliers>(Slot::a_outliers, plan.mc)) {}

  void load_a(const Panel& panel, const Lines& lines) {
    a_ = lines;
    all_rows_ = {};
    refused_rows_ = 0;
    balance_ = nullptr;
    if (stored_) {
      const Int16Weight weight(panel.problem->int16_weight);
      if (weight.header().balanced) balance_ = weight.balance() + panel.k;
    }
    for (int64_t first = 0; first < lines.count; first += kLanes) {
      const int64_t count = std::min<int64_t>(kLanes, lines.count - first);
      const WordRows rows = rows_as_words<Fp32Words>(lines.slice(first, count), Slot::plain_a);
      for (int64_t i = 0; i < count; ++i) load_row(first + i, rows.from(i).data);
    }
  }

  void load_b(const Panel& panel, const Panel& next, int64_t strips) {
    panel_ = panel;
    fast_ = {.words = ceil_div(panel.depth, 2), .chain = kScaleBlock / 2};
    if (stored_) {
      point_at_stored(next, strips);
    } else {
      round_panel();
      ahead_ = prefetcher_for(next, strips * prefetch_calls(fast_));
    }
    all_pass_ = keeps_bound(all_rows_, cols_, panel.depth);
    refused_rows_ = 0;
  }

  void multiply(int64_t row, const SumTile& tile, bool accumulate) {
    if (all_pass_) return multiply_fast(row, tile, accumulate);
    const int64_t rows = tile.rows;
    bool passes[kStripRows];
    for (int64_t i = 0; i < rows; ++i)
      passes[i] = keeps_bound(summaries_[row + i], cols_, panel_.depth);
    for (int64_t first = 0, end = 0; first < rows; first = end) {
      while (end < rows && passes[end] == passes[first]) ++end;
      (this->*(passes[first] ? &Int16Route::multiply_fast : &Int16Route::multiply_exact))(
          row + first, tile.row_slice(first, end - first), accumulate);
    }
  }

 private:
  void load_row(int64_t row, const float* source) {
    const auto quantize = [&](const float* from) {
      const auto kind = !stored_   ? quantize_row<false>
                        : balance_ ? quantize_row<true, true>
                                   : quantize_row<true>;
      auto* values = reinterpret_cast<int16_t*>(words_ + row * stride_);
      return kind(from, balance_, a_.depth, values, scales_ + row * kMostBlocks);
    };
    Summary summary = quantize(source);
    outliers_[row].count = 0;
    if (is_at_risk(summary, a_.depth)) {
      alignas(64) float rest[kMostBlocks * kScaleBlock];
      split_outliers(source, balance_, a_.depth, outliers_[row], rest);
      if (outliers_[row].count) summary = quantize(rest);
    }
    all_rows_.merge(*new (summaries_ + row) Summary(summary));
  }

  void add_outliers(const Outliers& outliers, float* sums) const {
    for (int64_t col = 0; col < panel_.cols; col += kLanes) {
      Vec total{};
      const auto add = [&](auto b_at) __attribute__((always_inline)) {
        for (int i = 0; i < outliers.count; ++i)
          total = fma(splat(outliers.values[i]), b_at(outliers.places[i]), total);
      };
      if (stored_) {
        const Int16Features features(Int16Weight(panel_.problem->int16_weight), panel_.col + col);
        add([&](int64_t k) { return features.at(panel_.k + k); });
      } else {
        add([&](int64_t k) {
          return load(exact_.b + col / kLanes * exact_.b_vector + k * kLanes);
        });
      }
      store(sums + col, load(sums + col) + total);
    }
  }

  void point_at_stored(const Panel& next, int64_t strips) {
    const Int16Weight weight(panel_.problem->int16_weight);
    const int64_t group = panel_.col / kGroup, member = panel_.col % kGroup;
    const int64_t group_words = (weight.values(1) - weight.values(0)) / 2;
    fast_.b = reinterpret_cast<const Word*>(weight.values(group) + panel_.k * kGroup) + member;
    fast_.b_step = fast_.b_scale_step = kGroup;
    fast_.b_scales = weight.scales(group) + panel_.k / kScaleBlock * kGroup + member;
    // A panel is either one vector from each of several groups, or lies within one group.
    static_assert(kLanes == kGroup || kGroup % kOuterCols == 0);
    fast_.b_vector = kLanes == kGroup ? group_words : kLanes;
    fast_.b_scale_vector = kLanes == kGroup ? weight.scales(1) - weight.scales(0) : kLanes;
    cols_ = {};
    const int64_t chunk = panel_.k / guard_chunk(weight.header().k);
    for (int64_t i = 0; i < ceil_div(panel_.cols, kGroup); ++i)
      cols_.spread.merge(weight.spreads(group + i)[chunk]);
    exact_.b = nullptr;
    constexpr int64_t kStepBytes = kGroup * sizeof(Word);  // in each group
    const int64_t next_words = next.cols > 0 ? ceil_div(next.depth, 2) : 0;
    stream_ = strips == 1 ? Stream::leading(fast_.b, kLeadBytes / kOuterVectors, kStepBytes)
                          : Stream::over(weight.values(next.col / kGroup) + next.k * kGroup,
                                         next_words * kStepBytes, strips * fast_.words);
  }

  void round_panel() {
    exact_ = packed_panel<Fp32Words>(panel_, kScaleBlock);
    // Once the guard has refused most rows, the next panels of this block would fare no better.
    cols_ = {.finite = refused_rows_ * 4 <= a_.count * 3};
    if (!cols_.finite) return;
    float* const packed = const_cast<Word*>(exact_.b);

    Word* const words = scratch<Word>(Slot::b_values, fast_.words * kOuterCols);
    fast_.b = words;
    fast_.b_step = fast_.b_scale_step = kLanes;
    fast_.b_vector = fast_.words * kLanes;
    fast_.b_scales = b_scales_;
    fast_.b_scale_vector = kMostBlocks * kLanes;
    for (int64_t col = 0; col < panel_.cols; col += kLanes) {
      float* const slab = packed + col / kLanes * exact_.b_vector;
      store(slab + panel_.depth * kLanes, Vec{});
      cols_.merge(quantize_columns(slab, panel_.depth, words + col * fast_.words,
                                   b_scales_ + col * kMostBlocks));
    }
  }

  void multiply_fast(int64_t row, const SumTile& tile, bool accumulate) {
    fast_.a = {words_ + row * stride_, stride_};
    fast_.a_scales = scales_ + row * kMostBlocks;
    if (stored_) {
      outer_strip<Int16Words<kVnni>>(fast_, tile, accumulate, stream_);
    } else {
      outer_strip<Int16Words<kVnni>>(fast_, tile, accumulate, ahead_);
    }
    for (int64_t i = 0; i < tile.rows; ++i) {
      if (outliers_[row + i].count) add_outliers(outliers_[row + i], tile.at(i, 0));
    }
    counts_.fast += tile.rows * tile.cols * panel_.depth;
  }

  void multiply_exact(int64_t row, const SumTile& tile, bool accumulate) {
    if (!exact_.b) exact_ = packed_panel<Fp32Words>(panel_, kScaleBlock);
    exact_.a = rows_as_words<Fp32Words>(a_.slice(row, tile.rows), Slot::plain_a);
    outer_strip<Fp32Words>(exact_, tile, accumulate, ahead_);
    refused_rows_ += tile.rows;
    counts_.exact += tile.rows * tile.cols * panel_.depth;
  }

  GuardCounts& counts_;
  const bool stored_;
  // The block of A.
  const int64_t stride_;
  Word* const words_;
  float* const scales_;
  Summary* const summaries_;
  Outliers* const outliers_;
  const float* balance_ = nullptr;  // null if it is all ones
  Lines a_{};
  Summary all_rows_;
  // The panel of B.
  Panel panel_{};
  OuterOperands<> fast_{}, exact_{};
  alignas(64) float b_scales_[kOuterCols * kMostBlocks];
  Summary cols_;
  bool all_pass_ = false;
  int64_t refused_rows_ = 0;
  Prefetcher ahead_;
  Stream stream_;
};

}  // namespace
}  // namespace fastgemm::cpu
