// The loop nest that every route runs under, after BLIS: blocks of MC rows, NC columns and KC
// depth; panels of B within a block; strips of A within a panel.
//
// A route has:
//   kStripRows                   the most rows that multiply() is asked for
//   kRowUnit                     strips start at multiples of this
//   load_a(panel, lines)         prepares the block of A that meets this panel
//   load_b(panel, next, strips)  prepares a panel of B for `strips` calls of multiply()
//   multiply(row, tile, accumulate)
//                                sets or adds to the sums of the strip that starts at `row`
// or, in place of the last two:
//   store_panel(panel, rows)     writes that part of the output itself
// and, if multiply() can add the bias:
//   take_bias(finisher, cols)    is given the panel's Finisher in the last K block, and else null
#pragma once

#include "cpu/nest/epilogue.h"
#include "cpu/nest/panel.h"

namespace fastgemm::cpu {
namespace {

// Walks the panels of one problem in the order of the nest, so that the next one is always known.
class PanelWalk {
 public:
  PanelWalk(const Plan& plan, const Task& task, const Problem& problem, int64_t batch_index)
      : width_(plan.panel),
        unit_(std::min(plan.panel, plan.panel_unit)),
        nc_(plan.nc),
        kc_(plan.kc),
        depth_(task.depth),
        cols_(plan.col_parts == 1
                  ? Range{0, problem.n}
                  : split(problem.n, plan.col_parts, task.col_part, plan.col_unit)) {
    panel_.problem = &problem;
    panel_.batch_index = batch_index;
    start_block(cols_.begin);
    measure();
  }

  const Panel& panel() const { return panel_; }

  void advance() {
    panel_.col += panel_.cols;
    if (panel_.col >= panel_.block.end) {
      panel_.col = panel_.block.begin;
      panel_.k += kc_;
      if (panel_.k >= depth_.end) start_block(panel_.block.end);
    }
    measure();
  }

 private:
  void start_block(int64_t col) {
    panel_.block = {col, std::min(col + nc_, cols_.end)};
    panel_.col = col;
    panel_.k = depth_.begin;
  }
  void measure() {
    // A thread's columns may start within a unit. Panels then get back in step with those.
    const int64_t start = panel_.col & (unit_ - 1);
    panel_.cols = std::min(width_ - start, panel_.block.end - panel_.col);
    panel_.depth = std::min(kc_, depth_.end - panel_.k);
  }

  int64_t width_, unit_, nc_, kc_;
  Range depth_, cols_;
  Panel panel_;
};

// Strips are nearly equal, 32 = 6 + 6 + 5 + 5 + 5 + 5, since a short one runs slowly.
template <class Route>
struct Strips {
  explicit Strips(Range rows)
      : rows(rows),
        count(ceil_div(rows.size(), Route::kStripRows)),
        height(ceil_div(rows.size(), Route::kRowUnit) / count),
        taller(ceil_div(rows.size(), Route::kRowUnit) % count) {}

  int64_t rows_of(int64_t strip, int64_t row) const {
    return std::min((height + (strip < taller)) * Route::kRowUnit, rows.size() - row);
  }

  Range rows;
  int64_t count, height, taller;
};

template <class Route>
class Nest {
  static_assert(Route::kStripRows <= kMostStripRows);

 public:
  Nest(const Plan& plan, const Task& task)
      : plan_(plan),
        task_(task),
        route_(plan, task),
        keeps_sums_(task.depth.size() > plan.kc),
        sums_(scratch<float>(Slot::sums,
                             keeps_sums_ ? plan.mc * plan.nc : Route::kStripRows * plan.panel)) {}

  void run() {
    for (int64_t row = task_.rows.begin; row < task_.rows.end; row += plan_.mc) {
      const Strips<Route> strips({row, std::min(row + plan_.mc, task_.rows.end)});
      for (int64_t entry = task_.batch.begin; entry < task_.batch.end; ++entry)
        run_block(strips, entry);
    }
  }

 private:
  void run_block(const Strips<Route>& strips, int64_t batch_index) {
    int64_t loaded_k = -1;
    for (const Problem& problem : task_.problems) {
      for (PanelWalk walk(plan_, task_, problem, batch_index); walk.panel().cols > 0;) {
        const Panel panel = walk.panel();
        walk.advance();
        if (std::exchange(loaded_k, panel.k) != panel.k) {
          route_.load_a(panel, {problem.a.from(batch_index, strips.rows.begin, panel.k),
                                strips.rows.size(), panel.depth});
        }
        if constexpr (requires { &Route::store_panel; }) {
          route_.store_panel(panel, strips.rows);
        } else {
          route_.load_b(panel, walk.panel(), strips.count);
          run_panel(strips, panel);
        }
      }
    }
  }

  void run_panel(const Strips<Route>& strips, const Panel& panel) {
    const Problem& problem = *panel.problem;
    const bool is_last = panel.k + panel.depth == task_.depth.end;
    Finisher finisher(problem, panel.batch_index, strips.rows.begin, panel.col, plan_.bf16_pairs);
    SumTile tile{sums_, round_up(panel.cols, kLanes), 0, panel.cols};
    const bool in_output =
        !keeps_sums_ && output_can_hold_sums(problem, panel.cols, plan_.partial_stores);
    if (keeps_sums_) tile.sums += (panel.col - panel.block.begin) * strips.rows.size();
    if (in_output)
      tile = {static_cast<float*>(finisher.out().data), problem.out.row_stride, 0, panel.cols,
              false};
    if constexpr (requires { &Route::take_bias; })
      route_.take_bias(is_last ? &finisher : nullptr, panel.cols);
    const bool stores = is_last && !(in_output && finisher.only_copies());
    for (int64_t strip = 0, row = 0; strip < strips.count; ++strip, row += tile.rows) {
      tile.rows = strips.rows_of(strip, row);
      if (is_last && plan_.prefetch_output) finisher.prefetch(row, tile);
      route_.multiply(row, tile, panel.k > task_.depth.begin);
      if (stores) finisher.store(row, tile);
      if (keeps_sums_ || in_output) tile.sums += tile.rows * tile.stride;
    }
  }

  const Plan& plan_;
  const Task& task_;
  Route route_;
  // With one K block a tile is finished at once, so all tiles use the same sums.
  const bool keeps_sums_;
  float* const sums_;
};

template <class Route>
FASTGEMM_NOINLINE void run_nest(const Plan& plan, const Task& task) {
  Nest<Route>(plan, task).run();
}

}  // namespace
}  // namespace fastgemm::cpu
