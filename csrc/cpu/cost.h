// How long a plan would take. Only ratios between plans matter.
#pragma once

#include "cpu/plan.h"

namespace fastgemm::cpu {

// Starting and joining threads, in cycles.
constexpr double kWake = 8000;

// In cycles of a core that does two vector multiply-adds a cycle.
double estimate_cycles(const Shape& shape, const Machine& machine, const Plan& plan);

}  // namespace fastgemm::cpu
