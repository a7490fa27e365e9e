// Connects the ops to the CPU kernels and to PyTorch's threads.
#include <torch/csrc/stable/ops.h>

#include "cpu/gemm.h"
#include "cpu/plan.h"
#include "torch/cpu_threads.h"
#include "torch/products.h"

namespace fastgemm {
namespace {

std::vector<std::string> supported_isas() {
  std::vector<std::string> names;
  for (const cpu::Machine& machine : cpu::supported_machines()) names.push_back(machine.name);
  return names;
}

std::string current_isa() { return cpu::current_machine().name; }
void select_isa(const std::string& name) { cpu::select_machine(name); }

std::tuple<int64_t, int64_t> take_guard_counts() {
  const cpu::GuardCounts counts = cpu::take_guard_counts();
  return {counts.fast, counts.exact};
}

std::string describe_plan(const Tensor& left, const Tensor& right, const std::string& precision,
                          bool row_invariant, int64_t threads) {
  const Operand a("_plan", "a", left), b(a.op, "b", right);
  a.check_dim(2);
  Problem problem{.m = a.sizes[0], .k = a.sizes[1], .a = a.matrix()};
  problem.precision = parse_precision(a.op, precision);
  if (b.dim() == 3) {  // stored panels
    problem.n = b.sizes[0] * kStoredPanel;
    use_packed(b, problem);
  } else {
    b.check_dim(2);
    problem.n = b.sizes[1];
    problem.b = b.matrix();
  }
  problem.out = {nullptr, Dtype::f32, 0, problem.n, 1};
  if (problem.m * problem.n * problem.k == 0 || threads < 1)
    fail(a.op, "sizes and threads must be positive");
  problem.row_invariant = row_invariant;
  return cpu::describe(
      cpu::make_plan(cpu::Shape(problem, static_cast<int>(threads)), cpu::current_machine()));
}

}  // namespace

bool run_backend(std::span<const Problem> problems, int32_t) {
  cpu::gemm(problems, cpu::current_machine(), torch_threads());
  return true;
}

STABLE_TORCH_LIBRARY_FRAGMENT(fastgemm, m) {
  m.def("_supported_isas() -> str[]");
  m.def("_current_isa() -> str");
  m.def("_select_isa(str name) -> ()");
  m.def("_amx_status() -> str");
  m.def("_take_guard_counts() -> (int, int)");
  m.def("_plan(Tensor a, Tensor b, str precision, bool row_invariant, int threads) -> str");
}

STABLE_TORCH_LIBRARY_IMPL(fastgemm, CPU, m) {
  register_matrix_ops(m);
  register_layer_ops(m);
  m.impl("_plan", TORCH_BOX(&describe_plan));
}

STABLE_TORCH_LIBRARY_IMPL(fastgemm, CompositeExplicitAutograd, m) {
  m.impl("_supported_isas", TORCH_BOX(&supported_isas));
  m.impl("_current_isa", TORCH_BOX(&current_isa));
  m.impl("_select_isa", TORCH_BOX(&select_isa));
  m.impl("_amx_status", TORCH_BOX(&cpu::amx_status));
  m.impl("_take_guard_counts", TORCH_BOX(&take_guard_counts));
}

}  // namespace fastgemm
