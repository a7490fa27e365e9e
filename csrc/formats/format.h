// What a stored format is to the rest of the library. docs/formats.md describes the bytes.
#pragma once

#include <array>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>

#include "core/problem.h"
#include "cpu/threads.h"

namespace fastgemm::cpu {

// The contiguous tensor that holds a weight.
struct StoredShape {
  // A buffer is int16, though the same bits are also accepted as float16.
  enum class Element { float16, buffer } element;
  int64_t rank;
  std::array<int64_t, 3> extents;

  std::span<const int64_t> sizes() const { return std::span(extents).first(rank); }
  int64_t bytes() const {
    int64_t total = 2;
    for (const int64_t size : sizes()) total *= size;
    return total;
  }
};

// `count` runs of `bytes` bytes, `stride` bytes apart.
struct Runs {
  const void* first;
  int64_t count, bytes, stride;
};

// What an encoder is given.
struct Source {
  Weight weight;                   // a dense one
  const float* balance = nullptr;  // a factor for each input, for formats that take one
};

// With `decode` alone a format has its forward and backward products, on the outer route. Each
// instruction set has its own copy of the record, and all decode to the same bits.
struct Format {
  std::string_view name;
  int64_t group = 1;          // output features that are stored together; a window starts at one
  int64_t input_unit = 1;     // decoding is fastest on whole runs of so many inputs
  double bytes = 0;           // for each element; 0: as the matrix's type says
  double decode_cycles = 0;   // for each vector
  bool rounds_input = false;  // it has a route for Precision::int8

  StoredShape (*shape)(int64_t n, int64_t k) = nullptr;
  // Throws std::invalid_argument unless a tensor of that shape holds a weight that can be read.
  void (*check)(const Weight&) = nullptr;
  // Stores `source` as `to`, whose memory is zero. Null where the portable kernels must
  // do it, so that the bytes are the same on every processor.
  void (*encode)(const Source& source, const Weight& to, const Threads&) = nullptr;
  // slab[input - inputs.begin][lane] = weight[feature + lane][input], for one vector of features.
  // `feature` is a multiple of the lanes. The lanes past the last feature are finite.
  void (*decode)(const Weight&, int64_t feature, Range inputs, float* slab) = nullptr;
  // Copies these rows to the first ones of `to`, a weight with the same K. Only for a format that
  // decodes much more slowly than that.
  void (*gather)(const Weight&, std::span<const int64_t> rows, const Weight& to) = nullptr;
  // The memory that decoding this part would read.
  Runs (*runs)(const Weight&, Range features, Range inputs) = nullptr;
  // Only if strides can describe the weight: sets the problem's `b` and `pieces`.
  void (*describe)(Problem&) = nullptr;
  // Whether one prepared input serves both weights. Null: always.
  bool (*shares_input)(const Weight&, const Weight&) = nullptr;
};

// The first 64 bytes of a format that is one buffer.
struct Header {
  uint32_t magic, version;
  int64_t n, k;
  int64_t balanced;  // 0 when every balance factor is 1
  int64_t reserved[4];

  static const Header& of(const Weight& weight) {
    return *static_cast<const Header*>(weight.stored.data);
  }

  static void check(const Weight& weight, uint32_t magic, uint32_t version) {
    if (reinterpret_cast<uintptr_t>(weight.stored.data) % alignof(Header))
      throw std::invalid_argument("its memory is not aligned to 8 bytes");
    const Header& header = of(weight);
    if (header.magic != magic) throw std::invalid_argument("it lacks that format's header");
    if (header.version != version) {
      throw std::invalid_argument("it has format version " + std::to_string(header.version) +
                                  ", which needs a newer torch_gemm");
    }
    if (header.n != weight.n || header.k != weight.k)
      throw std::invalid_argument("its header gives another shape");
  }
};

}  // namespace fastgemm::cpu
