// The running softmax over one block of scores.
#pragma once

#include "cpu/simd/activation.h"
#include "cpu/simd/shuffle.h"

namespace fastgemm::cpu {
namespace {

// All ones in each lane whose byte is not zero.
FASTGEMM_INLINE Ints lanes_shown(const uint8_t* bytes, int64_t count) {
  using Bytes = uint8_t __attribute__((vector_size(kLanes)));
  Bytes some{};
  if (count >= kLanes) {
    some = load_bits<Bytes>(bytes);
  } else {
    for (int64_t i = 0; i < count; ++i) some[i] = bytes[i];
  }
  return widen(__builtin_convertvector(some, Halves)) != 0;
}

// Scales and masks a row in place, and returns its largest score in every lane.
template <class Mask>
FASTGEMM_INLINE Vec mask_row(float* row, int64_t visible, float scale, Mask mask) {
  const Vec hidden = splat(-std::numeric_limits<float>::infinity());
  Vec peak = hidden;
  int64_t at = 0;
  for (; at + kLanes <= visible; at += kLanes) {
    const Vec score = mask(load(row + at) * scale, at, kLanes);
    store(row + at, score);
    peak = max(score, peak);
  }
  if (at < visible) {
    const Vec score =
        first_lanes(visible - at) ? mask(load(row + at) * scale, at, visible - at) : hidden;
    store(row + at, score);
    peak = max(score, peak);
  }
  return max_all(peak);
}

// Replaces the scores by exp(score - peak), as T. `sums` holds what earlier blocks have added.
template <class T, bool kBf16Instructions>
FASTGEMM_INLINE void softmax_as(const Scores& in, Running* running, float* sums, int64_t width) {
  const auto visible = [&](int64_t row) {
    return std::clamp<int64_t>(in.first_row_sees + row, 0, in.count);
  };
  const auto find_peak = [&](int64_t row) __attribute__((always_inline)) {
    float* const scores = in.values + row * in.stride;
    Vec peak;
    if (!in.mask.data) {
      peak = mask_row(scores, visible(row), in.scale,
                      [&](Vec score, int64_t, int64_t) { return score; });
    } else if (in.boolean) {
      const auto* const bytes =
          static_cast<const uint8_t*>(in.mask.data) + row * in.mask.row_stride;
      peak = mask_row(scores, visible(row), in.scale, [&](Vec score, int64_t at, int64_t count) {
        return lanes_shown(bytes + at, count) ? score
                                              : splat(-std::numeric_limits<float>::infinity());
      });
    } else {
      with_type(in.mask.dtype, [&](auto type) {
        const auto* const terms =
            static_cast<const decltype(type)*>(in.mask.data) + row * in.mask.row_stride;
        peak = mask_row(scores, visible(row), in.scale, [&](Vec score, int64_t at, int64_t count) {
          return score + load(terms + at, count);
        });
      });
    }
    return max(peak, splat(running[row].peak));
  };
  // Each row's peak is found a row ahead, since it ends in a long chain of dependent steps.
  Vec next_peak = find_peak(0);
  for (int64_t row = 0; row < in.rows; ++row) {
    const Vec peak = next_peak;
    if (row + 1 < in.rows) next_peak = find_peak(row + 1);
    const float* const scores = in.values + row * in.stride;
    T* const weights = reinterpret_cast<T*>(in.values + row * in.stride);
    Vec total{};
    int64_t at = 0;
    for (const int64_t end = visible(row); at < end; at += kLanes) {
      const Vec weight = exp_of_negative(load(scores + at) - peak);
      store<kBf16Instructions>(weights + at, weight);
      total += weight;
    }
    for (; at < in.count; at += kLanes) store<kBf16Instructions>(weights + at, Vec{});
    total = sum_all(total);
    if (sums) {
      const Vec decay = exp_of_negative(running[row].peak - peak);
      for (float* sum = sums + row * width; sum < sums + (row + 1) * width; sum += kLanes)
        store(sum, load(sum) * decay);
      total += running[row].total * decay;
    }
    running[row] = {peak[0], total[0]};
  }
}

inline void softmax(const Scores& in, bool to_bf16, Running* running, float* sums, int64_t width) {
  if (kHasBf16Dot && to_bf16) return softmax_as<Bf16, kHasBf16Dot>(in, running, sums, width);
  softmax_as<float, false>(in, running, sums, width);
}

// A row that has seen no key gets zeros, as in PyTorch's attention.
inline void store_weighted(const float* sums, int64_t stride, const Running* running, int64_t rows,
                           int64_t count, const Matrix& out) {
  with_type(out.dtype, [&](auto type) {
    for (int64_t row = 0; row < rows; ++row) {
      auto* const to = static_cast<decltype(type)*>(out.data) + row * out.row_stride;
      const float inverse = running[row].total == 0 ? 0 : 1 / running[row].total;
      for (int64_t at = 0; at < count; at += kLanes)
        store(to + at, load(sums + row * stride + at) * inverse, count - at);
    }
  });
}

}  // namespace
}  // namespace fastgemm::cpu
