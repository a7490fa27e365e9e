// The forward pass on fp16 panels, unless widening them for each strip costs more than a copy.
#pragma once

#include "cpu/planner/cost.h"

namespace fastgemm::cpu {

struct PanelsRule {
  static constexpr std::string_view kName = "panels";

  static void offer(const Query& query, Plan plan, const Accept& accept) {
    if (query.is_forward_on("panels")) accept(plan);
  }

  static Limits block_pieces(const Job& job, int64_t deepest, int64_t most_elements, Plan& plan) {
    plan.panel = kPiece;
    plan.chain = kLongChain;
    plan.kc = even_block(job.k, deepest, kLongChain);
    if (job.k <= plan.kc) widen_panel(job, most_elements, plan);  // or it would not be contiguous
    return {};
  }

  static Limits block(const Job& job, Plan& plan) {
    // If one tile covers the panel, nothing is read twice, and B is best read from end to end.
    const bool one_pass = job.m * kPiece <= job.tile().outer_rows * job.tile().outer_cols;
    // A panel may take 256 KiB, if there are rows enough to hide its first fetch.
    int64_t deepest = job.m < 48 ? 1024 : 2048;
    // Narrow tiles read a strip of A again for each part of a piece, so it must stay in L1.
    if (job.tile().outer_cols < kPiece && job.k > 1024 && job.m > 6) deepest = kLongChain;
    return block_pieces(job, one_pass ? 16384 : deepest, std::clamp<int64_t>(job.m, 16, 128) * 1024,
                        plan);
  }

  static Work cost(const Costs& c) {
    return {c.outer_products() + c.machine.widening * c.vectors * c.k * c.strips,
            c.a_packing_if_needed()};
  }
};

}  // namespace fastgemm::cpu
