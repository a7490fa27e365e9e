// The ops that make, check, measure and read stored weights, in any format.
#include <torch/csrc/stable/ops.h>

#include "cpu/stored.h"
#include "torch/cpu_threads.h"
#include "torch/products.h"
#include "torch/text.h"

namespace fastgemm {
namespace {

std::span<const cpu::Format> all_formats() { return cpu::kPortableKernels.formats; }

const cpu::Format& format_of(const char* op, const Weight& weight) {
  if (static_cast<size_t>(weight.format) >= all_formats().size()) fail(op, "no such weight format");
  if (std::min(weight.n, weight.k) < 0 || std::max(weight.n, weight.k) > How::kLargestSide)
    fail(op, "a stored weight's sizes must be from 0 to ", How::kLargestSide);
  return cpu::kPortableKernels.format(weight.format);
}

ScalarType type_of(const cpu::StoredShape& shape) {
  return shape.element == cpu::StoredShape::Element::buffer ? ScalarType::Short : ScalarType::Half;
}

Weight dense_weight(const Operand& matrix) {
  matrix.check_dim(2);
  matrix.check_narrow_on_cpu();
  return {FormatId::dense, matrix.matrix(), matrix.sizes[0], matrix.sizes[1]};
}

// Gives `weight` the memory of `stored`, once that has been checked against its format and shape.
Weight opened(const Operand& stored, Weight weight) {
  const cpu::Format& format = format_of(stored.op, weight);
  const auto refuse = [&](const std::string& reason) {
    fail(stored.op, "the tensor is not a weight of shape [", weight.n, ", ", weight.k,
         "] in the format '", format.name, "': ", reason);
  };
  if (weight.format == FormatId::dense) {
    const Weight found = dense_weight(stored);
    if (found.n != weight.n || found.k != weight.k) refuse("it is " + to_string(stored.sizes));
    return found;
  }
  const cpu::StoredShape shape = format.shape(weight.n, weight.k);
  const bool has_type = stored.type == type_of(shape) || stored.type == ScalarType::Half;
  if (!has_type || !std::ranges::equal(stored.sizes, shape.sizes())) {
    refuse("it is " + to_string(stored.type) + to_string(stored.sizes) + " instead of " +
           to_string(type_of(shape)) + to_string(shape.sizes()));
  }
  if (!stored.tensor.is_contiguous()) refuse("it is not contiguous");
  weight.stored.data = const_cast<void*>(stored.tensor.const_data_ptr());
  try {
    if (format.check) format.check(weight);
  } catch (const std::invalid_argument& error) {
    refuse(error.what());
  }
  return weight;
}

Weight opened(const char* op, const Tensor& stored, const Text& format, int64_t n, int64_t k) {
  return opened(Operand(op, "stored", stored), {parse_format(op, format), {}, n, k});
}

std::vector<std::string> format_names() {
  std::vector<std::string> names;
  for (const cpu::Format& format : all_formats()) names.emplace_back(format.name);
  return names;
}

std::tuple<int64_t, int64_t> format_units(const Text& name) {
  const cpu::Format& format = cpu::kPortableKernels.format(parse_format("_format_units", name));
  return {format.group, format.input_unit};
}

cpu::StoredShape shape_of(const char* op, const Weight& weight) {
  const cpu::Format& format = format_of(op, weight);
  if (!format.shape) fail(op, "a dense weight is not encoded");
  return format.shape(weight.n, weight.k);
}

int64_t stored_bytes(const Text& format, int64_t n, int64_t k) {
  return shape_of("_stored_bytes", {parse_format("_stored_bytes", format), {}, n, k}).bytes();
}

Tensor encode(const Tensor& tensor, const Text& format, const OptionalTensor& balance) {
  const Operand matrix("_encode", "weight", tensor);
  const Weight source = dense_weight(matrix);
  Weight to{parse_format(matrix.op, format), {}, source.n, source.k};
  const cpu::StoredShape shape = shape_of(matrix.op, to);
  Tensor stored = allocate(matrix, shape.sizes(), type_of(shape));
  to.stored.data = stored.mutable_data_ptr();
  if (balance && (balance->scalar_type() != ScalarType::Float || !balance->is_contiguous() ||
                  balance->numel() != source.k))
    fail(matrix.op, "balance must be a contiguous float32 tensor with an element for each column");
  cpu::encode({source, balance ? static_cast<const float*>(balance->const_data_ptr()) : nullptr},
              to, cpu::current_machine(), torch_threads());
  return stored;
}

Tensor decode(const Tensor& stored, const Text& format, int64_t n, int64_t k, const Tensor& indices,
              ScalarType type) {
  const Operand rows("_decode", "rows", indices);
  const Weight weight = opened(rows.op, stored, format, n, k);
  rows.check_dim(1);
  if (rows.type != ScalarType::Long || !indices.is_contiguous())
    fail(rows.op, "rows must be a contiguous int64 tensor");
  const std::span wanted(static_cast<const int64_t*>(indices.const_data_ptr()), rows.sizes[0]);
  for (const int64_t row : wanted) {
    if (row < 0 || row >= n) {
      throw std::out_of_range("index " + std::to_string(row) + " is out of range for a weight of " +
                              std::to_string(n) + " rows");
    }
  }
  Tensor result = allocate(rows, std::array{rows.sizes[0], k}, type);
  cpu::decode_rows(weight, wanted, dense_weight(Operand(rows.op, "the result", result)).stored,
                   cpu::current_machine(), torch_threads());
  return result;
}

double rounding_error(const Tensor& tensor, const Tensor& stored, const Text& format) {
  const char* op = "_rounding_error";
  const Weight given = dense_weight(Operand(op, "given", tensor));
  return cpu::rounding_error(given, opened(op, stored, format, given.n, given.k),
                             cpu::current_machine(), torch_threads());
}

}  // namespace

FormatId parse_format(const char* op, const std::string& name) try {
  return cpu::find_format(name);
} catch (const std::invalid_argument& error) {
  fail(op, error.what());
}

void use_stored(const Operand& stored, Weight weight, bool backward, Problem& problem) {
  weight = opened(stored, weight);
  const int64_t group = format_of(stored.op, weight).group;
  if (weight.first_feature % group) fail(stored.op, "a window must start at a multiple of ", group);
  cpu::use_weight(weight, backward, cpu::current_machine(), problem);
}

STABLE_TORCH_LIBRARY_FRAGMENT(fastgemm, m) {
  m.def("_formats() -> str[]");
  m.def("_format_units(str format) -> (int, int)");
  m.def("_stored_bytes(str format, int out_features, int in_features) -> int");
  m.def("_encode(Tensor weight, str format, Tensor? balance=None) -> Tensor");
  m.def(
      "_decode(Tensor stored, str format, int out_features, int in_features, Tensor rows, "
      "ScalarType dtype) -> Tensor");
  m.def("_rounding_error(Tensor given, Tensor stored, str format) -> float");
}

STABLE_TORCH_LIBRARY_IMPL(fastgemm, CPU, m) {
  m.impl("_encode", TORCH_BOX(&encode));
  m.impl("_decode", TORCH_BOX(&decode));
  m.impl("_rounding_error", TORCH_BOX(&rounding_error));
}

STABLE_TORCH_LIBRARY_IMPL(fastgemm, CompositeExplicitAutograd, m) {
  m.impl("_formats", TORCH_BOX(&format_names));
  m.impl("_format_units", TORCH_BOX(&format_units));
  m.impl("_stored_bytes", TORCH_BOX(&stored_bytes));
}

}  // namespace fastgemm
