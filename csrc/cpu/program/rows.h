// The steps of a program that work on each row by itself. All rows are contiguous.
#pragma once

#include "cpu/simd/activation.h"
#include "cpu/simd/shuffle.h"

namespace fastgemm::cpu {
namespace {

// Calls visit(at, count) for each vector of a row.
template <class Visitor>
FASTGEMM_INLINE void each_vector(int64_t width, Visitor visit) {
  int64_t at = 0;
  for (; at + kLanes <= width; at += kLanes) visit(at, kLanes);
  if (at < width) visit(at, width - at);
}

// A row in fp32: itself, or a copy in `buffer`.
inline const float* as_floats(const Matrix& row, int64_t width, float* buffer) {
  if (row.dtype == Dtype::f32) return static_cast<const float*>(row.data);
  with_type(row.dtype, [&](auto type) {
    const auto* const from = static_cast<const decltype(type)*>(row.data);
    each_vector(width,
                [&](int64_t at, int64_t count) { store(buffer + at, load(from + at, count)); });
  });
  return buffer;
}

// Sets a row from value(at, count).
template <class Value>
FASTGEMM_INLINE void store_each(const Matrix& row, int64_t width, Value value) {
  with_type(row.dtype, [&](auto type) {
    auto* const to = static_cast<decltype(type)*>(row.data);
    each_vector(width, [&](int64_t at, int64_t count) __attribute__((always_inline)) {
      store(to + at, value(at, count), count);
    });
  });
}

template <class Term>
FASTGEMM_INLINE Vec mean_of(int64_t width, Term term) {
  Vec sums[4] = {};
  int64_t at = 0;
  for (; at + 4 * kLanes <= width; at += 4 * kLanes) {
    FASTGEMM_UNROLL for (int i = 0; i < 4; ++i)
      sums[i] += term(at + i * kLanes, kLanes);
  }
  for (; at < width; at += kLanes) sums[0] += term(at, width - at);
  return sum_all((sums[0] + sums[1]) + (sums[2] + sums[3])) / static_cast<float>(width);
}

// out = norm(each group of a) * (weight + weight_offset) + bias + b
inline void normalize(const RowStep& step, const Matrix& a, const Matrix& b, const Matrix& out,
                      int64_t rows) {
  const int64_t width = step.group, padded = round_up(width, kLanes);
  float* const buffers = scratch<float>(Slot::rows, 4 * padded);
  float *const gains = buffers, *const shifts = buffers + padded;
  const float* const weight = step.weight.data ? as_floats(step.weight, width, gains) : nullptr;
  const float* const bias = step.bias.data ? as_floats(step.bias, width, shifts) : nullptr;
  each_vector(width, [&](int64_t at, int64_t count) {
    store(gains + at, weight ? load(weight + at, count) + step.weight_offset : splat(1));
    store(shifts + at, bias ? load(bias + at, count) : splat(-0.f));
  });

  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t col = 0; col < step.width; col += width) {
      const float* const x = as_floats(a.from(0, row, col), width, buffers + 2 * padded);
      const Vec mean =
          step.centers
              ? mean_of(width, [&](int64_t at, int64_t count) { return load(x + at, count); })
              : Vec{};
      const Vec variance = mean_of(width, [&](int64_t at, int64_t count) {
        const Vec distance =
            load(x + at, count) - (count < kLanes ? Vec(Ints(mean) & first_lanes(count)) : mean);
        return distance * distance;
      });
      const Vec inverse = 1 / sqrt(variance + step.scalar);
      const float* const added =
          b.data ? as_floats(b.from(0, row, col), width, buffers + 3 * padded) : nullptr;
      store_each(out.from(0, row, col), width,
                 [&](int64_t at, int64_t count) __attribute__((always_inline)) {
                   const Vec value = fma((load(x + at, count) - mean) * inverse, load(gains + at),
                                         load(shifts + at));
                   return added ? value + load(added + at, count) : value;
                 });
    }
  }
}

// out = activation(a * scalar), plus or times b
inline void combine(const RowStep& step, const Matrix& a, const Matrix& b, const Matrix& out,
                    int64_t rows) {
  const int64_t width = step.width, padded = round_up(width, kLanes);
  const bool copies =
      !b.data && step.scalar == 1 && step.activation == Activation::none && a.dtype == out.dtype;
  float* const buffers = copies ? nullptr : scratch<float>(Slot::rows, 2 * padded);
  for (int64_t row = 0; row < rows; ++row) {
    if (copies) {
      std::memcpy(out.from(0, row, 0).data, a.from(0, row, 0).data, width * size_of(a.dtype));
      continue;
    }
    const float* const x = as_floats(a.from(0, row, 0), width, buffers);
    each_vector(width, [&](int64_t at, int64_t count) {
      store(buffers + at, load(x + at, count) * step.scalar);
    });
    with_activation(step.activation, [&](auto function) {
      for (int64_t at = 0; at < padded; at += kLanes)
        store(buffers + at, function(load(buffers + at)));
    });
    const float* const other =
        b.data ? as_floats(b.from(0, row, 0), width, buffers + padded) : nullptr;
    store_each(out.from(0, row, 0), width, [&](int64_t at, int64_t count) {
      const Vec value = load(buffers + at);
      return !other            ? value
             : step.multiplies ? value * load(other + at, count)
                               : value + load(other + at, count);
    });
  }
}

// For each group (x, y) of a, in halves: out = (x, y) * cosines + (-y, x) * sines
inline void rotate_pairs(const RowStep& step, const Matrix& a, const Matrix& cosines,
                         const Matrix& sines, const Matrix& out, int64_t rows) {
  const int64_t half = step.group / 2, padded = round_up(step.width, kLanes);
  float* const buffers = scratch<float>(Slot::rows, 3 * padded);
  for (int64_t row = 0; row < rows; ++row) {
    const float *const x = as_floats(a.from(0, row, 0), step.width, buffers),
                       *const cos =
                           as_floats(cosines.from(0, row, 0), step.group, buffers + padded),
                       *const sin =
                           as_floats(sines.from(0, row, 0), step.group, buffers + 2 * padded);
    for (int64_t col = 0; col < step.width; col += half) {
      const int64_t within = col / half % 2 * half;
      const float* const partner = within ? x + col - half : x + col + half;
      store_each(out.from(0, row, col), half,
                 [&](int64_t at, int64_t count) __attribute__((always_inline)) {
                   const Vec turned = load(partner + at, count) * load(sin + within + at, count);
                   return fma(load(x + col + at, count), load(cos + within + at, count),
                              within ? turned : -turned);
                 });
    }
  }
}

}  // namespace
}  // namespace fastgemm::cpu
