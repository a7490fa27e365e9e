#include "cpu/grouped/grouped.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <numeric>
#include <vector>

#include "cpu/gemm.h"
#include "cpu/scratch.h"
#include "cpu/stored.h"

namespace fastgemm::cpu {
namespace {

constexpr int64_t kScratchElements = 1 << 20, kMostRows = 528;
constexpr int64_t kRowsToRead = 8;  // reading a weight takes as long as multiplying so many rows
constexpr int64_t kPartsPerThread = 4, kSmallestPart = 1 << 20;  // in multiply-adds

// Some rows that chose one weight, and some of its features.
struct Part {
  int64_t choice;
  std::span<const int64_t> rows;
  Range cols;

  int64_t cost() const { return (std::ssize(rows) + kRowsToRead) * cols.size(); }
};

// The costliest come first, so that the threads end together. `order` has the rows by choice.
std::vector<Part> cut_up(const Grouped& in, std::span<const int64_t> order, int threads) {
  const int64_t n = in.product.n, k = in.product.k;
  const int64_t most_rows = std::clamp<int64_t>(kScratchElements / k, 48, kMostRows);
  std::vector<Part> wholes, parts;
  int64_t total = 0;
  for (size_t first = 0, end = 0; first < order.size(); first = end) {
    const int64_t choice = in.choices[order[first]];
    while (end < order.size() && in.choices[order[end]] == choice) ++end;
    for (int64_t blocks = ceil_div(end - first, most_rows), block = 0; block < blocks; ++block) {
      const Range some = split(end - first, blocks, block);
      wholes.push_back({choice, order.subspan(first + some.begin, some.size()), {0, n}});
      total += wholes.back().cost();
    }
  }
  const int64_t share =
      threads == 1 ? total : std::max(total / (kPartsPerThread * threads), kSmallestPart / k + 1);
  for (const Part& whole : wholes) {
    const int64_t wanted = std::max(ceil_div(whole.cost(), share),
                                    ceil_div(std::ssize(whole.rows) * n, kScratchElements));
    for (int64_t count = std::min(wanted, ceil_div(n, kPiece)), i = 0; i < count; ++i)
      parts.push_back({whole.choice, whole.rows, split(n, count, i, kPiece)});
  }
  std::ranges::stable_sort(parts, std::greater{}, &Part::cost);
  return parts;
}

void run_part(const Grouped& in, const Part& part, const Machine& machine) {
  const Problem& whole = in.product;
  const int64_t rows = std::ssize(part.rows), feature = part.choice * whole.n + part.cols.begin;
  // The kernels start at whole groups of features, so they may give some more at the front.
  const int64_t extra = feature % machine.kernels->format(whole.weight.format).group;
  Problem problem = whole;
  problem.m = rows;
  problem.n = extra + part.cols.size();
  if (whole.weight.format == FormatId::dense) {
    problem.b = whole.b.from(part.choice, 0, part.cols.begin);
  } else {
    problem.weight.first_feature = feature - extra;
    use_weight(problem.weight, false, machine, problem);
  }
  if (const Matrix& bias = whole.epilogue.addend; bias.data)
    problem.epilogue.addend = Matrix{bias.data, bias.dtype, 0, 0, 1}.from(0, 0, feature - extra);

  const auto input = [&](int64_t i) {
    return whole.a.from(0, part.rows[i] / in.rows_per_input, 0);
  };
  const auto output = [&](int64_t i) { return whole.out.from(0, part.rows[i], part.cols.begin); };
  const auto buffer = [&](Slot slot, Dtype dtype, int64_t width) {
    const int64_t stride = round_up(width, 64) + 32;
    return Matrix{scratch_bytes(slot, rows * stride * size_of(dtype)), dtype, 0, stride, 1};
  };
  problem.a = rows == 1 ? input(0) : buffer(Slot::gathered, whole.a.dtype, whole.k);
  for (int64_t i = 0; rows > 1 && i < rows; ++i)
    std::memcpy(problem.a.from(0, i, 0).data, input(i).data, whole.k * size_of(whole.a.dtype));
  problem.out = buffer(Slot::to_scatter, whole.out.dtype, problem.n);
  gemm({&problem, 1}, machine, {1, nullptr});
  for (int64_t i = 0; i < rows; ++i) {
    std::memcpy(output(i).data, problem.out.from(0, i, extra).data,
                part.cols.size() * size_of(whole.out.dtype));
  }
}

}  // namespace

void multiply(const Grouped& in, const Machine& machine, const Threads& threads) {
  std::vector<int64_t> order(in.choices.size()), starts(in.stack + 1);
  for (const int64_t choice : in.choices) ++starts[choice + 1];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  for (size_t row = 0; row < order.size(); ++row) order[starts[in.choices[row]]++] = row;

  const std::vector<Part> parts = cut_up(in, order, threads.count);
  std::atomic<size_t> next{0};
  const auto take_parts = [&](int64_t) {
    for (size_t index; (index = next++) < parts.size();) run_part(in, parts[index], machine);
  };
  const int64_t work = (std::ssize(order) + kRowsToRead) * in.product.n * in.product.k;
  const int64_t workers =
      std::min<int64_t>({threads.count, std::ssize(parts), work / kSmallestPart + 1});
  workers <= 1 ? take_parts(0) : threads.run(workers, std::cref(take_parts));
}

}  // namespace fastgemm::cpu
