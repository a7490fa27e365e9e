// From a plan to its route's kernel, which is an overload of `run` on the route's rule.
#pragma once

#include "cpu/routes/direct/kernel.h"
#include "cpu/routes/dot/kernel.h"
#include "cpu/routes/int16/kernel.h"
#include "cpu/routes/int4/kernel.h"
#include "cpu/routes/int8/kernel.h"
#include "cpu/routes/outer/kernel.h"
#include "cpu/routes/panels/kernel.h"
#include "cpu/routes/shallow/kernel.h"
#include "cpu/routes/stored_int16/kernel.h"
#include "cpu/routes/sweep/kernel.h"
#if defined(FASTGEMM_HAS_AMX)
#include "cpu/routes/amx/kernel.h"
#include "cpu/routes/amx_int8/kernel.h"
#endif

namespace fastgemm::cpu {
namespace {

template <class Rule>
void run_kernel(const Plan& plan, const Task& task) {
  if constexpr (requires { run(Rule{}, plan, task); }) return run(Rule{}, plan, task);
  __builtin_trap();  // no rule offers a route whose instructions the machine lacks
}

template <class... Rules>
FASTGEMM_INLINE void run_one_of(RouteList<Rules...>, const Plan& plan, const Task& task) {
  static constexpr void (*kRun[])(const Plan&, const Task&) = {run_kernel<Rules>...};
  kRun[plan.route](plan, task);
}

void run_route(const Plan& plan, const Task& task) { run_one_of(Routes{}, plan, task); }

}  // namespace
}  // namespace fastgemm::cpu
