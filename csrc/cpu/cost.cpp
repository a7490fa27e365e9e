#include "cpu/cost.h"

#include <algorithm>

namespace fastgemm::cpu {
namespace {

constexpr double kFma = 0.5;
constexpr double kCopy = 2;              // packing a vector
constexpr double kTranspose = 4;         // the same, through a transposition
constexpr double kQuantize = 10;         // rounding a vector to int16, with the guard's sums
constexpr double kBytesPerCycle = 14;    // from the shared cache to one core; from memory, half
constexpr int64_t kWarmBytes = 1 << 18;  // a larger operand is taken to be out of cache
constexpr double kCall = 60;             // what a register tile costs besides its arithmetic
constexpr double kRunStart = 12;         // starting on another row of B
constexpr double kSharedLine = 100;  // where two threads' parts of the output meet within a line
constexpr double kWakeEach = 100;    // beyond kWake, for each thread
// Those of the tile route are estimates for Sapphire Rapids, which docs/amx.md explains.
constexpr double kTileProduct = 16;
constexpr double kTileLatency = 52;  // between two products into the same tile
constexpr double kTileLoad = 24;     // from L2
constexpr double kTileSetup = 500;   // configuring and releasing
constexpr double kTileMargin = 1.25;

// Of the tile instructions alone: the multiplier, its latency or the loads set the pace.
double tile_cost(const TileFormat& a, const TileFormat& b, const Part& part) {
  const double a_tiles = ceil_div(part.m, kTileLines), b_tiles = ceil_div(part.n, kTileLines);
  const double strips = ceil_div(part.m, kTileBlock), panels = ceil_div(part.n, kTileBlock);
  const double passes = a.terms + b.terms - 1;
  const double loads = a_tiles * a.terms * panels + b_tiles * b.terms * strips;
  return ceil_div(part.k, a.depth) * kTileMargin *
         std::max({a_tiles * b_tiles * passes * kTileProduct,
                   strips * panels * passes * kTileLatency, loads * kTileLoad});
}

double part_cost(const Shape& shape, const Machine& machine, const Part& part, const Plan& plan) {
  const Geometry& tile = machine.kernels->geometry;
  const double lanes = tile.lanes, m = part.m, k = part.k;
  const double pair = plan.bf16_pairs ? 2 : 1;
  const double vectors = ceil_div(part.n, tile.lanes);
  const double row_blocks = ceil_div(part.m, plan.mc), col_blocks = ceil_div(part.n, plan.nc);
  const auto packing = [&](bool as_needed, bool crosswise) {
    return as_needed ? kCopy : crosswise ? kTranspose : 1.5 * lanes;
  };
  const double a_vectors = m * ceil_div(part.k, tile.lanes) / pair * col_blocks;
  const double b_vectors = vectors * k / pair * row_blocks;
  const double a_packing = a_vectors * packing(shape.a.along_rows, shape.a.along_cols);
  // Across contiguous rows of B a panel is a short run of each, which prefetching hides badly.
  const bool stored_panels = shape.panels == Panels::of_columns;
  const double short_runs =
      shape.b.along_rows && !stored_panels ? k * ceil_div(part.n, plan.panel) * row_blocks : 0;
  const double decoding = kCopy + (shape.has_int16_words() ? 0 : kTranspose);
  const double b_packing =
      shape.int16_weight
          ? b_vectors * decoding
          : b_vectors * packing(shape.b.along_rows, shape.b.along_cols) + short_runs * kRunStart;
  const bool a_in_place = shape.a.along_rows && (shape.a.dtype == Dtype::f32 || plan.bf16_pairs);
  // A tile with few accumulators waits for the latency of each: at least 4 cycles a step.
  const double strips = ceil_div(part.m, tile.outer_rows),
               panels = ceil_div(part.n, tile.outer_cols);
  const double outer =
      k / pair * std::max(m * vectors * kFma, strips * panels * 4) + strips * panels * kCall;

  // Work that runs beside the prefetch of B, and work that cannot.
  double overlapped = 0, serial = 0;
  switch (plan.route) {
    case Route::dot: {
      const double steps = ceil_div(part.k, tile.lanes * pair) + 3.5 * ceil_div(part.k, plan.kc);
      overlapped = std::max(m, 2.0) * round_up(part.n, kDotCols) * steps * kFma * 1.1;
      serial = a_in_place && !plan.pack_a ? 0 : a_packing;
      break;
    }
    case Route::outer:
      if (stored_panels) {
        const double widening = machine.widening * vectors * k;
        overlapped = outer + (plan.pack_b ? 0 : widening * strips);
        serial =
            (plan.pack_b ? b_packing + widening * row_blocks : 0) + (a_in_place ? 0 : a_packing);
        break;
      }
      overlapped = outer * (plan.lane_order ? 1 + 2 * lanes / std::min<double>(k, plan.kc) : 1);
      serial = b_packing + (plan.lane_order ? a_vectors * kTranspose : a_in_place ? 0 : a_packing);
      break;
    case Route::sweep: {
      // Each sweep of a strip starts by broadcasting its factors, and stores every sum again.
      const double sweeps = part.k / 4 + part.k % 4 + ceil_div(part.k, kShortChain);
      overlapped = sweeps * (4 * vectors * std::max(m, 2.0) * kFma * 1.15 +
                             ceil_div(part.m, tile.dot_rows) * col_blocks * kCall);
      serial = (a_in_place ? 0 : a_packing) + k * col_blocks * kRunStart +
               m * vectors * ceil_div(part.k, kShortChain) * kCopy;
      break;
    }
    case Route::direct:
      overlapped = (outer - strips * panels * kCall * 0.6) * 1.15;
      break;
    case Route::shallow:
      overlapped = k / pair *
                       std::max(m * vectors * kFma,
                                (part.m / tile.outer_rows + ceil_div(part.m % tile.outer_rows, 2)) *
                                    panels * 4.0) +
                   strips * panels * kCall / 4;
      serial = b_packing + (a_in_place ? 0 : a_packing) +
               (stored_panels ? machine.widening * b_vectors : 0);
      break;
    case Route::int16:
      overlapped = outer / machine.int16_speedup * 1.03;
      serial = a_packing + a_vectors * kQuantize + m * ceil_div(part.k, plan.kc) * 2 * kCall;
      if (!shape.has_int16_words())
        serial +=
            b_packing + (1.3 * b_vectors + a_vectors) * kQuantize + part.n * row_blocks * kCall;
      break;
    case Route::tile: {
      const TileFormat a = tile_format(shape.a.dtype, plan.tf32),
                       b = tile_format(shape.b.dtype, plan.tf32);
      // For each 16 elements: a copy that measures them, after one that makes them contiguous.
      const auto encoding = [&](const TileFormat& format, bool contiguous, bool crosswise) {
        const double vectors_made = lanes * format.terms / format.depth;
        return vectors_made * (2 * kCopy + (contiguous ? 0 : packing(false, crosswise)));
      };
      overlapped =
          tile_cost(a, b, part) + b_vectors * encoding(b, shape.b.along_cols, shape.b.along_rows) +
          round_up(part.m, kTileLines) * vectors * ceil_div(part.k, plan.kc) * (kTranspose + kCopy);
      serial = kTileSetup + a_vectors * (encoding(a, shape.a.along_rows, shape.a.along_cols) +
                                         kTranspose * lanes * a.terms / a.depth);
      break;
    }
  }
  const int64_t b_size = shape.int16_weight ? 2 : size_of(shape.b.dtype);
  const double b_bytes = k * part.n * b_size;
  const bool b_is_cold = shape.k * shape.n * b_size > kWarmBytes;
  const double a_bytes = k * m * size_of(shape.a.dtype);
  const bool a_is_cold = shape.k * shape.m * size_of(shape.a.dtype) > kWarmBytes;
  const double shared_lines =
      shape.out.along_rows ? (plan.col_parts > 1) * m : (plan.row_parts > 1) * part.n;
  const double store = m * vectors * (shape.out.along_rows ? 2 : 1.5 * lanes + 10) +
                       shared_lines * kSharedLine / (shape.n % 16 ? 1 : 4);
  const double memory = b_bytes * (row_blocks + b_is_cold) / kBytesPerCycle;
  // Memory and arithmetic never overlap perfectly.
  return std::max(overlapped, memory) + 0.2 * std::min(overlapped, memory) + serial + store +
         a_bytes * (col_blocks + a_is_cold) / kBytesPerCycle;
}

}  // namespace

double estimate_cycles(const Shape& shape, const Machine& machine, const Plan& plan) {
  const int64_t tasks = shape.batch * plan.row_parts * plan.col_parts * plan.depth_parts;
  double cycles =
      ceil_div(tasks, plan.workers) * part_cost(shape, machine, largest_part(shape, plan), plan);
  if (plan.workers > 1) cycles += kWake + kWakeEach * plan.workers;
  if (plan.depth_parts > 1)
    cycles += 500 + plan.depth_parts * shape.m * shape.n * 4 / kBytesPerCycle * 2;
  return cycles;
}

}  // namespace fastgemm::cpu
