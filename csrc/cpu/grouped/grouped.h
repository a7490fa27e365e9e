// Products in which each row chooses its own weight from a stack, as in a mixture of experts.
#pragma once

#include <span>

#include "cpu/machine.h"

namespace fastgemm::cpu {

// out[row] = a[row / rows_per_input] @ weight[choices[row]].T + bias[choices[row]]
struct Grouped {
  // Without `m`. A dense stack is the batch of `b`, and any other is `weight`, with one matrix's
  // features after another's. The addend has a contiguous row for each. All rows are contiguous.
  Problem product;
  int64_t stack;
  std::span<const int64_t> choices;  // each less than `stack`
  int64_t rows_per_input;
};

// Weights that no row has chosen are not read.
void multiply(const Grouped& grouped, const Machine& machine, const Threads& threads);

}  // namespace fastgemm::cpu
