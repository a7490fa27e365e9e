#if defined(__x86_64__)
#include "cpu/isa/prelude.h"

FASTGEMM_TARGET_BEGIN("avx2,fma,f16c")
#include "cpu/isa/avx2.h"
#include "cpu/kernels/routes.h"
FASTGEMM_TARGET_END

const fastgemm::cpu::KernelSet fastgemm::cpu::kAvx2Kernels = {kGeometry, run_route, store_row,
                                                              softmax_row, add_squares};
#endif
