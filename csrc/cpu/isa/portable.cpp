#include "cpu/isa/prelude.h"

#include "cpu/isa/portable.h"
#include "cpu/kernels/routes.h"

const fastgemm::cpu::KernelSet fastgemm::cpu::kPortableKernels = {kGeometry, run_route, store_row,
                                                                  softmax_row, add_squares};
