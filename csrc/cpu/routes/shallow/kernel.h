// For a K of one chain, where writing the output is much of the work: outer products that go from
// the registers straight to the output, with nothing added but a bias.
#pragma once

#include "cpu/nest/nest.h"

namespace fastgemm::cpu {
namespace {

// Covers `rows` rows, a multiple of kRows. `bias` is padded to whole vectors.
template <int kRows, class Words, class T>
FASTGEMM_NOINLINE void shallow_rows(const OuterOperands<>& in, const float* bias, T* out,
                                    int64_t stride, int64_t rows, int64_t cols) {
  const int64_t a_stride = in.a.stride, b_vector = in.b_vector, words = in.words;
  const Word *a = in.a.data, *const first_b = in.b;
  // The last vector has `last` columns.
  const auto tile = [&](auto vectors, int64_t col, int64_t last) __attribute__((always_inline)) {
    constexpr int kVectors = decltype(vectors)::value;
    Vec sums[kRows][kVectors] = {};
    const Word* b = first_b + static_cast<uint64_t>(col) / kLanes * b_vector;
    for (const Word* word = a; word != a + words; ++word, b += kLanes) {
      const auto row_at = [&](int i) __attribute__((always_inline)) {
        return broadcast_word(word + i * a_stride);
      };
      const auto col_at = [&](int j)
                              __attribute__((always_inline)) { return load(b + j * b_vector); };
      multiply_pairs<Words>(sums, row_at, col_at);
    }
    T* line = out + col;
    FASTGEMM_UNROLL for (int i = 0; i < kRows; ++i, line += stride) {
      hide_from_optimizer(line);
      FASTGEMM_UNROLL for (int j = 0; j < kVectors; ++j) {
        store<std::is_same_v<Words, Bf16Words>>(line + j * kLanes,
                                                sums[i][j] + load(bias + col + j * kLanes),
                                                j == kVectors - 1 ? last : kLanes);
      }
    }
  };
  for (; rows > 0; rows -= kRows, a += kRows * a_stride, out += kRows * stride) {
    int64_t col = 0;
    for (; col + kOuterCols <= cols; col += kOuterCols)
      tile(std::integral_constant<int, kOuterVectors>{}, col, kLanes);
    for (; col < cols; col += kLanes) tile(std::integral_constant<int, 1>{}, col, cols - col);
  }
}

template <class Words>
class ShallowRoute {
 public:
  static constexpr int kStripRows = kOuterRows, kRowUnit = 1;

  ShallowRoute(const Plan& plan, const Task&) : bias_(scratch<float>(Slot::bias, plan.panel)) {}

  void load_a(const Panel&, const Lines& lines) { a_ = rows_as_words<Words>(lines, Slot::a); }

  void store_panel(const Panel& panel, Range rows) {
    OuterOperands<> operands = packed_panel<Words>(panel, panel.depth);
    load_bias(panel);
    const Matrix out = panel.problem->out.from(panel.batch_index, rows.begin, panel.col);
    with_type(out.dtype, [&](auto type) {
      using T = decltype(type);
      // Most rows go through the full tile, and the rest through one of two rows or of one.
      int64_t row = 0;
      const auto cover = [&](auto height) {
        const int64_t count = (rows.size() - row) / height() * height();
        if (count == 0) return;
        operands.a = a_.from(row);
        shallow_rows<height(), Words>(operands, bias_,
                                      static_cast<T*>(out.data) + row * out.row_stride,
                                      out.row_stride, count, panel.cols);
        row += count;
      };
      cover(std::integral_constant<int, kOuterRows>{});
      cover(std::integral_constant<int, 2>{});
      cover(std::integral_constant<int, 1>{});
    });
  }

 private:
  void load_bias(const Panel& panel) {
    // Adding -0 changes no bit of any value.
    for (int64_t col = 0; col < panel.cols; col += kLanes) store(bias_ + col, splat(-0.f));
    const Matrix& addend = panel.problem->epilogue.addend;
    if (addend.data)
      SumTile{bias_, 0, 1, panel.cols}.add(addend.from(panel.batch_index, 0, panel.col), 1);
  }

  float* const bias_;
  WordRows a_{};
};

inline void run(ShallowRule, const Plan& plan, const Task& task) {
  (plan.bf16_pairs ? run_nest<ShallowRoute<PairWords>> : run_nest<ShallowRoute<Fp32Words>>)(plan,
                                                                                            task);
}

}  // namespace
}  // namespace fastgemm::cpu
