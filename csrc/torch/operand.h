// A tensor argument as the kernels see it, and the checks whose errors name it.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <span>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "core/problem.h"

namespace fastgemm {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Sizes = std::span<const int64_t>;

std::string to_string(Sizes sizes);
std::string to_string(ScalarType type);

// Becomes a RuntimeError, as PyTorch's own argument errors are.
template <class... Parts>
[[noreturn]] void fail(const char* op, const Parts&... parts) {
  std::ostringstream message;
  ((message << "fastgemm." << op << ": ") << ... << parts);
  throw std::runtime_error(message.str());
}

Precision parse_precision(const char* op, const std::string& name, bool allows_int8 = false);
Activation parse_activation(const char* op, const std::optional<std::string>& name);
void check_floating(const char* op, const char* name, ScalarType type);
ScalarType promote(ScalarType first, ScalarType second);

// Borrows the tensor, which must outlive it.
struct Operand {
  Operand(const char* op, const char* name, const Tensor& tensor);

  int64_t dim() const { return static_cast<int64_t>(sizes.size()); }
  bool is_double() const { return type == ScalarType::Double; }
  void check_dim(int64_t expected) const;
  // Checks that it is a floating-point tensor on the device of `first`.
  void check_beside(const Operand& first) const;
  void check_device(const Operand& first) const;
  // Checks that it is fp32, fp16 or bf16, and on the CPU.
  void check_narrow_on_cpu() const;
  void check_broadcasts_to(Sizes shape) const;

  // A view of the last three dimensions, with those that are missing or of size 1 broadcast.
  Matrix matrix() const;
  // Broadcast to `shape`, with all dimensions but the last as rows. If no stride can do that, it is
  // a view of a copy, as in F.linear, which is added to `copies`.
  Matrix rows(Sizes shape, std::vector<Tensor>& copies) const;

  const char* op;
  const char* name;
  const Tensor& tensor;
  Sizes sizes, strides;
  ScalarType type;
  int32_t device_type, device_index;
};

// A contiguous tensor on the device of `like`.
Tensor allocate(const Operand& like, Sizes shape, ScalarType type);
// The same for the result of a product, whose memory may be that of an earlier one.
Tensor allocate_result(const Operand& like, Sizes shape, ScalarType type);

}  // namespace fastgemm
