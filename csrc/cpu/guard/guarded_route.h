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
#include "cpu/guard/verdict.h"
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
        stats_(scratch<LaneStats>(Slot::a_stats, ceil_div(plan.mc, kLanes))),
        outliers_(scratch<Outliers>(Slot::a_outliers, plan.mc)) {}

  void load_a(const Panel& panel, const Lines& lines) {
    a_ = lines;
    exact_a_ = {};
    refused_count_ = 0;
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
    route().prepare(b_, next, strips, refused_count_ * 4 > a_.count * 3);
    const LaneStats cols(b_.stats);
    refused_count_ = next_refused_ = 0;
    for (int64_t first = 0; first < a_.count; first += kLanes) {
      const Ints passes = keeps_bound(stats_[first / kLanes], cols, panel.depth);
      if (max_all(passes ? Vec{} : splat(1))[0] == 0) continue;
      for (int64_t row = first; row < std::min(first + kLanes, a_.count); ++row) {
        refused_[refused_count_] = row;
        refused_count_ += !passes[row - first];
      }
    }
    if (refused_count_ == 0) return;
    if (!b_.exact.b) b_.exact = packed_panel<Fp32Words>(panel, kScaleBlock);
    if (!exact_a_.data) exact_a_ = rows_as_words<Fp32Words>(a_, Slot::plain_a);
    if (!all_exact()) multiply_refused();
  }

  // A refused row goes through the int16 kernel with its strip, and is then put right.
  void multiply(int64_t row, const SumTile& tile, bool accumulate) {
    if (refused_count_ == 0) return multiply_fast(row, tile, accumulate);
    if (all_exact()) return multiply_exact(exact_a_.from(row), tile, accumulate);
    const int64_t first = next_refused_;
    while (next_refused_ < refused_count_ && refused_[next_refused_] < row + tile.rows)
      ++next_refused_;
    const auto each_vector = [&](auto visit) __attribute__((always_inline)) {
      for (int64_t i = first; i < next_refused_; ++i) {
        for (int64_t col = 0; col < tile.cols; col += kLanes)
          visit(refused_sums_ + i * kOuterCols + col, tile.at(refused_[i] - row, col));
      }
    };
    if (accumulate)
      each_vector([](float* exact, float* sums) { store(exact, load(exact) + load(sums)); });
    multiply_fast(row, tile, accumulate);
    each_vector([](float* exact, float* sums) { store(sums, load(exact)); });
    counts_.fast -= (next_refused_ - first) * tile.cols * a_.depth;
  }

 private:
  bool all_exact() const { return 2 * refused_count_ > a_.count; }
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
    if (row % kLanes == 0) new (stats_ + row / kLanes) LaneStats(stats);
    stats_[row / kLanes].set(row % kLanes, stats);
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

  void multiply_exact(WordRows a, const SumTile& tile, bool accumulate) {
    b_.exact.a = a;
    outer_strip<Fp32Words>(b_.exact, tile, accumulate, b_.ahead);
    counts_.exact += tile.rows * tile.cols * a_.depth;
  }

  // In whole strips: a row by itself would take as long as four.
  void multiply_refused() {
    const int64_t stride = padded_stride(a_.depth);
    Word* const rows = scratch<Word>(Slot::refused_a, kStripRows * stride);
    refused_sums_ = scratch<float>(Slot::refused_sums, refused_count_ * kOuterCols);
    for (int64_t first = 0; first < refused_count_; first += kStripRows) {
      const int64_t count = std::min<int64_t>(kStripRows, refused_count_ - first);
      for (int64_t i = 0; i < count; ++i)
        std::copy_n(exact_a_.from(refused_[first + i]).data, a_.depth, rows + i * stride);
      multiply_exact({rows, stride},
                     {refused_sums_ + first * kOuterCols, kOuterCols, count, b_.panel.cols}, false);
    }
  }

  GuardCounts& counts_;
  // The block of A.
  const int64_t stride_;
  Word* const words_;
  float* const scales_;
  LaneStats* const stats_;
  Outliers* const outliers_;
  Lines a_{};
  WordRows exact_a_{};  // packed on demand

  GuardedPanel b_;
  // The rows that the guard refuses on that panel, in order.
  int64_t refused_[Limits{}.rows], refused_count_ = 0, next_refused_ = 0;
  float* refused_sums_ = nullptr;
};

}  // namespace
}  // namespace fastgemm::cpu
