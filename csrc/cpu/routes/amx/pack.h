// Turns up to 32 lines of an operand into tiles, and measures their magnitudes on the way.
#pragma once

#include "cpu/nest/prefetch.h"

namespace fastgemm::cpu {
namespace {

static_assert(kAmxLines == kLanes, "a tile row is one vector");
constexpr int64_t kAmxWords = kAmxLines * kLanes;
constexpr int kPrefetchToL2 = 2;

// `least` leaves zeros out and is a lower bound. `most` is NaN if any value is.
struct Magnitudes {
  float least, most;
};

// Whether flushing subnormals, and splitting values into terms, both do no harm. With these limits
// a sum of bf16 products is a multiple of 2^-126, so it is never flushed, and none overflows.
inline bool suits_tiles(const Magnitudes& a, const Magnitudes& b) {
  const auto inside = [](float least, float most) {
    return least >= 0x1p-110f && most <= 0x1p110f;
  };
  return inside(a.least, a.most) && inside(b.least, b.most) &&
         inside(a.least * b.least, a.most * b.most);
}

// Compares bf16 or fp32 values as integers, which puts NaN above infinity.
template <class Bits>
class MagnitudeTally {
 public:
  FASTGEMM_INLINE void add(Vec values) {
    const Bits magnitude = Bits(values) & kNoSign, below = magnitude - 1;  // zero wraps around
    most_ = magnitude > most_ ? magnitude : most_;
    least_ = below < least_ ? below : least_;
  }

  FASTGEMM_INLINE Magnitudes result() const {
    uint32_t least = kLargest, most = 0;
    for (size_t i = 0; i < sizeof(Bits) / sizeof(Lane); ++i) {
      least = std::min<uint32_t>(least, least_[i]);
      most = std::max<uint32_t>(most, most_[i]);
    }
    const uint32_t as_fp32[] = {(least + 1) << kShift, most << kShift};
    return load_bits<Magnitudes>(as_fp32);
  }

 private:
  using Lane = std::conditional_t<std::is_same_v<Bits, Unsigned16>, uint16_t, uint32_t>;
  static constexpr int kShift = 32 - 8 * sizeof(Lane);
  static constexpr Lane kNoSign = 0x7fffffff >> kShift, kLargest = 0x7f000000 >> kShift;
  Bits least_ = ~Bits{}, most_{};
};

// A is multiplied by this, and the sums by its inverse. GELU and softmax give values all the way
// down to subnormals, which would otherwise keep whole strips off the tiles.
constexpr float kLift = 0x1p56f;

template <bool kLifted, class T>
FASTGEMM_INLINE Vec load_lifted(const T* from, int64_t count) {
  return kLifted ? load(from, count) * kLift : load(from, count);
}

// An encoding has put(from, count, to, tally), which makes one row of each term's tile from the
// first `count` elements along K, then zeros. `Words` reads the types that it takes.

// bf16 as it is.
struct WholeBf16 {
  using Words = Bf16Words;
  using Tally = MagnitudeTally<Unsigned16>;
  static constexpr AmxEncoding kEncoding = amx_encoding(Dtype::bf16, false);

  static FASTGEMM_INLINE void put(const Bf16* from, int64_t count, Word* to, Tally& tally) {
    const Vec pairs = Words::along(from, count);
    tally.add(pairs);
    store(to, pairs);
  }
};

// The first 8 significant bits as one bf16 term and, unless they are all, the next 8 as another.
template <class SourceWords, bool kLifted>
struct Bf16Terms {
  using Words = SourceWords;
  using Tally = MagnitudeTally<Unsigned32>;
  static constexpr AmxEncoding kEncoding = amx_encoding(Words::kNative, false);

  template <class T>
  static FASTGEMM_INLINE void put(const T* from, int64_t count, Word* to, Tally& tally) {
    const Vec first = load_lifted<kLifted>(from, count),
              second = count > kLanes ? load_lifted<kLifted>(from + kLanes, count - kLanes) : Vec{};
    tally.add(first);
    tally.add(second);
    store(to, cut_to_bf16(first, second));
    if (kEncoding.terms == 2)
      store(to + kAmxWords, cut_to_bf16(remainder(first), remainder(second)));
  }

 private:
  static FASTGEMM_INLINE Vec remainder(Vec v) { return v - Vec(Unsigned32(v) & 0xffff0000); }
  static FASTGEMM_INLINE Vec cut_to_bf16(Vec first, Vec second) {
    constexpr Unsigned16 kUpperHalves{1,  3,  5,  7,  9,  11, 13, 15, 17, 19, 21,
                                      23, 25, 27, 29, 31, 33, 35, 37, 39, 41, 43,
                                      45, 47, 49, 51, 53, 55, 57, 59, 61, 63};
    return Vec(_mm512_permutex2var_epi16(__m512i(first), __m512i(kUpperHalves), __m512i(second)));
  }
};

// The instruction truncates, which in both operands would use up the whole "high" bound. Half a
// unit added beforehand makes it round to nearest.
template <bool kLifted>
struct RoundedTf32 {
  using Words = Fp32Words;
  using Tally = MagnitudeTally<Unsigned32>;
  static constexpr AmxEncoding kEncoding = amx_encoding(Dtype::f32, true);

  template <class T>
  static FASTGEMM_INLINE void put(const T* from, int64_t count, Word* to, Tally& tally) {
    const Vec values = load_lifted<kLifted>(from, count);
    tally.add(values);
    store(to, Vec(Unsigned32(values) + 0x1000));
  }
};

// The tiles of up to kAmxBlock lines, as data[half][step][term][line][word]. Each half has
// kAmxLines lines; the last is filled up with zeros.
struct AmxBlock {
  Word* data;
  int64_t halves, steps, terms;
  Magnitudes magnitudes;  // after any lift

  int64_t step_words() const { return terms * kAmxWords; }
  int64_t half_words() const { return steps * step_words(); }
};

// Calls ahead.advance once for each line. Slot::plain_a holds lines that are not contiguous.
template <class Encoding>
FASTGEMM_NOINLINE AmxBlock pack_tiles(Lines lines, Word* to, Prefetcher& ahead) {
  using Words = typename Encoding::Words;
  constexpr int64_t kRun = Encoding::kEncoding.depth, kTerms = Encoding::kEncoding.terms;
  if (!lines.contiguous()) {
    const WordRows rows = rows_as_words<Words>(lines, Slot::plain_a);
    lines.matrix = {const_cast<Word*>(rows.data), Words::kNative, 0, rows.stride * Words::kDepth,
                    1};
  }
  const int64_t depth = lines.depth;
  AmxBlock block{to, ceil_div(lines.count, kAmxLines), ceil_div(depth, kRun), kTerms, {}};
  const auto first_row = [&](int64_t line) {
    return to + line / kAmxLines * block.half_words() + line % kAmxLines * kLanes;
  };
  Words::with_source(lines.matrix.dtype, [&](auto type) {
    typename Encoding::Tally tally;
    for (int64_t line = 0; line < lines.count; ++line) {
      ahead.advance<kPrefetchToL2>();
      const auto* from =
          static_cast<const decltype(type)*>(lines.matrix.data) + line * lines.matrix.row_stride;
      Word* row = first_row(line);
      int64_t k = 0;
      for (; k + kRun <= depth; k += kRun, row += kTerms * kAmxWords)
        Encoding::put(from + k, kRun, row, tally);
      if (k < depth) Encoding::put(from + k, depth - k, row, tally);
    }
    block.magnitudes = tally.result();
  });
  for (int64_t line = lines.count; line % kAmxLines; ++line) {
    for (int64_t word = 0; word < block.half_words(); word += kAmxWords)
      store(first_row(line) + word, Vec{});
  }
  return block;
}

FASTGEMM_NOINLINE void transpose_tiles(Word* tiles, int64_t count) {
  for (Word* tile = tiles; tile != tiles + count * kAmxWords; tile += kAmxWords) {
    Vec v[kLanes];
    FASTGEMM_UNROLL for (int i = 0; i < kLanes; ++i)
      v[i] = load(tile + i * kLanes);
    transpose(v);
    FASTGEMM_UNROLL for (int i = 0; i < kLanes; ++i)
      store(tile + i * kLanes, v[i]);
  }
}

}  // namespace
}  // namespace fastgemm::cpu
