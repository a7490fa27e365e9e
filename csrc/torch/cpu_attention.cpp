// The attention op that the compile backend puts in place of ATen's, for inference in fp32.
#include <torch/csrc/stable/library.h>

#include <algorithm>
#include <array>

#include "cpu/attention/attention.h"
#include "torch/cpu_threads.h"
#include "torch/operand.h"

namespace fastgemm {
namespace {

cpu::Heads heads_of(const Operand& operand, int64_t sharers = 1) {
  const bool has_entries = operand.dim() == 4 && operand.sizes[0] != 1;
  return {operand.matrix(), has_entries ? operand.strides[0] : 0, sharers};
}

// Operands are [batch, heads, positions, features]; the result is [batch, positions, heads,
// features].
Tensor attention(const Tensor& queries, const Tensor& keys, const Tensor& values,
                 const std::optional<Tensor>& mask, bool causal, double scale) {
  const char* op = "_attention";
  const Operand query(op, "query", queries), key(op, "key", keys), value(op, "value", values);
  for (const Operand* operand : {&query, &key, &value}) {
    operand->check_dim(4);
    if (operand->type != ScalarType::Float) fail(op, operand->name, " must have dtype float32");
  }
  const int64_t batch = query.sizes[0], heads = query.sizes[1], key_heads = key.sizes[1];
  if (key.sizes[0] != batch || key.sizes[3] != query.sizes[3] || key_heads == 0 ||
      heads % key_heads || key.sizes[2] == 0 ||
      !std::ranges::equal(key.sizes.first(3), value.sizes.first(3))) {
    fail(op, "shapes ", to_string(query.sizes), ", ", to_string(key.sizes), " and ",
         to_string(value.sizes), " do not fit");
  }
  cpu::Attention problem{batch, heads, query.sizes[2], key.sizes[2], key.sizes[3], value.sizes[3]};
  if (mask) {
    const Operand added(op, "mask", *mask);
    if (added.type != ScalarType::Float) fail(op, "mask must have dtype float32");
    added.check_broadcasts_to(std::array{batch, heads, problem.queries, problem.keys});
    problem.mask = heads_of(added);
  }
  Tensor result = allocate_result(query, std::array{batch, problem.queries, heads, problem.value_features},
                           query.type);
  if (result.numel() == 0) return result;
  problem.query = heads_of(query);
  problem.key = heads_of(key, heads / key_heads);
  problem.value = heads_of(value, heads / key_heads);
  problem.out = heads_of(Operand(op, "out", result));
  std::swap(problem.out.matrix.batch_stride, problem.out.matrix.row_stride);
  problem.scale = static_cast<float>(scale);
  problem.causal = causal;
  cpu::attend(problem, cpu::current_machine(), torch_threads());
  return result;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fastgemm, m) {
  m.def(
      "_attention(Tensor query, Tensor key, Tensor value, Tensor? mask, bool causal, float scale) "
      "-> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(fastgemm, CPU, m) { m.impl("_attention", TORCH_BOX(&attention)); }

}  // namespace fastgemm
