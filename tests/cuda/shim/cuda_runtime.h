// As much of the CUDA runtime as csrc/cuda uses, so that a C++ compiler can run it on the CPU.
#pragma once

#include <math.h>

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <functional>

#define __device__
#define __global__
#define __shared__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

struct dim3 {
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  unsigned x, y, z;
};
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};
extern dim3 threadIdx, blockIdx;

using cudaStream_t = struct Stream*;
enum cudaError_t {
  cudaSuccess,
  cudaErrorInvalidConfiguration,
  cudaErrorNoKernelImageForDevice,
  cudaErrorInvalidDeviceFunction,
  cudaErrorUnsupportedPtxVersion
};
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount };

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

namespace emulator {

constexpr int kLanes = 32;
struct Message {
  uint32_t words[6];
};

// Runs the blocks one by one, with a fiber for each thread, in an order that differs every time.
cudaError_t run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& thread);
void block_barrier();
// Waits for the whole warp, and returns what each of its lanes sent.
const Message* exchange(const Message& mine);

}  // namespace emulator

template <class Argument>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Argument),
                               const Argument& argument) {
  return emulator::run_grid(*config, [&] { kernel(argument); });
}

inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration argument"; }

inline cudaError_t cudaGetLastError() { return cudaSuccess; }

// Those of an H100.
inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  *value = 132;
  return cudaSuccess;
}

struct cudaFuncAttributes {
  int ptxVersion;
};

// EMULATED_CODE is the architecture that the code was built for, or 0 if the device has none.
template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, Kernel*) {
  const char* const code = std::getenv("EMULATED_CODE");
  attributes->ptxVersion = code ? std::atoi(code) : 90;
  return attributes->ptxVersion ? cudaSuccess : cudaErrorNoKernelImageForDevice;
}

inline void __syncthreads() { emulator::block_barrier(); }
inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline uint32_t __float_as_uint(float value) { return std::bit_cast<uint32_t>(value); }

template <class T>
T __ldg(const T* address) {
  return *address;
}

inline float __shfl_xor_sync(unsigned, float value, int distance) {
  const emulator::Message* lanes = emulator::exchange({{__float_as_uint(value)}});
  return __uint_as_float(lanes[threadIdx.x % emulator::kLanes ^ distance].words[0]);
}
