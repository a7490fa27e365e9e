// The terms that estimates are made of, in cycles of a core that does two vector multiply-adds a
// cycle. Only ratios between plans matter.
#pragma once

#include "cpu/planner/rule.h"

namespace fastgemm::cpu {

constexpr double kFma = 0.5;
constexpr double kCopy = 2;       // packing a vector
constexpr double kTranspose = 4;  // the same, through a transposition
constexpr double kCall = 60;      // what a register tile costs besides its arithmetic
constexpr double kRunStart = 12;  // starting on another row of B
constexpr double kWake = 8000;    // starting and joining threads

// Of one task, under a plan that has its blocking.
struct Costs : Job {
  const Plan& plan;
  const double lanes = tile().lanes;
  const double words = static_cast<double>(k) / plan.word_depth();
  const double vectors = ceil_div(n, tile().lanes);  // across a row of B
  const double strips = ceil_div(m, tile().outer_rows), panels = ceil_div(n, tile().outer_cols);
  const double row_blocks = ceil_div(m, plan.mc), col_blocks = ceil_div(n, plan.nc),
               depth_blocks = ceil_div(k, plan.kc);
  // What is packed, counting each time.
  const double a_vectors = col_blocks * m * ceil_div(k, tile().lanes) / plan.word_depth();
  const double b_vectors = vectors * words * row_blocks;

  // A vector whose elements lie as needed, crosswise, or neither.
  double packing(bool as_needed, bool crosswise) const {
    return as_needed ? kCopy : crosswise ? kTranspose : 1.5 * lanes;
  }
  double a_packing() const { return a_vectors * packing(shape.a.along_rows, shape.a.along_cols); }
  double a_packing_if_needed() const {
    return shape.a.along_rows && (shape.a.dtype == Dtype::f32 || plan.bf16_pairs) ? 0 : a_packing();
  }
  double b_packing() const {
    if (shape.decodes_b) return b_vectors * (format().decode_cycles + shape.backward * kTranspose);
    // Across contiguous rows of B a panel is a short run of each, which prefetching hides badly.
    const bool has_short_runs = shape.b.along_rows && shape.pieces != Pieces::of_columns;
    return b_vectors * packing(shape.b.along_rows, shape.b.along_cols) +
           has_short_runs * row_blocks * k * ceil_div(n, plan.panel) * kRunStart;
  }
  // What the packing of fp16 panels costs beyond a copy.
  double b_widening() const {
    return shape.pieces == Pieces::of_columns ? machine.widening * b_vectors : 0;
  }
  // A tile with few accumulators waits for the latency of each: at least 4 cycles a step.
  double outer_products() const {
    return words * std::max(m * vectors * kFma, strips * panels * 4) + strips * panels * kCall;
  }

  // Of the whole product, given the route's own work in one task.
  double total(const Work& work) const {
    constexpr double kBytesPerCycle = 14;    // from the shared cache to one core; from memory, half
    constexpr int64_t kWarmBytes = 1 << 18;  // a larger operand is taken to be out of cache
    constexpr double kSharedLine = 100;      // two threads' parts of the output meet within a line
    constexpr double kWakeEach = 100;        // beyond kWake, for each thread
    const double a_size = size_of(shape.a.dtype),
                 b_size = shape.decodes_b ? format().bytes : size_of(shape.b.dtype);
    const bool a_is_cold = a_size * shape.k * shape.m > kWarmBytes,
               b_is_cold = b_size * shape.k * shape.n > kWarmBytes;
    const double shared_lines =
        shape.out.along_rows ? (plan.col_parts > 1) * m : (plan.row_parts > 1) * n;
    const double store = m * vectors * (shape.out.along_rows ? 2 : 1.5 * lanes + 10) +
                         shared_lines * kSharedLine / (shape.n % 16 ? 1 : 4);
    const double memory = b_size * k * n * (row_blocks + b_is_cold) / kBytesPerCycle;
    // Memory and arithmetic never overlap perfectly.
    const double task = std::max(work.overlapped, memory) +
                        0.2 * std::min(work.overlapped, memory) + work.serial + store +
                        a_size * k * m * (col_blocks + a_is_cold) / kBytesPerCycle;

    const int64_t tasks = shape.batch * plan.row_parts * plan.col_parts * plan.depth_parts;
    double cycles = ceil_div(tasks, plan.workers) * task;
    if (plan.workers > 1) cycles += kWake + kWakeEach * plan.workers;
    if (plan.depth_parts > 1)
      cycles += 500 + plan.depth_parts * shape.m * shape.n * 4 / kBytesPerCycle * 2;
    return cycles;
  }
};

}  // namespace fastgemm::cpu
