#include "cpu/isa/prelude.h"

#include "cpu/isa/portable.h"

#include "cpu/isa/kernels.h"

const fastgemm::cpu::KernelSet fastgemm::cpu::kPortableKernels = kKernels;
