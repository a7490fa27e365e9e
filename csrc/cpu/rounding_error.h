// How far storing a weight in 16 bits moves it.
#pragma once

#include "cpu/machine.h"

namespace fastgemm::cpu {

// The most that any row or column of `given`, which is [n, k] with contiguous rows, moves relative
// to its norm. It is stored as `kept`, which is like it, or else as `int16_weight`. The result is
// NaN if `given` is not finite, and infinity if only the stored values are not.
double rounding_error(const Matrix& given, const Matrix& kept, const void* int16_weight, int64_t n,
                      int64_t k, const Machine& machine, const Threads& threads);

}  // namespace fastgemm::cpu
