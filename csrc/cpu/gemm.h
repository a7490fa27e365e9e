// The entry point of the CPU kernels.
#pragma once

#include <span>

#include "core/problem.h"
#include "cpu/planner/plan.h"
#include "cpu/threads.h"

namespace fastgemm::cpu {

// Computes problems that have the same `a`, preparing it once where their weights allow.
void gemm(std::span<const Problem> problems, const Machine& machine, const Threads& threads);

// For tests: every product takes this route where it applies, or the cheapest with kAnyRoute.
void force_route(int route);
// The plan of this thread's last product.
const Plan& last_plan();

// Totals for the whole process, since the last call.
GuardCounts take_guard_counts();

}  // namespace fastgemm::cpu
