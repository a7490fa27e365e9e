// A layer of a model as a list of steps, which one call runs. torch_gemm/fusion writes them.
#pragma once

#include <span>

#include "cpu/attention/attention.h"

namespace fastgemm::cpu {

// Where the rows of a value lie: in the arena, or in a tensor.
struct Place {
  Matrix matrix;        // without `data`, if it is in the arena
  int64_t offset = -1;  // in the arena, in bytes for each row that the arena holds
  int64_t col = 0, width = 0;
};

struct Step {
  enum class Kind : int64_t { product, norm, rotary, combine, append, attend } kind;
  Place out, a, b, c;
  Problem product;      // without `m`, `a`, `out` and the residual, which is `b`
  RowStep rows;         // for norm, rotary and combine
  Attention attention;  // `a`, `b` and `c`, where they have a width, are its query, key and value
  Heads cache;          // append: from the first new position on. rotary: cosines
  Heads sines;
};

struct Program {
  int64_t batch, length;  // a row for each position of each batch entry
  int64_t row_bytes;      // of the arena
  std::span<const Step> steps;

  int64_t arena_bytes(int threads) const;
};

// The arena is aligned to 64 bytes.
void run_program(const Program& program, char* arena, const Machine& machine,
                 const Threads& threads);

}  // namespace fastgemm::cpu
