#if defined(__x86_64__)
#include "cpu/isa/prelude.h"

FASTGEMM_TARGET_BEGIN("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")
#include "cpu/isa/amx.h"
#include "cpu/isa/avx512.h"

#include "cpu/isa/kernels.h"
FASTGEMM_TARGET_END

const fastgemm::cpu::KernelSet fastgemm::cpu::kAvx512Kernels = kKernels;
#endif
