// AMX products on bytes. A stored int8 record is already in the layout of the right operand.
#pragma once

#include "cpu/rotation/byte_route.h"

namespace fastgemm::cpu {
namespace {

template <class Codec>
class AmxInt8Route : public ByteRoute<Codec, ByteWords<true>> {
 public:
  static constexpr int kStripRows = kAmxBlock, kRowUnit = kAmxLines;

  AmxInt8Route(const Plan& plan, const Task&) : AmxInt8Route::ByteRoute(plan, kRowUnit) {}

  void load_b(const Panel& panel, const Panel& next, int64_t strips) {
    const int64_t passes = strips * ceil_div(panel.cols, kAmxBlock);
    // A step covers 16 of the vector kernels', and so prefetches 16 times.
    this->find_record(panel, next, std::max<int64_t>(passes, 2), ceil_div(panel.depth, 4) * 2);
    Stream idle{address_of(this->record_.words)};
    const Record& record = this->record_ = as_bytes<Codec>(this->record_, panel.cols, idle);
    // A tile would read past the record's end. The input is zero there, so any bytes will do.
    const int64_t whole = record.length / 64 * kAmxLines;
    for (int64_t step = whole; step < record.length / 4; ++step) {
      std::copy_n(record.words + step * record.width, round_up(panel.cols, kLanes),
                  last_tiles_ + (step - whole) * kRecordFeatures);
    }
  }

  void multiply(int64_t row, const SumTile& tile, bool accumulate) {
    for (int64_t col = 0; col < tile.cols; col += kAmxBlock)
      multiply_tiles(this->a_.words(row), col, tile.rows > kAmxLines, tile.cols - col > kAmxLines);
    this->scale_sums(row, tile, accumulate);
  }

 private:
  // Tiles 0 to 3 hold the sums, 4 and 5 the input, and 6 and 7 the weight.
  FASTGEMM_NOINLINE void multiply_tiles(const Word* a, int64_t col, bool two_rows, bool two_cols) {
    const Record& record = this->record_;
    StreamCursor<1> cursor(this->ahead_);
    tile_zero<0>();
    tile_zero<1>();
    tile_zero<2>();
    tile_zero<3>();
    for (int64_t step = 0; step < record.length / 4; step += kAmxLines) {
      const bool whole = step + kAmxLines <= record.length / 4;
      const Word* const b = (whole ? record.words + step * record.width : last_tiles_) + col;
      const int64_t b_stride = (whole ? record.width : kRecordFeatures) * sizeof(Word);
      tile_load<4>(a + step, kRowStride * sizeof(Word));
      tile_load<6>(b, b_stride);
      Int8Product::add<0, 4, 6>();
      if (two_cols) {
        tile_load<7>(b + kLanes, b_stride);
        Int8Product::add<1, 4, 7>();
      }
      if (two_rows) {
        tile_load<5>(a + kAmxLines * kRowStride + step, kRowStride * sizeof(Word));
        Int8Product::add<2, 5, 6>();
        if (two_cols) Int8Product::add<3, 5, 7>();
      }
      for (int line = 0; line < 2 * kAmxLines; ++line) cursor.advance();
    }
    constexpr int64_t kStride = sizeof(this->sums_[0]);
    tile_store<0>(&this->sums_[0][col], kStride);
    if (two_cols) tile_store<1>(&this->sums_[0][col + kLanes], kStride);
    if (two_rows) tile_store<2>(&this->sums_[kAmxLines][col], kStride);
    if (two_rows && two_cols) tile_store<3>(&this->sums_[kAmxLines][col + kLanes], kStride);
  }

  static constexpr int64_t kRowStride = ByteWords<true>::kStride;
  const AmxScope scope_;
  alignas(64) Word last_tiles_[kAmxLines * kRecordFeatures] = {};
};

inline void run(AmxInt8Rule, const Plan& plan, const Task& task) {
  (plan.nibbles ? run_nest<AmxInt8Route<Int4Codec>> : run_nest<AmxInt8Route<Int8Codec>>)(plan,
                                                                                         task);
}

}  // namespace
}  // namespace fastgemm::cpu
