// Whether this process may use AMX tiles.
#pragma once

#include <string>

#include "cpu/machine.h"

namespace fastgemm::cpu {

// Why the machine's AMX product cannot be used, or nothing if it can. Asks Linux for permission,
// which lasts for the process, and runs a small product. The processor must have AVX-512.
std::string amx_obstacle(const Machine& machine);

}  // namespace fastgemm::cpu
