// A view of memory as a batch of matrices. Plain data, no torch.
#pragma once

#include <cstdint>

namespace fastgemm {

enum class Dtype : int32_t { f32, f16, bf16 };

constexpr int64_t size_of(Dtype dtype) { return dtype == Dtype::f32 ? 4 : 2; }
constexpr int64_t ceil_div(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}
constexpr int64_t round_up(int64_t value, int64_t unit) { return ceil_div(value, unit) * unit; }

struct Range {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
};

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

}  // namespace fastgemm
