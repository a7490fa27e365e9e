// Every route. The planner searches this list, and the dispatch indexes it.
#pragma once

#include "cpu/routes/amx/rule.h"
#include "cpu/routes/amx_int8/rule.h"
#include "cpu/routes/direct/rule.h"
#include "cpu/routes/dot/rule.h"
#include "cpu/routes/int16/rule.h"
#include "cpu/routes/int4/rule.h"
#include "cpu/routes/int8/rule.h"
#include "cpu/routes/outer/rule.h"
#include "cpu/routes/panels/rule.h"
#include "cpu/routes/shallow/rule.h"
#include "cpu/routes/stored_int16/rule.h"
#include "cpu/routes/sweep/rule.h"

namespace fastgemm::cpu {

template <class... Rules>
struct RouteList {};

// Of two that cost the same, the earlier runs.
using Routes = RouteList<SweepRule, DirectRule, Int16Rule, StoredInt16Rule, AmxRule, PanelsRule,
                         OuterRule, ShallowRule, DotRule, Int8Rule, Int4Rule, AmxInt8Rule>;

}  // namespace fastgemm::cpu
