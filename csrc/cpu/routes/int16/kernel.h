// Rounds each packed panel of B to int16, as it does the rows of A.
#pragma once

#include "cpu/guard/guarded_route.h"

namespace fastgemm::cpu {
namespace {

template <bool kVnni>
class Int16Route : public GuardedRoute<Int16Route<kVnni>, kVnni> {
 public:
  using Int16Route::GuardedRoute::GuardedRoute;

  const float* balance(const Panel&) const { return nullptr; }
  static auto row_quantizer(const float*) { return quantize_row<false>; }

  void prepare(GuardedPanel& b, const Panel& next, int64_t strips, bool hopeless) {
    const Panel& panel = b.panel;
    b.exact = packed_panel<Fp32Words>(panel, kScaleBlock);
    b.ahead = prefetcher_for(next, strips * prefetch_calls(b.fast));
    b.stats = {.finite = !hopeless};
    if (hopeless) return;

    Word* const words = scratch<Word>(Slot::b_values, b.fast.words * kOuterCols);
    b.fast.b = words;
    b.fast.b_step = b.fast.b_scale_step = kLanes;
    b.fast.b_vector = b.fast.words * kLanes;
    b.fast.b_scales = scales_;
    b.fast.b_scale_vector = kMostBlocks * kLanes;
    for (int64_t col = 0; col < panel.cols; col += kLanes) {
      float* const slab = const_cast<Word*>(b.exact.b) + col / kLanes * b.exact.b_vector;
      store(slab + panel.depth * kLanes, Vec{});
      b.stats.merge(quantize_columns(slab, panel.depth, words + col * b.fast.words,
                                     scales_ + col * kMostBlocks));
    }
  }

  Prefetcher& ahead(GuardedPanel& b) { return b.ahead; }

  struct Columns {
    const Word* slab;
    Columns(const GuardedPanel& b, int64_t col)
        : slab(b.exact.b + col / kLanes * b.exact.b_vector) {}
    FASTGEMM_INLINE Vec at(int64_t k) const { return load(slab + k * kLanes); }
  };

 private:
  alignas(64) float scales_[kOuterCols * kMostBlocks];
};

inline void run(Int16Rule, const Plan& plan, const Task& task) {
  (plan.vnni ? run_nest<Int16Route<kHasVnni>> : run_nest<Int16Route<false>>)(plan, task);
}

}  // namespace
}  // namespace fastgemm::cpu
