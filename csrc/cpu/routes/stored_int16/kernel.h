// Reads the words, scales and guard summaries of an int16 weight where they are stored.
#pragma once

#include "cpu/guard/guarded_route.h"

namespace fastgemm::cpu {
namespace {

template <bool kVnni>
class StoredInt16Route : public GuardedRoute<StoredInt16Route<kVnni>, kVnni> {
 public:
  using StoredInt16Route::GuardedRoute::GuardedRoute;

  const float* balance(const Panel& panel) const {
    const Weight& weight = panel.problem->weight;
    return Header::of(weight).balanced ? Int16Weight(weight).balance() + panel.k : nullptr;
  }
  static auto row_quantizer(const float* balance) {
    return balance ? quantize_row<true, true> : quantize_row<true>;
  }

  void prepare(GuardedPanel& b, const Panel& next, int64_t strips, bool /*hopeless*/) {
    constexpr int64_t kGroup = Int16Weight::kGroup;
    const Panel& panel = b.panel;
    const Int16Weight weight(panel.problem->weight);
    const int64_t feature = panel.features().begin, group = feature / kGroup,
                  member = feature % kGroup;
    b.fast.b = reinterpret_cast<const Word*>(weight.values(group) + panel.k * kGroup) + member;
    b.fast.b_step = b.fast.b_scale_step = kGroup;
    b.fast.b_scales = weight.scales(group) + panel.k / kScaleBlock * kGroup + member;
    // A panel is either one vector from each of several groups, or lies within one group.
    static_assert(kLanes == kGroup || kGroup % kOuterCols == 0);
    b.fast.b_vector = kLanes == kGroup ? (weight.values(1) - weight.values(0)) / 2 : kLanes;
    b.fast.b_scale_vector = kLanes == kGroup ? weight.scales(1) - weight.scales(0) : kLanes;
    b.stats = {};
    const int64_t chunk = panel.k / guard_chunk(panel.problem->k);
    for (int64_t i = 0; i < ceil_div(panel.cols, kGroup); ++i)
      b.stats.spread.merge(weight.spreads(group + i)[chunk]);
    b.exact.b = nullptr;

    constexpr int64_t kStepBytes = kGroup * sizeof(Word);  // in each group
    if (strips == 1) {
      stream_ = Stream::leading(b.fast.b, kLeadBytes / kOuterVectors, kStepBytes);
    } else {
      stream_ = Stream::over(weight.values(next.features().begin / kGroup) + next.k * kGroup,
                             next.cols > 0 ? ceil_div(next.depth, 2) * kStepBytes : 0,
                             strips * b.fast.words);
    }
  }

  Stream& ahead(GuardedPanel&) { return stream_; }

  struct Columns {
    Int16Features features;
    int64_t first;
    Columns(const GuardedPanel& b, int64_t col)
        : features(b.panel.problem->weight, b.panel.features().begin + col), first(b.panel.k) {}
    FASTGEMM_INLINE Vec at(int64_t k) const { return features.at(first + k); }
  };

 private:
  Stream stream_;
};

inline void run(StoredInt16Rule, const Plan& plan, const Task& task) {
  (plan.vnni ? run_nest<StoredInt16Route<kHasVnni>> : run_nest<StoredInt16Route<false>>)(plan,
                                                                                         task);
}

}  // namespace
}  // namespace fastgemm::cpu
