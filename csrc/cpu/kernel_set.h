// What one instruction set offers to the planner and the driver.
#pragma once

#include <cstdint>
#include <span>

#include "core/problem.h"
#include "formats/format.h"

namespace fastgemm::cpu {

struct Plan;

// Multiply-adds that ran on int16 or on AMX, and that their guards sent to the fp32 kernel.
struct GuardCounts {
  int64_t fast = 0, exact = 0;
};

// One thread's share: the same rows of one or more problems that have the same `a`.
struct Task {
  std::span<const Problem> problems;
  Range batch, rows, depth;
  int64_t col_part;  // which of plan.col_parts, in each problem
  GuardCounts* counts;
};

// The sizes of the register tiles.
struct Geometry {
  int lanes;       // fp32 values in a vector
  int dot_rows;    // MR of the dot kernel, and of the sweep kernel
  int outer_rows;  // MR of the outer-product kernel
  int outer_cols;  // its NR
};

// Sums of squares: of a weight's values, and of the errors that rounding them makes.
template <class T>
struct Squares {
  T values, errors;
};

struct KernelSet {
  Geometry geometry;
  std::span<const Format> formats;
  void (*run)(const Plan&, const Task&);
  // Applies the epilogue to one row of finished sums, which must be padded to whole vectors.
  void (*store_row)(const Problem&, int64_t batch_index, int64_t row, float* sums);
  // See attention/softmax.h.
  void (*softmax_row)(float* scores, int64_t visible, int64_t count);
  // See simd/squares.h.
  Squares<double> (*add_squares)(const Matrix& given, const Matrix& kept, int64_t count,
                                 const Squares<double*>& columns);
  // See nest/decode.h.
  void (*decode_rows)(const Weight&, std::span<const int64_t> rows, const Matrix& out);

  const Format& format(FormatId id) const { return formats[static_cast<int>(id)]; }
};

extern const KernelSet kPortableKernels;
#if defined(__x86_64__)
extern const KernelSet kAvx2Kernels, kAvx512Kernels;
#endif

}  // namespace fastgemm::cpu
