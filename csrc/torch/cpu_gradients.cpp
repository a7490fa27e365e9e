// A layer's backward pass on the CPU.
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <array>
#include <tuple>

#include "torch/products.h"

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
  Tensor of_input(const Operand& stored, Weight weight) {
    Problem problem{1, m_, weight.k, n_, rows_};
    problem.precision = precision_;
    if (weight.format == FormatId::dense) {
      check(stored);
      stored.check_dim(2);
      weight.n = stored.sizes[0];
      problem.n = stored.sizes[1];
      problem.b = stored.matrix();
    } else {
      use_stored(stored, weight, true, problem);
    }
    if (weight.n != n_) refuse(stored);
    std::vector<int64_t> shape(grad_.sizes.begin(), grad_.sizes.end());
    shape.back() = problem.n;
    return run(problem, allocate_result(grad_, shape, grad_.type));
  }

  // grad.T @ x, in the type and layout asked for, so that .grad needs no second copy.
  Tensor of_weight(const Operand& x, ScalarType type, bool column_major) {
    check(x);
    if (!std::ranges::equal(leading(x), leading(grad_))) refuse(x);
    const int64_t k = x.sizes.back();
    if (type == ScalarType::Double) fail(x.op, "the weight must have at most 32 bits an element");
    check_floating(x.op, "the weight", type);
    Problem problem{1, n_, k, m_, rows_.transposed(), x.rows(x.sizes, copies_)};
    problem.precision = precision_;
    if (!column_major) return run(problem, allocate_result(grad_, std::array{n_, k}, type));
    const int64_t flipped[] = {k, n_};
    const Tensor result = run(problem.transposed(), allocate_result(grad_, flipped, type));
    return torch::stable::transpose(result, 0, 1);
  }

  // ones @ grad, in fp32. Over many rows ATen's cascaded sum is more accurate, and as fast.
  OptionalTensor of_bias() {
    if (m_ > 512) return std::nullopt;
    std::vector<float> ones(m_, 1);
    const Problem problem{1, 1, n_, m_, {ones.data(), Dtype::f32, 0, 0, 1}, rows_};
    return run(problem, allocate_result(grad_, {&n_, 1}, ScalarType::Float));
  }

 private:
  static Sizes leading(const Operand& operand) { return operand.sizes.first(operand.dim() - 1); }

  Tensor run(Problem problem, Tensor result) {
    const Operand out(grad_.op, "out", result);
    problem.out = out.rows(out.sizes, copies_);
    run_on_device({&problem, 1}, grad_.device_index);
    return result;
  }

  void check(const Operand& operand) const {
    operand.check_beside(grad_);
    if (operand.is_double() || operand.dim() == 0)
      fail(grad_.op, operand.name, " must have a dimension, and at most 32 bits an element");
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

using Gradients = std::tuple<OptionalTensor, OptionalTensor, OptionalTensor>;

Gradients backward(const Tensor& grad, const OptionalTensor& stored, int64_t bits,
                   const OptionalTensor& x, ScalarType weight_type, bool column_major,
                   bool of_bias) {
  const How how(bits);
  Gradient gradient(grad, std::min(how.precision, Precision::high));
  Gradients results;
  auto& [input, parameter, bias] = results;
  if (stored) input = gradient.of_input(Operand("_backward", "weight", *stored), how.weight);
  if (x) parameter = gradient.of_weight(Operand("_backward", "x", *x), weight_type, column_major);
  if (of_bias) bias = gradient.of_bias();
  return results;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fastgemm, m) {
  // The gradients of the input, if the weight is given; of the weight, if the input `x` is; and of
  // the bias, unless that is better left to ATen's sum.
  m.def(
      "_backward(Tensor grad, Tensor? stored, int how, Tensor? x, ScalarType weight_type, "
      "bool column_major, bool of_bias) -> (Tensor?, Tensor?, Tensor?)");
}

STABLE_TORCH_LIBRARY_IMPL(fastgemm, CPU, m) { m.impl("_backward", TORCH_BOX(&backward)); }

}  // namespace fastgemm
