// What one instruction set offers to the planner and the driver.
#pragma once

#include <cstdint>
#include <limits>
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

// A block of attention scores, in rows that are padded to whole vectors.
struct Scores {
  float* values;
  int64_t stride, rows, count;
  float scale;
  Matrix mask;  // as in Attention
  bool boolean;
  int64_t first_row_sees = 0;  // keys; each later row sees one more
};

// Of one row of scores so far: the largest, and the sum of exp(score - peak).
struct Running {
  float peak = std::numeric_limits<float>::lowest(), total = 0;
};

// What the functions of program/rows.h are to do.
struct RowStep {
  int64_t width = 0, group = 0;
  float scalar = 1;  // a factor, or a norm's epsilon
  Activation activation = Activation::none;
  bool multiplies = false, centers = false;
  float weight_offset = 0;
  Matrix weight, bias;
};
using RowKernel = void (*)(const RowStep&, const Matrix& a, const Matrix& b, const Matrix& out,
                           int64_t rows);

// A row of a weight, and the row of the result that it goes to.
struct Pick {
  int64_t row, place;
};

struct KernelSet {
  Geometry geometry;
  std::span<const Format> formats;
  void (*run)(const Plan&, const Task&);
  // Applies the epilogue to one row of finished sums, which must be padded to whole vectors.
  void (*store_row)(const Problem&, int64_t batch_index, int64_t row, float* sums);
  // See attention/softmax.h.
  void (*softmax)(const Scores&, bool to_bf16, Running*, float* sums, int64_t width);
  void (*store_weighted)(const float* sums, int64_t stride, const Running*, int64_t rows,
                         int64_t count, const Matrix& out);
  // See program/rows.h.
  RowKernel normalize, combine;
  void (*rotate_pairs)(const RowStep&, const Matrix& a, const Matrix& cosines, const Matrix& sines,
                       const Matrix& out, int64_t rows);
  // See simd/squares.h.
  Squares<double> (*add_squares)(const Matrix& given, const Matrix& kept, int64_t count,
                                 const Squares<double*>& columns);
  // See nest/decode.h.
  void (*decode_rows)(const Weight&, std::span<const Pick> picks, const Matrix& out);

  const Format& format(FormatId id) const { return formats[static_cast<int>(id)]; }
};

extern const KernelSet kPortableKernels;
#if defined(__x86_64__)
extern const KernelSet kAvx2Kernels, kAvx512Kernels;
#endif

}  // namespace fastgemm::cpu
