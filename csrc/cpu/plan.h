// Planning: a pure function from shape, types and threads to kernel, blocking and thread grid.
#pragma once

#include <cstdint>
#include <string>

#include "core/problem.h"
#include "cpu/machine.h"

namespace fastgemm::cpu {

// Which dimension of a matrix has consecutive elements. A single row or column may have both.
struct Layout {
  Dtype dtype;
  bool along_rows, along_cols;  // col_stride is 1; row_stride is 1
  bool operator==(const Layout&) const = default;
};

// All that a plan depends on, besides the machine.
struct Shape {
  int64_t batch, m, n, k;
  Layout a, b, out;
  Precision precision;
  bool row_invariant, int16_weight;
  Panels panels;
  // Whether the epilogue does nothing, or only adds the same row to each row.
  bool bare, only_bias;
  bool single;  // false for several products that share `a`, whose n are added up here
  int threads;

  Shape() = default;
  Shape(const Problem& problem, int threads);
  Shape transposed() const;
  // Whether the int16 kernel can read B as it is stored, which it cannot in the backward pass.
  bool has_int16_words() const { return int16_weight && panels == Panels::none; }
  bool operator==(const Shape&) const = default;
};

enum class Route {
  dot,      // dot products along K; reads a row-major weight where it lies
  outer,    // outer products on packed panels of B
  sweep,    // multiples of a few rows of B at a time, read where they lie
  direct,   // outer products on small fp32 operands, both read where they lie
  shallow,  // outer products for a short K, from the registers straight to the output
  int16,    // outer products on block-scaled int16, under the guard
  tile,     // AMX tile products
};

struct Plan {
  Route route = Route::outer;
  bool transposed = false;  // run Problem::transposed()
  bool bf16_pairs = false;  // multiply with vdpbf16ps
  bool vnni = false;
  bool tf32 = false;        // tile: multiply with TMMULTF32PS
  bool lane_order = false;  // outer: sum in the dot kernel's order
  bool pack_a = false;      // dot: copy A even where it could be read in place
  bool pack_b = true;       // outer: false reads B where it lies
  bool prefetch_output = false;
  int64_t chain = 0;  // words summed from zero at a time
  int64_t mc = 0, nc = 0, kc = 0;
  int64_t panel = 0;  // columns of B that are prepared at a time
  int64_t row_parts = 1, col_parts = 1, depth_parts = 1;
  int64_t col_unit = 1;  // column parts start at multiples of this
  int64_t workers = 1;
};

constexpr int64_t kDepthUnit = 256;  // depth parts start at multiples of this

struct Part {
  int64_t m, n, k;
};

// The largest share that the plan's grid gives one task.
Part largest_part(const Shape& shape, const Plan& plan);

// All of m, n and k must be positive.
Plan make_plan(const Shape& shape, const Machine& machine);
std::string describe(const Plan& plan);

}  // namespace fastgemm::cpu
