// The way from the native ops to PyTorch's own kernels.
#pragma once

#include <torch/csrc/stable/ops.h>

#include <array>

#include "torch/operand.h"
#include "torch/text.h"

namespace fastgemm {

// Calls the Python fallback in torch_gemm/ops/aten_product.py, which serves fp64 and what a device
// declines.
inline void run_aten(const Tensor& out, const Tensor& a, const Tensor& b, bool transpose_b,
                     const OptionalTensor& addend, double alpha, double beta,
                     const std::optional<Text>& activation, const OptionalTensor& residual) {
  using torch::stable::detail::from;
  std::array stack{
      from(out),     from(a),     from(b),    from(transpose_b),
      from(addend),  from(alpha), from(beta), from(std::optional<std::string>(activation)),
      from(residual)};
  TORCH_ERROR_CODE_CHECK(
      torch_call_dispatcher("fastgemm::_aten_product", "", stack.data(), TORCH_ABI_VERSION));
}

}  // namespace fastgemm
