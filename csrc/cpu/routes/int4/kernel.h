// Outer products on an int4 weight where it is stored, with its nibbles expanded in registers.
#pragma once

#include "cpu/rotation/byte_route.h"

namespace fastgemm::cpu {
namespace {

// Where there are remainders, it keeps the bytes for them.
template <int kRows, int kVectors, class Words>
FASTGEMM_NOINLINE void nibble_tile(const Word* at, const Record& record, int32_t* out, Word* kept,
                                   Stream& ahead) {
  // Few sums would wait for each other, so the high nibbles then get sums of their own.
  constexpr bool kTwoSets = kRows * kVectors <= kOuterRows * kOuterVectors / 6;
  Ints sums[1 + kTwoSets][kRows][kVectors] = {};
  {
    Trellis trellises[kVectors];
    StreamCursor<(kVectors * kLanes + 15) / 16> cursor(ahead);
    const Word *const end = at + record.length / 4 * Words::kParts, *b = record.words;
    const int64_t width = record.width;
    do {
      cursor.advance();
      Ints bytes[kVectors];
      const auto expanded = [&](int j) __attribute__((always_inline)) {
        if (Words::kLeavesRemainders) store_bits(std::exchange(kept, kept + kLanes), bytes[j]);
        return bytes[j];
      };
      FASTGEMM_UNROLL for (int j = 0; j < kVectors; ++j)
        bytes[j] = trellises[j].template decode<false>(load_bits<Ints>(b + j * kLanes));
      Words::step(sums[0], at, expanded);
      FASTGEMM_UNROLL for (int j = 0; j < kVectors; ++j)
        bytes[j] = trellises[j].template decode<true>(load_bits<Ints>(b + j * kLanes));
      Words::step(sums[kTwoSets], at + Words::kParts, expanded);
      b += width;
    } while ((at += 2 * Words::kParts) != end);
  }
  FASTGEMM_UNROLL for (int i = 0; i < kTwoSets * kRows * kVectors; ++i)
    sums[0][i / kVectors][i % kVectors] += sums[kTwoSets][i / kVectors][i % kVectors];
  store_sums(sums[0], out);
}

template <bool kVnni>
class Int4Route : public ByteRoute<Int4Codec, ByteWords<kVnni>> {
 public:
  static constexpr int kStripRows = Int4Rule::strip_rows(kGeometry), kRowUnit = 1;

  Int4Route(const Plan& plan, const Task&)
      : Int4Route::ByteRoute(plan),
        rows_(plan.mc),
        kept_(scratch<Word>(Slot::b, kVnni ? 0 : plan.kc / 4 * kRecordFeatures)) {}

  void load_b(const Panel& panel, const Panel& next, int64_t strips) {
    const int vectors = Int4Rule::vectors(kGeometry, ceil_div(rows_, strips));
    this->find_record(panel, next, strips * ceil_div(panel.cols, vectors * kLanes),
                      round_up(panel.depth, kChunkUnit) / 8);
  }

  void multiply(int64_t row, const SumTile& tile, bool accumulate) {
    with_count<kStripRows>(tile.rows, [&](auto rows) {
      constexpr int kRows = decltype(rows)::value, kMost = Int4Rule::vectors(kGeometry, kRows);
      for (int64_t col = 0; col < tile.cols; col += kMost * kLanes) {
        with_count<kMost>(ceil_div(tile.cols - col, kLanes), [&](auto vectors) {
          nibble_tile<kRows, vectors(), ByteWords<kVnni>>(
              this->a_.words(row), this->record_.from(col), this->sums_[0] + col, kept_,
              this->ahead_);
          const Record bytes{.words = kept_, .width = vectors() * kLanes};
          this->a_.remainders().template add<vectors()>({row, row + rows()}, bytes,
                                                        this->sums_[0] + col);
        });
      }
    });
    this->scale_sums(row, tile, accumulate);
  }

 private:
  const int64_t rows_;
  Word* const kept_;
};

inline void run(Int4Rule, const Plan& plan, const Task& task) {
  (plan.vnni ? run_nest<Int4Route<kHasVnni>> : run_nest<Int4Route<false>>)(plan, task);
}

}  // namespace
}  // namespace fastgemm::cpu
