// The product ops for any device: they check their arguments, allocate, and call the backend.
#pragma once

#include <torch/csrc/stable/library.h>

#include <span>
#include <vector>

#include "torch/operand.h"

namespace fastgemm {

// Each library defines this once, for its own device. The problems have the same `a`, and no empty
// output. False hands them all to ATen, with nothing written.
bool run_backend(std::span<const Problem> problems, int32_t device_index);

// Checks that `weight` is a packed one with problem.n rows, makes it the problem's B, and sets
// problem.k. Also defined by each library.
void use_packed(const Operand& weight, Problem& problem);

// These register the ops with a library of kernels.
void register_matrix_ops(torch::stable::detail::StableLibrary& library);
void register_layer_ops(torch::stable::detail::StableLibrary& library);

}  // namespace fastgemm
