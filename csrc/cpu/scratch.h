// Per-thread working memory.
#pragma once

#include <cstdint>

namespace fastgemm::cpu {

enum class Slot {
  a,
  a_scales,
  a_stats,
  a_outliers,
  plain_a,
  refused_a,
  refused_sums,
  remainders,
  remainder_starts,
  b,
  b_values,
  bias,
  decoded,
  sums,
  partial_products,
  scores,
  weighted,
  rows,
  gathered,
  to_scatter,
  count
};

// This thread's buffer for `slot`, aligned to 64 bytes and valid until the slot is asked for again.
// Buffers are kept between calls. Their sizes follow the blocking, never the matrices.
void* scratch_bytes(Slot slot, int64_t bytes);

template <class T>
T* scratch(Slot slot, int64_t count) {
  return static_cast<T*>(scratch_bytes(slot, count * static_cast<int64_t>(sizeof(T))));
}

}  // namespace fastgemm::cpu
