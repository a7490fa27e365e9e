// The real binding, registered for CPU tensors, so that the emulator can stand in for a GPU.
#include <torch/csrc/stable/accelerator.h>

#include "torch/products.h"

namespace torch::stable::accelerator {
struct NoGuard {
  explicit NoGuard(int32_t) {}
};
}  // namespace torch::stable::accelerator

#define CUDA CPU
#define DeviceGuard NoGuard
#define aoti_torch_device_type_cuda aoti_torch_device_type_cpu
#define aoti_torch_get_current_cuda_stream(index, stream) (*(stream) = nullptr, AOTI_TORCH_SUCCESS)

#include "torch/cuda_device.cpp"
