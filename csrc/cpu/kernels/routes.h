// Instantiates the vector routes for the instruction set whose primitives were included before this
// file.
#pragma once

#include "cpu/kernels/direct.h"
#include "cpu/kernels/dot.h"
#include "cpu/kernels/int16.h"
#include "cpu/kernels/outer.h"
#include "cpu/kernels/shallow.h"
#include "cpu/kernels/softmax.h"
#include "cpu/kernels/squares.h"
#include "cpu/kernels/sweep.h"

namespace fastgemm::cpu {
namespace {

// A plan never asks for instructions that the set lacks; these aliases only keep them uncompiled.
using PairWords = std::conditional_t<kHasBf16Dot, Bf16Words, Fp32Words>;

void run_route(const Plan& plan, const Task& task) {
  switch (plan.route) {
    case Route::dot:
      return (plan.bf16_pairs ? run_nest<DotRoute<PairWords>>
                              : run_nest<DotRoute<Fp32Words>>)(plan, task);
    case Route::outer:
      if (!plan.pack_b) return run_nest<StoredPanelRoute>(plan, task);
      return (plan.bf16_pairs ? run_nest<OuterRoute<PairWords>>
                              : run_nest<OuterRoute<Fp32Words>>)(plan, task);
    case Route::direct:
      return run_nest<DirectRoute>(plan, task);
    case Route::shallow:
      return (plan.bf16_pairs ? run_nest<ShallowRoute<PairWords>>
                              : run_nest<ShallowRoute<Fp32Words>>)(plan, task);
    case Route::sweep:
      return run_nest<SweepRoute>(plan, task);
    case Route::int16:
      return (plan.vnni ? run_nest<Int16Route<kHasVnni>> : run_nest<Int16Route<false>>)(plan, task);
    case Route::tile:  // kAmxKernels takes it before it gets here
      __builtin_trap();
  }
}

}  // namespace
}  // namespace fastgemm::cpu
