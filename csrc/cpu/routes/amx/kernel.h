// The AMX route. The columns of B, which are the rows of a weight, go in as the left operand, so
// that a row-major weight needs no transposition; A and the sums get one instead. Blocks whose
// magnitudes do not suit the tiles take the fp32 kernel. docs/amx.md has the reasoning.
#pragma once

#include "cpu/nest/nest.h"
#include "cpu/routes/amx/pack.h"

namespace fastgemm::cpu {
namespace {

// sums[2 * i + j] = half i of `left` times half j of `right`, whose tiles are transposed.
// Tiles 0 to 3 hold the sums, 4 and 5 the left operand, and 6 and 7 the right one.
template <class Product>
FASTGEMM_NOINLINE void multiply_tiles(const AmxBlock left, const AmxBlock right,
                                      float (&sums)[4][kAmxWords], Prefetcher& ahead) {
  const bool two_left = left.halves == 2, two_right = right.halves == 2;
  // A null operand stays in its tiles. Tiles are not renamed, so each load comes as late as it can.
  const auto pass = [&](const Word* l, const Word* r) __attribute__((always_inline)) {
    if (l) tile_load<4>(l);
    if (r) tile_stream<6>(r);
    Product::template add<0, 4, 6>();
    if (two_right) {
      if (r) tile_stream<7>(r + right.half_words());
      Product::template add<1, 4, 7>();
    }
    if (two_left) {
      if (l) tile_load<5>(l + left.half_words());
      Product::template add<2, 5, 6>();
      if (two_right) Product::template add<3, 5, 7>();
    }
  };

  tile_zero<0>();
  tile_zero<1>();
  tile_zero<2>();
  tile_zero<3>();
  for (int64_t step = 0; step < left.steps; ++step) {
    const Word *l = left.data + step * left.step_words(),
               *r = right.data + step * right.step_words();
    // The product of the two second terms is below 2^-14 of the whole, and is left out.
    pass(l + (left.terms - 1) * kAmxWords, r);
    if (left.terms == 2) pass(l, nullptr);
    if (right.terms == 2) pass(nullptr, r + kAmxWords);
    ahead.advance<kPrefetchToL2>();
  }
  tile_store<0>(sums[0]);
  if (two_right) tile_store<1>(sums[1]);
  if (two_left) tile_store<2>(sums[2]);
  if (two_left && two_right) tile_store<3>(sums[3]);
}

template <class Product>
class AmxRoute {
 public:
  static constexpr int kStripRows = kAmxBlock, kRowUnit = kAmxBlock;

  AmxRoute(const Plan& plan, const Task& task)
      : counts_(*task.counts),
        strip_words_(block_words(task.problems[0].a.dtype, plan.kc)),
        a_words_(scratch<Word>(Slot::a, ceil_div(plan.mc, kStripRows) * strip_words_)),
        b_words_(scratch<Word>(Slot::b_values, block_words(task.problems[0].b.dtype, plan.kc))),
        strips_(scratch<AmxBlock>(Slot::a_stats, ceil_div(plan.mc, kStripRows))) {}

  void load_a(const Panel&, const Lines& lines) {
    a_ = lines;
    const auto strip_lines = [&](int64_t row) {
      return lines.slice(row, std::min<int64_t>(kStripRows, lines.count - row));
    };
    for (int64_t row = 0; row < lines.count; row += kStripRows) {
      Prefetcher next;
      if (row + kStripRows < lines.count)
        next = Prefetcher::of(strip_lines(row + kStripRows), kStripRows);
      const int64_t index = row / kStripRows;
      const AmxBlock strip = pack<true>(strip_lines(row), a_words_ + index * strip_words_, next);
      transpose_tiles(strip.data, strip.halves * strip.steps * strip.terms);
      strips_[index] = strip;
    }
  }

  void load_b(const Panel& panel, const Panel& next, int64_t strips) {
    b_ = panel;
    ahead_ = Prefetcher::of(next.lines(), panel.cols + strips * strips_->steps);
    panel_ = pack<false>(panel.lines(), b_words_, ahead_);
    exact_.b = nullptr;
  }

  void multiply(int64_t row, const SumTile& out, bool accumulate) {
    const AmxBlock& strip = strips_[row / kStripRows];
    if (!suits_tiles(strip.magnitudes, panel_.magnitudes))
      return multiply_exact(row, out, accumulate);
    alignas(64) float tiles[4][kAmxWords];
    multiply_tiles<Product>(panel_, strip, tiles, ahead_);
    for (int64_t i = 0; i < panel_.halves; ++i) {
      transpose_tiles(tiles[2 * i], strip.halves);
      for (int64_t line = 0; line < out.rows; ++line) {
        float* const sums = out.at(line, i * kLanes);
        store(sums, fma(load(tiles[2 * i] + line * kLanes), splat(1 / kLift),
                        accumulate ? load(sums) : Vec{}));
      }
    }
    counts_.fast += out.rows * b_.cols * b_.depth;
  }

 private:
  static constexpr bool kTf32 = std::is_same_v<Product, Tf32Product>;

  static int64_t block_words(Dtype dtype, int64_t depth) {
    const AmxEncoding encoding = amx_encoding(dtype, kTf32);
    return 2 * ceil_div(depth, encoding.depth) * encoding.terms * kAmxWords;
  }

  template <bool kLifted>
  static AmxBlock pack(const Lines& lines, Word* to, Prefetcher& ahead) {
    if (kTf32) return pack_tiles<RoundedTf32<kLifted>>(lines, to, ahead);
    if (lines.matrix.dtype != Dtype::bf16)
      return pack_tiles<Bf16Terms<Fp32Words, kLifted>>(lines, to, ahead);
    return pack_tiles<std::conditional_t<kLifted, Bf16Terms<Bf16Words, true>, WholeBf16>>(lines, to,
                                                                                          ahead);
  }

  void multiply_exact(int64_t row, const SumTile& out, bool accumulate) {
    if (!exact_.b) exact_ = packed_panel<Fp32Words>(b_, kScaleBlock);
    for (int64_t first = 0; first < out.rows; first += kOuterRows) {
      const int64_t count = std::min<int64_t>(kOuterRows, out.rows - first);
      exact_.a = rows_as_words<Fp32Words>(a_.slice(row + first, count), Slot::plain_a);
      outer_strip<Fp32Words>(exact_, out.row_slice(first, count), accumulate, ahead_);
    }
    counts_.exact += out.rows * b_.cols * b_.depth;
  }

  const AmxScope scope_;
  GuardCounts& counts_;
  const int64_t strip_words_;
  Word* const a_words_;
  Word* const b_words_;
  AmxBlock* const strips_;
  AmxBlock panel_{};
  Lines a_{};
  Panel b_{};
  OuterOperands<> exact_{};
  Prefetcher ahead_;
};

inline void run(AmxRule, const Plan& plan, const Task& task) {
  (plan.tf32 ? run_nest<AmxRoute<Tf32Product>> : run_nest<AmxRoute<Bf16Product>>)(plan, task);
}

}  // namespace
}  // namespace fastgemm::cpu
