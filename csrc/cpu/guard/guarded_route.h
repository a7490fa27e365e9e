// What the int16 routes share: the outer-product kernel on block-scaled words, with the rows of A
// rounded as they are loaded. Rows that the guard refuses take the fp32 kernel.
//
// `Route` says where the words of B come from:
//   balance(panel)                      factors for the columns of A, or null
//   row_quantizer(balance)              a form of quantize_row
//   prepare(b, next, strips, hopeless)  fills in a GuardedPanel. `hopeless`: the guard refused most
//                                       rows on the last panel
//   ahead(b)                            what prefetches during the int16 kernel
//   Columns(b, col).at(k)               a vector of B in fp32
#pragma once

#include "cpu/guard/outliers.h"
#include "cpu/guard/quantize.h"
#include "cpu/nest/nest.h"

namespace fastgemm::cpu {
namespace {

struct GuardedPanel {
  Panel panel{};
  OuterOperands<> fast{}, exact{};  // `exact` is packed on demand while its `b` is null
  LineStats stats;
  Prefetcher ahead;
};

template <class Route, bool kVnni>
class GuardedRoute {
 public:
  static constexpr int kStripRows = kOuterRows, kRowUnit = 1;

  GuardedRoute(const Plan& plan, const Task& task)
      : counts_(*task.counts),
        stride_(padded_stride(plan.kc / 2)),
        words_(scratch<Word>(Slot::a, plan.mc * stride_)),
        scales_(scratch<float>(Slot::a_scales, plan.mc * kMostBlocks)),
        stats_(scratch<LineStats>(Slot::a_stats, plan.mc)),
        outliers_(scratch<Outliers>(Slot::a_outliers, plan.mc)) {}

  void load_a(const Panel& panel, const Lines& lines) {
    a_ = lines;
    all_rows_ = {};
    refused_rows_ = 0;
    const float* const balance = route().balance(panel);
    for (int64_t first = 0; first < lines.count; first += kLanes) {
      const int64_t count = std::min<int64_t>(kLanes, lines.count - first);
      const WordRows rows = rows_as_words<Fp32Words>(lines.slice(first, count), Slot::plain_a);
      for (int64_t i = 0; i < count; ++i) load_row(first + i, rows.from(i).data, balance);
    }
  }

  void load_b(const Panel& panel, const Panel& next, int64_t strips) {
    b_.panel = panel;
    b_.fast = {.words = ceil_div(panel.depth, 2), .chain = kScaleBlock / 2};
    route().prepare(b_, next, strips, refused_rows_ * 4 > a_.count * 3);
    all_pass_ = keeps_bound(all_rows_, b_.stats, panel.depth);
    refused_rows_ = 0;
  }

  void multiply(int64_t row, const SumTile& tile, bool accumulate) {
    if (all_pass_) return multiply_fast(row, tile, accumulate);
    const int64_t rows = tile.rows;
    bool passes[kStripRows];
    for (int64_t i = 0; i < rows; ++i) passes[i] = keeps_bound(stats_[row + i], b_.stats, a_.depth);
    for (int64_t first = 0, end = 0; first < rows; first = end) {
      while (end < rows && passes[end] == passes[first]) ++end;
      (this->*(passes[first] ? &GuardedRoute::multiply_fast : &GuardedRoute::multiply_exact))(
          row + first, tile.row_slice(first, end - first), accumulate);
    }
  }

 private:
  Route& route() { return static_cast<Route&>(*this); }

  void load_row(int64_t row, const float* source, const float* balance) {
    const auto quantize = [&](const float* from) {
      auto* values = reinterpret_cast<int16_t*>(words_ + row * stride_);
      return Route::row_quantizer(balance)(from, balance, a_.depth, values,
                                           scales_ + row * kMostBlocks);
    };
    LineStats stats = quantize(source);
    outliers_[row].count = 0;
    if (is_at_risk(stats, a_.depth)) {
      alignas(64) float rest[kMostBlocks * kScaleBlock];
      split_outliers(source, balance, a_.depth, outliers_[row], rest);
      if (outliers_[row].count) stats = quantize(rest);
    }
    all_rows_.merge(*new (stats_ + row) LineStats(stats));
  }

  void add_outliers(const Outliers& outliers, float* sums) const {
    for (int64_t col = 0; col < b_.panel.cols; col += kLanes) {
      const typename Route::Columns columns(b_, col);
      Vec total{};
      for (int i = 0; i < outliers.count; ++i)
        total = fma(splat(outliers.values[i]), columns.at(outliers.places[i]), total);
      store(sums + col, load(sums + col) + total);
    }
  }

  void multiply_fast(int64_t row, const SumTile& tile, bool accumulate) {
    b_.fast.a = {words_ + row * stride_, stride_};
    b_.fast.a_scales = scales_ + row * kMostBlocks;
    outer_strip<Int16Words<kVnni>>(b_.fast, tile, accumulate, route().ahead(b_));
    for (int64_t i = 0; i < tile.rows; ++i) {
      if (outliers_[row + i].count) add_outliers(outliers_[row + i], tile.at(i, 0));
    }
    counts_.fast += tile.rows * tile.cols * a_.depth;
  }

  void multiply_exact(int64_t row, const SumTile& tile, bool accumulate) {
    if (!b_.exact.b) b_.exact = packed_panel<Fp32Words>(b_.panel, kScaleBlock);
    b_.exact.a = rows_as_words<Fp32Words>(a_.slice(row, tile.rows), Slot::plain_a);
    outer_strip<Fp32Words>(b_.exact, tile, accumulate, b_.ahead);
    refused_rows_ += tile.rows;
    counts_.exact += tile.rows * tile.cols * a_.depth;
  }

  GuardCounts& counts_;
  // The block of A.
  const int64_t stride_;
  Word* const words_;
  float* const scales_;
  LineStats* const stats_;
  Outliers* const outliers_;
  Lines a_{};
  LineStats all_rows_;

  GuardedPanel b_;
  bool all_pass_ = false;
  int64_t refused_rows_ = 0;
};

}  // namespace
}  // namespace fastgemm::cpu
