// The forward pass on an int8 or int4 weight.
#pragma once

#include "cpu/planner/cost.h"
#include "cpu/rotation/chunk.h"

namespace fastgemm::cpu {

struct Int8Rule {
  static constexpr std::string_view kName = "int8";
  static constexpr double kRound = 14;  // rotating and rounding a vector of the input

  // Also for the other routes on bytes.
  static bool applies(const Query& query, Plan& plan) {
    plan.nibbles = query.is_forward_on("int4");
    plan.panel_unit = query.format().group;
    plan.col_unit = plan.panel_unit / 2;
    return query.shape.order == Order::integers;
  }

  static void offer(const Query& query, Plan plan, const Accept& accept) {
    if (applies(query, plan)) accept(plan);
  }

  static Limits block(const Job& job, Plan& plan) {
    plan.panel = job.format().group;
    plan.kc = chunk_length(job.shape.k);
    // The rounded rows stay in L2, beside this panel and the next.
    return {.rows = std::min<int64_t>(528, (job.machine.vnni ? 384 : 192) * 1024 / plan.kc)};
  }

  static double rounding(const Costs& c) {
    return c.a_vectors * kRound + c.m * c.depth_blocks * c.col_blocks * 2 * kCall +
           (c.shape.a.along_rows ? 0 : c.a_packing());
  }
  // Of the vectors of bytes in one pass over B.
  static double expanding(const Costs& c) {
    return c.plan.nibbles ? c.vectors * c.k / 4 * c.machine.expanding : 0;
  }

  static Work cost(const Costs& c) {
    return {c.outer_products() / c.machine.int8_speedup,
            rounding(c) + 1.3 * c.row_blocks * expanding(c)};
  }
};

}  // namespace fastgemm::cpu
