// Runs a plan. It allocates nothing and never waits, so it can be captured in a CUDA graph.
#pragma once

#include "cuda/plan.h"

namespace fastgemm::cuda {

// Both work on the current device, and throw std::runtime_error for an error of the CUDA runtime.
Device query_device(int index);
// `workspace` holds plan.workspace elements, which need no initial value.
void launch(const Problem& problem, const Plan& plan, const Device& device, float* workspace,
            void* stream);

}  // namespace fastgemm::cuda
