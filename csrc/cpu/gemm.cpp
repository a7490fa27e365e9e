#include "cpu/gemm.h"

#include <algorithm>
#include <atomic>

#include "cpu/scratch.h"

namespace fastgemm::cpu {
namespace {

std::atomic<int64_t> fast_work{0}, exact_work{0};
std::atomic<int> forced_route{kAnyRoute};
thread_local Plan latest_plan;

// With many threads the search for a grid takes as long as a small product.
Plan cached_plan(const Shape& shape, const Machine& machine) {
  struct Entry {
    const Machine* machine = nullptr;
    Shape shape;
    Plan plan;
  };
  thread_local Entry entries[64];
  const uint64_t mixed = (shape.m * 0x10001ull + shape.n) * 0x10003 + shape.k;
  Entry& entry = entries[mixed * 0x9E3779B97F4A7C15 >> 58];
  if (entry.machine != &machine || entry.shape != shape)
    entry = {&machine, shape, make_plan(shape, machine)};
  return latest_plan = entry.plan;
}

// Each part of a split K writes its plain sums to one batch entry of `partial`.
void run_tasks(std::span<const Problem> problems, const Plan& plan, const KernelSet& kernels,
               const Threads& threads, const Matrix& partial) {
  const Problem& first = problems.front();
  const int64_t tasks = first.batch * plan.depth_parts * plan.row_parts * plan.col_parts;
  const auto work = [&](int64_t worker) {
    GuardCounts counts;
    const Range mine = split(tasks, plan.workers, worker);
    // Entries of a batch that are not cut up make one task, which sets up only once.
    const int64_t entries = tasks == first.batch ? mine.size() : 1;
    for (int64_t index = mine.begin; index < mine.end; index += entries) {
      const int64_t col_part = index % plan.col_parts,
                    row_part = index / plan.col_parts % plan.row_parts;
      const int64_t layer = index / (plan.col_parts * plan.row_parts),
                    depth_part = layer % plan.depth_parts, entry = layer / plan.depth_parts;
      Task task{problems,
                {entry, entry + entries},
                split(first.m, plan.row_parts, row_part),
                split(first.k, plan.depth_parts, depth_part, kDepthUnit),
                col_part,
                &counts};
      if (plan.depth_parts == 1) {
        kernels.run(plan, task);
        continue;
      }
      Problem slice = first;
      slice.epilogue = {};
      slice.out = partial.from(depth_part, 0, 0);
      task.problems = {&slice, 1};
      kernels.run(plan, task);
    }
    if (counts.fast) fast_work += counts.fast;
    if (counts.exact) exact_work += counts.exact;
  };
  if (plan.workers == 1) return work(0);
  threads.run(plan.workers, std::cref(work));
}

void run_plan(std::span<const Problem> problems, const Plan& plan, const KernelSet& kernels,
              const Threads& threads) {
  if (plan.depth_parts == 1) return run_tasks(problems, plan, kernels, threads, {});
  const Problem& problem = problems.front();
  const int64_t width = round_up(problem.n, kernels.geometry.lanes), area = problem.m * width;
  float* sums = scratch<float>(Slot::partial_products, plan.depth_parts * area);
  run_tasks(problems, plan, kernels, threads, {sums, Dtype::f32, area, width, 1});
  for (int64_t row = 0; row < problem.m; ++row) {
    float* total = sums + row * width;
    for (int64_t part = 1; part < plan.depth_parts; ++part) {
      const float* more = total + part * area;
      for (int64_t col = 0; col < problem.n; ++col) total[col] += more[col];
    }
    kernels.store_row(problem, 0, row, total);
  }
}

// With k = 0 the sums are zero. Multiplying one zero by another gets there with no code of its own.
Problem with_zero_operands(Problem problem) {
  static float zero = 0;
  problem.k = 1;
  problem.a = problem.b = {&zero, Dtype::f32, 0, 0, 0};
  problem.weight = {};
  problem.pieces = Pieces::none;
  return problem;
}

void gemm_one(const Problem& problem, const Machine& machine, const Threads& threads) {
  if (problem.batch == 0 || problem.m == 0 || problem.n == 0) return;
  if (problem.k == 0) return gemm_one(with_zero_operands(problem), machine, threads);
  const Plan plan = cached_plan(Shape(problem, threads.count, forced_route), machine);
  const Problem oriented = plan.transposed ? problem.transposed() : problem;
  run_plan({&oriented, 1}, plan, *machine.kernels, threads);
}

// Whether one prepared `a` serves both.
bool can_share(const Problem& problem, const Problem& first, const KernelSet& kernels) {
  if (problem.m == 0 || problem.n == 0 || first.n == 0 || problem.k == 0) return false;
  if (Operands(Shape(problem, 1)) != Operands(Shape(first, 1))) return false;
  const auto shares_input = kernels.format(first.weight.format).shares_input;
  return !shares_input || shares_input(problem.weight, first.weight);
}

}  // namespace

void gemm(std::span<const Problem> problems, const Machine& machine, const Threads& threads) {
  for (size_t count; !problems.empty(); problems = problems.subspan(count)) {
    count = 1;
    while (count < problems.size() && can_share(problems[count], problems[0], *machine.kernels))
      ++count;
    if (count == 1) {
      gemm_one(problems[0], machine, threads);
      continue;
    }
    Shape shape(problems[0], threads.count, forced_route);
    for (size_t i = 1; i < count; ++i) shape.join(Shape(problems[i], threads.count));
    run_plan(problems.first(count), cached_plan(shape, machine), *machine.kernels, threads);
  }
}

void force_route(int route) { forced_route = route; }
const Plan& last_plan() { return latest_plan; }

GuardCounts take_guard_counts() { return {fast_work.exchange(0), exact_work.exchange(0)}; }

}  // namespace fastgemm::cpu
