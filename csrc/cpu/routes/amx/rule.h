// AMX products, for "high" and for bf16 x bf16. docs/amx.md explains the estimates.
#pragma once

#include "cpu/planner/cost.h"

namespace fastgemm::cpu {

constexpr int kAmxLines = 16;             // rows of A, or columns of B, in an AMX tile
constexpr int kAmxBlock = 2 * kAmxLines;  // MR and NR of the kernel

// How an operand is held in AMX tiles.
struct AmxEncoding {
  int depth;  // elements along K in a tile
  int terms;  // tiles that add up to those elements
};

constexpr AmxEncoding amx_encoding(Dtype dtype, bool tf32) {
  return tf32 ? AmxEncoding{16, 1} : AmxEncoding{32, dtype == Dtype::bf16 ? 1 : 2};
}

struct AmxRule {
  static constexpr std::string_view kName = "amx";
  // With fewer rows or columns, most of a tile is padding and memory sets the pace anyway.
  static constexpr int64_t kFewestLines = 8;
  static constexpr double kSetup = 500;  // configuring and releasing

  static void offer(const Query& query, Plan plan, const Accept& accept) {
    const Shape& shape = query.shape;
    if (query.machine.amx == Amx::none || shape.order != Order::any) return;
    if (shape.precision == Precision::highest && !shape.is_all_bf16()) return;
    if (shape.decodes_b || shape.pieces == Pieces::of_rows) return;
    plan.tf32 = query.machine.amx == Amx::tf32 && !shape.is_all_bf16();
    plan.col_unit = kAmxBlock;
    if (std::min(shape.m, shape.n) >= kFewestLines) accept(plan);
  }

  // For few rows, copying B is much of the work, so its panel is kept within L1. For many, long K
  // blocks save transposing the sums, and A takes half of the 2 MiB L2 that comes with AMX.
  static Limits block(const Job& job, Plan& plan) {
    const bool few_rows = job.m <= 2 * kAmxBlock;
    const auto bytes = [&](const Access& access) {
      const AmxEncoding encoding = amx_encoding(access.dtype, plan.tf32);
      return 64 * encoding.terms / encoding.depth;
    };
    plan.panel = kAmxBlock;
    plan.kc = even_block(job.k, (few_rows ? 1024 : 4096) / bytes(job.shape.b), kAmxBlock);
    return {.rows = std::min<int64_t>(512, (1 << 20) / (plan.kc * bytes(job.shape.a))),
            .row_unit = kAmxBlock,
            .sums = few_rows ? 1 << 16 : 1 << 20};
  }

  // Of the AMX instructions alone: the multiplier, its latency or the loads set the pace.
  static double instructions(const AmxEncoding& a, const AmxEncoding& b, const Job& job) {
    constexpr double kProduct = 16, kLatency = 52, kLoadFromL2 = 24, kMargin = 1.25;
    const double a_tiles = ceil_div(job.m, kAmxLines), b_tiles = ceil_div(job.n, kAmxLines);
    const double strips = ceil_div(job.m, kAmxBlock), panels = ceil_div(job.n, kAmxBlock);
    const double passes = a.terms + b.terms - 1;
    const double loads = a_tiles * a.terms * panels + b_tiles * b.terms * strips;
    return ceil_div(job.k, a.depth) * kMargin *
           std::max({a_tiles * b_tiles * passes * kProduct, strips * panels * passes * kLatency,
                     loads * kLoadFromL2});
  }

  static Work cost(const Costs& c) {
    const Shape& shape = c.shape;
    const AmxEncoding a = amx_encoding(shape.a.dtype, c.plan.tf32),
                      b = amx_encoding(shape.b.dtype, c.plan.tf32);
    // For each 16 elements: a copy that measures them, after one that makes them contiguous.
    const auto copying = [&](const AmxEncoding& encoding, bool contiguous, bool crosswise) {
      const double vectors_made = c.lanes * encoding.terms / encoding.depth;
      return vectors_made * (2 * kCopy + (contiguous ? 0 : c.packing(false, crosswise)));
    };
    return {instructions(a, b, c) +
                c.b_vectors * copying(b, shape.b.along_cols, shape.b.along_rows) +
                round_up(c.m, kAmxLines) * c.vectors * c.depth_blocks * (kTranspose + kCopy),
            kSetup + c.a_vectors * (copying(a, shape.a.along_rows, shape.a.along_cols) +
                                    kTranspose * c.lanes * a.terms / a.depth)};
  }
};

}  // namespace fastgemm::cpu
