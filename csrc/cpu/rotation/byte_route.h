// What the int8 routes share: the rounded rows of A, and the record of B that is next.
#pragma once

#include "cpu/rotation/byte_rows.h"

namespace fastgemm::cpu {
namespace {

template <class Codec, class Words>
class ByteRoute {
 public:
  void load_a(const Panel& panel, const Lines& lines) { a_.load(panel, lines); }

  void take_bias(Finisher* finisher, int64_t cols) {
    if (finisher && finisher->take_bias(bias_, cols)) return;
    std::fill_n(bias_, kRecordFeatures, -0.f);  // adding that changes no bit
  }

 protected:
  explicit ByteRoute(const Plan& plan, int64_t row_unit = 1) : a_(plan, row_unit) {}

  // `steps` is how often ahead_ will move on while the kernels work on this panel.
  void find_record(const Panel& panel, const Panel& next, int64_t passes, int64_t steps) {
    const Rotated<Codec> weight(panel.problem->weight);
    record_ = weight.record(panel.k, panel.features().begin);
    if (passes == 1) {
      ahead_ = Stream::leading(record_.words, kLeadBytes, record_.width * sizeof(Word));
    } else if (next.cols > 0) {
      const Record coming = weight.record(next.k, next.features().begin & -kRecordFeatures);
      const int64_t words = weight.words_per_row(coming.length) * coming.width;
      ahead_ = Stream::over(coming.words, words * sizeof(Word), passes * steps);
    } else {
      ahead_ = {address_of(record_.words)};
    }
  }

  // Sets or adds to the strip what sums_ stand for. Every kernel ends here, so all give the same
  // bits; and inlined, this would push their tiles out of the registers.
  FASTGEMM_NOINLINE void scale_sums(int64_t row, const SumTile& strip, bool accumulate) const {
    with_count<kOuterVectors>(ceil_div(strip.cols, kLanes), [&](auto vectors) {
      constexpr int64_t kCols = vectors() * kLanes;
      int64_t col = 0;
      for (; col + kCols < strip.cols + kLanes; col += kCols)
        scale_columns<vectors()>(row, col, strip, accumulate);
      for (; col < strip.cols; col += kLanes) scale_columns<1>(row, col, strip, accumulate);
    });
  }

  template <int kVectors>
  FASTGEMM_INLINE void scale_columns(int64_t row, int64_t col, const SumTile strip,
                                     bool accumulate) const {
    Vec scales[kVectors], offsets[kVectors], totals[kVectors], biases[kVectors];
    FASTGEMM_UNROLL for (int j = 0; j < kVectors; ++j) {
      const Record columns = record_.from(col + j * kLanes);
      scales[j] = load(columns.term(0)), offsets[j] = Codec::offset(columns);
      biases[j] = load(bias_ + col + j * kLanes);
      if (Codec::kTerms == 3) totals[j] = load(columns.term(2));
    }
    const RowTerms* const rows = a_.terms(row);
    for (int64_t i = 0; i < strip.rows; ++i) {
      const RowTerms terms = rows[i];
      FASTGEMM_UNROLL for (int j = 0; j < kVectors; ++j) {
        float* const at = strip.at(i, col + j * kLanes);
        Vec value = fma(offsets[j], splat(terms.total), accumulate ? load(at) : Vec{});
        if (Codec::kTerms == 3) value = fma(totals[j], splat(terms.offset), value);
        // The scales are applied one after the other, because their product could underflow.
        const Vec sum = __builtin_convertvector(load_bits<Ints>(&sums_[i][col + j * kLanes]), Vec);
        store(at, fma(sum * scales[j], splat(terms.scale), value) + biases[j]);
      }
    }
  }

  alignas(64) int32_t sums_[kAmxBlock][kRecordFeatures];  // of the strip
  alignas(64) float bias_[kRecordFeatures];
  ByteRows<Codec, Words> a_;
  Record record_{};
  Stream ahead_;
};

// Brings in the next kLines lines of a stream at each step of a kernel, from registers.
template <int kLines>
class StreamCursor {
 public:
  FASTGEMM_INLINE explicit StreamCursor(Stream& stream)
      : stream_(stream), next_(stream.next), step_(next_ < stream.end ? stream.step : 0) {}
  FASTGEMM_INLINE ~StreamCursor() { stream_.next = next_; }

  FASTGEMM_INLINE void advance() {
    FASTGEMM_UNROLL for (int line = 0; line < kLines; ++line)
      prefetch(next_ + 64 * line);
    next_ += step_;
  }

 private:
  Stream& stream_;
  uintptr_t next_;
  const int64_t step_;
};

template <int kRows, int kVectors>
FASTGEMM_INLINE void store_sums(const Ints (&sums)[kRows][kVectors], int32_t* to) {
  FASTGEMM_UNROLL for (int i = 0; i < kRows; ++i) {
    FASTGEMM_UNROLL for (int j = 0; j < kVectors; ++j)
      store_bits(to + i * kRecordFeatures + j * kLanes, sums[i][j]);
  }
}

// Writes the bytes of an int4 record's next kVectors vectors of features, in int8's layout.
template <int kVectors>
FASTGEMM_NOINLINE void expand_nibbles(const Record record, Word* to, Stream& ahead) {
  Trellis trellises[kVectors];
  StreamCursor<std::max(kVectors * kLanes / 16, 1)> cursor(ahead);
  const Word* from = record.words;
  for (int64_t left = record.length / 8; left > 0; --left) {
    cursor.advance();
    FASTGEMM_UNROLL for (int j = 0; j < kVectors; ++j) {
      const Ints word = load_bits<Ints>(from + j * kLanes);
      store_bits(to + j * kLanes, trellises[j].template decode<false>(word));
      store_bits(to + record.width + j * kLanes, trellises[j].template decode<true>(word));
    }
    from += record.width, to += 2 * record.width;
  }
}

// The record with a byte for each weight: itself, or a copy in Slot::b.
template <class Codec>
Record as_bytes(const Record& record, int64_t cols, Stream& ahead) {
  if constexpr (Codec::kInputsPerWord == 4) return record;
  constexpr int kMost = kLanes == 16 ? 4 : 2;
  Record bytes = record;
  bytes.words = scratch<Word>(Slot::b, round_up(record.length, 64) / 4 * record.width);
  for (int64_t col = 0; col < cols; col += kMost * kLanes) {
    with_count<kMost>(ceil_div(cols - col, kLanes), [&](auto vectors) {
      expand_nibbles<vectors()>(record.from(col), bytes.words + col, ahead);
    });
  }
  return bytes;
}

}  // namespace
}  // namespace fastgemm::cpu
