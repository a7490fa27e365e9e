// Planning: a pure function from shape, types and threads to kernel, blocking and thread grid.
#pragma once

#include <string>
#include <vector>

#include "cpu/machine.h"
#include "cpu/planner/shape.h"

namespace fastgemm::cpu {

struct Plan {
  int route = 0;            // in routes/list.h
  bool transposed = false;  // run Problem::transposed()
  bool bf16_pairs = false;  // multiply with vdpbf16ps
  bool vnni = false;
  bool tf32 = false;            // amx: multiply with TMMULTF32PS
  bool lane_order = false;      // outer and sweep: sum in the dot kernel's order
  bool b_in_place = false;      // outer: read the rows of B where they lie
  bool pack_a = false;          // dot: copy A even where it could be read in place
  bool nibbles = false;         // the routes on bytes: the weight is int4
  bool partial_stores = false;  // the kernel can store part of a vector of sums
  bool splits_depth = true;     // threads may share out K
  bool prefetch_output = false;
  int64_t chain = 0;  // words summed from zero at a time
  int64_t mc = 0, nc = 0, kc = 0;
  int64_t panel = 0;       // columns of B that are prepared at a time
  int64_t panel_unit = 1;  // no panel crosses a multiple of this power of two, unless it is wider
  int64_t row_parts = 1, col_parts = 1, depth_parts = 1;
  int64_t col_unit = 1;  // column parts start at multiples of this
  int64_t workers = 1;

  int64_t word_depth() const { return bf16_pairs ? 2 : 1; }
};

constexpr int64_t kDepthUnit = 256;  // depth parts start at multiples of this

// All of m, n and k must be positive.
Plan make_plan(const Shape& shape, const Machine& machine);
std::string describe(const Plan& plan);

std::vector<std::string> route_names();
// Throws std::invalid_argument for an unknown name.
int find_route(std::string_view name);

}  // namespace fastgemm::cpu
