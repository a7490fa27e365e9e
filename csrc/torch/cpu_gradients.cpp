// A layer's backward pass on the CPU.
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <array>
#include <tuple>

#include "torch/products.h"
#include "torch/text.h"

namespace fastgemm {
namespace {

// The gradient of a layer's result, and the products that make the other gradients from it.
class Gradient {
 public:
  Gradient(const Tensor& tensor, Precision precision)
      : grad_("_backward", "grad", tensor), precision_(precision) {
    check(grad_);
    for (const int64_t size : leading(grad_)) m_ *= size;
    n_ = grad_.sizes.back();
    rows_ = grad_.rows(grad_.sizes, copies_);
  }

  // grad @ weight, in the type of grad.
  Tensor of_input(const Operand& weight, int64_t in_features) {
    Problem layer{.n = n_, .k = in_features};
    if (!weight.is_packed()) {
      check_weight(weight, in_features);
      layer.b = weight.matrix().transposed();
    } else {
      use_packed(weight, layer);
      if (layer.k != in_features) refuse(weight);
    }
    std::vector<int64_t> shape(grad_.sizes.begin(), grad_.sizes.end());
    shape.back() = in_features;
    Problem problem{1, m_, in_features, n_, rows_, layer.b.transposed()};
    problem.precision = layer.int16_weight ? Precision::high : precision_;
    problem.int16_weight = layer.int16_weight;
    if (weight.is_packed()) problem.panels = Panels::of_rows;
    return run(problem, allocate(grad_, shape, grad_.type));
  }

  // grad.T @ x, in the weight's type and layout, so that .grad needs no second copy.
  Tensor of_weight(const Operand& weight, const Operand& x) {
    check(x);
    if (!std::ranges::equal(leading(x), leading(grad_))) refuse(x);
    const int64_t k = x.sizes.back();
    check_weight(weight, k);
    Problem problem{1, n_, k, m_, rows_.transposed(), x.rows(x.sizes, copies_)};
    problem.precision = precision_;
    if (weight.strides[1] == 1 || weight.strides[0] != 1)
      return run(problem, allocate(grad_, weight.sizes, weight.type));
    const int64_t flipped[] = {k, n_};
    const Tensor result = run(problem.transposed(), allocate(grad_, flipped, weight.type));
    return torch::stable::transpose(result, 0, 1);
  }

  // ones @ grad, in fp32. Over many rows ATen's cascaded sum is more accurate, and as fast.
  OptionalTensor of_bias() {
    if (m_ > 512) return std::nullopt;
    std::vector<float> ones(m_, 1);
    const Problem problem{1, 1, n_, m_, {ones.data(), Dtype::f32, 0, 0, 1}, rows_};
    return run(problem, allocate(grad_, {&n_, 1}, ScalarType::Float));
  }

 private:
  static Sizes leading(const Operand& operand) { return operand.sizes.first(operand.dim() - 1); }

  Tensor run(Problem problem, Tensor result) {
    const Operand out(grad_.op, "out", result);
    problem.out = out.rows(out.sizes, copies_);
    run_backend({&problem, 1}, grad_.device_index);
    return result;
  }

  void check(const Operand& operand) const {
    operand.check_beside(grad_);
    if (operand.is_double() || operand.dim() == 0)
      fail(grad_.op, operand.name, " must have a dimension, and at most 32 bits an element");
  }

  void check_weight(const Operand& weight, int64_t in_features) const {
    check(weight);
    if (!std::ranges::equal(weight.sizes, std::array{n_, in_features})) refuse(weight);
  }

  [[noreturn]] void refuse(const Operand& operand) const {
    fail(grad_.op, operand.name, " of shape ", to_string(operand.sizes),
         " does not fit a gradient of shape ", to_string(grad_.sizes));
  }

  Operand grad_;
  Precision precision_;
  int64_t m_ = 1, n_;
  std::vector<Tensor> copies_;
  Matrix rows_;
};

Tensor packed_backward(const Tensor& grad, const Tensor& packed, int64_t in_features,
                       const Text& precision) {
  return Gradient(grad, parse_precision("_backward", precision))
      .of_input(Operand("_backward", "packed", packed), in_features);
}

using Gradients = std::tuple<OptionalTensor, OptionalTensor, OptionalTensor>;

Gradients backward(const Tensor& grad, const OptionalTensor& x, const Tensor& tensor,
                   int64_t in_features, bool of_input, bool of_bias, bool high) {
  Gradient gradient(grad, high ? Precision::high : Precision::highest);
  const Operand weight("_backward", "weight", tensor);
  Gradients results;
  auto& [input, parameter, bias] = results;
  if (of_input) input = gradient.of_input(weight, in_features);
  if (x) parameter = gradient.of_weight(weight, Operand(weight.op, "x", *x));
  if (of_bias) bias = gradient.of_bias();
  return results;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fastgemm, m) {
  m.def("_packed_backward(Tensor grad, Tensor packed, int in_features, str precision) -> Tensor");
  // The gradients of the input; of the weight, if the input `x` is given; and of the bias, unless
  // that is better left to ATen's sum.
  m.def(
      "_backward(Tensor grad, Tensor? x, Tensor weight, int in_features, bool of_input, "
      "bool of_bias, bool high) -> (Tensor?, Tensor?, Tensor?)");
}

STABLE_TORCH_LIBRARY_IMPL(fastgemm, CPU, m) {
  m.impl("_packed_backward", TORCH_BOX(&packed_backward));
  m.impl("_backward", TORCH_BOX(&backward));
}

}  // namespace fastgemm
