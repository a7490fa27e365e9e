// Turns a tile of finished sums into output while it is still in L1.
#pragma once

#include "cpu/simd/activation.h"
#include "cpu/simd/shuffle.h"

namespace fastgemm::cpu {
namespace {

constexpr int kMostStripRows = 48;

struct SumTile {
  float* sums;
  int64_t stride, rows, cols;
  bool padded = true;  // rows have room for whole vectors

  float* at(int64_t row, int64_t col) const { return sums + row * stride + col; }
  SumTile row_slice(int64_t first, int64_t count) const {
    return {at(first, 0), stride, count, cols, padded};
  }

  // Calls visit(sums, element, count, stride) for each vector and its place in `matrix`.
  template <class Visitor>
  FASTGEMM_INLINE void beside(const Matrix& matrix, Visitor visit) const {
    const SumTile tile = *this;  // in registers, where the stores cannot change it
    const int64_t row_stride = matrix.row_stride, col_stride = matrix.col_stride;
    with_type(matrix.dtype, [&](auto type) {
      auto* const first = static_cast<decltype(type)*>(matrix.data);
      // Long runs go along the rows, as memory prefers.
      constexpr int64_t kRun = 4 * kLanes;
      const int64_t runs_end = col_stride == 1 ? tile.cols / kRun * kRun : 0;
      for (int64_t row = 0; runs_end > 0 && row < tile.rows; ++row) {
        for (int64_t run = 0; run < runs_end; run += kRun) {
          FASTGEMM_UNROLL for (int j = 0; j < kRun; j += kLanes)
            visit(tile.at(row, run + j), first + row * row_stride + run + j, kLanes, 1);
        }
      }
      // The rest goes down the columns, so that each mask is worked out once.
      const auto down = [&](int64_t col, int64_t count,
                            int64_t step) __attribute__((always_inline)) {
        for (int64_t row = 0; row < tile.rows; ++row)
          visit(tile.at(row, col), first + row * row_stride + col * step, count, step);
      };
      for (int64_t col = runs_end; col < tile.cols; col += kLanes) {
        if (col_stride != 1) {
          down(col, tile.cols - col, col_stride);
        } else if (col + kLanes <= tile.cols) {
          down(col, kLanes, 1);
        } else {
          down(col, static_cast<uint64_t>(tile.cols) % kLanes, 1);
        }
      }
    });
  }

  template <class Function>
  FASTGEMM_INLINE void transform(Function function) const {
    const SumTile tile = *this;
    for (int64_t row = 0; row < tile.rows; ++row) {
      float* line = tile.sums + row * tile.stride;
      for (int64_t col = 0; col < tile.cols; col += kLanes)
        store(line + col, function(load(line + col)));
    }
  }

  // For a matrix whose columns are contiguous, or all the same.
  template <class T>
  FASTGEMM_INLINE void add_crosswise(const T* first, int64_t col_stride, float factor) const {
    const SumTile tile = *this;
    for (int64_t row = 0; row < tile.rows; row += kLanes) {
      const int64_t height = tile.rows - row;
      Vec v[kLanes];
      for (int64_t col = 0; col < tile.cols; col += kLanes) {
        if (col == 0 || col_stride != 0) {
          FASTGEMM_UNROLL for (int j = 0; j < kLanes; ++j)
            v[j] = load(first + std::min(col + j, tile.cols - 1) * col_stride + row, height);
          transpose(v);
        }
        FASTGEMM_UNROLL for (int i = 0; i < kLanes; ++i) {
          if (i >= height) break;
          float* const at = tile.at(row + i, col);
          store(at, fma(v[i], splat(factor), load(at)));
        }
      }
    }
  }

  FASTGEMM_NOINLINE void add(const Matrix& matrix, float factor) const {
    if (matrix.col_stride != 1 && (matrix.row_stride == 1 || rows == 1) && cols > 2) {
      return with_type(matrix.dtype, [&](auto type) {
        add_crosswise(static_cast<const decltype(type)*>(matrix.data), matrix.col_stride, factor);
      });
    }
    beside(matrix, [factor](float* at, const auto* element, int64_t count, int64_t step) {
      store(at, fma(load(element, count, step), splat(factor), load(at)));
    });
  }

  FASTGEMM_NOINLINE void multiply(const Matrix& matrix) const {
    beside(matrix, [](float* at, const auto* element, int64_t count, int64_t step) {
      store(at, load(element, count, step) * load(at));
    });
  }

  FASTGEMM_NOINLINE void activate(Activation activation) const {
    with_activation(activation, [&](auto function) { transform(function); });
  }

  template <bool kBf16Instructions>
  FASTGEMM_NOINLINE void copy_to(const Matrix& matrix) const {
    beside(matrix, [](const float* at, auto* element, int64_t count, int64_t step) {
      store<kBf16Instructions>(element, load(at), count, step);
    });
  }
};

// Whether a tile of `cols` columns can be summed in the output itself, which saves a copy. Few
// kernels can store part of a vector, and no pass of the epilogue can.
inline bool output_can_hold_sums(const Problem& problem, int64_t cols, bool partial_stores) {
  const Matrix& out = problem.out;
  const Epilogue& epilogue = problem.epilogue;
  return out.dtype == Dtype::f32 && out.col_stride == 1 && out.data != epilogue.addend.data &&
         (cols % kLanes == 0 || (partial_stores && epilogue.is_bare()));
}

// Stores the tiles of a part of the output, whose corner it is given.
class Finisher {
 public:
  Finisher(const Problem& problem, int64_t batch_index, int64_t row, int64_t col,
           bool bf16_instructions = false)
      : bf16_instructions_(bf16_instructions),
        epilogue_(problem.epilogue),
        out_(problem.out.from(batch_index, row, col)) {
    for (Matrix* term : {&epilogue_.addend, &epilogue_.residual}) {
      if (term->data) *term = term->from(batch_index, row, col);
    }
  }

  const Matrix& out() const { return out_; }

  // If the addend is just a bias: leaves it to the caller, as `cols` values padded to whole
  // vectors.
  bool take_bias(float* to, int64_t cols) {
    Matrix& addend = epilogue_.addend;
    if (!addend.data || addend.row_stride != 0 || epilogue_.alpha != 1 || epilogue_.beta != 1)
      return false;
    with_type(addend.dtype, [&](auto type) {
      const auto* const from = static_cast<const decltype(type)*>(addend.data);
      for (int64_t col = 0; col < cols; col += kLanes)
        cpu::store(to + col, load(from + col * addend.col_stride, cols - col, addend.col_stride));
    });
    addend = {};
    return true;
  }
  bool only_copies() const { return epilogue_.is_bare(); }

  // What store() will touch of the large matrices.
  FASTGEMM_INLINE void prefetch(int64_t row, const SumTile& tile) const {
    for (const Matrix* matrix : {&out_, &epilogue_.residual}) {
      if (!matrix->data || matrix->col_stride != 1) continue;
      const int64_t bytes = tile.cols * size_of(matrix->dtype);
      for (int64_t i = 0; i < tile.rows; ++i) {
        const char* const line = static_cast<const char*>(matrix->from(0, row + i, 0).data);
        for (int64_t byte = 0; byte < bytes; byte += 64) __builtin_prefetch(line + byte);
      }
    }
  }

  FASTGEMM_NOINLINE void store(int64_t row, const SumTile& tile) const {
    if (out_.row_stride != 1 || out_.col_stride == 1 || tile.rows == 1)
      return finish(tile, [&](const Matrix& matrix) { return matrix.from(0, row, 0); });
    // A column-major output is written through a transposed copy of the tile, a column at a time.
    constexpr int64_t kMostRows = kMostStripRows, kMostCols = 64;
    alignas(64) float columns[kMostCols * kMostRows];
    for (int64_t col = 0; col < tile.cols; col += kMostCols) {
      const int64_t cols = std::min(kMostCols, tile.cols - col);
      for (int64_t i = 0; i < tile.rows; i += kLanes) {
        for (int64_t j = 0; j < cols; j += kLanes) {
          Vec v[kLanes];
          FASTGEMM_UNROLL for (int l = 0; l < kLanes; ++l)
            v[l] = load(tile.at(std::min(i + l, tile.rows - 1), col + j));
          transpose(v);
          FASTGEMM_UNROLL for (int l = 0; l < kLanes; ++l)
            cpu::store(columns + (j + l) * kMostRows + i, v[l]);
        }
      }
      finish({columns, kMostRows, cols, tile.rows},
             [&](const Matrix& matrix) { return matrix.from(0, row, col).transposed(); });
    }
  }

 private:
  // `place` gives the part of a matrix that lies beside the tile.
  //
  // The bias comes in here, not at the start of the sum: one far larger than the products would
  // have each of them rounded at its own magnitude, outside the error bound.
  template <class Place>
  FASTGEMM_INLINE void finish(const SumTile& tile, Place place) const {
    const Epilogue& epilogue = epilogue_;
    if (epilogue.alpha != 1) tile.transform([alpha = epilogue.alpha](Vec v) { return v * alpha; });
    if (epilogue.addend.data) tile.add(place(epilogue.addend), epilogue.beta);
    if (epilogue.activation != Activation::none) tile.activate(epilogue.activation);
    if (epilogue.residual.data) {
      const Matrix residual = place(epilogue.residual);
      epilogue.residual_multiplies ? tile.multiply(residual) : tile.add(residual, 1);
    }
    const Matrix out = place(out_);
    if (out.data == tile.sums) return;
    bf16_instructions_ ? tile.copy_to<kHasBf16Dot>(out) : tile.copy_to<false>(out);
  }

  bool bf16_instructions_;
  Epilogue epilogue_;
  Matrix out_;
};

inline void store_row(const Problem& problem, int64_t batch_index, int64_t row, float* sums) {
  Finisher(problem, batch_index, row, 0).store(0, {sums, 0, 1, problem.n});
}

}  // namespace
}  // namespace fastgemm::cpu
