// PyTorch's intra-op threads, in the form that the CPU kernels take.
#pragma once

#include <torch/csrc/stable/ops.h>

#include "cpu/threads.h"

namespace fastgemm {

inline cpu::Threads torch_threads() {
  const auto run = [](int64_t workers, const std::function<void(int64_t)>& work) {
    torch::stable::parallel_for(0, workers, 1, [&](int64_t begin, int64_t end) {
      for (int64_t worker = begin; worker < end; ++worker) work(worker);
    });
  };
  return {static_cast<int>(torch::stable::get_num_threads()), run};
}

}  // namespace fastgemm
