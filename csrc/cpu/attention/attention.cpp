#include "cpu/attention/attention.h"

#include <algorithm>
#include <atomic>

#include "cpu/gemm.h"
#include "cpu/scratch.h"

namespace fastgemm::cpu {
namespace {

constexpr int64_t kMostScores = 1 << 16;  // in a block, which should fit in L2 beside a panel
constexpr int64_t kFewestRows = 96;       // to pay for packing the keys and values again
constexpr int64_t kWorkPerThread = 1 << 17;

void attend_block(const Attention& in, const Machine& machine, int64_t entry, int64_t head,
                  Range rows) {
  const int64_t keys = in.causal ? std::min(in.keys, rows.end) : in.keys;
  const int64_t stride = round_up(keys, 32) + 16;
  float* const scores = scratch<float>(Slot::scores, rows.size() * stride);
  const Matrix weights{scores, Dtype::f32, 0, stride, 1};
  const Threads this_thread{1, nullptr};

  Problem match{1,
                rows.size(),
                keys,
                in.key_features,
                in.query.of(entry, head, rows.begin),
                in.key.of(entry, head).transposed(),
                weights};
  match.epilogue.alpha = in.scale;
  if (in.mask.matrix.data) match.epilogue.addend = in.mask.of(entry, head, rows.begin);
  gemm({&match, 1}, machine, this_thread);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const int64_t visible = in.causal ? std::min(row + 1, keys) : keys;
    machine.kernels->softmax_row(scores + (row - rows.begin) * stride, visible, keys);
  }
  const Problem mix{1,
                    rows.size(),
                    in.value_features,
                    keys,
                    weights,
                    in.value.of(entry, head),
                    in.out.of(entry, head, rows.begin)};
  gemm({&mix, 1}, machine, this_thread);
}

}  // namespace

void attend(const Attention& in, const Machine& machine, const Threads& threads) {
  const int64_t heads = in.batch * in.heads;
  // Shorter blocks skip more of what a causal mask hides, and keep more threads busy.
  const bool short_blocks = in.causal || heads < threads.count;
  const int64_t most_rows = std::max(kFewestRows, short_blocks ? 0 : kMostScores / in.keys);
  const int64_t blocks = ceil_div(in.queries, most_rows), tasks = heads * blocks;
  const int64_t work =
      heads * std::max<int64_t>(in.queries, 8) * in.keys * (in.key_features + in.value_features);
  const int64_t workers = std::min({ceil_div(work, kWorkPerThread), tasks, int64_t{threads.count}});
  std::atomic<int64_t> next{0};
  const auto take_tasks = [&](int64_t) {
    for (int64_t task; (task = next++) < tasks;) {
      const int64_t head = task / blocks;
      attend_block(in, machine, head / in.heads, head % in.heads,
                   split(in.queries, blocks, task % blocks));
    }
  };
  if (workers == 1) return take_tasks(0);
  threads.run(workers, std::cref(take_tasks));
}

}  // namespace fastgemm::cpu
