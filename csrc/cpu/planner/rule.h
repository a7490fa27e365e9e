// What the planner asks of a route. Its rule is a struct with these static members:
//
//   kName
//   offer(query, plan, accept)  calls accept(plan) for each way in which the route applies, and
//                               keeps the shape's order of summation
//   block(job, plan)            sets KC, the panel's width and the chain, and returns Limits.
//                               Blocks suit an L2 of 512 KiB or more
//   cost(costs)                 returns the Work of one task
#pragma once

#include "cpu/planner/plan.h"

namespace fastgemm::cpu {

struct Query {
  const Shape& shape;
  const Machine& machine;

  const Geometry& tile() const { return machine.kernels->geometry; }
  const Format& format() const { return machine.kernels->format(shape.format); }
  bool is_forward_on(std::string_view format_name) const {
    return format().name == format_name && !shape.backward;
  }
  bool suits_bf16_pairs() const {
    return machine.bf16_dot && shape.is_all_bf16() && shape.order == Order::any;
  }
};

using Accept = std::function<void(const Plan&)>;

// The largest share that a plan's grid gives one task.
struct Job : Query {
  int64_t m, n, k;
};

// What a route asks of MC and NC.
struct Limits {
  int64_t rows = 528, row_unit = 1, sums = 1 << 20;
};

// In cycles: work that runs beside the prefetch of B, and work that cannot.
struct Work {
  double overlapped = 0, serial = 0;
};

constexpr int64_t kL1Words = 1 << 13;

// The block size, at most about `limit`, that cuts `size` into equal multiples of `unit`.
constexpr int64_t even_block(int64_t size, int64_t limit, int64_t unit) {
  return round_up(ceil_div(size, ceil_div(size, std::max(limit, unit))), unit);
}

// A wide panel writes the output in long runs, which matters when K is short.
inline void widen_panel(const Job& job, int64_t most_elements, Plan& plan) {
  const int64_t widest = job.shape.out.dtype == Dtype::f32 ? 1024 : 384;  // 16-bit sums wait in L1
  plan.panel *= std::clamp<int64_t>(most_elements / plan.panel / std::min(job.k, plan.kc), 1,
                                    widest / plan.panel);
}

}  // namespace fastgemm::cpu
