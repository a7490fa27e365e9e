// The AMX instructions, on tiles of 16 rows of 16 words that lie in memory as 1 KiB each.
//
// They are written as assembly, through isa/vex.h, since gcc 12's intrinsics do not declare the
// memory that they read.
#pragma once

#define FASTGEMM_HAS_AMX

namespace fastgemm::cpu {
namespace {

constexpr int64_t kAmxRowBytes = 64;

// Configures this thread's tiles while it lives. Other libraries configure them differently, so no
// configuration is assumed to survive, and releasing them keeps context switches cheap.
class AmxScope {
 public:
  AmxScope() {  // ldtilecfg
    asm volatile("fastgemm_vex_mem 0, 0x49, 0, %0, %%rsp" : : "r"(&kConfig), "m"(kConfig));
  }
  ~AmxScope() { asm volatile("fastgemm_vex 0, 0, 0x49, 0, 0, 0"); }  // tilerelease
  AmxScope(const AmxScope&) = delete;

 private:
  struct Config {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  };
  static constexpr Config kConfig{
      1, 0, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
};

template <int kTile>
FASTGEMM_INLINE void tile_zero() {
  asm volatile("fastgemm_vex 3, 0, 0x49, %c0, 0, 0" : : "i"(kTile));
}

template <int kTile>
FASTGEMM_INLINE void tile_load(const void* from, int64_t stride = kAmxRowBytes) {
  asm volatile("fastgemm_vex_mem 3, 0x4b, %c2, %0, %1"
               :
               : "r"(from), "r"(stride), "i"(kTile)
               : "memory");
}

// tileloaddt1, for data that is not needed again soon, and should not push other data out of L1.
template <int kTile>
FASTGEMM_INLINE void tile_stream(const void* from) {
  asm volatile("fastgemm_vex_mem 1, 0x4b, %c2, %0, %1"
               :
               : "r"(from), "r"(kAmxRowBytes), "i"(kTile)
               : "memory");
}

template <int kTile>
FASTGEMM_INLINE void tile_store(void* to, int64_t stride = kAmxRowBytes) {
  asm volatile("fastgemm_vex_mem 2, 0x4b, %c2, %0, %1"
               :
               : "r"(to), "r"(stride), "i"(kTile)
               : "memory");
}

// The tile products: sum[i][j] += left[i][w] * right[w][j], over the words w. Subnormal inputs
// count as zero, and subnormal results become zero.
template <int kPrefix, int kOpcode>
struct TileProduct {
  template <int kSum, int kLeft, int kRight>
  static FASTGEMM_INLINE void add() {
    asm volatile("fastgemm_vex %c0, 0, %c1, %c2, %c4, %c3"
                 :
                 : "i"(kPrefix), "i"(kOpcode), "i"(kSum), "i"(kLeft), "i"(kRight));
  }
};

// tdpbf16ps: a word is two bf16 values.
using Bf16Product = TileProduct<2, 0x5c>;
// tdpbsud: a word is four bytes, signed on the left and unsigned on the right. The sums are int32.
using Int8Product = TileProduct<2, 0x5e>;
// tmmultf32ps: a word is an fp32 value, whose low 13 bits are ignored.
using Tf32Product = TileProduct<1, 0x48>;

}  // namespace
}  // namespace fastgemm::cpu
