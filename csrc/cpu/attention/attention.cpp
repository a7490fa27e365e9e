#include "cpu/attention/attention.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <limits>
#include <utility>
#include <vector>

#include "cpu/gemm.h"
#include "cpu/scratch.h"

namespace fastgemm::cpu {
namespace {

constexpr int64_t kMostScores = 1 << 16;  // in a block, which should fit in L2 beside a panel
constexpr int64_t kMostRows = 192;        // enough to pay for packing the keys and values again
constexpr int64_t kWorkPerThread = 1 << 18;

// The mask from one row on. A boolean one counts its strides in bytes.
Matrix mask_from(const Attention& in, int64_t entry, int64_t head, int64_t row) {
  if (!in.boolean) return in.mask.of(entry, head, row);
  Matrix bytes = in.mask.matrix;
  bytes.data = static_cast<char*>(bytes.data) + entry * in.mask.entry_stride +
               head * bytes.batch_stride + row * bytes.row_stride;
  return bytes;
}

// Rows that meet the same keys: queries of one head or, if there is only one query, the heads of
// one group.
class Block {
 public:
  Block(const Attention& in, const Machine& machine, int64_t entry, int64_t head, Range rows)
      : in_(in), machine_(machine), first_query_(rows.begin), by_heads_(in.queries == 1) {
    const int64_t group = in.heads / in.key_heads;
    if (by_heads_) head = head * group + std::exchange(first_query_, 0);
    rows_ = rows.size();
    query_ = as_rows(in.query.of(entry, head, first_query_), in.query);
    out_ = as_rows(in.out.of(entry, head, first_query_), in.out);
    if (in.mask.matrix.data) mask_ = as_rows(mask_from(in, entry, head, first_query_), in.mask);
    key_ = in.key.of(entry, head / group);
    value_ = in.value.of(entry, head / group);
  }

  static int64_t sums_stride(const Attention& in) { return round_up(in.value_features, 16); }

  // Sets `sums` and `running` from part `part` of the keys.
  void accumulate(int64_t part, int64_t parts, float* sums, Running* running) const {
    std::fill_n(running, rows_, Running{});
    const Range visible = visible_keys(), mine = split(visible.size(), parts, part);
    const int64_t width = sums_stride(in_), blocks = ceil_div(mine.size() * rows_, kMostScores);
    if (blocks == 0) std::fill_n(sums, rows_ * width, 0.f);
    for (int64_t block = 0; block < blocks; ++block) {
      const Range some = split(mine.size(), blocks, block, 64);
      const int64_t first = visible.begin + mine.begin + some.begin;
      if (some.size() > 0) add_keys({first, first + some.size()}, some.begin > 0, sums, running);
    }
  }

  void finish(float* sums, const Running* running) const {
    machine_.kernels->store_weighted(sums, sums_stride(in_), running, rows_, in_.value_features,
                                     out_);
  }

 private:
  Matrix as_rows(Matrix matrix, const Heads& heads) const {
    if (by_heads_) matrix.row_stride = heads.matrix.batch_stride;
    return matrix;
  }

  // Leaves out what a causal mask, padding or a sliding window hides from every row.
  Range visible_keys() const {
    const int64_t end =
        in_.causal ? std::min(in_.keys, by_heads_ ? 1 : first_query_ + rows_) : in_.keys;
    if (!mask_.data || !in_.boolean) return {0, end};
    Range seen{end, 0};
    for (int64_t row = 0; row < (mask_.row_stride ? rows_ : 1); ++row) {
      const char* const bytes = static_cast<const char*>(mask_.data) + row * mask_.row_stride;
      const auto is_blank = [&](int64_t at) {
        uint64_t word;
        return std::memcpy(&word, bytes + at, 8), word == 0;
      };
      int64_t left = 0, right = end;
      while (left + 8 <= seen.begin && is_blank(left)) left += 8;
      while (right - 8 >= seen.end && is_blank(right - 8)) right -= 8;
      seen = {std::min(seen.begin, left), std::max(seen.end, right)};
    }
    return seen.size() > 0 ? seen : Range{0, 0};
  }

  void add_keys(Range keys, bool resumes, float* sums, Running* running) const {
    const Threads this_thread{1, nullptr};
    const int64_t stride = round_up(keys.size(), 32) + 16, width = sums_stride(in_);
    float* const scores = scratch<float>(Slot::scores, rows_ * stride);
    const Problem match{1,
                        rows_,
                        keys.size(),
                        in_.key_features,
                        query_,
                        key_.from(0, keys.begin, 0).transposed(),
                        {scores, Dtype::f32, 0, stride, 1}};
    gemm({&match, 1}, machine_, this_thread);

    // As in PyTorch, the weights of bf16 values are rounded to bf16, if that makes for speed.
    const bool narrow = value_.dtype == Dtype::bf16 && rows_ > 8 && machine_.bf16_dot;
    Scores block{scores, stride, rows_, keys.size(), in_.scale, mask_, in_.boolean};
    if (mask_.data) {
      block.mask.data =
          static_cast<char*>(mask_.data) + keys.begin * (in_.boolean ? 1 : size_of(mask_.dtype));
    }
    block.first_row_sees = in_.causal && !by_heads_ ? first_query_ + 1 - keys.begin : keys.size();
    machine_.kernels->softmax(block, narrow, running, resumes ? sums : nullptr, width);

    const Matrix weights = narrow ? Matrix{scores, Dtype::bf16, 0, 2 * stride, 1} : match.out;
    Problem mix{1,
                rows_,
                in_.value_features,
                keys.size(),
                weights,
                value_.from(0, keys.begin, 0),
                {sums, Dtype::f32, 0, width, 1}};
    if (resumes) mix.epilogue.addend = mix.out;
    gemm({&mix, 1}, machine_, this_thread);
  }

  const Attention& in_;
  const Machine& machine_;
  int64_t first_query_, rows_;
  bool by_heads_;
  Matrix query_, key_, value_, mask_, out_;
};

// Adds the second part of a row to the first.
void merge(float* sums, Running& running, const float* more, const Running& other, int64_t count) {
  const float peak = std::max(running.peak, other.peak);
  const float own = std::exp(running.peak - peak), theirs = std::exp(other.peak - peak);
  for (int64_t i = 0; i < count; ++i) sums[i] = sums[i] * own + more[i] * theirs;
  running = {peak, running.total * own + other.total * theirs};
}

}  // namespace

Attention Attention::entries(Range some) const {
  Attention part = *this;
  part.batch = some.size();
  for (Heads* heads : {&part.query, &part.key, &part.value, &part.out})
    if (heads->matrix.data) heads->matrix.data = heads->of(some.begin, 0).data;
  if (mask.matrix.data) part.mask.matrix.data = mask_from(*this, some.begin, 0, 0).data;
  return part;
}

void attend(const Attention& in, const Machine& machine, const Threads& threads) {
  const bool by_heads = in.queries == 1;
  const int64_t heads = by_heads ? in.key_heads : in.heads,
                lines = by_heads ? in.heads / heads : in.queries;
  // Shorter blocks skip more of what a mask hides, and keep more threads busy.
  const bool short_blocks = (in.causal && in.keys < 1024) || in.batch * heads < threads.count;
  const int64_t blocks = ceil_div(lines, short_blocks ? kMostRows / 2 : kMostRows);
  const int64_t tasks = in.batch * heads * blocks, rows = ceil_div(lines, blocks);
  const int64_t work =
      tasks * std::max<int64_t>(rows, 8) * in.keys * (in.key_features + in.value_features);
  const int64_t workers = std::min<int64_t>(ceil_div(work, kWorkPerThread), threads.count);
  // With few rows and many keys, the threads share out the keys too.
  const bool uneven = tasks < 4 * workers && tasks % workers != 0;
  const int64_t parts = uneven && rows <= 16 ? std::clamp<int64_t>(in.keys / 64, 1, workers) : 1;

  const int64_t width = Block::sums_stride(in);
  std::vector<float> part_sums(parts > 1 ? tasks * parts * rows * width : 0);
  std::vector<Running> part_rows(parts > 1 ? tasks * parts * rows : 0);
  const auto rows_of = [&](int64_t task) {
    return split(lines, blocks, blocks - 1 - task % blocks);
  };
  const auto block_of = [&](int64_t task) {
    return Block(in, machine, task / blocks / heads, task / blocks % heads, rows_of(task));
  };
  std::atomic<int64_t> next{0};
  const auto take_tasks = [&](int64_t) {
    for (int64_t index; (index = next++) < tasks * parts;) {
      const Block block = block_of(index / parts);
      if (parts > 1) {
        block.accumulate(index % parts, parts, &part_sums[index * rows * width],
                         &part_rows[index * rows]);
        continue;
      }
      Running running[kMostRows];
      float* const sums = scratch<float>(Slot::weighted, rows * width);
      block.accumulate(0, 1, sums, running);
      block.finish(sums, running);
    }
  };
  const int64_t used = std::min(workers, tasks * parts);
  used == 1 ? take_tasks(0) : threads.run(used, std::cref(take_tasks));

  for (int64_t task = 0; parts > 1 && task < tasks; ++task) {
    const int64_t first = task * parts * rows;
    for (int64_t row = first; row < first + rows_of(task).size(); ++row) {
      for (int64_t other = row + rows; other < first + parts * rows; other += rows)
        merge(&part_sums[row * width], part_rows[row], &part_sums[other * width], part_rows[other],
              width);
    }
    block_of(task).finish(&part_sums[first * width], &part_rows[first]);
  }
}

}  // namespace fastgemm::cpu
