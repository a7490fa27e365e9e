// The AMX instructions, on tiles of 16 rows of 16 words that lie in memory as 1 KiB each.
//
// They are written as assembly: gcc 12's intrinsics do not declare the memory they read, and its
// assembler does not know TMMULTF32PS.
#pragma once

#define FASTGEMM_HAS_AMX

namespace fastgemm::cpu {
namespace {

constexpr int64_t kAmxRowBytes = 64;

// Configures this thread's tiles while it lives. Other libraries configure them differently, so no
// configuration is assumed to survive, and releasing them keeps context switches cheap.
class AmxScope {
 public:
  AmxScope() { asm volatile("ldtilecfg %0" : : "m"(kConfig)); }
  ~AmxScope() { asm volatile("tilerelease"); }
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
  asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
}

template <int kTile>
FASTGEMM_INLINE void tile_load(const void* from, int64_t stride = kAmxRowBytes) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(kTile) : "memory");
}

// For data that is not needed again soon, and should not push other data out of L1.
template <int kTile>
FASTGEMM_INLINE void tile_stream(const void* from) {
  asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2"
               :
               : "r"(from), "r"(kAmxRowBytes), "i"(kTile)
               : "memory");
}

template <int kTile>
FASTGEMM_INLINE void tile_store(void* to, int64_t stride = kAmxRowBytes) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(stride), "i"(kTile) : "memory");
}

// The tile products: sum[i][j] += left[i][w] * right[w][j], over the words w. Subnormal inputs
// count as zero, and subnormal results become zero.

// A word is two bf16 values.
struct Bf16Product {
  template <int kSum, int kLeft, int kRight>
  static FASTGEMM_INLINE void add() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSum), "i"(kLeft), "i"(kRight));
  }
};

// A word is four bytes, signed on the left and unsigned on the right. The sums are int32.
struct Int8Product {
  template <int kSum, int kLeft, int kRight>
  static FASTGEMM_INLINE void add() {
    asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSum), "i"(kLeft), "i"(kRight));
  }
};

// A word is an fp32 value, whose low 13 bits are ignored.
struct Tf32Product {
  // TMMULTF32PS is VEX.128.66.0F38.W0 48, with reg = sum, r/m = left and vvvv = ~right.
  template <int kSum, int kLeft, int kRight>
  static FASTGEMM_INLINE void add() {
    asm volatile(".byte 0xc4, 0xe2, %c0, 0x48, %c1"
                 :
                 : "i"((15 - kRight) << 3 | 1), "i"(0xc0 | kSum << 3 | kLeft));
  }
};

}  // namespace
}  // namespace fastgemm::cpu
