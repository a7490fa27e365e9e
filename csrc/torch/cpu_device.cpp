// Connects the ops to the CPU kernels and to PyTorch's threads.
#include <torch/csrc/stable/ops.h>

#include "cpu/gemm.h"
#include "cpu/stored.h"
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

void force_route(const std::string& name) {
  cpu::force_route(name.empty() ? cpu::kAnyRoute : cpu::find_route(name));
}

std::string last_plan() { return cpu::describe(cpu::last_plan()); }

// `right` gives the shape of a weight in any format but dense, and its memory is not read.
std::string describe_plan(const Tensor& left, const Tensor& right, const std::string& precision,
                          bool row_invariant, int64_t threads, const std::string& format) {
  const Operand a("_plan", "a", left), b(a.op, "b", right);
  a.check_dim(2);
  b.check_dim(2);
  Problem problem{1, a.sizes[0], b.sizes[1], a.sizes[1], a.matrix(), b.matrix()};
  problem.precision = parse_precision(a.op, precision, format != "dense");
  const Weight weight{parse_format(a.op, format), b.matrix(), problem.n, problem.k};
  if (weight.format != FormatId::dense)
    cpu::use_weight(weight, false, cpu::current_machine(), problem);
  problem.out = {nullptr, Dtype::f32, 0, problem.n, 1};
  if (problem.m * problem.n * problem.k == 0 || threads < 1)
    fail(a.op, "sizes and threads must be positive");
  problem.row_invariant = row_invariant;
  return cpu::describe(
      cpu::make_plan(cpu::Shape(problem, static_cast<int>(threads)), cpu::current_machine()));
}

}  // namespace

bool run_on_device(std::span<const Problem> problems, int32_t) {
  cpu::gemm(problems, cpu::current_machine(), torch_threads());
  return true;
}

STABLE_TORCH_LIBRARY_FRAGMENT(fastgemm, m) {
  m.def("_supported_isas() -> str[]");
  m.def("_current_isa() -> str");
  m.def("_select_isa(str name) -> ()");
  m.def("_amx_status() -> str");
  m.def("_take_guard_counts() -> (int, int)");
  m.def("_routes() -> str[]");
  m.def("_force_route(str name) -> ()");
  m.def("_last_plan() -> str");
  m.def(
      "_plan(Tensor a, Tensor b, str precision, bool row_invariant, int threads, "
      "str format='dense') -> str");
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
  m.impl("_routes", TORCH_BOX(&cpu::route_names));
  m.impl("_force_route", TORCH_BOX(&force_route));
  m.impl("_last_plan", TORCH_BOX(&last_plan));
  m.impl("_amx_status", TORCH_BOX(&cpu::amx_status));
  m.impl("_take_guard_counts", TORCH_BOX(&take_guard_counts));
}

}  // namespace fastgemm
