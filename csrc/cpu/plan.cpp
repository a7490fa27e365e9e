#include "cpu/plan.h"

#include <algorithm>
#include <limits>
#include <sstream>

#include "cpu/blocking.h"
#include "cpu/cost.h"
#include "cpu/int16_weight.h"

namespace fastgemm::cpu {
namespace {

// With fewer rows or columns, most of a tile is padding and memory sets the pace anyway.
constexpr int64_t kFewestTileLines = 8;

// Up to this depth, the dot kernel's order would spend too much of its time on adding lanes.
constexpr int64_t kDeepestChains = 120;
// Past this depth, fp32 rounding could use up its share of the "high" bound.
constexpr int64_t kDeepestInt16 = 1 << 18;
constexpr int64_t kMostPartialSums = 1 << 20;

Layout layout_of(const Matrix& matrix, int64_t rows, int64_t cols) {
  return {matrix.dtype, matrix.col_stride == 1 || cols == 1, matrix.row_stride == 1 || rows == 1};
}

Layout flipped(const Layout& layout) {
  return {layout.dtype, layout.along_cols, layout.along_rows};
}

bool is_all_bf16(const Shape& shape) {
  return shape.a.dtype == Dtype::bf16 && shape.b.dtype == Dtype::bf16;
}

bool suits_int16(const Shape& shape) {
  return shape.k >= kScaleBlock / 2 && shape.k <= kDeepestInt16;
}

// It prefetches nothing, so it is for operands that it crosses in few or short strides.
bool fits_direct(const Shape& shape) {
  return shape.a.dtype == Dtype::f32 && shape.b.dtype == Dtype::f32 && shape.b.along_rows &&
         shape.n <= kDirectPanel && (shape.a.along_rows || shape.m <= 128 || shape.k <= 32);
}

bool fits_shallow(const Shape& shape) {
  return shape.k <= kShortChain && shape.only_bias && shape.out.along_rows;
}

bool fits_dot(const Shape& shape) { return shape.b.along_cols && shape.k > 8; }

// Whether a row-invariant product sums in the dot kernel's order. Only the weight decides that.
bool takes_lane_order(const Shape& shape) {
  return fits_dot(shape) && shape.k > std::min(kDeepestChains, 8 * shape.n);
}

class Search {
 public:
  explicit Search(const Machine& machine) : machine_(machine) {}

  const Plan& best() const { return best_; }

  void try_routes(const Shape& given, bool transposed) {
    const Shape shape = transposed ? given.transposed() : given;
    Plan plan;
    plan.transposed = transposed;
    plan.vnni = machine_.vnni;
    const auto attempt = [&](Route route) {
      plan.route = route;
      try_grids(shape, plan);
      // The same sums, so it may stand in wherever B would be packed and summed in chains.
      if (route != Route::outer || !plan.pack_b || plan.lane_order || !fits_shallow(shape)) return;
      plan.route = Route::shallow;
      try_grids(shape, plan);
    };
    if (shape.int16_weight) {
      if (shape.has_int16_words() ? shape.k >= kScaleBlock / 4 : suits_int16(shape))
        attempt(Route::int16);
      return attempt(Route::outer);
    }

    if (shape.panels == Panels::of_columns) {
      for (const bool pack_b : {false, true}) {  // both give the same bits
        plan.pack_b = pack_b;
        attempt(Route::outer);
      }
      if (!shape.row_invariant) try_narrow_routes(shape, plan);
      return;
    }
    const bool dot_fits = fits_dot(shape);
    if (shape.row_invariant) {
      // The kernels of each order give the same bits, either way round.
      const bool lane_order = takes_lane_order(given);
      plan.lane_order = lane_order;
      plan.chain = lane_order ? 0 : kShortChain;
      if (lane_order && !dot_fits) return;
      attempt(Route::outer);
      if (lane_order) return attempt(Route::dot);
    }
    if (shape.b.along_rows) attempt(Route::sweep);
    if (fits_direct(shape)) attempt(Route::direct);
    if (shape.row_invariant) return;
    try_narrow_routes(shape, plan);
    plan.bf16_pairs = machine_.bf16_dot && is_all_bf16(shape);
    attempt(Route::outer);
    if (dot_fits) attempt(Route::dot);
  }

 private:
  // Those that multiply in fewer bits than fp32 has, where the precision or the types allow it.
  void try_narrow_routes(const Shape& shape, Plan plan) {
    const bool high = shape.precision == Precision::high;
    plan.route = Route::int16;
    if (high && suits_int16(shape)) try_grids(shape, plan);
    plan.route = Route::tile;
    plan.tf32 = machine_.tiles == Tiles::tf32 && !is_all_bf16(shape);
    if (machine_.tiles != Tiles::none && (high || is_all_bf16(shape)) &&
        std::min(shape.m, shape.n) >= kFewestTileLines && shape.panels != Panels::of_rows)
      try_grids(shape, plan);
  }

  void try_grids(const Shape& shape, Plan plan) {
    const Geometry& tile = machine_.kernels->geometry;
    // Two threads never share a cache line of a stored panel.
    plan.col_unit = shape.panels == Panels::of_columns ? kStoredPanel / 2
                    : plan.route == Route::dot         ? kDotCols
                    : plan.route == Route::int16       ? kGroup
                    : plan.route == Route::tile        ? kTileBlock
                                                       : tile.lanes;
    if (try_grid(shape, plan, 1) < kWake) return;
    const int64_t col_units = ceil_div(shape.n, plan.col_unit),
                  depth_units = ceil_div(shape.k, kDepthUnit);
    const bool may_split_depth =
        shape.single && shape.batch == 1 && !shape.row_invariant && !shape.has_int16_words();
    // Fewer threads win when waking them all costs more than it saves.
    for (int64_t threads = shape.threads; threads > 1; threads /= 2) {
      if (shape.batch > 1) try_grid(shape, plan, threads);
      Plan cut = plan;
      for (cut.depth_parts = 1; cut.depth_parts <= std::min(threads, depth_units);
           cut.depth_parts = next_count(cut.depth_parts, threads)) {
        if (cut.depth_parts > 1 &&
            (!may_split_depth || cut.depth_parts * shape.m * shape.n > kMostPartialSums))
          break;
        // With a batch, each entry may be cut among all the threads or among its own share of them.
        for (const int64_t sharers :
             {threads / cut.depth_parts, shape.batch > 1 ? threads / shape.batch : 0}) {
          for (int64_t rows = 1; rows <= sharers; rows = next_count(rows, sharers)) {
            cut.row_parts = std::min(rows, shape.m);
            cut.col_parts = std::min(sharers / cut.row_parts, col_units);
            try_grid(shape, cut, threads);
            if (rows >= shape.m) break;
          }
        }
      }
    }
  }

  // Counts between this one and the next leave the same total / count for the other dimensions.
  static int64_t next_count(int64_t count, int64_t total) {
    return count < total ? total / (total / (count + 1)) : total + 1;
  }

  double try_grid(const Shape& shape, Plan plan, int64_t threads) {
    const int64_t tasks = shape.batch * plan.row_parts * plan.col_parts * plan.depth_parts;
    plan.workers = std::min(threads, tasks);
    choose_blocking(shape, machine_.kernels->geometry, plan);
    const double cost = estimate_cycles(shape, machine_, plan);
    if (cost < best_cost_) {
      best_cost_ = cost;
      best_ = plan;
    }
    return cost;
  }

  const Machine& machine_;
  Plan best_;
  double best_cost_ = std::numeric_limits<double>::infinity();
};

}  // namespace

Shape::Shape(const Problem& problem, int threads)
    : batch(problem.batch),
      m(problem.m),
      n(problem.n),
      k(problem.k),
      a(layout_of(problem.a, m, k)),
      b(layout_of(problem.b, k, n)),
      out(layout_of(problem.out, m, n)),
      precision(problem.precision),
      row_invariant(problem.row_invariant),
      int16_weight(problem.int16_weight),
      panels(problem.panels),
      bare(problem.epilogue.is_bare()),
      only_bias(problem.epilogue.adds_only_a_bias()),
      single(true),
      threads(threads) {}

Shape Shape::transposed() const {
  Shape swapped = *this;
  std::swap(swapped.m, swapped.n);
  swapped.a = flipped(b);
  swapped.b = flipped(a);
  swapped.out = flipped(out);
  swapped.only_bias = bare;
  return swapped;
}

Part largest_part(const Shape& shape, const Plan& plan) {
  const auto largest = [](int64_t size, int64_t parts, int64_t unit) {
    return std::min(size, ceil_div(ceil_div(size, unit), parts) * unit);
  };
  return {largest(shape.m, plan.row_parts, 1), largest(shape.n, plan.col_parts, plan.col_unit),
          largest(shape.k, plan.depth_parts, kDepthUnit)};
}

Plan make_plan(const Shape& shape, const Machine& machine) {
  Search search(machine);
  search.try_routes(shape, false);
  if (shape.single && !shape.int16_weight && shape.panels == Panels::none)
    search.try_routes(shape, true);
  return search.best();
}

std::string describe(const Plan& plan) {
  constexpr const char* kRouteNames[] = {"dot",     "outer", "sweep", "direct",
                                         "shallow", "int16", "tile"};
  std::ostringstream text;
  text << kRouteNames[static_cast<int>(plan.route)] << (plan.bf16_pairs ? " bf16" : "")
       << (plan.tf32 ? " tf32" : "")
       << (plan.route == Route::outer && plan.lane_order ? " lane-order" : "")
       << (plan.pack_b ? "" : " in-place") << (plan.transposed ? " transposed" : "")
       << " mc=" << plan.mc << " nc=" << plan.nc << " kc=" << plan.kc << " grid=" << plan.row_parts
       << "x" << plan.col_parts << "x" << plan.depth_parts << " unit=" << plan.col_unit
       << " threads=" << plan.workers;
  return text.str();
}

}  // namespace fastgemm::cpu
