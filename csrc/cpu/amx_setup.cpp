#include "cpu/amx_setup.h"

#if defined(__x86_64__) && defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <vector>

#include "cpu/planner/plan.h"
#include "cpu/stored.h"
#include "cpu/x86_features.h"

namespace fastgemm::cpu {
namespace {

constexpr int kTileConfigState = 17, kTileDataState = 18;  // bits of XCR0
constexpr int kRequestStatePermission = 0x1023;            // ARCH_REQ_XCOMP_PERM

// Palette 1 must have 8 tiles of 16 rows of 64 bytes, and the multiplier must take them whole.
bool has_full_tiles() {
  const Cpuid palette(0x1D, 1), multiplier(0x1E, 0);
  return Cpuid(0x1D, 0).eax >= 1 && palette.ebx >> 16 >= 8 && (palette.ebx & 0xffff) >= 64 &&
         (palette.ecx & 0xffff) >= 16 && (multiplier.ebx & 0xff) >= 16 &&
         (multiplier.ebx >> 8 & 0xffff) >= 64;
}

bool system_saves_tiles() {
  return bit(saved_states(), kTileConfigState) && bit(saved_states(), kTileDataState);
}

void run_route(std::string_view route, const Problem& problem, const Machine& machine) {
  const Plan plan = make_plan({problem, 1, find_route(route)}, machine);
  const Problem oriented = plan.transposed ? problem.transposed() : problem;
  GuardCounts counts;
  machine.kernels->run(plan,
                       {{&oriented, 1}, {0, 1}, {0, oriented.n}, {0, oriented.k}, 0, &counts});
}

// Multiplies integers, so that the result is exact. In each product one factor needs a second
// bf16 term and the other does not, and the sizes use all four tiles of sums and leave tails.
bool tiles_multiply_right(const Machine& machine) {
  constexpr int64_t kSize = 20, kDepth = 40;
  std::vector<float> a(kSize * kDepth), b(a.size());
  for (int64_t i = 0; i < kSize * kDepth; ++i) {
    const float wide = i * 389 % 2039 - 1019, narrow = i * 7 % 13 - 6;
    a[i] = i % 2 ? wide : narrow;
    b[i] = i % 2 ? narrow : wide;
  }

  std::vector<float> out(kSize * kSize);
  const Problem problem{.m = kSize,
                        .n = kSize,
                        .k = kDepth,
                        .a = {a.data(), Dtype::f32, 0, kDepth, 1},
                        .b = {b.data(), Dtype::f32, 0, 1, kDepth},
                        .out = {out.data(), Dtype::f32, 0, kSize, 1},
                        .epilogue = {},
                        .precision = Precision::high};
  run_route("amx", problem, machine);

  std::vector<float> want(kSize * kSize);
  for (int64_t i = 0; i < kSize * kSize; ++i) {
    for (int64_t k = 0; k < kDepth; ++k)
      want[i] += a[i / kSize * kDepth + k] * b[i % kSize * kDepth + k];
  }
  return out == want;
}

// They must give the bits of the vector kernel. Every pair of the weight's bytes is a small bf16,
// so its scales are finite wherever they lie.
bool tiles_multiply_bytes_right(const Machine& machine) {
  constexpr int64_t kSize = 20, kDepth = 80;
  Weight weight{find_format("int8"), {}, kSize, kDepth};
  std::vector<uint16_t> stored(machine.kernels->format(weight.format).shape(kSize, kDepth).bytes() /
                               2);
  for (size_t i = 0; i < stored.size(); ++i) stored[i] = (0x3c00 + i * 389 % 509) | i % 3 / 2 << 15;
  weight.stored.data = stored.data();
  std::vector<float> a(kSize * kDepth), on_tiles(kSize * kSize), on_vectors(on_tiles.size());
  for (size_t i = 0; i < a.size(); ++i) a[i] = i * 7 % 13 - 6.f;

  Problem problem{.m = kSize,
                  .n = kSize,
                  .k = kDepth,
                  .a = {a.data(), Dtype::f32, 0, kDepth, 1},
                  .b = {},
                  .out = {on_tiles.data(), Dtype::f32, 0, kSize, 1},
                  .epilogue = {},
                  .precision = Precision::int8};
  use_weight(weight, false, machine, problem);
  run_route("amx_int8", problem, machine);
  problem.out.data = on_vectors.data();
  run_route("int8", problem, machine);
  return on_tiles == on_vectors;
}

}  // namespace

std::string amx_obstacle(const Machine& machine) {
  const Cpuid features(7, 0);
  if (!bit(features.edx, 24) || !bit(features.edx, 22)) return "the processor has no AMX-BF16";
  if (machine.amx == Amx::tf32 && !(Cpuid(0x1E, 0).eax >= 1 && bit(Cpuid(0x1E, 1).eax, 6)))
    return "the processor has no AMX-TF32";
  if (!has_full_tiles()) return "the processor or hypervisor reports no usable tile palette";
  if (!system_saves_tiles()) return "the operating system has not enabled the tile registers";
  if (syscall(SYS_arch_prctl, kRequestStatePermission, kTileDataState) != 0)
    return std::string("Linux refused permission to use the tiles: ") + std::strerror(errno);
  if (!tiles_multiply_right(machine) || (machine.amx_int8 && !tiles_multiply_bytes_right(machine)))
    return "a trial product on the tiles came out wrong";
  return {};
}

}  // namespace fastgemm::cpu
#else
std::string fastgemm::cpu::amx_obstacle(const Machine&) { return "AMX needs Linux on x86-64"; }
#endif
