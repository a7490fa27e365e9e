// softmax(scale * query @ key.T + mask) @ value, a block of queries at a time, so that the scores
// never leave the cache.
#pragma once

#include "core/problem.h"
#include "cpu/machine.h"
#include "cpu/threads.h"

namespace fastgemm::cpu {

// Matrices by batch entry and head. `matrix.batch_stride` leads from head to head.
struct Heads {
  Matrix matrix;
  int64_t entry_stride = 0;
  int64_t sharers = 1;  // query heads that use each of these

  Matrix of(int64_t entry, int64_t head, int64_t row = 0) const {
    Matrix by_entry = matrix.from(head / sharers, row, 0);
    by_entry.batch_stride = entry_stride;
    return by_entry.from(entry, 0, 0);
  }
};

// Every size is positive.
struct Attention {
  int64_t batch, heads, queries, keys, key_features, value_features;
  Heads query, key, value, out;
  Heads mask;  // added to the scores, unless null
  float scale;
  bool causal;  // query i sees keys 0 to i
};

void attend(const Attention& attention, const Machine& machine, const Threads& threads);

}  // namespace fastgemm::cpu
