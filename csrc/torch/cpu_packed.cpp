// The ops that make, measure and read stored weights, whose formats docs/formats.md describes.
#include <torch/csrc/stable/ops.h>

#include "cpu/int16_weight.h"
#include "cpu/rounding_error.h"
#include "torch/cpu_threads.h"
#include "torch/products.h"

namespace fastgemm {
namespace {

cpu::Int16Weight open_int16(const Operand& packed) {
  if (packed.type != ScalarType::Short || packed.dim() != 1 || !packed.tensor.is_contiguous()) {
    fail(packed.op, "a packed weight must be a contiguous 1-D int16 or 3-D float16 tensor");
  }
  return cpu::Int16Weight::checked(packed.tensor.const_data_ptr(), packed.sizes[0] * 2);
}

Tensor pack_int16(const Tensor& tensor) {
  const Operand weight("_pack_int16", "weight", tensor);
  weight.check_dim(2);
  weight.check_beside(weight);
  if (weight.is_double()) fail(weight.op, "a float64 weight cannot be packed");
  const int64_t n = weight.sizes[0], k = weight.sizes[1], size = cpu::Int16Weight::bytes(n, k) / 2;
  Tensor packed = allocate(weight, {&size, 1}, ScalarType::Short);
  cpu::Int16Weight::pack(weight.matrix(), n, k, packed.mutable_data_ptr(), torch_threads());
  return packed;
}

Tensor pack_panels(const Tensor& tensor) {
  const Operand weight("_pack_panels", "weight", tensor);
  weight.check_dim(2);
  if (weight.type != ScalarType::Half || !tensor.is_contiguous())
    fail(weight.op, "weight must be a contiguous float16 tensor");
  const int64_t n = weight.sizes[0], k = weight.sizes[1];
  const int64_t shape[] = {ceil_div(n, kStoredPanel), k, kStoredPanel};
  Tensor packed = allocate(weight, shape, ScalarType::Half);
  const auto* from = static_cast<const uint16_t*>(tensor.const_data_ptr());
  auto* to = static_cast<uint16_t*>(packed.mutable_data_ptr());
  const auto pack = [&](int64_t begin, int64_t end) {
    constexpr int64_t kRun = 128;  // of each row: that much of the panel stays in L1
    for (int64_t first = begin * kStoredPanel; first < end * kStoredPanel; first += kStoredPanel) {
      for (int64_t run = 0; run < k; run += kRun) {
        for (int64_t row = first; row < first + kStoredPanel; ++row) {
          for (int64_t i = run; i < std::min(run + kRun, k); ++i)
            to[first * k + i * kStoredPanel + row - first] = row < n ? from[row * k + i] : 0;
        }
      }
    }
  };
  torch::stable::parallel_for(0, shape[0], grain(k * kStoredPanel), pack);
  return packed;
}

// The rows with these indices of an [n, k] weight. read(row, to) writes one, as T.
template <class T, class Read>
Tensor gather_rows(const char* op, const Tensor& indices, int64_t n, int64_t k, ScalarType type,
                   Read read) {
  const Operand rows(op, "rows", indices);
  rows.check_dim(1);
  if (rows.type != ScalarType::Long) fail(op, "rows must have dtype int64");
  const int64_t shape[] = {rows.sizes[0], k};
  const auto row = [&, first = static_cast<const int64_t*>(indices.const_data_ptr())](int64_t i) {
    return first[i * rows.strides[0]];
  };
  for (int64_t i = 0; i < shape[0]; ++i) {
    if (row(i) < 0 || row(i) >= n) {
      throw std::out_of_range("index " + std::to_string(row(i)) +
                              " is out of range for a weight of " + std::to_string(n) + " rows");
    }
  }
  Tensor result = allocate(rows, shape, type);
  T* out = static_cast<T*>(result.mutable_data_ptr());
  torch::stable::parallel_for(0, shape[0], grain(k), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) read(row(i), out + i * k);
  });
  return result;
}

Tensor unpack_int16(const Tensor& tensor, const Tensor& indices, int64_t in_features) {
  const Operand packed("_unpack_int16", "packed", tensor);
  const cpu::Int16Weight weight = open_int16(packed);
  if (weight.header().k != in_features) fail(packed.op, "in_features must be ", weight.header().k);
  return gather_rows<float>(packed.op, indices, weight.header().n, in_features, ScalarType::Float,
                            [&](int64_t row, float* to) { weight.unpack_row(row, to); });
}

Tensor unpack_panels(const Tensor& tensor, const Tensor& indices, int64_t out_features) {
  const Operand packed("_unpack_panels", "packed", tensor);
  packed.check_dim(3);
  Problem layer{.n = out_features};
  use_packed(packed, layer);
  const auto read = [&](int64_t row, uint16_t* to) {
    const auto* from = static_cast<const uint16_t*>(layer.b_from(0, 0, row).data);
    for (int64_t i = 0; i < layer.k; ++i) to[i] = from[i * kStoredPanel];
  };
  return gather_rows<uint16_t>(packed.op, indices, layer.n, layer.k, ScalarType::Half, read);
}

double rounding_error(const Tensor& given_tensor, const Tensor& stored_tensor) {
  const Operand given("_rounding_error", "given", given_tensor),
      stored(given.op, "stored", stored_tensor);
  given.check_dim(2);
  for (const Operand* operand : {&given, &stored}) {
    if (operand->is_double() || !operand->tensor.is_contiguous())
      fail(given.op, operand->name, " must be contiguous, and of at most 32 bits");
  }
  given.check_beside(given);
  Problem layer{.n = given.sizes[0], .k = given.sizes[1]};
  if (stored.type == ScalarType::Short) {
    use_packed(stored, layer);
  } else {
    stored.check_beside(given);
  }
  if (layer.int16_weight ? layer.k != given.sizes[1]
                         : !std::ranges::equal(stored.sizes, given.sizes))
    fail(given.op, "the shapes differ");
  return cpu::rounding_error(given.matrix(), stored.matrix(), layer.int16_weight, layer.n, layer.k,
                             cpu::current_machine(), torch_threads());
}

}  // namespace

void use_packed(const Operand& weight, Problem& problem) {
  bool fits;
  if (weight.type == ScalarType::Half && weight.dim() == 3 && weight.tensor.is_contiguous()) {
    problem.k = weight.sizes[1];
    problem.b = {weight.matrix().data, Dtype::f16, problem.k * kStoredPanel, kStoredPanel, 1};
    problem.panels = Panels::of_columns;
    fits = problem.n >= 0 && weight.sizes[0] == ceil_div(problem.n, kStoredPanel) &&
           weight.sizes[2] == kStoredPanel;
  } else {
    const cpu::Int16Weight::Header& header = open_int16(weight).header();
    problem.k = header.k;
    problem.int16_weight = &header;
    problem.precision = Precision::high;
    fits = header.n == problem.n;
  }
  if (!fits) fail(weight.op, "the packed weight does not have ", problem.n, " output features");
}

STABLE_TORCH_LIBRARY_FRAGMENT(fastgemm, m) {
  m.def("_pack_int16(Tensor weight) -> Tensor");
  m.def("_rounding_error(Tensor given, Tensor stored) -> float");
  m.def("_pack_panels(Tensor weight) -> Tensor");
  m.def("_unpack_panels(Tensor packed, Tensor rows, int out_features) -> Tensor");
  m.def("_unpack_int16(Tensor packed, Tensor rows, int in_features) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(fastgemm, CPU, m) {
  m.impl("_pack_int16", TORCH_BOX(&pack_int16));
  m.impl("_rounding_error", TORCH_BOX(&rounding_error));
  m.impl("_pack_panels", TORCH_BOX(&pack_panels));
  m.impl("_unpack_panels", TORCH_BOX(&unpack_panels));
  m.impl("_unpack_int16", TORCH_BOX(&unpack_int16));
}

}  // namespace fastgemm
