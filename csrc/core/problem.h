// The description of one matrix product, shared by every backend. Plain data, no torch.
#pragma once

#include <cstdint>

namespace fastgemm {

enum class Dtype : int32_t { f32, f16, bf16 };
enum class Activation : int32_t { none, relu, relu6, gelu, gelu_tanh, silu };
enum class Precision : int32_t { highest, high };

// A frozen fp16 weight is cut into panels of kStoredPanel output features; see docs/formats.md.
// They are columns of B in the forward pass, and rows of B in the backward pass.
enum class Panels : int32_t { none, of_columns, of_rows };
constexpr int64_t kStoredPanel = 64;

constexpr int64_t size_of(Dtype dtype) { return dtype == Dtype::f32 ? 4 : 2; }
constexpr int64_t ceil_div(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}
constexpr int64_t round_up(int64_t value, int64_t unit) { return ceil_div(value, unit) * unit; }

// A batch of matrices. Strides count elements and are never negative; a stride of 0 broadcasts.
struct Matrix {
  void* data = nullptr;
  Dtype dtype = Dtype::f32;
  int64_t batch_stride = 0;
  int64_t row_stride = 0;
  int64_t col_stride = 0;

  // The matrix whose first element is (row, col) of the given batch entry.
  Matrix from(int64_t batch, int64_t row, int64_t col) const {
    Matrix part = *this;
    const int64_t offset = batch * batch_stride + row * row_stride + col * col_stride;
    part.data = static_cast<char*>(data) + offset * size_of(dtype);
    return part;
  }
  Matrix transposed() const { return {data, dtype, batch_stride, col_stride, row_stride}; }
};

// out = activation(alpha * sums + beta * addend) + residual. A null matrix is left out.
struct Epilogue {
  float alpha = 1;
  float beta = 1;
  Matrix addend;  // `c` or the bias; null when beta is 0
  Activation activation = Activation::none;
  Matrix residual;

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
  // When set, stands in for `b`: a buffer in the format of cpu/int16_weight.h (CPU only).
  const void* int16_weight = nullptr;
  // Unless none, there is one product, and the batch entries of `b` are its panels (CPU only).
  // With an int16 weight, of_rows says that its output features are the rows of B.
  Panels panels = Panels::none;

  // B from (row, col) on, as far as the end of that element's panel.
  Matrix b_from(int64_t batch_index, int64_t row, int64_t col) const {
    if (panels == Panels::of_columns) return b.from(col / kStoredPanel, row, col % kStoredPanel);
    if (panels == Panels::of_rows) return b.from(row / kStoredPanel, row % kStoredPanel, col);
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
