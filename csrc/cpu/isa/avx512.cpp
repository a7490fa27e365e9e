#if defined(__x86_64__)
#include "cpu/isa/prelude.h"

FASTGEMM_TARGET_BEGIN("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")
#include "cpu/isa/amx.h"
#include "cpu/isa/avx512.h"
#include "cpu/kernels/routes.h"
#include "cpu/kernels/tile.h"
FASTGEMM_TARGET_END

const fastgemm::cpu::KernelSet fastgemm::cpu::kAvx512Kernels = {kGeometry, run_route, store_row,
                                                                softmax_row, add_squares};

// The tile route is compiled here to share the packing, the epilogue and the fp32 kernel.
const fastgemm::cpu::KernelSet fastgemm::cpu::kAmxKernels = {
    kGeometry,
    [](const Plan& plan, const Task& task) {
      (plan.route == Route::tile ? run_tile_route : run_route)(plan, task);
    },
    store_row, softmax_row, add_squares};
#endif
