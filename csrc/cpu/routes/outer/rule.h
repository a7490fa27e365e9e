// Many rows. It takes every format, and keeps every order of floating-point sums.
#pragma once

#include "cpu/routes/dot/rule.h"
#include "cpu/routes/panels/rule.h"

namespace fastgemm::cpu {

struct OuterRule {
  static constexpr std::string_view kName = "outer";

  static void offer(const Query& query, Plan plan, const Accept& accept) {
    if (query.shape.order == Order::integers) return;
    plan.lane_order = query.shape.order == Order::lanes;
    if (plan.lane_order && !query.shape.has_long_columns()) return;
    plan.bf16_pairs = query.suits_bf16_pairs();
    accept(plan);
  }

  static Limits block(const Job& job, Plan& plan) {
    const Shape& shape = job.shape;
    const int64_t most_elements = 4 * kL1Words * plan.word_depth();  // 128 KiB
    if (shape.pieces == Pieces::of_columns)
      return PanelsRule::block_pieces(job, 1024, most_elements, plan);
    const int64_t input_unit = job.format().input_unit;
    if (shape.backward) plan.panel = std::max(plan.panel, input_unit);
    plan.chain = shape.fixed_chain();
    const int64_t unit = std::max({kShortChain, plan.chain, shape.backward ? 1 : input_unit});
    const int64_t deepest = plan.panel > 64 ? 256 : 768 * plan.word_depth();
    plan.kc = plan.lane_order ? DotRule::segment(job, plan) : even_block(job.k, deepest, unit);
    if (!plan.chain) plan.chain = plan.kc;
    widen_panel(job, most_elements, plan);
    return {};
  }

  static Work cost(const Costs& c) {
    const double b_packing = c.b_packing() + c.b_widening();
    if (!c.plan.lane_order) return {c.outer_products(), b_packing + c.a_packing_if_needed()};
    return {c.outer_products() * (1 + 2 * c.lanes / std::min(c.k, c.plan.kc)),
            b_packing + c.a_vectors * kTranspose};
  }
};

}  // namespace fastgemm::cpu
