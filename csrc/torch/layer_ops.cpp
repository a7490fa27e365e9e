// linear, and its forms for stored weights and for layers that share their input.
#include <array>
#include <memory_resource>

#include "torch/aten_product.h"
#include "torch/products.h"

namespace fastgemm {
namespace {

using OptionalText = std::optional<Text>;

// How a layer reads its stored tensor: see linear_stored in schemas.cpp.
struct Reading {
  Weight weight;
  bool backward = false;
  Sizes window;
};

void read_dense(const Operand& stored, const Reading& reading, Problem& problem) {
  check_floating(stored.op, stored.name, stored.type);
  stored.check_dim(2);
  if (reading.backward || !reading.window.empty())
    fail(stored.op, "a dense weight takes no window and no backward: pass a view of it");
  problem.precision = std::min(problem.precision, Precision::high);
  problem.n = stored.sizes[0];
  problem.k = stored.sizes[1];
  problem.b = stored.matrix().transposed();
}

void read_stored(const Operand& stored, const Reading& reading, Problem& problem) {
  Weight weight = reading.weight;
  const int64_t whole[] = {0, weight.n, 0, weight.k};
  const Sizes window = reading.window.empty() ? whole : reading.window;
  const auto fits = [&](int first, int64_t size) {
    return 0 <= window[first] && window[first] <= window[first + 1] && window[first + 1] <= size;
  };
  if (window.size() != 4 || !fits(0, weight.n) || !fits(2, weight.k)) {
    fail(stored.op, "a weight of shape [", weight.n, ", ", weight.k, "] has no window ",
         to_string(window));
  }
  weight.first_feature = window[0];
  weight.first_input = window[2];
  problem.n = window[1] - window[0];
  problem.k = window[3] - window[2];
  if (reading.backward) std::swap(problem.n, problem.k);
  use_stored(stored, weight, reading.backward, problem);
}

// The input of one or more Linear layers.
class LinearInput {
 public:
  LinearInput(const Tensor& x, Precision precision) : x_("linear", "x", x), precision_(precision) {
    x_.check_beside(x_);
    if (x_.dim() == 0) fail(x_.op, "x must have at least one dimension");
  }

  Tensor add_layer(const Tensor& stored, const Reading& reading, const OptionalTensor& bias,
                   const OptionalText& activation, const OptionalTensor& residual) {
    const char* op = x_.op;
    Problem problem{.precision = precision_};
    problem.epilogue.activation = parse_activation(op, activation);
    const Operand w(op, "weight", stored);
    w.check_device(x_);
    const bool dense = reading.weight.format == FormatId::dense;
    dense ? read_dense(w, reading, problem) : read_stored(w, reading, problem);
    if (problem.k != x_.sizes.back()) {
      fail(op, "x of shape ", to_string(x_.sizes), " does not fit a weight of shape [", problem.n,
           ", ", problem.k, "]");
    }
    problem.row_invariant =
        x_.type == ScalarType::Float && precision_ == Precision::highest && !reading.backward;
    std::pmr::vector<int64_t> shape(x_.sizes.begin(), x_.sizes.end(), &memory_);
    shape.back() = problem.n;

    bool wide = x_.is_double() || w.is_double();
    const auto term = [&](const char* name, const OptionalTensor& tensor) {
      if (!tensor) return Matrix{};
      const Operand operand(op, name, *tensor);
      operand.check_beside(x_);
      operand.check_broadcasts_to(shape);
      wide |= operand.is_double();
      return operand.rows(shape, copies_);
    };
    problem.epilogue.addend = term("bias", bias);
    problem.epilogue.residual = term("residual", residual);
    if (wide && !dense) fail(op, "a compressed weight cannot be used with float64 operands");

    Tensor result = allocate_result(x_, shape, x_.type);
    if (result.numel() == 0) return result;
    problem.m = result.numel() / problem.n;
    problem.out = Operand(op, "out", result).rows(shape, copies_);
    problems_.push_back(problem);
    calls_.push_back({result, stored, bias, residual, activation});
    wide_ |= wide;
    return result;
  }

  void run() {
    if (problems_.empty()) return;
    if (!wide_) {
      const Matrix rows = x_.rows(x_.sizes, copies_);
      for (Problem& problem : problems_) problem.a = rows;
      if (run_on_device(problems_, x_.device_index)) return;
    }
    for (const AtenCall& call : calls_)
      run_aten(call.out, x_.tensor, call.weight, true, call.bias, 1, 1, call.activation,
               call.residual);
  }

 private:
  // What ATen needs, should it have to take over.
  struct AtenCall {
    Tensor out, weight;
    OptionalTensor bias, residual;
    OptionalText activation;
  };

  Operand x_;
  Precision precision_;
  bool wide_ = false;
  // Heap allocations would be a tenth of a tiny call.
  std::array<std::byte, 2048> buffer_;
  std::pmr::monotonic_buffer_resource memory_{buffer_.data(), buffer_.size()};
  std::pmr::vector<Problem> problems_{&memory_};
  std::pmr::vector<AtenCall> calls_{&memory_};
  std::vector<Tensor> copies_;
};

Tensor one_layer(const Tensor& x, const Tensor& stored, const Reading& reading,
                 const OptionalTensor& bias, const OptionalText& activation,
                 const OptionalTensor& residual, Precision precision) {
  LinearInput input(x, precision);
  Tensor result = input.add_layer(stored, reading, bias, activation, residual);
  input.run();
  return result;
}

Tensor linear(const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
              const OptionalText& activation, const OptionalTensor& residual,
              const Text& precision) {
  return one_layer(x, weight, {}, bias, activation, residual, parse_precision("linear", precision));
}

Tensor linear_stored(const Tensor& x, const Tensor& stored, const Text& format,
                     int64_t out_features, int64_t in_features, const OptionalTensor& bias,
                     const OptionalText& activation, const OptionalTensor& residual,
                     const Text& precision, bool backward,
                     const std::optional<std::vector<int64_t>>& window) {
  const Weight weight{parse_format("linear", format), {}, out_features, in_features};
  return one_layer(x, stored, {weight, backward, window ? Sizes(*window) : Sizes()}, bias,
                   activation, residual, parse_precision("linear", precision, true));
}

Tensor forward(const Tensor& x, const Tensor& stored, const OptionalTensor& bias, int64_t bits) {
  const How how(bits);
  return one_layer(x, stored, {how.weight}, bias, {}, {}, how.precision);
}

std::vector<Tensor> linear_shared(const Tensor& x, const std::vector<Tensor>& stored,
                                  const std::vector<Text>& formats,
                                  const std::vector<int64_t>& out_features,
                                  const std::vector<OptionalTensor>& biases,
                                  const std::vector<Text>& activations, const Text& precision) {
  const char* op = "linear_shared";
  for (const size_t size :
       {formats.size(), out_features.size(), biases.size(), activations.size()}) {
    if (size != stored.size()) fail(op, "the lists must have the same length");
  }
  LinearInput input(x, parse_precision(op, precision, true));
  std::vector<Tensor> results;
  for (size_t i = 0; i < stored.size(); ++i) {
    const Weight weight{parse_format(op, formats[i]), {}, out_features[i], x.sizes().back()};
    const OptionalText activation =
        activations[i].empty() ? std::nullopt : OptionalText(activations[i]);
    results.push_back(input.add_layer(stored[i], {weight}, biases[i], activation, {}));
  }
  input.run();
  return results;
}

}  // namespace

void register_layer_ops(torch::stable::detail::StableLibrary& library) {
  library.impl("linear", TORCH_BOX(&linear));
  library.impl("linear_stored", TORCH_BOX(&linear_stored));
  library.impl("linear_shared", TORCH_BOX(&linear_shared));
  library.impl("_forward", TORCH_BOX(&forward));
}

}  // namespace fastgemm
