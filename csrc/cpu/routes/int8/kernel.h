// Outer products on bytes: those of an int8 weight where they are stored, or those of an int4
// weight once a panel has been expanded.
#pragma once

#include "cpu/rotation/byte_route.h"

namespace fastgemm::cpu {
namespace {

// kLines: how many cache lines it prefetches in each step.
template <int kRows, int kVectors, int kLines, class Words>
FASTGEMM_NOINLINE void byte_tile(const Word* at, const Record& record, int32_t* out,
                                 Stream& ahead) {
  Ints sums[kRows][kVectors] = {};
  StreamCursor<kLines> cursor(ahead);
  const Word *const end = at + record.length / 4 * Words::kParts, *b = record.words;
  const int64_t width = record.width;
  do {
    cursor.advance();
    Words::step(sums, at, [&](int j) __attribute__((always_inline)) {
      return load_bits<Ints>(b + j * kLanes);
    });
    b += width;
  } while ((at += Words::kParts) != end);
  store_sums(sums, out);
}

// One row by a whole record, whose quarters are read side by side.
template <class Words>
FASTGEMM_NOINLINE void bytes_in_four_streams(const Word* at, const Record& record, int32_t* out) {
  Ints sums[1][kRecordFeatures / kLanes] = {};
  const int64_t quarter = record.length / 16;
  for (int64_t first = 0; first < quarter; ++first) {
    FASTGEMM_UNROLL for (int part = 0; part < 4; ++part) {
      const int64_t step = first + part * quarter;
      Words::step(sums, at + step * Words::kParts, [&](int j) __attribute__((always_inline)) {
        return load_bits<Ints>(record.words + step * kRecordFeatures + j * kLanes);
      });
    }
  }
  store_sums(sums, out);
}

// kTall: one strip of up to twice the usual rows, in tiles half as wide, so that B is read once.
template <class Codec, bool kVnni, bool kTall = false>
class Int8Route : public ByteRoute<Codec, ByteWords<kVnni>> {
 public:
  static constexpr int kStripRows = (1 + kTall) * kOuterRows, kRowUnit = 1;
  static constexpr int vectors_for(int rows) {
    return rows > kOuterRows ? kOuterVectors / 2 : tile_vectors<F16>(rows);
  }

  Int8Route(const Plan& plan, const Task&) : Int8Route::ByteRoute(plan), rows_(plan.mc) {}

  void load_b(const Panel& panel, const Panel& next, int64_t strips) {
    const int vectors = vectors_for(ceil_div(rows_, strips));
    const int64_t passes = strips * ceil_div(panel.cols, vectors * kLanes);
    this->find_record(panel, next, passes, round_up(panel.depth, kChunkUnit) / 4);
    Stream idle{address_of(this->record_.words)};
    if (kExpands && passes == 1) std::swap(idle, this->ahead_);
    this->record_ = as_bytes<Codec>(this->record_, panel.cols, idle);
  }

  void multiply(int64_t row, const SumTile& tile, bool accumulate) {
    with_count<kStripRows>(tile.rows, [&](auto rows) {
      constexpr int kRows = decltype(rows)::value, kMost = vectors_for(kRows);
      for (int64_t col = 0; col < tile.cols; col += kMost * kLanes) {
        with_count<kMost>(ceil_div(tile.cols - col, kLanes), [&](auto vectors) {
          if constexpr (kPrefersFourStreams && !kExpands && vectors() * kLanes == kRecordFeatures)
            return bytes_in_four_streams<Words>(this->a_.words(row), this->record_, this->sums_[0]);
          // With several passes over a panel, fewer lines a step are enough to bring in the next.
          constexpr int kLines = (vectors() * kLanes + 15) / 16;
          constexpr bool kIsUsual = 2 * kRows > kOuterRows && vectors() == kMost && kLines == 4;
          constexpr int kFew = kIsUsual ? 1 : kLines, kSome = kIsUsual ? 2 : kLines;
          auto* kernel = &byte_tile<kRows, vectors(), kLines, Words>;
          if (this->ahead_.step <= 136) kernel = &byte_tile<kRows, vectors(), kSome, Words>;
          if (this->ahead_.step <= 72) kernel = &byte_tile<kRows, vectors(), kFew, Words>;
          kernel(this->a_.words(row), this->record_.from(col), this->sums_[0] + col, this->ahead_);
        });
      }
    });
    if constexpr (Words::kLeavesRemainders) {
      with_count<kRecordFeatures / kLanes>(ceil_div(tile.cols, kLanes), [&](auto vectors) {
        this->a_.remainders().template add<vectors()>({row, row + tile.rows}, this->record_,
                                                      this->sums_[0]);
      });
    }
    this->scale_sums(row, tile, accumulate);
  }

 private:
  using Words = ByteWords<kVnni>;
  static constexpr bool kExpands = Codec::kInputsPerWord != 4;
  const int64_t rows_;
};

template <class Codec>
void run_int8(const Plan& plan, const Task& task) {
  if (kLanes == 16 && plan.vnni && plan.mc > kOuterRows && plan.mc <= 2 * kOuterRows)
    return run_nest<Int8Route<Codec, kHasVnni, kLanes == 16>>(plan, task);
  (plan.vnni ? run_nest<Int8Route<Codec, kHasVnni>> : run_nest<Int8Route<Codec, false>>)(plan,
                                                                                         task);
}

inline void run(Int8Rule, const Plan& plan, const Task& task) {
  (plan.nibbles ? run_int8<Int4Codec> : run_int8<Int8Codec>)(plan, task);
}

}  // namespace
}  // namespace fastgemm::cpu
