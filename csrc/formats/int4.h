// Rotated weights in four bits each, by trellis-coded quantization (Marcellin and Fischer).
//
// Four bits choose one of 16 levels, and the bits of earlier weights decide whether that level is
// mirrored. The encoder searches for the best sequence, which has 0.080 of a Gaussian's norm as its
// error where the best 16 fixed levels have 0.097.
#pragma once

#include "formats/rotated.h"

namespace fastgemm::cpu {
namespace {

// Turns the nibbles of successive words into bytes. Each byte of a vector is a sequence of its own.
class Trellis {
 public:
  // For a Gaussian about 127.5 whose deviation is kDeviation. A level's mirror is 255 less it.
  static constexpr std::array<uint8_t, 16> kLevels = {0,   42,  64,  79,  91,  102, 112, 121,
                                                      130, 139, 149, 159, 170, 183, 201, 230};
  static constexpr float kDeviation = 42.07f;

  FASTGEMM_INLINE Trellis() {}

  // The low nibbles, then the high ones. An odd nibble flips the next mirror but one.
  template <bool kHigh>
  FASTGEMM_INLINE Ints decode(Ints word) {
    constexpr std::array<uint8_t, 16> kFlips = {0, 255, 0, 255, 0, 255, 0, 255,
                                                0, 255, 0, 255, 0, 255, 0, 255};
    const Ints nibbles = (kHigh ? Ints(Unsigned32(word) >> 4) : word) & 0x0f0f0f0f;
    mirrors_[!kHigh] ^= look_up(kFlips, nibbles);
    return look_up(kLevels, nibbles) ^ mirrors_[kHigh];
  }

 private:
  Ints mirrors_[2] = {};
};

struct Int4Codec {
  static constexpr uint32_t kMagic = 0x34304746;  // "FG04"
  static constexpr int kInputsPerWord = 8, kTerms = 1;

  static FASTGEMM_INLINE Vec offset(const Record& record) { return load(record.term(0)) * -127.5f; }

  class Reader {
   public:
    FASTGEMM_INLINE explicit Reader(const Record& record)
        : at_(record.words), step_(record.width) {}
    FASTGEMM_INLINE void skip(int64_t inputs) {
      for (; inputs > 0; inputs -= kInputsPerWord) next(), next();
    }
    FASTGEMM_INLINE Ints next() {
      if ((high_ = !high_)) return trellis_.decode<false>(load_bits<Ints>(at_));
      return trellis_.decode<true>(load_bits<Ints>(std::exchange(at_, at_ + step_)));
    }

   private:
    const Word* at_;
    int64_t step_;
    Trellis trellis_;
    bool high_ = false;  // what comes next
  };

  static void encode(float* slab, const Record& record) {
    const int64_t length = record.length;
    Vec peak{}, squares{};
    for (int64_t i = 0; i < length; ++i) peak = max(abs(load(slab + i * kLanes)), peak);
    const Vec unit = peak > 0 ? peak : splat(1);
    for (int64_t i = 0; i < length; ++i) {
      const Vec value = load(slab + i * kLanes) / unit;
      store(slab + i * kLanes, value);
      squares += value * value;
    }
    // A row whose blocks differ in size must not lose its largest ones to the outermost level.
    const Vec deviation = max(sqrt(squares / static_cast<float>(length)), splat(0.2f));
    for (int byte = 0; byte < 4; ++byte)
      search(slab, Trellis::kDeviation / deviation, byte, record);

    // The scale that leaves the error at right angles to the row, so that nothing shrinks.
    Reader reader(record);
    Vec agreement{};
    for (int64_t input = 0; input < length; input += 4) {
      const Ints bytes = reader.next();
      FASTGEMM_UNROLL for (int i = 0; i < 4; ++i) {
        agreement += (__builtin_convertvector(bytes >> 8 * i & 255, Vec) - 127.5f) *
                     load(slab + (input + i) * kLanes);
      }
    }
    store(record.term(0), squares == 0 ? Vec{} : squares / agreement * unit);
  }

 private:
  struct Nearest {
    Vec cost;  // the squared distance to the level
    Ints nibble;
  };

  // Among the 8 nibbles of this parity.
  static FASTGEMM_INLINE Nearest nearest(Vec value, int parity) {
    Ints best = Ints{} + 0x7fffffff;
    FASTGEMM_UNROLL for (int i = 0; i < 8; ++i) {
      const int nibble = 2 * i + parity;
      const Vec distance = value - (Trellis::kLevels[nibble] - 127.5f);
      const Ints tagged = (Ints(distance) & 0x7ffffff0) | nibble;
      best = tagged < best ? tagged : best;
    }
    return {Vec(best) * Vec(best), best & 15};
  }

  // Viterbi's algorithm over every fourth input. A state is this mirror and the one before.
  static void search(const float* slab, Vec gain, int byte, const Record& record) {
    Ints choices[kLongestChunk / 4];  // the nibble that leads to each state
    const int64_t steps = record.length / 4;
    const Vec never = splat(std::numeric_limits<float>::infinity());
    Vec costs[4] = {Vec{}, never, never, never};
    for (int64_t step = 0; step < steps; ++step) {
      const Vec value = load(slab + (4 * step + byte) * kLanes) * gain;
      Vec next_costs[4];
      Ints chosen{};
      FASTGEMM_UNROLL for (int mirror = 0; mirror < 2; ++mirror) {
        const Nearest options[] = {nearest(mirror ? -value : value, 0),
                                   nearest(mirror ? -value : value, 1)};
        FASTGEMM_UNROLL for (int next = 0; next < 2; ++next) {
          const Vec from_0 = costs[2 * mirror] + options[next].cost,
                    from_1 = costs[2 * mirror + 1] + options[!next].cost;
          next_costs[2 * next + mirror] = min(from_0, from_1);
          chosen |= (from_0 < from_1 ? options[next].nibble : options[!next].nibble)
                    << 4 * (2 * next + mirror);
        }
      }
      choices[step] = chosen;
      FASTGEMM_UNROLL for (int state = 0; state < 4; ++state)
        costs[state] = next_costs[state];
    }

    Ints state{};
    FASTGEMM_UNROLL for (int other = 1; other < 4; ++other) {
      state = costs[other] < costs[0] ? other : state;
      costs[0] = min(costs[other], costs[0]);
    }
    for (int64_t step = steps; step-- > 0;) {
      const Ints nibble = choices[step] >> 4 * state & 15;
      Word* const word = record.words + step / 2 * record.width;
      store_bits(word, load_bits<Ints>(word) | nibble << static_cast<int>(8 * byte + step % 2 * 4));
      state = (state & 1) << 1 | ((state >> 1 ^ nibble) & 1);
    }
  }
};

constexpr Format kInt4Format = Rotated<Int4Codec>::format("int4", 9);

}  // namespace
}  // namespace fastgemm::cpu
