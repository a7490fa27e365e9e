// Few rows, and a B that is contiguous along N.
#pragma once

#include "cpu/routes/dot/rule.h"

namespace fastgemm::cpu {

constexpr int kSweepPanel = 1024;

struct SweepRule {
  static constexpr std::string_view kName = "sweep";

  static void offer(const Query& query, Plan plan, const Accept& accept) {
    const Shape& shape = query.shape;
    plan.lane_order = shape.order == Order::lanes;
    if (shape.format == FormatId::dense && shape.b.along_rows) accept(plan);
  }

  static Limits block(const Job& job, Plan& plan) {  // one panel at a time, all the way along K
    plan.panel = kSweepPanel;
    plan.kc = plan.lane_order ? DotRule::segment(job, plan) : kShortChain;
    return {.rows = 48, .sums = 0};
  }

  // Each sweep of a strip starts by broadcasting its factors, and stores every sum again.
  static Work cost(const Costs& c) {
    const double chains = c.depth_blocks * (c.plan.lane_order ? c.lanes : 1);
    const double sweeps = c.k / 4 + (c.plan.lane_order ? 1.5 * chains : c.k % 4) + chains;
    return {sweeps * (4 * c.vectors * std::max<double>(c.m, 2) * kFma * 1.15 +
                      ceil_div(c.m, c.tile().dot_rows) * c.col_blocks * kCall),
            c.a_packing_if_needed() + c.k * c.col_blocks * kRunStart +
                c.m * c.vectors * chains * kCopy};
  }
};

}  // namespace fastgemm::cpu
