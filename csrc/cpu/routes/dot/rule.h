// Few rows, and a B that is contiguous along K, as an ordinary weight is.
#pragma once

#include "cpu/planner/cost.h"

namespace fastgemm::cpu {

constexpr int kDotCols = 4;

struct DotRule {
  static constexpr std::string_view kName = "dot";

  // The most elements between two sums across the lanes: a strip of A then stays in L1. This is
  // part of the lane order.
  static int64_t segment(const Job& job, const Plan& plan) {
    return even_block(job.k, 1280 * plan.word_depth(), 64);
  }

  static void offer(const Query& query, Plan plan, const Accept& accept) {
    const Shape& shape = query.shape;
    if (!shape.has_long_columns() || shape.pieces == Pieces::of_columns) return;
    if (shape.order != Order::any && shape.order != Order::lanes) return;
    plan.bf16_pairs = query.suits_bf16_pairs();
    plan.col_unit = kDotCols;
    accept(plan);
  }

  static Limits block(const Job& job, Plan& plan) {
    const int64_t run = segment(job, plan);
    plan.panel = 128 / size_of(job.shape.b.dtype);  // this panel and the next fit in L2
    // Few rows leave room in L1 for longer runs of B, which memory serves faster.
    plan.kc = job.m > 2 ? run : even_block(job.k, kL1Words * plan.word_depth() / job.m, run);
    if (job.shape.pieces == Pieces::of_rows) plan.kc = kPiece;
    plan.chain = (job.shape.order == Order::lanes ? run : plan.kc) / plan.word_depth();
    plan.pack_a = job.n > 64;
    return {.rows = 96};  // A stays in L2
  }

  static Work cost(const Costs& c) {
    const double steps = ceil_div(c.k, c.tile().lanes * c.plan.word_depth()) + 3.5 * c.depth_blocks;
    return {std::max<double>(c.m, 2) * round_up(c.n, kDotCols) * steps * kFma * 1.1,
            c.plan.pack_a ? c.a_packing() : c.a_packing_if_needed()};
  }
};

}  // namespace fastgemm::cpu
