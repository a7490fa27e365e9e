// Connects the ops to the CUDA kernels and to PyTorch's streams and allocator.
#include <torch/csrc/stable/accelerator.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <map>

#include "cuda/launch.h"
#include "torch/products.h"

namespace fastgemm {
namespace {

using torch::stable::detail::from;
using torch::stable::detail::to;

std::atomic<bool> tensor_cores_allowed{false}, hand_over_allowed{true};

void select_cuda(bool tensor_cores, bool hand_over) {
  tensor_cores_allowed = tensor_cores;
  hand_over_allowed = hand_over;
}

cuda::Device device_at(int32_t index) {
  thread_local std::map<int32_t, cuda::Device> known;
  if (!known.contains(index)) {
    const torch::stable::accelerator::DeviceGuard guard(index);
    known.emplace(index, cuda::query_device(index));
  }
  cuda::Device device = known.at(index);
  device.tensor_cores &= tensor_cores_allowed;
  return device;
}

// The stable ABI cannot read PyTorch's cuBLAS settings, so torch_gemm/ops/aten_product.py answers.
bool cublas_may_round(const Problem& problem) {
  constexpr ScalarType kTypes[] = {ScalarType::Float, ScalarType::Half, ScalarType::BFloat16};
  const Dtype dtype = problem.a.dtype == problem.b.dtype ? problem.a.dtype : Dtype::f32;
  std::array stack{from(kTypes[static_cast<int>(dtype)])};
  TORCH_ERROR_CODE_CHECK(
      torch_call_dispatcher("fastgemm::_cublas_may_round", "", stack.data(), TORCH_ABI_VERSION));
  return to<bool>(stack[0]);
}

bool hands_over(std::span<const Problem> problems, const cuda::Device& device) {
  if (!device.has_code) return true;
  const auto cublas_wins = [&](bool tf32) {
    return std::ranges::any_of(problems, [&](const Problem& problem) {
      return cuda::cublas_is_faster(problem, cuda::make_plan(problem, device), tf32);
    });
  };
  if (!hand_over_allowed || !std::ranges::all_of(problems, cuda::cublas_can_read)) return false;
  if (!cublas_wins(true)) return false;  // which spares small calls the question to Python
  const Problem& first = problems.front();
  if (first.a.dtype == Dtype::f16 && first.b.dtype == Dtype::f16) return !cublas_may_round(first);
  return cublas_wins(false) || cublas_may_round(first);
}

// It may be freed once the kernels are queued: the allocator reuses it only on the same stream.
Tensor allocate_workspace(int64_t elements, int32_t device_index) {
  const int64_t stride = 1;
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(1, &elements, &stride, aoti_torch_dtype_float32(),
                                                  aoti_torch_device_type_cuda(), device_index,
                                                  &handle));
  return Tensor(handle);
}

std::string describe_plan(const Tensor& left, const Tensor& right, const std::string& precision) {
  const Operand a("_cuda_plan", "a", left), b(a.op, "b", right);
  for (const Operand* operand : {&a, &b}) {
    operand->check_beside(a);
    operand->check_dim(2);
  }
  Problem problem{1, a.sizes[0], b.sizes[1], a.sizes[1], a.matrix(), b.matrix()};
  if (problem.m == 0 || problem.n == 0) fail(a.op, "the result must not be empty");
  problem.precision = parse_precision(a.op, precision);
  const cuda::Device device = device_at(a.device_index);
  return hands_over({&problem, 1}, device) ? "aten"
                                           : cuda::describe(cuda::make_plan(problem, device));
}

}  // namespace

bool run_on_device(std::span<const Problem> problems, int32_t device_index) {
  const cuda::Device device = device_at(device_index);
  if (hands_over(problems, device)) return false;
  const torch::stable::accelerator::DeviceGuard guard(device_index);
  void* stream;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device_index, &stream));
  for (const Problem& problem : problems) {
    const cuda::Plan plan = cuda::make_plan(problem, device);
    std::optional<Tensor> workspace;
    if (plan.workspace > 0) workspace = allocate_workspace(plan.workspace, device_index);
    void* sums = workspace ? workspace->mutable_data_ptr() : nullptr;
    cuda::launch(problem, plan, device, static_cast<float*>(sums), stream);
  }
  return true;
}

FormatId parse_format(const char* op, const std::string& name) {
  if (name != "dense") fail(op, "'", name, "' is not a weight format that a GPU can use");
  return FormatId::dense;
}

void use_stored(const Operand& stored, Weight, bool, Problem&) {
  fail(stored.op, "a GPU can use only dense weights");
}

STABLE_TORCH_LIBRARY_FRAGMENT(fastgemm, m) {
  m.def("_select_cuda(bool tensor_cores, bool hand_over) -> ()");
  m.def("_cuda_plan(Tensor a, Tensor b, str precision) -> str");
}

STABLE_TORCH_LIBRARY_IMPL(fastgemm, CUDA, m) {
  register_matrix_ops(m);
  register_layer_ops(m);
  m.impl("_cuda_plan", TORCH_BOX(&describe_plan));
}

STABLE_TORCH_LIBRARY_IMPL(fastgemm, CompositeExplicitAutograd, m) {
  m.impl("_select_cuda", TORCH_BOX(&select_cuda));
}

}  // namespace fastgemm
