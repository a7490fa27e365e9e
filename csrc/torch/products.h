// The product ops for any device: they check their arguments, allocate, and run the kernels.
#pragma once

#include <torch/csrc/stable/library.h>

#include <span>
#include <vector>

#include "torch/operand.h"

namespace fastgemm {

// A weight's format and shape and a product's precision as one integer, for the ops whose call has
// to be cheap: every argument costs 3% of a tiny layer. The shape of a dense weight is left zero.
struct How {
  explicit How(int64_t bits)
      : precision(static_cast<Precision>(bits & 3)),
        weight{.format = static_cast<FormatId>(bits >> 2 & 15),
               .n = bits >> 6 & kLargestSide,
               .k = bits >> 34 & kLargestSide} {}

  static constexpr int64_t kLargestSide = (1 << 28) - 1;
  Precision precision;
  Weight weight;
};

// Each library defines this once, for its own device. The problems have the same `a`, and no empty
// output. False hands them all to ATen, with nothing written.
bool run_on_device(std::span<const Problem> problems, int32_t device_index);

// These too are defined by each library. The first throws for a format that it lacks.
FormatId parse_format(const char* op, const std::string& name);
// Checks that `stored` holds `weight`, whose format is not dense, and makes that the problem's B.
void use_stored(const Operand& stored, Weight weight, bool backward, Problem& problem);

// These register the ops with a library of kernels.
void register_matrix_ops(torch::stable::detail::StableLibrary& library);
void register_layer_ops(torch::stable::detail::StableLibrary& library);

}  // namespace fastgemm
