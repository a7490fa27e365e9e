// The outer-product micro-kernel: each step multiplies one broadcast word from each row of A by a
// few vectors of B. Its row and vector counts are template parameters, so every tail is exact.
#pragma once

#include "cpu/nest/epilogue.h"
#include "cpu/nest/prefetch.h"

namespace fastgemm::cpu {
namespace {

constexpr int kOuterRows = kGeometry.outer_rows, kOuterCols = kGeometry.outer_cols;
constexpr int kOuterVectors = kOuterCols / kLanes;

// Few rows leave registers for more columns, and need them to hide the multiplier's latency.
template <class T>
constexpr int tile_vectors(int rows) {
  int vectors = kOuterVectors;
  while (std::is_same_v<T, F16> && 2 * vectors * kLanes <= kPiece &&
         2 * vectors * rows <= kOuterRows * kOuterVectors)
    vectors *= 2;
  return vectors;
}

// B consists of packed words, or of elements of type T that are read where they lie.
template <class T = Word>
struct OuterOperands {
  WordRows a;
  const T* b;
  int64_t b_step, b_vector;  // from step to step and vector to vector; fixed for fp16 panels
  int64_t words;
  int64_t chain;  // words summed in registers, from zero, before the sum goes to memory
  // The chains are the dot kernel's lanes, and are added up by its tree. Otherwise one by one.
  bool lane_order = false;

  // Only for int16, where a chain is one scale block.
  const float* a_scales = nullptr;  // [row][kMostBlocks]
  const float* b_scales = nullptr;
  int64_t b_scale_step = 0, b_scale_vector = 0;
};

constexpr int64_t kMostBlocks = 8;  // scale blocks in a K block

template <int kRows, int kVectors, class Words, class T, class Ahead>
FASTGEMM_NOINLINE void outer_tile(const OuterOperands<T>& in, int64_t col, const SumTile& out,
                                  bool accumulate, Ahead& ahead) {
  using Sum = typename Words::Sum;
  constexpr bool kScaled = std::is_same_v<Sum, Ints>, kHalf = std::is_same_v<T, F16>;
  const int64_t a_stride = in.a.stride, b_step = kHalf ? kPiece : in.b_step,
                b_vector = kHalf ? kLanes : in.b_vector;
  const Word* a = in.a.data;
  const T* b = in.b + col / kLanes * b_vector;

  [[maybe_unused]] Vec waiting[kLaneBits][kRows][kVectors];  // subtrees of the lane order

  for (int64_t done = 0, chain = 0; done < in.words; done += in.chain, ++chain) {
    Sum tile[kRows][kVectors] = {};
    const auto step = [&]() __attribute__((always_inline)) {
      const auto row = [&](int i) __attribute__((always_inline)) {
        return broadcast_word(a + i * a_stride);
      };
      const auto col = [&](int j) __attribute__((always_inline)) { return load(b + j * b_vector); };
      multiply_pairs<Words>(tile, row, col);
      b += b_step;
    };
    const Word* const chain_end = a + std::min(in.chain, in.words - done);
    if constexpr (std::is_same_v<Ahead, Stream>) {
      uintptr_t next = ahead.next;
      const int64_t next_step = next < ahead.end ? ahead.step : 0;
      for (; a != chain_end; ++a, next += next_step) {
        FASTGEMM_UNROLL for (int j = 0; j < kVectors; ++j) {
          if (j * kLanes * sizeof(T) % 64 == 0) prefetch(next + j * b_vector * sizeof(T));
        }
        step();
      }
      ahead.next = next;
    } else {
      while (a != chain_end) {
        ahead.advance();
        if constexpr (!kScaled) {  // the next strip of A, which may lie far out in memory
          FASTGEMM_UNROLL for (int i = 0; i < kRows; ++i)
            prefetch(address_of(a) + (kRows + i) * a_stride * sizeof(Word));
        }
        const Word* const end = a + std::min<int64_t>(kStepsPerPrefetch, chain_end - a);
        do {
          step();
        } while (++a != end);
      }
    }

    // Calls visit(i, j, its place in `out`).
    const auto each = [&](auto&& visit) __attribute__((always_inline)) {
      float* line = out.at(0, col);
      const int64_t stride = out.stride;
      FASTGEMM_UNROLL for (int i = 0; i < kRows; ++i, line += stride) {
        hide_from_optimizer(line);
        FASTGEMM_UNROLL for (int j = 0; j < kVectors; ++j)
          visit(i, j, line + j * kLanes);
      }
    };
#define FASTGEMM_EACH(...) \
  each([&](int i, int j, float* at) __attribute__((always_inline)) { __VA_ARGS__; })
    if constexpr (kScaled) {
      Vec scales[kVectors];
      FASTGEMM_UNROLL for (int j = 0; j < kVectors; ++j) {
        scales[j] = load(in.b_scales + chain * in.b_scale_step + j * in.b_scale_vector);
      }
      const float* const row_scales = in.a_scales + chain;
      if (!accumulate) FASTGEMM_EACH(store(at, Vec{}));
      // The scales are applied one after the other, because their product could underflow.
      FASTGEMM_EACH(store(at, fma(__builtin_convertvector(tile[i][j], Vec) * scales[j],
                                  splat(row_scales[i * kMostBlocks]), load(at))));
    } else {
      if (!kHalf && in.lane_order) {
        b += (lane_run(in.chain) - in.chain) * b_step;
        int level = 0;
        for (; chain >> level & 1; ++level) FASTGEMM_EACH(tile[i][j] += waiting[level][i][j]);
        if (level < kLaneBits) {
          FASTGEMM_EACH(waiting[level][i][j] = tile[i][j]);
          continue;
        }
      }
      if (accumulate) FASTGEMM_EACH(tile[i][j] += load(at));
      FASTGEMM_EACH(store(at, tile[i][j]));
    }
#undef FASTGEMM_EACH
    accumulate = true;
  }
}

// Covers `out` with tiles. An int16 panel is one tile wide.
template <class Words, class T, class Ahead>
void outer_strip(const OuterOperands<T>& in, const SumTile& out, bool accumulate, Ahead& ahead) {
  with_count<kOuterRows>(out.rows, [&](auto rows) {
    constexpr int kRows = decltype(rows)::value, kMost = tile_vectors<T>(kRows);
    for (int64_t col = 0; col < out.cols; col += kMost * kLanes) {
      with_count<kMost>(ceil_div(out.cols - col, kLanes), [&](auto vectors) {
        outer_tile<kRows, vectors(), Words>(in, col, out, accumulate, ahead);
      });
    }
  });
}

// How often outer_tile calls Prefetcher::advance.
template <class T>
constexpr int64_t prefetch_calls(const OuterOperands<T>& in) {
  if (in.words <= in.chain) return ceil_div(in.words, kStepsPerPrefetch);  // spares two divisions
  return in.words / in.chain * ceil_div(in.chain, kStepsPerPrefetch) +
         ceil_div(in.words % in.chain, kStepsPerPrefetch);
}

}  // namespace
}  // namespace fastgemm::cpu
