#include "torch/operand.h"

#include <sys/mman.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <array>
#include <vector>

namespace fastgemm {
namespace {

// A large result is fresh memory, and faulting it in 4 KiB at a time costs a tenth of the product.
void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr int64_t kHugePage = 1 << 21;
  const int64_t address = reinterpret_cast<intptr_t>(data), first = round_up(address, kHugePage);
  madvise(reinterpret_cast<void*>(first), (address + bytes - first) / kHugePage * kHugePage,
          MADV_HUGEPAGE);
#endif
}

}  // namespace

std::string to_string(Sizes sizes) {
  std::string text;
  for (const int64_t size : sizes) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

std::string to_string(ScalarType type) { return torch::headeronly::toString(type); }

Precision parse_precision(const char* op, const std::string& name, bool allows_int8) {
  if (name == "highest") return Precision::highest;
  if (name == "high") return Precision::high;
  if (name == "int8" && allows_int8) return Precision::int8;
  fail(op, "precision must be 'highest' or 'high', not '", name, "'");
}

Activation parse_activation(const char* op, const std::optional<std::string>& name) {
  if (!name) return Activation::none;
  if (name == "relu") return Activation::relu;
  if (name == "relu6") return Activation::relu6;
  if (name == "gelu") return Activation::gelu;
  if (name == "gelu_tanh") return Activation::gelu_tanh;
  if (name == "silu") return Activation::silu;
  fail(op, "activation must be None, 'relu', 'relu6', 'gelu', 'gelu_tanh' or 'silu', not '", *name,
       "'");
}

void check_floating(const char* op, const char* name, ScalarType type) {
  if (type == ScalarType::Float || type == ScalarType::Half || type == ScalarType::BFloat16 ||
      type == ScalarType::Double)
    return;
  fail(op, name, " must have dtype float32, float16, bfloat16 or float64, not ", to_string(type));
}

ScalarType promote(ScalarType first, ScalarType second) {
  if (first == second) return first;
  return first == ScalarType::Double || second == ScalarType::Double ? ScalarType::Double
                                                                     : ScalarType::Float;
}

Operand::Operand(const char* op, const char* name, const Tensor& tensor)
    : op(op),
      name(name),
      tensor(tensor),
      type(tensor.scalar_type()),
      device_index(tensor.get_device_index()) {
  const auto extents = tensor.sizes();
  sizes = {extents.data(), extents.size()};
  strides = {tensor.strides().data(), extents.size()};
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensor.get(), &device_type));
}

void Operand::check_dim(int64_t expected) const {
  if (dim() != expected)
    fail(op, name, " must be ", expected, "-D, but has shape ", to_string(sizes));
}

void Operand::check_device(const Operand& first) const {
  if (device_type != first.device_type || device_index != first.device_index) {
    fail(op, name, " and ", first.name, " must be on the same device");
  }
}

void Operand::check_beside(const Operand& first) const {
  check_floating(op, name, type);
  check_device(first);
}

void Operand::check_narrow_on_cpu() const {
  check_floating(op, name, type);
  if (is_double()) fail(op, name, " must have at most 32 bits an element");
  if (device_type != aoti_torch_device_type_cpu()) fail(op, name, " must be on the CPU");
}

void Operand::check_broadcasts_to(Sizes shape) const {
  const auto fits = [](int64_t size, int64_t target) { return size == target || size == 1; };
  if (sizes.size() > shape.size() ||
      !std::equal(sizes.rbegin(), sizes.rend(), shape.rbegin(), fits)) {
    fail(op, name, " of shape ", to_string(sizes), " does not broadcast to the result's shape ",
         to_string(shape));
  }
}

Matrix Operand::matrix() const {
  const auto stride = [&](int64_t from_end) {
    return from_end <= dim() && sizes[dim() - from_end] != 1 ? strides[dim() - from_end] : 0;
  };
  const Dtype dtype = type == ScalarType::Half       ? Dtype::f16
                      : type == ScalarType::BFloat16 ? Dtype::bf16
                                                     : Dtype::f32;
  return {const_cast<void*>(tensor.const_data_ptr()), dtype, stride(3), stride(2), stride(1)};
}

Matrix Operand::rows(Sizes shape, std::vector<Tensor>& copies) const {
  Matrix flat = matrix();
  flat.batch_stride = flat.row_stride = 0;
  int64_t inner_rows = 1;
  for (int64_t from_end = 2; from_end <= std::ssize(shape); ++from_end) {
    const int64_t size = shape[shape.size() - from_end], own = dim() - from_end;

    if (size == 1) continue;
    const int64_t stride = own >= 0 && sizes[own] != 1 ? strides[own] : 0;
    if (inner_rows == 1) flat.row_stride = stride;
    if (stride != flat.row_stride * inner_rows) {
      Tensor& copy = copies.emplace_back(allocate(*this, shape, type));
      torch::stable::copy_(copy, tensor);
      return copy.numel() ? Operand(op, name, copy).rows(shape, copies) : Matrix{};
    }
    inner_rows *= size;
  }
  return flat;
}

namespace {

Tensor allocate(const Operand& like, Sizes shape, ScalarType type, bool may_reuse) {
  std::vector<int64_t> strides(shape.size());
  int64_t elements = 1;
  bool overflow = false;
  for (size_t i = shape.size(); i-- > 0;) {
    strides[i] = elements;
    overflow |= __builtin_mul_overflow(elements, std::max<int64_t>(shape[i], 1), &elements);
  }
  using torch::stable::detail::from;
  using torch::stable::detail::to;
  AtenTensorHandle handle;
  if (may_reuse && elements >= 1 << 18 && elements <= 1 << 27 && !overflow &&
      like.tensor.is_cpu() && std::ranges::count(shape, 0) == 0) {
    std::array stack{from(elements), from(type)};
    TORCH_ERROR_CODE_CHECK(
        torch_call_dispatcher("fastgemm::_large_result", "", stack.data(), TORCH_ABI_VERSION));
    TORCH_ERROR_CODE_CHECK(aoti_torch__reinterpret_tensor(
        to<Tensor>(stack[0]).get(), std::ssize(shape), shape.data(), strides.data(), 0, &handle));
  } else if (overflow ||
             aoti_torch_empty_strided(std::ssize(shape), shape.data(), strides.data(),
                                      to<int32_t>(from(type)), like.device_type, like.device_index,
                                      &handle) != AOTI_TORCH_SUCCESS) {
    // PyTorch's own wording, which other libraries look for.
    fail(
        like.op,
        like.tensor.is_cpu() ? "DefaultCPUAllocator: can't allocate memory" : "CUDA out of memory.",
        " (for a result of shape ", to_string(shape), ")");
  }
  Tensor result(handle);
  if (elements >= 1 << 22 && result.numel() > 0 && result.is_cpu())
    prefer_huge_pages(result.mutable_data_ptr(), elements * result.element_size());
  return result;
}

}  // namespace

Tensor allocate(const Operand& like, Sizes shape, ScalarType type) {
  return allocate(like, shape, type, false);
}

Tensor allocate_result(const Operand& like, Sizes shape, ScalarType type) {
  return allocate(like, shape, type, true);
}

}  // namespace fastgemm
