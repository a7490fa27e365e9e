#include "cpu/machine.h"

#include <atomic>
#include <cstdlib>
#include <stdexcept>

#include "cpu/amx_setup.h"

#if defined(__x86_64__)
#include "cpu/x86_features.h"
#endif

namespace fastgemm::cpu {
namespace {

#if defined(__x86_64__)
// The compilers' own tests find no feature at all on a processor whose maker they do not know.
void add_x86_machines(std::vector<Machine>& machines) {
  const Cpuid leaf1(1, 0), leaf7(7, 0);
  const auto has_all = [](unsigned word, unsigned bits) { return (word & bits) == bits; };
  constexpr unsigned kAvxStates = 0x06, kAvx512States = 0xe6;
  if (!has_all(saved_states(), kAvxStates) || !has_all(leaf1.ecx, bit_AVX | bit_FMA | bit_F16C) ||
      !has_all(leaf7.ebx, bit_AVX2))
    return;
  const unsigned more = leaf7.eax >= 1 ? Cpuid(7, 1).eax : 0;
  constexpr unsigned kHygon = 0x6f677948;  // "Hygo", whose cores are AMD's
  const unsigned maker = Cpuid(0, 0).ebx;
  const bool amd = maker == signature_AMD_ebx || maker == kHygon;
  const auto add = [&](Machine best, float base_int16_speedup) {
    best.widening = amd ? 0 : 0.5f;  // AMD converts on its adders, Intel on a multiplier's port
    best.expanding = amd ? 1.5f : 2.5f;
    Machine base = best;
    base.vnni = base.bf16_dot = false;
    base.int16_speedup = base_int16_speedup, base.int8_speedup = base_int16_speedup * 4 / 3;
    if (!best.vnni) return machines.push_back(base);
    machines.insert(machines.end(), {best, base});
    machines.back().name += "-base";
  };
  // Without VNNI, vpmaddwd needs a vpaddd, which on Intel competes for the multiplier's ports.
  // Intel's vdpbf16ps has half the rate of its FMA instructions, so it gains nothing there.
  if (has_all(saved_states(), kAvx512States) &&
      has_all(leaf7.ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL)) {
    add({"avx512", &kAvx512Kernels, bit(leaf7.ecx, 11), amd && bit(more, 5), 2, 4}, amd ? 1.7f : 1);
  }
  add({"avx2", &kAvx2Kernels, bit(more, 4), false, 2, 4}, 1.45f);
}
#endif

const std::vector<Machine>& vector_machines() {
  static const std::vector<Machine> machines = [] {
    std::vector<Machine> found;
#if defined(__x86_64__)
    add_x86_machines(found);
    found.push_back({"portable", &kPortableKernels, false, false, 1, 1, 5, 12});
#else  // A pair of int16 products takes several instructions, and widening one or two.
    found.push_back({"portable", &kPortableKernels, false, false, 0.4f, 0.4f, 0.5f});
#endif
    return found;
  }();
  return machines;
}

std::string_view forced_name() {
  const char* name = std::getenv("TORCH_GEMM_ISA");
  return name ? name : "";
}

// The vector machines, after those with AMX. Making it asks for permission and runs the tiles.
struct AllMachines {
  std::vector<Machine> machines = vector_machines();
  std::string bf16_obstacle = "the processor has no AMX-BF16";
  std::string tf32_obstacle = "it runs only when TORCH_GEMM_ISA names it at import";

  AllMachines() {
#if defined(__x86_64__)
    Machine machine = machines.front();
    if (machine.kernels != &kAvx512Kernels) return;
    machine.bf16_dot = false;
    machine.amx_int8 = machine.vnni && bit(Cpuid(7, 0).edx, 25);
    const auto add = [&](const char* name, Amx amx) {
      machine.name = name;
      machine.amx = amx;
      std::string obstacle = amx_obstacle(machine);
      if (obstacle.empty()) machines.insert(machines.begin(), machine);
      return obstacle;
    };
    // Its CPUID bit is reserved and may come to mean something else, so it is never tried unasked.
    if (forced_name() == "amx_tf32") tf32_obstacle = add("amx_tf32", Amx::tf32);
    bf16_obstacle = add("amx", Amx::bf16);
#endif
  }
};

const AllMachines& all_machines() {
  static const AllMachines all;
  return all;
}

const Machine& find_machine(std::string_view name) {
  for (const Machine& machine : vector_machines()) {  // first, so as to leave AMX alone
    if (machine.name == name) return machine;
  }
  const AllMachines& all = all_machines();
  std::string supported;
  for (const Machine& machine : all.machines) {
    if (machine.name == name) return machine;
    supported += (supported.empty() ? "" : ", ") + machine.name;
  }
  const std::string reason = name == "amx"        ? " (" + all.bf16_obstacle + ")"
                             : name == "amx_tf32" ? " (" + all.tf32_obstacle + ")"
                                                  : "";
  throw std::invalid_argument("TORCH_GEMM_ISA: '" + std::string(name) +
                              "' is not a path that this processor can run" + reason + "; it has " +
                              supported);
}

std::atomic<const Machine*> selected{nullptr};

}  // namespace

const std::vector<Machine>& supported_machines() { return all_machines().machines; }

const Machine& current_machine() {
  if (const Machine* machine = selected) return *machine;
  const std::string_view forced = forced_name();
  return *(selected = forced.empty() ? &supported_machines().front() : &find_machine(forced));
}

void select_machine(std::string_view name) { selected = &find_machine(name); }

std::string amx_status() {
  const std::string& obstacle = all_machines().bf16_obstacle;
  return obstacle.empty() ? "available" : obstacle;
}

}  // namespace fastgemm::cpu
