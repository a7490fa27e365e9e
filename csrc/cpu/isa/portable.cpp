#include "cpu/isa/prelude.h"

#include "cpu/isa/kernels.h"
#include "cpu/isa/portable.h"

const fastgemm::cpu::KernelSet fastgemm::cpu::kPortableKernels = kKernels;
