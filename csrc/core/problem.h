// The description of one matrix product, shared by every device. Plain data, no torch.
#pragma once

#include "core/weight.h"

namespace fastgemm {

enum class Activation : int32_t { none, relu, relu6, gelu, gelu_tanh, silu };
// int8 has the input of an int8 or int4 weight rounded to bytes. Anywhere else it means high.
enum class Precision : int32_t { highest, high, int8 };

// B may be cut into pieces of kPiece columns or rows, each a matrix of its own.
enum class Pieces : int32_t { none, of_columns, of_rows };
constexpr int64_t kPiece = 64;

// out = activation(alpha * sums + beta * addend) + residual. A null matrix is left out.
struct Epilogue {
  float alpha = 1;
  float beta = 1;
  Matrix addend;  // `c` or the bias; null when beta is 0
  Activation activation = Activation::none;
  Matrix residual;
  bool residual_multiplies = false;  // instead of being added (CPU only)

  bool adds_only_a_bias() const {
    return alpha == 1 && (!addend.data || (beta == 1 && addend.row_stride == 0)) &&
           activation == Activation::none && !residual.data;
  }
  bool is_bare() const { return adds_only_a_bias() && !addend.data; }
};

// out[batch, m, n] = epilogue(a[batch, m, k] @ b[batch, k, n]), summed in fp32.
// `out` overlaps neither itself nor an operand, except that it may be exactly the addend.
struct Problem {
  int64_t batch = 1, m = 0, n = 0, k = 0;
  Matrix a, b, out;
  Epilogue epilogue;
  Precision precision = Precision::highest;
  // Each row of `out` must have the same bits whatever m and the thread count are (CPU only).
  bool row_invariant = false;
  // The weight whose transpose is B, or that is B itself if `backward`. Formats other than dense
  // are for the CPU. One that no strides describe leaves `b` null, and has to be decoded.
  Weight weight;
  bool backward = false;
  // Unless none, there is one product, and the batch entries of `b` are its pieces.
  Pieces pieces = Pieces::none;

  bool decodes_b() const { return weight.format != FormatId::dense && !b.data; }

  // B from (row, col) on, as far as the end of that element's piece.
  Matrix b_from(int64_t batch_index, int64_t row, int64_t col) const {
    if (pieces == Pieces::of_columns) return b.from(col / kPiece, row, col % kPiece);
    if (pieces == Pieces::of_rows) return b.from(row / kPiece, row % kPiece, col);
    return b.from(batch_index, row, col);
  }

  // The same product, written as out.T = b.T @ a.T.
  Problem transposed() const {
    Problem swapped = *this;
    swapped.m = n;
    swapped.n = m;
    swapped.a = b.transposed();
    swapped.b = a.transposed();
    swapped.out = out.transposed();
    swapped.epilogue.addend = epilogue.addend.transposed();
    swapped.epilogue.residual = epilogue.residual.transposed();
    return swapped;
  }
};

}  // namespace fastgemm
