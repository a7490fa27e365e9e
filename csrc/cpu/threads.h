// The caller's thread pool. The kernels start no thread of their own.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>

#include "core/matrix.h"

namespace fastgemm::cpu {

struct Threads {
  int count;
  // Calls work(0) ... work(workers - 1), possibly at once, and waits. `workers` is at most `count`.
  void (*run)(int64_t workers, const std::function<void(int64_t)>& work);
};

// Part `index` of [0, size) cut into `parts` nearly equal runs that start at multiples of `unit`.
constexpr Range split(int64_t size, int64_t parts, int64_t index, int64_t unit = 1) {
  const int64_t units = (size + unit - 1) / unit;
  const int64_t begin = units * index / parts * unit, end = units * (index + 1) / parts * unit;
  return {begin, end < size ? end : size};
}

// Calls work(worker, rows) for parts of [0, rows) that start at multiples of `unit`, on as many
// threads as rows of `elements` elements are worth.
inline void share_out(const Threads& threads, int64_t rows, int64_t unit, int64_t elements,
                      const std::function<void(int64_t, Range)>& work) {
  const int64_t worth = std::min(ceil_div(rows, unit), rows * elements >> 15);
  const int64_t workers = std::clamp<int64_t>(worth, 1, threads.count);
  if (workers == 1) return work(0, {0, rows});
  threads.run(workers, [&](int64_t worker) { work(worker, split(rows, workers, worker, unit)); });
}

}  // namespace fastgemm::cpu
