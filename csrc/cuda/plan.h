// Chooses a kernel and a grid. Pure host code: it reads sizes, strides and alignment, never data.
#pragma once

#include <string>

#include "core/problem.h"
#include "cuda/geometry.h"

namespace fastgemm::cuda {

struct Device {
  int multiprocessors;
  bool tensor_cores;          // in the code that it runs, and allowed
  int64_t max_batch = 65535;  // in one launch
  bool has_code = true;       // the library was built for it
};

// The TF32 kernels are named by the number of terms that an element of a and of b is split into.
enum class Kernel { stream, fma, f16, bf16, tf32_1x1, tf32_2x1, tf32_1x2, tf32_2x2 };

struct Plan {
  bool transposed;  // computes out.T = b.T @ a.T, so that the short side is the rows
  Kernel kernel;
  bool vectors;  // whether both operands have whole pieces
  Tile tile;
  int64_t row_tiles, col_tiles;
  int64_t parts, part_depth;  // of K, each summed by blocks of its own
  int64_t workspace;          // fp32 elements, for the sums of the parts
};

// The output must not be empty.
Plan make_plan(const Problem& problem, const Device& device);
std::string describe(const Plan& plan);

// Whether cuBLAS can read both operands as they lie or, for mixed types, once cheaply made fp32.
bool cublas_can_read(const Problem& problem);
// For such a problem, with cuBLAS allowed TF32 or not. An estimate from peak rates.
bool cublas_is_faster(const Problem& problem, const Plan& plan, bool tf32);

}  // namespace fastgemm::cuda
