// All that a plan depends on, besides the machine.
#pragma once

#include <algorithm>

#include "core/problem.h"

namespace fastgemm::cpu {

// A matrix's type, and which dimension has consecutive elements. A single line may have both.
struct Access {
  Dtype dtype;
  bool along_rows, along_cols;  // col_stride is 1; row_stride is 1

  Access() = default;
  Access(const Matrix& matrix, int64_t rows, int64_t cols)
      : dtype(matrix.dtype),
        along_rows(matrix.col_stride == 1 || cols == 1),
        along_cols(matrix.row_stride == 1 || rows == 1) {}
  bool operator==(const Access&) const = default;
};

// The order in which a row's sums must be taken. Only the weight decides it, so kernels that keep
// it give a row the same bits in any batch.
enum class Order {
  any,
  lanes,         // each vector lane apart, then the lanes by a fixed tree
  short_chains,  // kShortChain elements at a time from zero
  long_chains,   // kLongChain elements at a time from zero
  integers,      // exact sums of bytes, a chunk at a time
};
constexpr int64_t kShortChain = 64, kLongChain = 256;

// Each kind does all that those before it do. A bias adds the same row to each row.
enum class EpilogueKind { bare, bias, general };

// What products must have in common to share one prepared A.
struct Operands {
  int64_t batch, m, k;
  Access a, b, out;
  Precision precision;
  Order order;
  FormatId format;
  Pieces pieces;
  bool decodes_b, backward;
  bool cropped;  // the product reads only some of a stored weight's inputs
  bool operator==(const Operands&) const = default;
};

constexpr int kAnyRoute = -1;

struct Shape : Operands {
  int64_t n;
  EpilogueKind epilogue;
  bool single = true;  // false for several products that share A, whose n are added up here
  int threads;
  int route;  // taken wherever it applies

  Shape() = default;
  Shape(const Problem& problem, int threads, int route = kAnyRoute)
      : Operands{problem.batch,
                 problem.m,
                 problem.k,
                 {problem.a, problem.m, problem.k},
                 {problem.b, problem.k, problem.n},
                 {problem.out, problem.m, problem.n},
                 problem.precision,
                 Order::any,
                 problem.weight.format,
                 problem.pieces,
                 problem.decodes_b(),
                 problem.backward,
                 problem.decodes_b() && !problem.backward && problem.k != problem.weight.k},
        n(problem.n),
        epilogue(problem.epilogue.is_bare()            ? EpilogueKind::bare
                 : problem.epilogue.adds_only_a_bias() ? EpilogueKind::bias
                                                       : EpilogueKind::general),
        threads(threads),
        route(route) {
    if (problem.row_invariant) order = invariant_order();
    if (precision == Precision::int8 && decodes_b) order = Order::integers;
  }
  bool operator==(const Shape&) const = default;

  bool is_all_bf16() const { return a.dtype == Dtype::bf16 && b.dtype == Dtype::bf16; }
  // Whether dot products along K can read B where it lies.
  bool has_long_columns() const { return !decodes_b && b.along_cols && k > 8; }

  // The chain that the order asks for, or 0.
  int64_t fixed_chain() const {
    return order == Order::short_chains  ? kShortChain
           : order == Order::long_chains ? kLongChain
                                         : 0;
  }

  void join(const Shape& other) {
    single = false;
    n += other.n;
    epilogue = std::max(epilogue, other.epilogue);
  }

  Shape transposed() const {
    Shape swapped = *this;
    std::swap(swapped.m, swapped.n);
    std::swap(swapped.a, swapped.b);
    for (Access* access : {&swapped.a, &swapped.b, &swapped.out})
      std::swap(access->along_rows, access->along_cols);
    if (epilogue == EpilogueKind::bias) swapped.epilogue = EpilogueKind::general;
    return swapped;
  }

 private:
  Order invariant_order() const {
    if (format != FormatId::dense) return Order::long_chains;
    // Up to this depth, the lane order would spend too much of its time on adding lanes.
    const bool deep = k > std::min<int64_t>(120, 8 * n);
    return has_long_columns() && deep ? Order::lanes : Order::short_chains;
  }
};

}  // namespace fastgemm::cpu
