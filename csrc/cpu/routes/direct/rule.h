// Small or thin fp32 products.
#pragma once

#include "cpu/planner/cost.h"

namespace fastgemm::cpu {

// The kernel finishes this many rows at a time, of a B no wider than its panel.
constexpr int kDirectStrip = 48, kDirectPanel = 128;

struct DirectRule {
  static constexpr std::string_view kName = "direct";

  // It prefetches nothing, so it is for operands that it crosses in few or short strides.
  static void offer(const Query& query, Plan plan, const Accept& accept) {
    const Shape& shape = query.shape;
    if (shape.format != FormatId::dense || shape.order == Order::lanes) return;
    if (shape.a.dtype != Dtype::f32 || shape.b.dtype != Dtype::f32 || !shape.b.along_rows) return;
    plan.partial_stores = true;
    if (shape.n <= kDirectPanel && (shape.a.along_rows || shape.m <= 128 || shape.k <= 32))
      accept(plan);
  }

  static Limits block(const Job& job, Plan& plan) {  // B's block stays in L1, or nearly
    plan.panel = kDirectPanel;
    plan.kc = even_block(job.k, 2 * kL1Words / std::min<int64_t>(job.n, 64), kShortChain);
    plan.chain = job.shape.fixed_chain();
    if (!plan.chain) plan.chain = std::min<int64_t>(plan.kc, 512);
    return {.row_unit = job.tile().outer_rows};
  }

  static Work cost(const Costs& c) {
    return {(c.outer_products() - c.strips * c.panels * kCall * 0.6) * 1.15};
  }
};

}  // namespace fastgemm::cpu
