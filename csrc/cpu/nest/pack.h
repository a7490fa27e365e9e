// Copies blocks of operands, in any type and strides, into the layouts that the kernels read.
#pragma once

#include "cpu/simd/shuffle.h"
#include "cpu/simd/words.h"

namespace fastgemm::cpu {
namespace {

// Part of an operand: rows of A, or columns of B, as the rows of `matrix`; K runs along each.
struct Lines {
  Matrix matrix;
  int64_t count, depth;

  bool contiguous() const { return matrix.col_stride == 1 || depth == 1; }
  bool adjacent() const { return matrix.row_stride == 1 || count == 1; }
  Lines slice(int64_t first, int64_t lines) const {
    return {matrix.from(0, first, 0), lines, depth};
  }
};

// Reads words. Past the end of `lines`, in either direction, they are zero.
template <class Words, class T>
class Reader {
 public:
  static constexpr int64_t kRun = kLanes * Words::kDepth;

  explicit Reader(const Lines& lines)
      : data_(static_cast<const T*>(lines.matrix.data)),
        line_stride_(lines.matrix.row_stride),
        stride_(lines.contiguous() ? 1 : lines.matrix.col_stride),
        count_(lines.count),
        depth_(lines.depth) {}

  // kLanes consecutive words of one line.
  FASTGEMM_INLINE Vec along(int64_t line, int64_t word) const {
    const int64_t k = word * Words::kDepth;
    return line < count_ && k < depth_ ? Words::along(at(line, k), depth_ - k, stride_) : Vec{};
  }
  // The same word of kLanes lines, which must be adjacent.
  FASTGEMM_INLINE Vec across(int64_t line, int64_t word) const {
    const int64_t k = word * Words::kDepth;
    return k < depth_ ? Words::across(at(line, k), count_ - line, depth_ - k, stride_) : Vec{};
  }
  FASTGEMM_INLINE void copy_along(int64_t line, Word* to) const {
    const T* const from = at(line, 0);
    const int64_t whole = stride_ == 1 ? depth_ / kRun * kLanes : 0;
    for (int64_t word = 0; word < whole; word += kLanes)
      store(to + word, Words::along(from + word * Words::kDepth, kRun));
    for (int64_t word = whole; word * Words::kDepth < depth_; word += kLanes)
      store(to + word, along(line, word));
  }
  // v[i] = across(line, word + i)
  FASTGEMM_INLINE void across_each(Vec (&v)[kLanes], int64_t line, int64_t word) const {
    if (word * Words::kDepth + kRun > depth_ || line + kLanes > count_) {
      FASTGEMM_UNROLL for (int i = 0; i < kLanes; ++i)
        v[i] = across(line, word + i);
      return;
    }
    const T* from = at(line, word * Words::kDepth);
    FASTGEMM_UNROLL for (int i = 0; i < kLanes; ++i)
      v[i] = Words::across(from + i * Words::kDepth * stride_, kLanes, Words::kDepth, stride_);
  }
  // Copies kCount whole vectors across adjacent lines, for each whole word, to as many slabs.
  template <int kCount>
  FASTGEMM_INLINE void copy_across(int64_t line, Word* to, int64_t slab_size) const {
    const T* from = at(line, 0);
    const int64_t stride = stride_;
    for (int64_t left = depth_ / Words::kDepth; left > 0;
         --left, from += Words::kDepth * stride, to += kLanes) {
      FASTGEMM_UNROLL for (int i = 0; i < kCount; ++i) {
        store(to + i * slab_size, Words::across(from + i * kLanes, kLanes, Words::kDepth, stride));
      }
    }
  }
  // v[i] = along(line + i * line_step, word + i * word_step)
  FASTGEMM_INLINE void along_each(Vec (&v)[kLanes], int64_t line, int line_step, int64_t word,
                                  int word_step) const {
    const int64_t last_line = line + (kLanes - 1) * line_step,
                  last_word = word + (kLanes - 1) * word_step;
    const bool ragged = last_word * Words::kDepth + kRun > depth_;
    if (stride_ != 1 || last_line >= count_ || (ragged && word_step != 0)) {
      Vec edge[kLanes];
      for (int64_t i = 0, lanes = opaque_lanes(); i < lanes; ++i)
        edge[i] = along(line + i * line_step, word + i * word_step);
      FASTGEMM_UNROLL for (int i = 0; i < kLanes; ++i)
        v[i] = edge[i];
      return;
    }
    const T* from = at(line, word * Words::kDepth);
    const int64_t step = line_step * line_stride_ + word_step * Words::kDepth;
    if (ragged) {
      const int64_t left = static_cast<uint64_t>(depth_) % kRun;
      FASTGEMM_UNROLL for (int i = 0; i < kLanes; ++i)
        v[i] = Words::along(from + i * step, left);
      return;
    }
    FASTGEMM_UNROLL for (int i = 0; i < kLanes; ++i)
      v[i] = Words::along(from + i * step, kRun);
  }

 private:
  // Keeps the compiler from making kLanes copies of the rarely used edge code.
  static FASTGEMM_INLINE int64_t opaque_lanes() {
    int64_t lanes = kLanes;
    asm("" : "+r"(lanes));
    return lanes;
  }
  FASTGEMM_INLINE const T* at(int64_t line, int64_t k) const {
    return data_ + line * line_stride_ + k * stride_;
  }

  const T* data_;
  int64_t line_stride_, stride_, count_, depth_;
};

// A row stride for `words` words that keeps the rows of a tile in different cache sets.
constexpr int64_t padded_stride(int64_t words) { return round_up(words, 32) + 16; }

// to[line * stride + word], padded with zeros to whole vectors.
template <class Words>
FASTGEMM_NOINLINE void pack_lines(const Lines& lines, Word* to, int64_t stride) {
  const int64_t words = ceil_div(lines.depth, Words::kDepth), count = lines.count;
  Words::with_source(lines.matrix.dtype, [&](auto type) {
    const Reader<Words, decltype(type)> reader(lines);
    if (lines.contiguous() || !lines.adjacent() || count < 3) {
      for (int64_t line = 0; line < count; ++line) {
        reader.copy_along(line, to + line * stride);
      }
      return;
    }
    for (int64_t word = 0; word < words; word += kLanes) {
      for (int64_t line = 0; line < count; line += kLanes) {
        Vec v[kLanes];
        reader.across_each(v, line, word);
        transpose(v);
        FASTGEMM_UNROLL for (int i = 0; i < kLanes; ++i) {
          if (line + i < count) store(to + (line + i) * stride + word, v[i]);
        }
      }
    }
  });
}

// The lane order: word w moves to (w % kLanes) * steps + w / kLanes, where steps is the number of
// vectors in a line. The words that the dot kernel sums in one lane thereby become one run.
FASTGEMM_NOINLINE void pack_lines_in_lane_order(const Lines& lines, Word* to, int64_t stride) {
  const int64_t steps = ceil_div(lines.depth, kLanes), count = lines.count;
  with_type(lines.matrix.dtype, [&](auto type) {
    const Reader<Fp32Words, decltype(type)> reader(lines);
    for (int64_t line = 0; line < count; ++line) {
      for (int64_t step = 0; step < steps; step += kLanes) {
        Vec v[kLanes];
        reader.along_each(v, line, 0, step * kLanes, kLanes);
        transpose(v);
        Word* run = to + line * stride + step;
        FASTGEMM_UNROLL for (int i = 0; i < kLanes; ++i)
          store(run + i * steps, v[i], steps - step);
      }
    }
  });
}

// A packed panel is one slab after another, each [word][kLanes lines]. This is a slab's size, with
// a gap that keeps the slabs in different cache sets.
constexpr int64_t slab_words(int64_t words) { return (round_up(words, kLanes) + 17) * kLanes; }

// Words from one lane's run to the next in a slab. Being odd spreads the runs over the cache sets.
constexpr int64_t lane_run(int64_t steps) { return steps | 1; }

// Lines are padded with zeros to whole vectors. The lane order needs contiguous lines.
template <class Words>
FASTGEMM_NOINLINE void pack_panel(const Lines& lines, Word* to, int64_t slab_size,
                                  bool lane_order) {
  const int64_t words = ceil_div(lines.depth, Words::kDepth), steps = ceil_div(words, kLanes);
  const int64_t slabs = ceil_div(lines.count, kLanes);
  Words::with_source(lines.matrix.dtype, [&](auto type) {
    const Reader<Words, decltype(type)> reader(lines);
    if (lines.adjacent() && !lane_order) {
      constexpr int kTogether = kGeometry.outer_cols / kLanes;
      int64_t slab = 0;
      for (; (slab + kTogether) * kLanes <= lines.count; slab += kTogether) {
        reader.template copy_across<kTogether>(slab * kLanes, to + slab * slab_size, slab_size);
      }
      for (int64_t rest = 0; rest < slabs; ++rest) {
        for (int64_t word = rest < slab ? lines.depth / Words::kDepth : 0; word < words; ++word) {
          store(to + rest * slab_size + word * kLanes, reader.across(rest * kLanes, word));
        }
      }
      return;
    }
    const int64_t lane_stride = (lane_order ? lane_run(steps) : 1) * kLanes;
    const int64_t step_stride = (lane_order ? 1 : kLanes) * kLanes;
    for (int64_t slab = 0; slab < slabs; ++slab) {
      for (int64_t step = 0; step < steps; ++step) {
        Vec v[kLanes];
        reader.along_each(v, slab * kLanes, 1, step * kLanes, 0);
        transpose(v);
        Word* corner = to + slab * slab_size + step * step_stride;
        FASTGEMM_UNROLL for (int i = 0; i < kLanes; ++i)
          store(corner + i * lane_stride, v[i]);
      }
    }
  });
}

// Rows of A as a kernel reads them.
struct WordRows {
  const Word* data;
  int64_t stride;

  WordRows from(int64_t row) const { return {data + row * stride, stride}; }
};

// Leaves rows where they are if they already consist of whole words and `copy` is false.
template <class Words>
WordRows rows_as_words(const Lines& lines, Slot slot, bool copy = false) {
  const Matrix& matrix = lines.matrix;
  const bool whole = (lines.depth | matrix.row_stride) % Words::kDepth == 0 &&
                     reinterpret_cast<uintptr_t>(matrix.data) % 4 == 0;
  if (!copy && whole && matrix.dtype == Words::kNative && lines.contiguous()) {
    return {static_cast<const Word*>(matrix.data), matrix.row_stride / Words::kDepth};
  }
  const int64_t stride = padded_stride(ceil_div(lines.depth, Words::kDepth));
  Word* packed = scratch<Word>(slot, lines.count * stride);
  pack_lines<Words>(lines, packed, stride);
  return {packed, stride};
}

// Rows that lie a multiple of 4 KiB apart fall into one set of L1. Narrow tiles read them so often
// that a copy pays, unless B has few columns.
inline bool would_crowd_l1(const Lines& rows, int64_t cols) {
  return kLanes < 16 && cols >= 256 && rows.count > 6 && rows.matrix.row_stride % 1024 == 0;
}

}  // namespace
}  // namespace fastgemm::cpu
