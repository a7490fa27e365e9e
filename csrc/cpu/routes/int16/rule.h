// "high" on any operands, both rounded to int16 as they are packed.
#pragma once

#include "cpu/routes/stored_int16/rule.h"

namespace fastgemm::cpu {

struct Int16Rule {
  static constexpr std::string_view kName = "int16";

  static void offer(const Query& query, Plan plan, const Accept& accept) {
    const Shape& shape = query.shape;
    if (shape.precision == Precision::highest || shape.order != Order::any) return;
    plan.col_unit = 16;  // a cache line of the output
    // Any deeper, fp32 rounding could use up its share of the "high" bound.
    if (shape.k >= kScaleBlock / 2 && shape.k <= 1 << 18) accept(plan);
  }

  static Limits block(const Job& job, Plan& plan) {
    plan.kc = even_block(job.k, 1024, kScaleBlock);
    return {};
  }

  static Work cost(const Costs& c) {
    Work work = StoredInt16Rule::cost(c);
    // A panel is narrower than the run that some formats decode at a time.
    const double repeats = c.shape.backward ? ceil_div(c.format().input_unit, c.plan.panel) : 1;
    work.serial += c.b_packing() * repeats +
                   (1.3 * c.b_vectors + c.a_vectors) * StoredInt16Rule::kQuantize +
                   c.n * c.row_blocks * kCall;
    return work;
  }
};

}  // namespace fastgemm::cpu
