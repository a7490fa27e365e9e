// Reads a stored int16 weight for the fp32 kernel.
#pragma once

#include "cpu/kernels/vector.h"

namespace fastgemm::cpu {
namespace {

// kLanes consecutive output features of an int16 weight, as exact fp32 values.
class Int16Features {
 public:
  Int16Features(const Int16Weight& weight, int64_t first)
      : values_(weight.values(first / kGroup) + first % kGroup * 2),
        scales_(weight.scales(first / kGroup) + first % kGroup),
        balance_(weight.header().balanced ? weight.balance() : nullptr) {}

  FASTGEMM_INLINE Vec at(uint64_t input) const {
    const Ints pair = load_bits<Ints>(values_ + input / 2 * 2 * kGroup);
    const Vec value = __builtin_convertvector((input % 2 ? pair : pair << 16) >> 16, Vec) *
                      load(scales_ + input / kScaleBlock * kGroup);
    return balance_ ? value * balance_[input] : value;
  }
  // v[i] = at(first + i), where `first` is a multiple of kLanes and `count` inputs are left.
  FASTGEMM_INLINE void each(Vec (&v)[kLanes], uint64_t first, int64_t count) const {
    if (count >= kLanes && !balance_) {
      const Vec scale = load(scales_ + first / kScaleBlock * kGroup);
      FASTGEMM_UNROLL for (int i = 0; i < kLanes; i += 2) {
        const Ints pair = load_bits<Ints>(values_ + (first + i) * kGroup);
        v[i] = __builtin_convertvector(pair << 16 >> 16, Vec) * scale;
        v[i + 1] = __builtin_convertvector(pair >> 16, Vec) * scale;
      }
      return;
    }
    FASTGEMM_UNROLL for (int i = 0; i < kLanes; ++i)
      v[i] = i < count ? at(first + i) : Vec{};
  }

 private:
  const int16_t* values_;
  const float *scales_, *balance_;
};

}  // namespace
}  // namespace fastgemm::cpu
