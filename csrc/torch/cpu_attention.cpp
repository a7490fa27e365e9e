// scaled_dot_product_attention, for inference.
#include "torch/cpu_attention.h"

#include <torch/csrc/stable/library.h>

#include <algorithm>
#include <array>

#include "torch/cpu_threads.h"

namespace fastgemm {
namespace {

cpu::Heads any_heads(const Operand& operand) {
  const bool has_entries = operand.dim() == 4 && operand.sizes[0] != 1;
  return {operand.matrix(), has_entries ? operand.strides[0] : 0};
}

// Operands are [batch, heads, positions, features]; the result is [batch, positions, heads,
// features].
Tensor attention(const Tensor& queries, const Tensor& keys, const Tensor& values,
                 const OptionalTensor& mask, bool causal, double scale) {
  const char* op = "_attention";
  const Operand query(op, "query", queries), key(op, "key", keys), value(op, "value", values);
  const cpu::Heads query_heads = heads_of(query);
  cpu::Attention problem{.batch = query.sizes[0],
                         .heads = query.sizes[1],
                         .queries = query.sizes[2],
                         .key_features = query.sizes[3],
                         .query = query_heads,
                         .scale = static_cast<float>(scale),
                         .causal = causal};
  use_keys(key, value, problem);
  std::vector<Tensor> copies;
  if (mask) use_mask(Operand(op, "mask", *mask), problem, copies);
  Tensor result = allocate_result(
      query, std::array{problem.batch, problem.queries, problem.heads, problem.value_features},
      query.type);
  if (result.numel() == 0) return result;
  problem.out = any_heads(Operand(op, "out", result));
  std::swap(problem.out.matrix.batch_stride, problem.out.matrix.row_stride);
  cpu::attend(problem, cpu::current_machine(), torch_threads());
  return result;
}

}  // namespace

cpu::Heads heads_of(const Operand& operand) {
  operand.check_dim(4);
  operand.check_narrow_on_cpu();
  return any_heads(operand);
}

void use_keys(const Operand& key, const Operand& value, cpu::Attention& problem) {
  problem.key = heads_of(key);
  problem.value = heads_of(value);
  problem.key_heads = key.sizes[1];
  problem.keys = key.sizes[2];
  problem.value_features = value.sizes[3];
  if (key.sizes[0] != problem.batch || key.sizes[3] != problem.key_features ||
      problem.key_heads == 0 || problem.heads % problem.key_heads || problem.keys == 0 ||
      !std::ranges::equal(key.sizes.first(3), value.sizes.first(3))) {
    const int64_t query[] = {problem.batch, problem.heads, problem.queries, problem.key_features};
    fail(key.op, "shapes ", to_string(query), ", ", to_string(key.sizes), " and ",
         to_string(value.sizes), " do not fit");
  }
}

void use_mask(const Operand& mask, cpu::Attention& problem, std::vector<Tensor>& copies) {
  problem.boolean = mask.type == ScalarType::Bool && mask.tensor.is_cpu();
  if (!problem.boolean) mask.check_narrow_on_cpu();
  mask.check_broadcasts_to(std::array{problem.batch, problem.heads, problem.queries, problem.keys});
  problem.mask = any_heads(mask);
  if (problem.mask.matrix.col_stride == 1 || problem.keys == 1) return;
  std::vector<int64_t> shape(mask.sizes.begin(), mask.sizes.end() - (mask.dim() > 0));
  shape.push_back(problem.keys);
  Tensor& copy = copies.emplace_back(allocate(mask, shape, mask.type));
  torch::stable::copy_(copy, mask.tensor);
  problem.mask = any_heads(Operand(mask.op, mask.name, copy));
}

STABLE_TORCH_LIBRARY_FRAGMENT(fastgemm, m) {
  m.def(
      "_attention(Tensor query, Tensor key, Tensor value, Tensor? mask, bool causal, float scale) "
      "-> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(fastgemm, CPU, m) { m.impl("_attention", TORCH_BOX(&attention)); }

}  // namespace fastgemm
