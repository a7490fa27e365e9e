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
    // With few rows a copy would cost more than it saves. The very fewest are the sweep route's,
    // and a narrow tile would use too little of each of B's long rows.
    const Shape& shape = query.shape;
    plan.b_in_place = shape.format == FormatId::dense && shape.b.dtype == Dtype::f32 &&
                      shape.b.along_rows && !plan.lane_order && shape.m > 3 &&
                      (query.tile().outer_cols >= 64 || shape.n < 200);
    if (plan.b_in_place) accept(plan);
  }

  static Limits block(const Job& job, Plan& plan) {
    const Shape& shape = job.shape;
    const int64_t most_elements = 4 * kL1Words * plan.word_depth();  // 128 KiB
    if (shape.pieces == Pieces::of_columns)
      return PanelsRule::block_pieces(job, 1024, most_elements, plan);
    const int64_t input_unit = job.format().input_unit;
    if (shape.backward) plan.panel = std::max(plan.panel, input_unit);
    plan.chain = shape.fixed_chain();
    if (plan.b_in_place) {  // few rows of B at a time: their stride may crowd them in the cache
      plan.kc = even_block(job.k, 128, kShortChain);
      if (!plan.chain) plan.chain = plan.kc;
      return {.sums = 1 << 16};
    }
    const int64_t unit = std::max({kShortChain, plan.chain, shape.backward ? 1 : input_unit});
    const int64_t deepest = plan.panel > 64 ? 256 : 768 * plan.word_depth();
    plan.kc = plan.lane_order ? DotRule::segment(job, plan) : even_block(job.k, deepest, unit);
    if (!plan.chain) plan.chain = plan.kc;
    widen_panel(job, most_elements, plan);
    return {};
  }

  static Work cost(const Costs& c) {
    if (c.plan.b_in_place) {
      const double tail = c.n % c.tile().lanes ? c.b_packing() / c.panels : 0;
      return {c.outer_products() * 1.06 + c.b_vectors * kFma +
                  c.strips * c.panels * c.depth_blocks * kCall / 2,
              tail + c.a_packing_if_needed()};
    }
    const double b_packing = c.b_packing() + c.b_widening();
    if (!c.plan.lane_order) return {c.outer_products(), b_packing + c.a_packing_if_needed()};
    return {c.outer_products() * (1 + 2 * c.lanes / std::min(c.k, c.plan.kc)),
            b_packing + c.a_vectors * kTranspose};
  }
};

}  // namespace fastgemm::cpu
