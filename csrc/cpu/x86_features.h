// Reads CPUID. Only for x86-64.
#pragma once

#include <cpuid.h>

namespace fastgemm::cpu {

// All zeros for a leaf that the processor lacks.
struct Cpuid {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  Cpuid(unsigned leaf, unsigned subleaf) {
    __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx);
  }
};

constexpr bool bit(unsigned word, int index) { return word >> index & 1; }

// XCR0: the registers that the operating system saves.
inline unsigned saved_states() {
  if (!bit(Cpuid(1, 0).ecx, 27)) return 0;
  unsigned low, high;
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

}  // namespace fastgemm::cpu
