// Rotated weights, a byte each, evenly spaced from the least of a row's chunk to the greatest.
#pragma once

#include "cpu/simd/activation.h"
#include "formats/rotated.h"

namespace fastgemm::cpu {
namespace {

struct Int8Codec {
  static constexpr uint32_t kMagic = 0x38304746;  // "FG08"
  static constexpr int kInputsPerWord = 4;
  static constexpr int kTerms = 3;  // the sum of the values serves an input that has an offset

  static FASTGEMM_INLINE Vec offset(const Record& record) { return load(record.term(1)); }

  class Reader {
   public:
    FASTGEMM_INLINE explicit Reader(const Record& record)
        : at_(record.words), step_(record.width) {}
    FASTGEMM_INLINE void skip(int64_t inputs) { at_ += inputs / kInputsPerWord * step_; }
    FASTGEMM_INLINE Ints next() { return load_bits<Ints>(std::exchange(at_, at_ + step_)); }

   private:
    const Word* at_;
    int64_t step_;
  };

  static void encode(const float* slab, const Record& record) {
    Vec least = load(slab), greatest = least, poison{};
    for (int64_t i = 0; i < record.length; ++i) {
      const Vec value = load(slab + i * kLanes);
      least = min(least, value), greatest = max(greatest, value), poison += value * 0;
    }
    trim(slab, record.length, least, greatest);
    const Vec scale = (greatest - least) / 255 + poison;
    Ints total{};
    for (int64_t input = 0; input < record.length; input += 4) {
      Ints word{};
      FASTGEMM_UNROLL for (int i = 0; i < 4; ++i) {
        const Vec steps = (load(slab + (input + i) * kLanes) - least) / scale;
        const Ints byte = Ints(min(max(steps, Vec{}), splat(255)) + kRoundingBias) & 255;
        word |= byte << 8 * i, total += byte;
      }
      store_bits(record.words + input / 4 * record.width, word);
    }
    // The offset is half a range from zero, so it is cancelled in integers first.
    const Ints from_middle = 2 * total - static_cast<int32_t>(255 * record.length);
    store(record.term(0), scale);
    store(record.term(1), least);
    store(record.term(2), __builtin_convertvector(from_middle, Vec) * 0.5f * scale +
                              (least + scale * 127.5f) * static_cast<float>(record.length));
  }

 private:
  // Each end may give up a little. That shifts every rounding error, and the luckiest choice has
  // about a twentieth less squared error.
  static void trim(const float* slab, int64_t length, Vec& least, Vec& greatest) {
    const Vec first = least, step = (greatest - least) / 255, inverse = 1 / step;
    Vec best = splat(std::numeric_limits<float>::infinity());
    for (const float below : {0.f, 0.35f, 0.7f, 1.05f}) {
      constexpr float kAbove[] = {0, 0.35f, 0.7f, 1.05f};
      Vec squares[4] = {};
      for (int64_t i = 0; i < length; ++i) {
        const Vec steps = (load(slab + i * kLanes) - first) * inverse - below;
        FASTGEMM_UNROLL for (int j = 0; j < 4; ++j) {
          const Vec exact = steps * (255 / (255 - below - kAbove[j]));
          const Vec error =
              min(max(exact, Vec{}), splat(255)) + kRoundingBias - kRoundingBias - exact;
          squares[j] += error * error;
        }
      }
      for (int j = 0; j < 4; ++j) {
        const Vec total = squares[j] * (1 - (below + kAbove[j]) * (2.f / 255));
        least = total < best ? first + step * below : least;
        greatest = total < best ? first + step * (255 - kAbove[j]) : greatest;
        best = min(total, best);
      }
    }
  }
};

constexpr Format kInt8Format = Rotated<Int8Codec>::format("int8", 8);

}  // namespace
}  // namespace fastgemm::cpu
