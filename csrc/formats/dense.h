// A matrix of fp32, fp16 or bf16 in any strides: an uncompressed weight, or a row-major 16-bit one.
#pragma once

#include "cpu/simd/shuffle.h"
#include "cpu/simd/words.h"

namespace fastgemm::cpu {
namespace {

struct Dense {
  // Past the last feature, lanes are zero.
  static void decode(const Weight& weight, int64_t feature, Range inputs, float* slab) {
    const int64_t features = std::min<int64_t>(kLanes, weight.n - feature), count = inputs.size();
    const Matrix part = weight.stored.from(0, feature, inputs.begin);
    with_type(part.dtype, [&](auto type) {
      const auto* const first = static_cast<const decltype(type)*>(part.data);
      if (part.col_stride != 1) {
        for (int64_t i = 0; i < count; ++i)
          store(slab + i * kLanes, load(first + i * part.col_stride, features, part.row_stride));
        return;
      }
      for (int64_t input = 0; input < count; input += kLanes) {
        Vec v[kLanes];
        FASTGEMM_UNROLL for (int i = 0; i < kLanes; ++i)
          v[i] = i < features ? load(first + i * part.row_stride + input, count - input) : Vec{};
        transpose(v);
        FASTGEMM_UNROLL for (int i = 0; i < kLanes; ++i) {
          if (input + i < count) store(slab + (input + i) * kLanes, v[i]);
        }
      }
    });
  }
};

constexpr Format kDenseFormat{.name = "dense", .decode = Dense::decode};

}  // namespace
}  // namespace fastgemm::cpu
