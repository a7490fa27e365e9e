// What one instruction set offers to the planner and the driver.
#pragma once

#include <cstdint>
#include <span>

#include "core/problem.h"
#include "cpu/threads.h"

namespace fastgemm::cpu {

struct Plan;

// Multiply-adds that ran on int16 or on tiles, and that their guards sent to the fp32 kernel.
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
  int dot_rows;    // MR of the dot kernel, whose NR is kDotCols, and of the sweep kernel
  int outer_rows;  // MR of the outer-product kernel
  int outer_cols;  // its NR
};

constexpr int kDotCols = 4;

constexpr int kSweepPanel = 1024;
// The depth that the sweep kernel sums from zero at a time, and so any kernel that must match it.
constexpr int64_t kShortChain = 64;

// The direct kernel finishes this many rows at a time, of a B no wider than its panel.
constexpr int kDirectStrip = 48, kDirectPanel = 128;

// The tile product that serves "high". bf16 x bf16 always takes the bf16 one.
enum class Tiles { none, bf16, tf32 };

constexpr int kTileLines = 16;              // rows of A, or columns of B, in an AMX tile
constexpr int kTileBlock = 2 * kTileLines;  // MR and NR of the tile kernel

// How an operand is held in tiles.
struct TileFormat {
  int depth;  // elements along K in a tile
  int terms;  // tiles that add up to those elements
};

constexpr TileFormat tile_format(Dtype dtype, bool tf32) {
  return tf32 ? TileFormat{16, 1} : TileFormat{32, dtype == Dtype::bf16 ? 1 : 2};
}

// Sums of squares: of a weight's values, and of the errors that rounding them makes.
template <class T>
struct Squares {
  T values, errors;
};

struct KernelSet {
  Geometry geometry;
  void (*run)(const Plan&, const Task&);
  // Applies the epilogue to one row of finished sums, which must be padded to whole vectors.
  void (*store_row)(const Problem&, int64_t batch_index, int64_t row, float* sums);
  // See kernels/softmax.h.
  void (*softmax_row)(float* scores, int64_t visible, int64_t count);
  // See kernels/squares.h.
  Squares<double> (*add_squares)(const Matrix& given, const Matrix& kept, int64_t count,
                                 const Squares<double*>& columns);
};

extern const KernelSet kPortableKernels;
#if defined(__x86_64__)
extern const KernelSet kAvx2Kernels, kAvx512Kernels, kAmxKernels;
#endif

}  // namespace fastgemm::cpu
