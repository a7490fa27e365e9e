#if defined(__x86_64__)
#include "cpu/isa/prelude.h"

FASTGEMM_TARGET_BEGIN("avx2,fma,f16c")
#include "cpu/isa/avx2.h"

#include "cpu/isa/kernels.h"
FASTGEMM_TARGET_END

const fastgemm::cpu::KernelSet fastgemm::cpu::kAvx2Kernels = kKernels;
#endif
