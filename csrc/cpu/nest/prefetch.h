// Ways to bring the next part of B into cache while a kernel works on this one.
#pragma once

#include "cpu/nest/pack.h"

namespace fastgemm::cpu {
namespace {

// A kernel calls Prefetcher::advance once in this many steps along K.
constexpr int64_t kStepsPerPrefetch = 16;

// What has to be on its way from memory to keep one core supplied.
constexpr int64_t kLeadBytes = 8192;

// One row waits for memory. Zen 5 serves a single prefetched stream as fast as any other way, but
// Zen 3 serves four, which its own prefetchers follow, up to two fifths faster.
constexpr bool kPrefersFourStreams = kLanes == 8;

// The address may lie outside the operand, so it is not formed as a pointer.
FASTGEMM_INLINE void prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address));
}

inline uintptr_t address_of(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

// For a kernel that reads B where it lies. It prefetches a little in every step, which disturbs it
// less than bursts do. If it passes over its block once, it stays just ahead of its own loads; if
// more often, the passes share out the next block.
struct Stream {
  uintptr_t next = 0, end = 0;
  int64_t step = 0;  // bytes

  static Stream leading(const void* block, int64_t lead, int64_t step) {
    return {address_of(block) + lead, std::numeric_limits<uintptr_t>::max(), step};
  }
  static Stream over(const void* next_block, int64_t bytes, int64_t steps) {
    return {address_of(next_block), address_of(next_block) + bytes, ceil_div(bytes, steps)};
  }
};

// The same for a kernel that reads kRuns runs of B side by side, one group of runs after another.
template <int kRuns>
class RunStream {
 public:
  RunStream() = default;
  // Runs have `length` elements and lie `stride` apart. A step reads `vector` elements of each.
  RunStream(const Lines& panel, const Lines& next, int64_t rows, int64_t strips, int64_t length,
            int64_t stride, int64_t vector) {
    const int64_t size = size_of(panel.matrix.dtype), run = length * size;
    const bool are_streams = kPrefersFourStreams && run >= 4096;
    const bool in_address_order = strips == 1 && rows <= 4 && stride == length && !are_streams;
    gap_ = (in_address_order ? vector : stride) * size;
    step_ = ceil_div((in_address_order ? kRuns : 1) * vector * size, strips);
    group_ = kRuns * stride * size;
    strip_ = run / strips;
    next_ = address_of((strips > 1 && next.count > 0 ? next : panel).matrix.data);
    if (strips == 1) next_ += ceil_div(kLeadBytes, kRuns * run) * group_;
  }

  // A strip's own stream. This one moves on to the next strip.
  RunStream take_strip() {
    const RunStream taken = *this;
    next_ += strip_;
    return taken;
  }
  RunStream shifted(int64_t bytes) const {
    RunStream moved = *this;
    moved.next_ += bytes;
    return moved;
  }
  RunStream group(int64_t index) const { return shifted(index * group_); }
  FASTGEMM_INLINE void advance() {
    FASTGEMM_UNROLL for (int i = 0; i < kRuns; ++i)
      prefetch(next_ + i * gap_);
    next_ += step_;
  }

 private:
  uintptr_t next_ = 0;
  int64_t step_ = 0, gap_ = 0, group_ = 0, strip_ = 0;  // bytes from one to the next
};

// For a kernel that reads a packed copy: brings in the source of the next one, in bursts.
class Prefetcher {
 public:
  Prefetcher() = default;

  // Spreads `runs` runs of `bytes` bytes, `stride` bytes apart, over `calls` calls of advance().
  Prefetcher(const void* first, int64_t runs, int64_t bytes, int64_t stride, int64_t calls)
      : next_(address_of(first)), runs_(runs) {
    if (stride == bytes) {
      bytes *= runs;
      runs_ = std::min<int64_t>(runs, 1);
    }
    run_lines_ = left_ = ceil_div(bytes + (stride % kLine ? kLine - 2 : next_ % kLine), kLine);
    gap_ = stride - run_lines_ * kLine;
    burst_ = ceil_div(runs_ * run_lines_, calls);
  }

  static Prefetcher of(const Lines& lines, int64_t calls) {
    const Matrix& matrix = lines.matrix;
    const int64_t size = size_of(matrix.dtype);
    if (matrix.col_stride == 1)
      return {matrix.data, lines.count, lines.depth * size, matrix.row_stride * size, calls};
    if (matrix.row_stride != 1 || lines.count == 0) return {};
    return {matrix.data, lines.depth, lines.count * size, matrix.col_stride * size, calls};
  }

  template <int kLocality = 3>  // as for __builtin_prefetch
  FASTGEMM_INLINE void advance() {
    for (int64_t due = burst_; due > 0 && runs_ > 0;) {
      const int64_t lines = std::min(due, left_);
      for (const uintptr_t end = next_ + lines * kLine; next_ != end; next_ += kLine) {
        __builtin_prefetch(reinterpret_cast<const void*>(next_), 0, kLocality);
      }
      due -= lines;
      if ((left_ -= lines) == 0) {
        next_ += gap_;
        left_ = run_lines_;
        --runs_;
      }
    }
  }

 private:
  static constexpr int64_t kLine = 64;
  uintptr_t next_ = 0;  // an integer, since it runs past the end of the operand
  int64_t runs_ = 0, run_lines_ = 0, left_ = 0, gap_ = 0, burst_ = 0;
};

}  // namespace
}  // namespace fastgemm::cpu
