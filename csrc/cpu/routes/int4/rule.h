// The forward pass on an int4 weight, for so few rows that a copy of each panel would not pay.
#pragma once

#include "cpu/routes/int8/rule.h"

namespace fastgemm::cpu {

struct Int4Rule {
  static constexpr std::string_view kName = "int4";

  // Each vector of the tile takes two more registers for its trellis.
  static constexpr int strip_rows(const Geometry& tile) { return tile.lanes == 16 ? 8 : 3; }
  static constexpr int vectors(const Geometry& tile, int64_t rows) {
    return tile.lanes == 16 && rows <= 3 ? 4 : 2;
  }

  static void offer(const Query& query, Plan plan, const Accept& accept) {
    if (Int8Rule::applies(query, plan) && plan.nibbles) accept(plan);
  }

  static Limits block(const Job& job, Plan& plan) { return Int8Rule::block(job, plan); }

  static Work cost(const Costs& c) {
    const double strips = ceil_div(c.m, strip_rows(c.tile()));
    const double products = Int8Rule::cost(c).overlapped,
                 expanding = strips * Int8Rule::expanding(c);
    // Where widening is free, so are most of the ports that expanding uses.
    const bool beside = c.machine.widening == 0 && c.machine.vnni;
    return {beside ? std::max(products, expanding) + 0.5 * std::min(products, expanding)
                   : products + expanding,
            Int8Rule::rounding(c)};
  }
};

}  // namespace fastgemm::cpu
