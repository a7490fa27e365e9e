// softmax(scale * query @ key.T + mask) @ value, a block of queries and of keys at a time, so that
// the scores never leave the cache (the running softmax is FlashAttention's).
#pragma once

#include "cpu/machine.h"

namespace fastgemm::cpu {

// Matrices by batch entry and head. `matrix.batch_stride` leads from head to head.
struct Heads {
  Matrix matrix;
  int64_t entry_stride = 0;

  Matrix of(int64_t entry, int64_t head, int64_t row = 0) const {
    Matrix by_entry = matrix.from(head, row, 0);
    by_entry.batch_stride = entry_stride;
    return by_entry.from(entry, 0, 0);
  }
};

// Every size is positive. Each key head serves `heads / key_heads` consecutive query heads.
struct Attention {
  int64_t batch, heads, key_heads, queries, keys, key_features, value_features;
  Heads query, key, value, out;
  Heads mask;            // added to the scores, unless null. Its rows are contiguous
  bool boolean = false;  // the mask has a byte for each score instead, and zero hides it
  float scale = 1;
  bool causal = false;  // query i sees keys 0 to i

  // The same, on some of the batch entries.
  Attention entries(Range some) const;
};

void attend(const Attention& attention, const Machine& machine, const Threads& threads);

}  // namespace fastgemm::cpu
