// From tensors to the operands of attention.
#pragma once

#include "cpu/attention/attention.h"
#include "torch/operand.h"

namespace fastgemm {

// Checks that it is [batch, heads, positions, features], in a type that the kernels read.
cpu::Heads heads_of(const Operand& operand);
// For a problem that has its batch and its queries.
void use_keys(const Operand& key, const Operand& value, cpu::Attention& problem);
// For a problem that has all its sizes. A copy is added to `copies` if its rows are not contiguous.
void use_mask(const Operand& mask, cpu::Attention& problem, std::vector<Tensor>& copies);

}  // namespace fastgemm
