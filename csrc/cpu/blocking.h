// The block sizes of each route. They suit an L2 of 512 KiB or more.
#pragma once

#include "cpu/plan.h"

namespace fastgemm::cpu {

// Given the plan's route and grid, sets MC, NC, KC, the panel's width and, unless set, the chain.
void choose_blocking(const Shape& shape, const Geometry& tile, Plan& plan);

}  // namespace fastgemm::cpu
