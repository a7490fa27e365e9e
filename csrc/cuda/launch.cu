#include "cuda/launch.h"

#include <cuda_runtime.h>

#include <algorithm>
#include <stdexcept>

#include "cuda/kernels/fma.cuh"
#include "cuda/kernels/reduce.cuh"
#include "cuda/kernels/stream.cuh"
#include "cuda/kernels/tensor.cuh"
#include "cuda/kernels/tile.cuh"

namespace fastgemm::cuda {
namespace {

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string("fastgemm: CUDA error: ") + cudaGetErrorString(status));
}

struct Entry {
  void (*kernel)(Job);
  int shared_words;
};

template <class Math>
Entry tile_entry(const Plan& plan) {
  return {plan.vectors ? tile_kernel<Math, true> : tile_kernel<Math, false>,
          TileMemory<Math>::kWords};
}

template <int kRows, Dtype kType>
Entry stream_entry(bool along_k) {
  return {along_k ? stream_kernel<kRows, kType, true> : stream_kernel<kRows, kType, false>,
          kWarps * kRows * stream_tile(kRows, kType, along_k).cols};
}

template <int kRows>
Entry stream_entry(const Source& b) {
  if (b.matrix.dtype == Dtype::f16) return stream_entry<kRows, Dtype::f16>(b.along_k);
  if (b.matrix.dtype == Dtype::bf16) return stream_entry<kRows, Dtype::bf16>(b.along_k);
  return stream_entry<kRows, Dtype::f32>(b.along_k);
}

Entry entry_of(const Plan& plan, const Source& b) {
  switch (plan.kernel) {
    case Kernel::stream:
      return plan.tile.rows == 1 ? stream_entry<1>(b) : stream_entry<kStreamRows>(b);
    case Kernel::fma:
      return tile_entry<FmaMath>(plan);
    case Kernel::f16:
      return tile_entry<TensorMath<Dtype::f16>>(plan);
    case Kernel::bf16:
      return tile_entry<TensorMath<Dtype::bf16>>(plan);
    case Kernel::tf32_1x1:
      return tile_entry<TensorMath<Dtype::f32>>(plan);
    case Kernel::tf32_2x1:
      return tile_entry<TensorMath<Dtype::f32, true, false>>(plan);
    case Kernel::tf32_1x2:
      return tile_entry<TensorMath<Dtype::f32, false, true>>(plan);
    case Kernel::tf32_2x2:
      return tile_entry<TensorMath<Dtype::f32, true, true>>(plan);
  }
  throw std::logic_error("fastgemm: unknown kernel");
}

void launch_grid(const Entry& entry, Job job, int64_t blocks, int64_t parts, const Device& device,
                 void* stream) {
  if (blocks > INT32_MAX)
    throw std::runtime_error("fastgemm: the result is too large for a CUDA grid");
  cudaLaunchConfig_t config{};
  config.blockDim = dim3(kThreads);
  config.dynamicSmemBytes = entry.shared_words * sizeof(uint32_t);
  config.stream = static_cast<cudaStream_t>(stream);
  for (; job.first_batch < job.problem.batch; job.first_batch += device.max_batch) {
    config.gridDim =
        dim3(blocks, parts, std::min(job.problem.batch - job.first_batch, device.max_batch));
    check(cudaLaunchKernelEx(&config, entry.kernel, job));
  }
}

}  // namespace

Device query_device(int index) {
  int multiprocessors;
  check(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, index));
  // Code for an older architecture may run on this one, and then has no tensor-core instructions.
  cudaFuncAttributes code;
  const cudaError_t status = cudaFuncGetAttributes(&code, reduce_kernel);
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction ||
      status == cudaErrorUnsupportedPtxVersion) {
    cudaGetLastError();
    return {.multiprocessors = multiprocessors, .tensor_cores = false, .has_code = false};
  }
  check(status);
  return {multiprocessors, code.ptxVersion >= 80};
}

void launch(const Problem& given, const Plan& plan, const Device& device, float* workspace,
            void* stream) {
  const Problem problem = plan.transposed ? given.transposed() : given;
  const Job job{problem, plan, source_a(problem), source_b(problem), workspace};
  launch_grid(entry_of(plan, job.b), job, plan.row_tiles * plan.col_tiles, plan.parts, device,
              stream);
  if (plan.parts > 1)
    launch_grid({reduce_kernel, 0}, job, ceil_div(problem.m * problem.n, kThreads), 1, device,
                stream);
}

}  // namespace fastgemm::cuda
