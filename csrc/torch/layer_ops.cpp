// linear, and its forms for packed weights and for layers that share their input.
#include <array>
#include <memory_resource>

#include "torch/aten_product.h"
#include "torch/products.h"

namespace fastgemm {
namespace {

using OptionalText = std::optional<Text>;

// The input of one or more Linear layers.
class LinearInput {
 public:
  LinearInput(const Tensor& x, Precision precision) : x_("linear", "x", x), precision_(precision) {
    x_.check_beside(x_);
    if (x_.dim() == 0) fail(x_.op, "x must have at least one dimension");
  }

  // `packed_features` is the weight's out_features if it is a packed one.
  Tensor add_layer(const Tensor& weight, std::optional<int64_t> packed_features,
                   const OptionalTensor& bias, const OptionalText& activation,
                   const OptionalTensor& residual) {
    const char* op = x_.op;
    Problem problem{.precision = precision_};
    problem.epilogue.activation = parse_activation(op, activation);
    const Operand w(op, "weight", weight);
    w.check_device(x_);
    if (packed_features) {
      problem.n = *packed_features;
      use_packed(w, problem);
    } else {
      w.check_beside(x_);
      w.check_dim(2);
      problem.n = w.sizes[0];
      problem.k = w.sizes[1];
      problem.b = w.matrix().transposed();
    }
    if (problem.k != x_.sizes.back()) {
      fail(op, "x of shape ", to_string(x_.sizes), " does not fit a weight of shape [", problem.n,
           ", ", problem.k, "]");
    }
    problem.row_invariant = x_.type == ScalarType::Float && problem.precision == Precision::highest;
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
    if (wide && packed_features) fail(op, "a packed weight cannot be used with float64 operands");

    Tensor result = allocate(x_, shape, x_.type);
    if (result.numel() == 0) return result;
    problem.m = result.numel() / problem.n;
    problem.out = Operand(op, "out", result).rows(shape, copies_);
    problems_.push_back(problem);
    layers_.push_back({result, weight, bias, residual, activation});
    wide_ |= wide;
    return result;
  }

  void run() {
    if (problems_.empty()) return;
    if (!wide_) {
      const Matrix rows = x_.rows(x_.sizes, copies_);
      for (Problem& problem : problems_) problem.a = rows;
      if (run_backend(problems_, x_.device_index)) return;
    }
    for (const Layer& layer : layers_) {
      run_aten(layer.out, x_.tensor, layer.weight, true, layer.bias, 1, 1, layer.activation,
               layer.residual);
    }
  }

 private:
  struct Layer {
    Tensor out, weight;
    OptionalTensor bias, residual;
    OptionalText activation;
  };

  Operand x_;
  Precision precision_;
  bool wide_ = false;
  // Heap allocations would be a tenth of a tiny call.
  std::array<std::byte, 1024> buffer_;
  std::pmr::monotonic_buffer_resource memory_{buffer_.data(), buffer_.size()};
  std::pmr::vector<Problem> problems_{&memory_};
  std::pmr::vector<Layer> layers_{&memory_};
  std::vector<Tensor> copies_;
};

Tensor one_layer(const Tensor& x, const Tensor& weight, std::optional<int64_t> packed_features,
                 const OptionalTensor& bias, const OptionalText& activation,
                 const OptionalTensor& residual, Precision precision) {
  LinearInput input(x, precision);
  Tensor result = input.add_layer(weight, packed_features, bias, activation, residual);
  input.run();
  return result;
}

Tensor linear(const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
              const OptionalText& activation, const OptionalTensor& residual,
              const Text& precision) {
  return one_layer(x, weight, {}, bias, activation, residual, parse_precision("linear", precision));
}

Tensor linear_packed(const Tensor& x, const Tensor& packed, int64_t out_features,
                     const OptionalTensor& bias, const OptionalText& activation,
                     const OptionalTensor& residual, const Text& precision) {
  return one_layer(x, packed, out_features, bias, activation, residual,
                   parse_precision("linear", precision));
}

std::optional<int64_t> if_packed(const Tensor& weight, int64_t out_features) {
  const bool packed = Operand("linear", "weight", weight).is_packed();
  return packed ? std::optional(out_features) : std::nullopt;
}

Tensor forward(const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
               int64_t out_features, bool high) {
  return one_layer(x, weight, if_packed(weight, out_features), bias, {}, {},
                   high ? Precision::high : Precision::highest);
}

std::vector<Tensor> linear_shared(const Tensor& x, const std::vector<Tensor>& weights,
                                  const std::vector<OptionalTensor>& biases,
                                  const std::vector<int64_t>& out_features,
                                  const std::vector<Text>& activations, const Text& precision) {
  if (biases.size() != weights.size() || out_features.size() != weights.size() ||
      activations.size() != weights.size()) {
    fail("linear_shared",
         "weights, biases, out_features and activations must have the same length");
  }
  LinearInput input(x, parse_precision("linear_shared", precision));
  std::vector<Tensor> results;
  for (size_t i = 0; i < weights.size(); ++i) {
    const OptionalText activation =
        activations[i].empty() ? std::nullopt : OptionalText(activations[i]);
    results.push_back(input.add_layer(weights[i], if_packed(weights[i], out_features[i]), biases[i],
                                      activation, {}));
  }
  input.run();
  return results;
}

}  // namespace

void register_layer_ops(torch::stable::detail::StableLibrary& library) {
  library.impl("linear", TORCH_BOX(&linear));
  library.impl("linear_packed", TORCH_BOX(&linear_packed));
  library.impl("linear_shared", TORCH_BOX(&linear_shared));
  library.impl("_forward", TORCH_BOX(&forward));
}

}  // namespace fastgemm
