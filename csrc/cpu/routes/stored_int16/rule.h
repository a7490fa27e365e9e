// The forward pass on an int16 weight, at "high".
#pragma once

#include "cpu/guard/guard.h"
#include "cpu/planner/cost.h"

namespace fastgemm::cpu {

struct StoredInt16Rule {
  static constexpr std::string_view kName = "stored_int16";
  static constexpr double kQuantize = 10;  // rounding a vector to int16, with the guard's sums

  // The weight's guard summaries are for its own chunks of K, so K is neither cropped nor split.
  static void offer(const Query& query, Plan plan, const Accept& accept) {
    const Shape& shape = query.shape;
    if (!query.is_forward_on("int16") || shape.precision == Precision::highest) return;
    plan.col_unit = query.format().group;
    plan.splits_depth = false;
    if (shape.k >= kScaleBlock / 4 && !shape.cropped) accept(plan);
  }

  static Limits block(const Job& job, Plan& plan) {
    plan.kc = guard_chunk(job.shape.k);
    return {};
  }

  static Work cost(const Costs& c) {
    return {c.outer_products() / c.machine.int16_speedup * 1.03,
            c.a_packing() + c.a_vectors * kQuantize + c.m * c.depth_blocks * 2 * kCall};
  }
};

}  // namespace fastgemm::cpu
