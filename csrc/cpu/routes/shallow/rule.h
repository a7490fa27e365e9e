// A K of one short chain, with at most a bias to add.
#pragma once

#include "cpu/planner/cost.h"

namespace fastgemm::cpu {

struct ShallowRule {
  static constexpr std::string_view kName = "shallow";

  static void offer(const Query& query, Plan plan, const Accept& accept) {
    const Shape& shape = query.shape;
    plan.bf16_pairs = query.suits_bf16_pairs();
    if (shape.k <= kShortChain && shape.epilogue != EpilogueKind::general && shape.out.along_rows &&
        shape.order != Order::lanes && shape.order != Order::integers)
      accept(plan);
  }

  static Limits block(const Job& job, Plan& plan) {  // B's panel stays in L1
    plan.panel = std::min<int64_t>(kL1Words / 64 / ceil_div(job.k, plan.word_depth()), 16) * 64;
    plan.kc = kShortChain;
    return {};
  }

  static Work cost(const Costs& c) {
    const int64_t rows = c.tile().outer_rows, strips = c.m / rows + ceil_div(c.m % rows, 2);
    return {c.words * std::max(c.m * c.vectors * kFma, strips * c.panels * 4) +
                c.strips * c.panels * kCall / 4,
            c.b_packing() + c.a_packing_if_needed() + c.b_widening()};
  }
};

}  // namespace fastgemm::cpu
