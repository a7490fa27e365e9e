// What the two halves of the emulator share. emulator.py mirrors it.
#pragma once

struct EmulatedCpu {
  bool has_tile, has_bf16, has_tf32, has_palette, enabled_in_xcr0, grants_permission, miscalculates;
};

enum Counter {
  kLoads,
  kBf16Products,
  kTf32Products,
  kInt8Products,
  kConfiguredThreads,
  kCounterCount
};

extern "C" EmulatedCpu emulated_cpu;
bool tile_data_permitted();
