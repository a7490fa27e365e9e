// The forward pass on an int8 or int4 weight, on AMX.
#pragma once

#include "cpu/routes/amx/rule.h"
#include "cpu/routes/int8/rule.h"

namespace fastgemm::cpu {

struct AmxInt8Rule {
  static constexpr std::string_view kName = "amx_int8";

  static void offer(const Query& query, Plan plan, const Accept& accept) {
    if (Int8Rule::applies(query, plan) && query.machine.amx_int8) accept(plan);
  }

  static Limits block(const Job& job, Plan& plan) {
    Int8Rule::block(job, plan);
    return {.rows = std::min<int64_t>(512, (1 << 20) / plan.kc), .row_unit = kAmxLines};
  }

  static Work cost(const Costs& c) {
    constexpr AmxEncoding kBytes{64, 1};
    return {AmxRule::instructions(kBytes, kBytes, c) + c.m * c.vectors * c.depth_blocks * 2 * kCopy,
            AmxRule::kSetup + Int8Rule::rounding(c) + 1.3 * c.row_blocks * Int8Rule::expanding(c)};
  }
};

}  // namespace fastgemm::cpu
