// Linear layers of which each row chooses its own, for inference.
#include <torch/csrc/stable/library.h>

#include <algorithm>
#include <array>

#include "cpu/grouped/grouped.h"
#include "torch/cpu_threads.h"
#include "torch/products.h"

namespace fastgemm {
namespace {

constexpr const char* kOp = "_grouped_linear";

// A dense stack is [stack, out_features, in_features]. `how` gives the whole of any other.
void use_stack(const Operand& stored, const How& how, cpu::Grouped& grouped) {
  Problem& problem = grouped.product;
  Sizes shape = stored.sizes;
  const int64_t compressed[] = {grouped.stack, how.weight.n / grouped.stack, how.weight.k};
  if (how.weight.format == FormatId::dense) {
    stored.check_dim(3);
    stored.check_narrow_on_cpu();
    problem.b = stored.matrix().transposed();
  } else {
    shape = compressed;
    use_stored(stored, how.weight, false, problem);
  }
  problem.n = shape[1];
  if (shape[0] != grouped.stack || shape[2] != problem.k || problem.k == 0)
    fail(kOp, "x of width ", problem.k, " does not fit weights of shape ", to_string(shape));
}

// `choices` is [tokens, picks]. `x` has a row for each token, or for each pick as the result has.
Tensor grouped_linear(const Tensor& input, const Tensor& weights, const OptionalTensor& biases,
                      int64_t bits, int64_t stack, const Tensor& indices) {
  const Operand x(kOp, "x", input), stored(kOp, "weight", weights), picks(kOp, "choices", indices);
  x.check_dim(2);
  x.check_narrow_on_cpu();
  stored.check_device(x);
  picks.check_dim(2);
  picks.check_device(x);
  if (picks.type != ScalarType::Long || !indices.is_contiguous() || !input.is_contiguous())
    fail(kOp, "x must be contiguous, and choices a contiguous int64 tensor");
  const int64_t rows = indices.numel();
  if (x.sizes[0] != rows && x.sizes[0] != picks.sizes[0])
    fail(kOp, "x of shape ", to_string(x.sizes), " does not fit ", to_string(picks.sizes));
  const std::span choices(static_cast<const int64_t*>(indices.const_data_ptr()), rows);
  const auto is_outside = [&](int64_t choice) { return choice < 0 || choice >= stack; };
  if (stack < 1 || std::ranges::any_of(choices, is_outside))
    fail(kOp, "a choice is not among the ", stack, " weights");

  const How how(bits);
  cpu::Grouped grouped{{.k = x.sizes[1], .a = x.matrix(), .precision = how.precision},
                       stack,
                       choices,
                       x.sizes[0] == rows ? 1 : picks.sizes[1]};
  Problem& problem = grouped.product;
  use_stack(stored, how, grouped);
  problem.row_invariant = x.type == ScalarType::Float && problem.precision == Precision::highest;
  if (biases) {
    const Operand bias(kOp, "bias", *biases);
    bias.check_narrow_on_cpu();
    if (!std::ranges::equal(bias.sizes, std::array{stack, problem.n}) || !biases->is_contiguous())
      fail(kOp, "bias must be contiguous, with a row for each weight");
    problem.epilogue.addend = bias.matrix();
  }
  Tensor result = allocate_result(x, std::array{rows, problem.n}, x.type);
  if (result.numel() == 0) return result;
  problem.out = Operand(kOp, "out", result).matrix();
  cpu::multiply(grouped, cpu::current_machine(), torch_threads());
  return result;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fastgemm, m) {
  m.def(
      "_grouped_linear(Tensor x, Tensor stored, Tensor? bias, int how, int stack, Tensor choices) "
      "-> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(fastgemm, CPU, m) {
  m.impl("_grouped_linear", TORCH_BOX(&grouped_linear));
}

}  // namespace fastgemm
