// Builds panels and rows from the slabs that a format decodes.
#pragma once

#include "formats/table.h"

namespace fastgemm::cpu {
namespace {

// Calls visit(input - inputs.begin, v), where v[i] holds the next inputs of `feature + i`, and
// zeros past their end.
template <class Visitor>
FASTGEMM_INLINE void decode_along_rows(const Weight& weight, int64_t feature, Range inputs,
                                       Visitor visit) {
  constexpr int64_t kRun = 256;
  alignas(64) float slab[kRun * kLanes];
  for (int64_t first = 0; first < inputs.size(); first += kRun) {
    const int64_t count = std::min(kRun, inputs.size() - first), begin = inputs.begin + first;
    format_of(weight).decode(weight, feature, {begin, begin + count}, slab);
    std::fill(slab + count * kLanes, slab + round_up(count, kLanes) * kLanes, 0.f);
    for (int64_t input = 0; input < count; input += kLanes) {
      Vec v[kLanes];
      FASTGEMM_UNROLL for (int i = 0; i < kLanes; ++i)
        v[i] = load(slab + (input + i) * kLanes);
      transpose(v);
      visit(first + input, v);
    }
  }
}

// As pack_panel does. The features are the columns of B, or in the backward pass its rows.
FASTGEMM_NOINLINE void decode_panel(const Weight& weight, Range features, Range inputs,
                                    bool backward, float* to, int64_t slab_size) {
  for (int64_t feature = 0; feature < features.size(); feature += kLanes) {
    if (!backward) {
      float* const slab = to + feature / kLanes * slab_size;
      format_of(weight).decode(weight, features.begin + feature, inputs, slab);
      continue;
    }
    decode_along_rows(weight, features.begin + feature, inputs,
                      [&](int64_t input, const Vec* v) __attribute__((always_inline)) {
                        float* const corner = to + input / kLanes * slab_size + feature * kLanes;
                        FASTGEMM_UNROLL for (int i = 0; i < kLanes; ++i)
                          store(corner + i * kLanes, v[i]);
                      });
  }
}

inline void decode_neighbours(const Weight& weight, std::span<const Pick> picks,
                              const Matrix& out) {
  const int64_t count = std::ssize(picks), k = weight.k, stride = out.row_stride;
  for (int64_t first = 0, end = 0; first < count; first = end) {
    const int64_t feature = picks[first].row / kLanes * kLanes;
    while (end < count && picks[end].row / kLanes * kLanes == feature) ++end;
    with_type(out.dtype, [&](auto type) {
      auto* const to = static_cast<decltype(type)*>(out.data);
      decode_along_rows(
          weight, feature, {0, k}, [&](int64_t input, const Vec* v) __attribute__((always_inline)) {
            for (const Pick& pick : picks.subspan(first, end - first))
              store(to + pick.place * stride + input, v[pick.row - feature], k - input);
          });
    });
  }
}

// The picks are in the order of their rows. The rows of `out` are contiguous.
inline void decode_rows(const Weight& weight, std::span<const Pick> picks, const Matrix& out) {
  const Format& format = format_of(weight);
  const int64_t count = std::ssize(picks);
  if (!format.gather || count < 2 || picks.back().row - picks.front().row < count + kLanes)
    return decode_neighbours(weight, picks, out);
  // Scattered rows are brought together, since a vector of rows is decoded at a time.
  Weight few = weight;
  few.n = kLanes;
  std::vector<Word> memory(ceil_div(format.shape(few.n, few.k).bytes(), sizeof(Word)));
  few.stored.data = memory.data();
  for (int64_t first = 0; first < count;) {
    std::vector<int64_t> rows;
    std::vector<Pick> among_few;
    for (; first < count; ++first) {
      if (rows.empty() || rows.back() != picks[first].row) {
        if (std::ssize(rows) == kLanes) break;
        rows.push_back(picks[first].row);
      }
      among_few.push_back({std::ssize(rows) - 1, picks[first].place});
    }
    format.gather(weight, rows, few);
    decode_neighbours(few, among_few, out);
  }
}

}  // namespace
}  // namespace fastgemm::cpu
