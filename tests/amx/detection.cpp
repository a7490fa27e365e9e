// Makes unmodified code see AMX. Between start_stepping and stop_stepping the thread traps after
// every instruction, and the handler answers CPUID, XGETBV and the permission call in its place.
#include <cpuid.h>
#include <signal.h>
#include <sys/syscall.h>
#include <ucontext.h>

#include <cerrno>
#include <cstdint>

#include "emulator.h"

EmulatedCpu emulated_cpu;
extern "C" {
int permission_requests;
}

namespace {

constexpr greg_t kTrapFlag = 0x100;
volatile bool stepping, permitted;

void answer_cpuid(greg_t* registers) {
  const uint32_t leaf = registers[REG_RAX], subleaf = registers[REG_RCX];
  uint32_t a = 0, b = 0, c = 0, d = 0;
  if (leaf != 0x1d && leaf != 0x1e) __cpuid_count(leaf, subleaf, a, b, c, d);
  if (leaf == 0 && a < 0x1e) a = 0x1e;
  if (leaf == 7 && subleaf == 0) d |= emulated_cpu.has_tile * 3 << 24 | emulated_cpu.has_bf16 << 22;
  if (emulated_cpu.has_palette) {  // as on Sapphire Rapids
    if (leaf == 0x1d && subleaf == 0) a = 1;
    if (leaf == 0x1d && subleaf == 1) a = 0x04002000, b = 0x00080040, c = 0x10;
    if (leaf == 0x1e && subleaf == 0) a = emulated_cpu.has_tf32, b = 0x4010;
    if (leaf == 0x1e && subleaf == 1) a = emulated_cpu.has_tf32 << 6;
  }
  registers[REG_RAX] = a;
  registers[REG_RBX] = b;
  registers[REG_RCX] = c;
  registers[REG_RDX] = d;
}

void answer_xgetbv(greg_t* registers) {
  uint32_t low, high;
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  registers[REG_RAX] = low | (emulated_cpu.enabled_in_xcr0 ? 3 << 17 : 0);
  registers[REG_RDX] = high;
}

// The length of the next instruction if it was answered here, or else 0.
int answer(greg_t* registers) {
  const auto* code = reinterpret_cast<const uint8_t*>(registers[REG_RIP]);
  if (code[0] != 0x0f) return 0;
  if (code[1] == 0xa2) {
    answer_cpuid(registers);
    return 2;
  }
  if (code[1] == 0x01 && code[2] == 0xd0 && static_cast<uint32_t>(registers[REG_RCX]) == 0) {
    answer_xgetbv(registers);
    return 3;
  }
  if (code[1] == 0x05 && registers[REG_RAX] == SYS_arch_prctl && registers[REG_RDI] == 0x1023 &&
      registers[REG_RSI] == 18) {
    ++permission_requests;
    permitted = emulated_cpu.grants_permission;
    registers[REG_RAX] = permitted ? 0 : -EPERM;
    return 2;
  }
  return 0;
}

void on_step(int, siginfo_t*, void* context) {
  greg_t* registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  registers[REG_EFL] = (registers[REG_EFL] & ~kTrapFlag) | (stepping ? kTrapFlag : 0);
  while (const int length = answer(registers)) registers[REG_RIP] += length;
}

}  // namespace

bool tile_data_permitted() { return permitted; }

extern "C" void start_stepping() {
  struct sigaction action = {};
  action.sa_sigaction = on_step;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGTRAP, &action, nullptr);
  stepping = true;
  raise(SIGTRAP);
}

extern "C" void stop_stepping() { stepping = false; }
