// Exact sums from vpmaddubsw, which saturates once two neighbouring bytes of the input add up to
// more than 128 in magnitude. About one word in twenty of a rotated row has such a pair. That word
// is halved, and what remains of it is multiplied afterwards.
#pragma once

#include "cpu/nest/nest.h"
#include "formats/rotated.h"

namespace fastgemm::cpu {
namespace {

template <class V>  // Ints, as a parameter so that the portable path need not compile this
class Remainders {
 public:
  explicit Remainders(const Plan& plan)
      : entries_(scratch<Entry>(Slot::remainders, plan.mc * round_up(plan.kc, 64) / 4)),
        starts_(scratch<int32_t>(Slot::remainder_starts, plan.mc + 1)) {
    starts_[0] = 0;
  }

  // Rows must come in order, from the first. `count` is a multiple of kLanes.
  void take(int64_t row, Word* words, int64_t count) {
    Entry* entry = entries_ + starts_[row];
    for (int64_t first = 0; first < count; first += 64) {
      uint64_t large = 0;
      for (int64_t at = 0; at < std::min<int64_t>(64, count - first); at += kLanes)
        large |= uint64_t{lanes_with_large_pairs(load_bits<V>(words + first + at))} << at;
      for (; large; large &= large - 1) {
        using Bytes = int8_t __attribute__((vector_size(4)));
        const int step = first + std::countr_zero(large);
        const Bytes whole = load_bits<Bytes>(words + step), half = whole >> 1;
        store_bits(words + step, half);
        *entry++ = {step, int32_t(whole - half)};
      }
    }
    starts_[row + 1] = entry - entries_;
  }

  // To the sums of `rows`, whose first is at `sums`, with kVectors vectors of the record's bytes.
  template <int kVectors>
  FASTGEMM_NOINLINE void add(Range rows, const Record bytes, int32_t* sums) const {
    const Entry* entry = entries_ + starts_[rows.begin];
    for (int64_t row = rows.begin; row < rows.end; ++row, sums += kRecordFeatures) {
      V totals[kVectors];
      FASTGEMM_UNROLL for (int j = 0; j < kVectors; ++j)
        totals[j] = load_bits<V>(sums + j * kLanes);
      for (const Entry* const end = entries_ + starts_[row + 1]; entry != end; ++entry) {
        const Word* const b = bytes.words + entry->step * bytes.width;
        FASTGEMM_UNROLL for (int j = 0; j < kVectors; ++j)
          totals[j] = dot_small_int8(load_bits<V>(b + j * kLanes), V{} + entry->word, totals[j]);
      }
      FASTGEMM_UNROLL for (int j = 0; j < kVectors; ++j)
        store_bits(sums + j * kLanes, totals[j]);
    }
  }

 private:
  struct Entry {
    int32_t step, word;
  };

  Entry* const entries_;
  int32_t* const starts_;  // of each row's entries
};

struct NoRemainders {
  explicit NoRemainders(const Plan&) {}
  void take(int64_t, Word*, int64_t) {}
  template <int kVectors>
  void add(Range, const Record&, int32_t*) const {}
};

}  // namespace
}  // namespace fastgemm::cpu
