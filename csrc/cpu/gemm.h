// The entry point of the CPU kernels.
#pragma once

#include <span>

#include "core/problem.h"
#include "cpu/kernel_set.h"
#include "cpu/machine.h"
#include "cpu/threads.h"

namespace fastgemm::cpu {

// Computes problems that have the same `a`, preparing it once where their weights allow.
void gemm(std::span<const Problem> problems, const Machine& machine, const Threads& threads);

// Totals for the whole process, since the last call.
GuardCounts take_guard_counts();

}  // namespace fastgemm::cpu
