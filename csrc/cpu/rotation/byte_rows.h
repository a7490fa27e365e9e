// Rows of an input as the int8 kernels read them: balanced, rotated, and rounded to signed bytes.
#pragma once

#include "cpu/rotation/remainders.h"

namespace fastgemm::cpu {
namespace {

// value = scale * byte + offset
struct RowTerms {
  float scale, offset;
  float total;  // scale * the sum of the bytes. NaN, if the row is not finite
};

// Four bytes of a weight meet four of the input in each lane.
template <bool kVnni>
struct ByteWords {
  static constexpr bool kLeavesRemainders = kHasVnni && !kVnni;
  // The portable path multiplies them as int16. The input then has two words for every four bytes:
  // the first and third, and the second and fourth.
  static constexpr int kParts = kHasVnni ? 1 : 2;
  // From row to row. A constant, since the kernels have no registers to spare for addresses.
  static constexpr int64_t kStride = padded_stride(kLongestChunk / 4 * kParts);

  static FASTGEMM_INLINE Vec part(Ints bytes, int index) {
    if (kParts == 1) return Vec(bytes);
    return index ? Vec(Unsigned16(bytes) >> 8) : Vec(bytes & 0x00ff00ff);
  }

  // The low bytes of 4 vectors.
  template <class V>
  static FASTGEMM_INLINE void store_four(Word* to, const V (&values)[4]) {
    if constexpr (kParts == 1) return store_bits(to, pack_bytes(values));
    FASTGEMM_UNROLL for (int i = 0; i < 4; ++i)
      store_bits(to + i * kLanes / 2, narrow(swap_middle_lanes(values[i])));
  }

  // sums[i][j] += step `at` of row i * bytes(j)
  template <class V, int kRows, int kVectors, class Bytes>
  static FASTGEMM_INLINE void step(V (&sums)[kRows][kVectors], const Word* at, Bytes bytes) {
    FASTGEMM_UNROLL for (int index = 0; index < kParts; ++index) {
      Vec columns[kVectors];
      FASTGEMM_UNROLL for (int j = 0; j < kVectors; ++j)
        columns[j] = part(bytes(j), index);
      FASTGEMM_UNROLL for (int i = 0; i < kRows; ++i) {
        const Ints row = Ints(broadcast_word(at + i * kStride + index));
        FASTGEMM_UNROLL for (int j = 0; j < kVectors; ++j) {
          if constexpr (kVnni) {
            sums[i][j] = dot_int8(Ints(columns[j]), row, sums[i][j]);
          } else if constexpr (kLeavesRemainders) {
            sums[i][j] = dot_small_int8(Ints(columns[j]), row, sums[i][j]);
          } else {
            sums[i][j] = dot_int16<false>(Ints(columns[j]), row, sums[i][j]);
          }
        }
      }
    }
  }
};

template <class Codec, class Words>
class ByteRows {
 public:
  // Rows are padded with zeros to whole AMX tiles, and `row_unit` rows are always there to read.
  explicit ByteRows(const Plan& plan, int64_t row_unit = 1)
      : words_(scratch<Word>(Slot::a, round_up(plan.mc, row_unit) * Words::kStride)),
        terms_(scratch<RowTerms>(Slot::a_scales, plan.mc)),
        remainders_(plan) {}

  const Word* words(int64_t row) const { return words_ + row * Words::kStride; }
  const RowTerms* terms(int64_t row) const { return terms_ + row; }

  const auto& remainders() const { return remainders_; }

  FASTGEMM_NOINLINE void load(const Panel& panel, const Lines& lines) {
    const Rotation rotation(round_up(lines.depth, kChunkUnit));
    const Bf16* const balance = Rotated<Codec>(panel.problem->weight).balance() + panel.k;
    alignas(64) float factors[kLongestChunk], values[2][kLongestChunk];
    for (int64_t at = 0; at < rotation.length; at += kLanes) {
      const Vec sign = cpu::load(kRotationSigns.data() + (at & (rotation.block - 1)));
      store(factors + at,
            cpu::load(balance + at) * (at < rotation.whole() ? sign * rotation.gain : splat(1)));
    }
    for (int64_t first = 0; first < lines.count; first += kLanes) {
      Lines some = lines.slice(first, std::min<int64_t>(kLanes, lines.count - first));
      if (!lines.contiguous()) {
        const WordRows copy = rows_as_words<Fp32Words>(some, Slot::plain_a);
        some.matrix = {const_cast<Word*>(copy.data), Dtype::f32, 0, copy.stride, 1};
      }
      with_type(some.matrix.dtype, [&](auto type) {
        const auto* const row = static_cast<const decltype(type)*>(some.matrix.data);
        const int64_t stride = some.matrix.row_stride;
        // A row's scale is a long chain of dependent steps, which the next row's rotation hides.
        for (int64_t i = first, end = first + some.count; i <= end; ++i) {
          if (i < end) {
            rotate(row + (i - first) * stride, stride, lines.depth, factors, rotation,
                   values[i % 2]);
            terms_[i] = choose_scale(values[i % 2], rotation);
          }
          if (i == first) continue;
          Word* const words = words_ + (i - 1) * Words::kStride;
          round(values[(i - 1) % 2], rotation.length, terms_[i - 1], words);
          remainders_.take(i - 1, words, round_up(rotation.length, 64) / 4);
        }
      });
    }
  }

 private:
  template <class T>
  static FASTGEMM_NOINLINE void rotate(const T* row, int64_t stride, int64_t depth,
                                       const float* factors, const Rotation rotation, float* to) {
    // Whole blocks are read where they lie. What is left is made whole first.
    const int64_t in_place = depth & -rotation.block;
    const uintptr_t later = address_of(row) + 2 * stride * sizeof(T);
    for (int64_t first = 0; first < in_place; first += rotation.block) {
      rotate_block(rotation, to + first, [&](int64_t at) __attribute__((always_inline)) {
        prefetch(later + (first + at) * sizeof(T));
        return cpu::load(row + first + at) * cpu::load(factors + first + at);
      });
    }
    if (in_place == rotation.length) return;
    for (int64_t at = in_place; at < rotation.length; at += kLanes) {
      prefetch(later + at * sizeof(T));
      store(to + at,
            at < depth ? cpu::load(row + at, depth - at) * cpu::load(factors + at) : Vec{});
    }
    rotate_last(rotation, to);
  }

  static FASTGEMM_NOINLINE void rotate_last(const Rotation rotation, float* values) {
    float* const block = values + rotation.tail_start();
    if (!rotation.has_tail()) {
      rotate_block(rotation, block, [&](int64_t at) __attribute__((always_inline)) {
        return cpu::load(block + at);
      });
      return;
    }
    const float* const signs = kRotationSigns.data() + kRotationBlock;
    rotate_block(rotation, block, [&](int64_t at) __attribute__((always_inline)) {
      return cpu::load(block + at) * (cpu::load(signs + at) * rotation.gain);
    });
  }

  // `total` is zero or NaN for now.
  static FASTGEMM_NOINLINE RowTerms choose_scale(float* values, const Rotation& rotation) {
    const int64_t length = rotation.length;
    // What is not finite has spread over its whole block.
    float poison = values[length - 1] * 0;
    for (int64_t at = 0; at < length; at += rotation.block) poison += values[at] * 0;
    // The first value stands in for the padding while the range is taken.
    const int64_t padded = round_up(length, 64);
    for (int64_t at = length; at < padded; at += kLanes) store(values + at, splat(values[0]));
    Vec least[4], greatest[4];
    FASTGEMM_UNROLL for (int i = 0; i < 4; ++i)
      least[i] = greatest[i] = cpu::load(values + i * kLanes);
    for (int64_t at = 4 * kLanes; at < padded; at += 4 * kLanes) {
      FASTGEMM_UNROLL for (int i = 0; i < 4; ++i) {
        const Vec value = cpu::load(values + at + i * kLanes);
        least[i] = min(least[i], value), greatest[i] = max(greatest[i], value);
      }
    }
    Vec high = max_all(max(max(greatest[0], greatest[1]), max(greatest[2], greatest[3])));
    Vec low = -max_all(-min(min(least[0], least[1]), min(least[2], least[3])));
    // An offset needs the sums of the weight's rows, which only int8 is exact enough to be worth.
    if (Codec::kTerms < 3) high = max(high, -low), low = -high;
    const Vec offset = high * 0.5f + low * 0.5f,
              scale =
                  max(max(high - offset, abs(offset) * 0x1p-10f) * (1 / 127.4f), splat(0x1p-126f));
    return {scale[0], offset[0], poison};
  }

  static FASTGEMM_NOINLINE void round(float* values, int64_t length, RowTerms& terms, Word* to) {
    const int64_t padded = round_up(length, 64);
    for (int64_t at = length; at < padded; at += kLanes) store(values + at, splat(terms.offset));
    const Vec inverse = splat(1 / terms.scale), start = -terms.offset * inverse;
    Ints total{};
    for (int64_t at = 0; at < padded; at += 4 * kLanes) {
      Ints bytes[4];
      FASTGEMM_UNROLL for (int i = 0; i < 4; ++i)
        total += bytes[i] = nearest_ints(fma(cpu::load(values + at + i * kLanes), inverse, start));
      Words::store_four(to + at / 4 * Words::kParts, bytes);
    }
    terms.total += sum_all(__builtin_convertvector(total, Vec))[0] * terms.scale;
  }

  Word* const words_;
  RowTerms* const terms_;
  std::conditional_t<Words::kLeavesRemainders, Remainders<Ints>, NoRemainders> remainders_;
};

}  // namespace
}  // namespace fastgemm::cpu
