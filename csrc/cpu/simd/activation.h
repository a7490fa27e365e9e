// Activation functions on vectors, to within a few units in the last place of max(|x|, |result|).
#pragma once

#include "cpu/simd/vector.h"

namespace fastgemm::cpu {
namespace {

template <class... Rest>
FASTGEMM_INLINE Vec polynomial(Vec x, float constant, Rest... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return splat(constant);
  } else {
    return fma(polynomial(x, higher...), x, splat(constant));
  }
}

// Adding this to a float under 2^22 leaves the nearest integer in the low bits of the sum.
constexpr float kRoundingBias = 0x1.8p23f;

// exp(x) for x <= 0. Results that would be subnormal are 0.
FASTGEMM_INLINE Vec exp_of_negative(Vec x) {
  const Vec biased = fma(x, splat(1.44269504f), splat(kRoundingBias)),
            power = biased - kRoundingBias;
  // ln 2 in two parts, the first short enough for an exact product.
  const Vec rest = fma(power, splat(-1.42860682e-6f), fma(power, splat(-0.693145752f), x));
  const Vec mantissa =
      polynomial(rest, 1.f, 1.f, 0.49999994f, 0.16666521f, 0.04166839f, 0.00836871f, 0.00138146f);
  return x < -87.f ? Vec{} : mantissa * Vec((Ints(biased) + 127) << 23);
}

FASTGEMM_INLINE Vec sigmoid(Vec x) {
  const Vec decay = exp_of_negative(-abs(x));
  return (x < 0 ? decay : splat(1)) / (1 + decay);
}

// The tail is formula 7.1.26 of Abramowitz and Stegun, halved: its error is under 1e-7.
FASTGEMM_INLINE Vec normal_cdf(Vec x) {
  const Vec t = 1 / fma(abs(x), splat(0.3275911f * 0.70710678f), splat(1));
  const Vec tail =
      t * polynomial(t, 0.127414796f, -0.142248368f, 0.7107068705f, -0.7265760135f, 0.5307027145f) *
      exp_of_negative(x * x * -0.5f);
  return x < 0 ? tail : 1 - tail;
}

// Calls visit with a function from Vec to Vec. NaN stays NaN in each.
// The captures stop gcc from adding a conversion to a function pointer, compiled without the
// target.
template <class Visitor>
FASTGEMM_INLINE void with_activation(Activation activation, Visitor&& visit) {
  switch (activation) {
    case Activation::none:
      return;
    case Activation::relu:
      return visit([&](Vec x) { return max(Vec{}, x); });
    case Activation::relu6:
      return visit([&](Vec x) { return min(splat(6), max(Vec{}, x)); });
    case Activation::gelu:
      return visit([&](Vec x) { return x * normal_cdf(x); });
    case Activation::gelu_tanh:
      return visit([&](Vec x) {
        return x * sigmoid(x * polynomial(x * x, 1.59576912f, 1.59576912f * 0.044715f));
      });
    case Activation::silu:
      return visit([&](Vec x) { return x * sigmoid(x); });
  }
}

}  // namespace
}  // namespace fastgemm::cpu
