// What this processor can do, and which kernels are in use.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "cpu/kernel_set.h"

namespace fastgemm::cpu {

// The AMX product that serves "high". bf16 x bf16 always takes the bf16 one.
enum class Amx { none, bf16, tf32 };

// One way to run on this processor.
struct Machine {
  std::string name;  // a value of TORCH_GEMM_ISA
  const KernelSet* kernels;
  bool vnni = false;        // has vpdpwssd and vpdpbusd
  bool bf16_dot = false;    // has a vdpbf16ps that beats FMA
  float int16_speedup = 1;  // of the int16 kernel over the fp32 one
  float int8_speedup = 1;
  float widening = 0;     // cycles that an fp16 vector costs a kernel beside its multiplications
  float expanding = 1.5;  // cycles that a vector of bytes takes to make from int4 nibbles
  Amx amx = Amx::none;
  bool amx_int8 = false;
};

// Every path this processor can run, fastest first. A path with optional instructions is followed
// by the same path without them, named with "-base". The first call sets up AMX, if there is any.
const std::vector<Machine>& supported_machines();

// The path in use: the fastest, unless TORCH_GEMM_ISA or select_machine names another.
// Both throw std::invalid_argument for a name that is unknown or that the processor lacks.
const Machine& current_machine();
void select_machine(std::string_view name);

// "available", or why AMX is not. Sets it up as supported_machines does.
std::string amx_status();

}  // namespace fastgemm::cpu
