// Single tile instructions for Python to call, made by the kernels' own wrappers.
#include "cpu/isa/prelude.h"
// The prelude comes first.
#include "cpu/isa/amx.h"

using namespace fastgemm::cpu;

namespace {

template <class Product>
void multiply(void* c, const void* a, const void* b) {
  tile_load<0>(c);
  tile_load<1>(a);
  tile_stream<2>(b);
  Product::template add<0, 1, 2>();
  tile_store<0>(c);
}

}  // namespace

extern "C" {

void tf32_product(void* c, const void* a, const void* b) {
  const AmxScope scope;
  multiply<Tf32Product>(c, a, b);
}

// With a configuration of the caller's.
void bf16_product(const void* config, void* c, const void* a, const void* b) {
  asm volatile("ldtilecfg (%0)" : : "r"(config) : "memory");
  multiply<Bf16Product>(c, a, b);
  asm volatile("tilerelease");
}

// These are read, not called.
void tf32_into_6_from_5_and_4() { Tf32Product::add<6, 5, 4>(); }
void tf32_into_3_from_2_and_1() { Tf32Product::add<3, 2, 1>(); }
void bf16_into_3_from_2_and_1() { Bf16Product::add<3, 2, 1>(); }
}
