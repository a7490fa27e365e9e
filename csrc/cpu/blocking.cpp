#include "cpu/blocking.h"

#include <algorithm>

#include "cpu/int16_weight.h"

namespace fastgemm::cpu {
namespace {

// The most words between two sums across the dot kernel's lanes: a strip of A then stays in L1.
// This is part of the order of summation.
constexpr int64_t kSegment = 1280;
// What the outer kernel sums from zero at a time on stored panels, whatever the number of rows.
constexpr int64_t kPanelChain = 256;
constexpr int64_t kL1Words = 1 << 13;

// The block size, at most about `limit`, that cuts `size` into equal multiples of `unit`.
int64_t even_block(int64_t size, int64_t limit, int64_t unit) {
  return round_up(ceil_div(size, ceil_div(size, std::max(limit, unit))), unit);
}

// Beside the plan's own sizes, what each route asks of MC and NC.
struct Limits {
  int64_t rows = 528, row_unit = 1, sums = 1 << 20;
};

int64_t pair_of(const Plan& plan) { return plan.bf16_pairs ? 2 : 1; }

int64_t segment_of(const Part& part, const Plan& plan) {
  return even_block(part.k, kSegment * pair_of(plan), 64);
}

Limits block_dot(const Shape& shape, const Part& part, Plan& plan) {
  const int64_t segment = segment_of(part, plan);
  plan.panel = 128 / size_of(shape.b.dtype);  // this panel and the next fit in L2
  // Few rows leave room in L1 for longer runs of B, which memory serves faster.
  plan.kc = part.m > 2 ? segment : even_block(part.k, kL1Words * pair_of(plan) / part.m, segment);
  if (shape.panels == Panels::of_rows) plan.kc = kStoredPanel;
  plan.chain = (shape.row_invariant ? segment : plan.kc) / pair_of(plan);
  plan.pack_a = part.n > 64;
  return {.rows = 96};  // A stays in L2
}

Limits block_outer(const Shape& shape, const Geometry& tile, const Part& part, Plan& plan) {
  if (shape.panels == Panels::of_columns) {
    // If one tile covers the panel, nothing is read twice, and B is best read from end to end.
    const bool one_pass = part.m * kStoredPanel <= tile.outer_rows * tile.outer_cols;
    plan.panel = kStoredPanel;
    plan.chain = kPanelChain;
    const int64_t deepest = plan.pack_b ? 1024 : one_pass ? 16384 : part.m < 48 ? 1024 : 2048;
    plan.kc = even_block(part.k, deepest, kPanelChain);
    if (part.k > plan.kc) return {};  // a wider panel would not be contiguous
  } else {
    plan.kc = plan.lane_order ? segment_of(part, plan)
                              : even_block(part.k, 768 * pair_of(plan), kShortChain);
    if (!plan.chain) plan.chain = plan.kc;
  }
  // A wide panel writes the output in long runs, which matters when K is short. A packed one may
  // take 128 KiB; one read in place twice that, if there are rows enough to hide its first fetch.
  const int64_t elements =
      plan.pack_b ? 4 * kL1Words * pair_of(plan) : std::clamp<int64_t>(part.m, 16, 128) * 1024;
  const int64_t widest = shape.out.dtype == Dtype::f32 ? 1024 : 384;  // 16-bit sums wait in L1
  plan.panel *= std::clamp<int64_t>(elements / plan.panel / std::min(part.k, plan.kc), 1,
                                    widest / plan.panel);
  return {};
}

// For few rows, copying B is much of the work, so its panel is kept within L1. For many, long K
// blocks save transposing the sums, and A takes half of the 2 MiB L2 that comes with AMX.
Limits block_tile(const Shape& shape, const Part& part, Plan& plan) {
  const bool few_rows = part.m <= 2 * kTileBlock;
  const auto bytes = [&](const Layout& layout) {
    const TileFormat format = tile_format(layout.dtype, plan.tf32);
    return 64 * format.terms / format.depth;
  };
  plan.panel = kTileBlock;
  plan.kc = even_block(part.k, (few_rows ? 1024 : 4096) / bytes(shape.b), kTileBlock);
  return {.rows = std::min<int64_t>(512, (1 << 20) / (plan.kc * bytes(shape.a))),
          .row_unit = kTileBlock,
          .sums = few_rows ? 1 << 16 : 1 << 20};
}

Limits block_route(const Shape& shape, const Geometry& tile, const Part& part, Plan& plan) {
  plan.panel = tile.outer_cols;
  switch (plan.route) {
    case Route::dot:
      return block_dot(shape, part, plan);
    case Route::outer:
      return block_outer(shape, tile, part, plan);
    case Route::sweep:  // one panel at a time, all the way along K
      plan.panel = kSweepPanel;
      plan.kc = kShortChain;
      return {.rows = 48, .sums = 0};
    case Route::direct:  // B's block stays in L1, or nearly
      plan.panel = kDirectPanel;
      plan.kc = even_block(part.k, 2 * kL1Words / std::min<int64_t>(part.n, 64), kShortChain);
      if (!plan.chain) plan.chain = std::min<int64_t>(plan.kc, 512);
      return {.row_unit = tile.outer_rows};
    case Route::shallow:  // B's panel stays in L1
      plan.panel = std::min<int64_t>(kL1Words / 64 / ceil_div(part.k, pair_of(plan)), 16) * 64;
      plan.kc = kShortChain;
      return {};
    case Route::int16:
      plan.kc =
          shape.has_int16_words() ? guard_chunk(shape.k) : even_block(part.k, 1024, kScaleBlock);
      return {};
    case Route::tile:
      return block_tile(shape, part, plan);
  }
  __builtin_unreachable();
}

}  // namespace

void choose_blocking(const Shape& shape, const Geometry& tile, Plan& plan) {
  const Part part = largest_part(shape, plan);
  const Limits most = block_route(shape, tile, part, plan);
  plan.kc = std::min(plan.kc, round_up(part.k, kScaleBlock));
  plan.mc = even_block(part.m, most.rows, most.row_unit);
  // With one K block no sums are kept from panel to panel, so nothing limits NC.
  plan.nc = part.k <= plan.kc ? round_up(part.n, plan.panel)
                              : even_block(part.n, most.sums / plan.mc, plan.panel);
  // A large output is not in cache, and a narrow panel of it is no stream for the hardware.
  plan.prefetch_output = plan.mc > 48 && plan.panel == 64;
}

}  // namespace fastgemm::cpu
