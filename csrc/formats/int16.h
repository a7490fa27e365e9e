// Block-scaled int16: weight[n][k] = values[n][k] * scales[n][k / 256] * balance[k].
#pragma once

#include "cpu/guard/tally.h"

namespace fastgemm::cpu {
namespace {

// The parts of the buffer.
class Int16Weight {
 public:
  static constexpr uint32_t kMagic = 0x36314746;  // "FG16"
  static constexpr uint32_t kVersion = 1;
  static constexpr int64_t kGroup = 16;  // output features whose values are interleaved

  explicit Int16Weight(const Weight& weight)
      : base_(static_cast<char*>(weight.stored.data)),
        pairs_(ceil_div(weight.k, 2)),
        blocks_(ceil_div(weight.k, kScaleBlock)),
        chunks_(ceil_div(weight.k, guard_chunk(weight.k))),
        groups_(ceil_div(weight.n, kGroup)),
        scales_(sizeof(Header) + groups_ * pairs_ * kGroup * 4),
        balance_(scales_ + groups_ * blocks_ * kGroup * 4),
        spreads_(balance_ + weight.k * 4) {}

  int64_t bytes() const { return spreads_ + groups_ * chunks_ * sizeof(Spread); }
  // [ceil(k / 2)][16 features][2 consecutive k]
  int16_t* values(int64_t group) const {
    return at<int16_t>(sizeof(Header)) + group * pairs_ * 2 * kGroup;
  }
  // [blocks][16 features]
  float* scales(int64_t group) const { return at<float>(scales_) + group * blocks_ * kGroup; }
  // [k] powers of two
  float* balance() const { return at<float>(balance_); }
  // [guard chunks], each over the group's features, without the balance
  Spread* spreads(int64_t group) const { return at<Spread>(spreads_) + group * chunks_; }

 private:
  template <class T>
  T* at(int64_t offset) const {
    return reinterpret_cast<T*>(base_ + offset);
  }

  char* base_;
  int64_t pairs_, blocks_, chunks_, groups_;
  int64_t scales_, balance_, spreads_;  // byte offsets
};

// kLanes consecutive output features, as exact fp32 values.
class Int16Features {
 public:
  Int16Features(const Weight& weight, int64_t first) {
    const Int16Weight parts(weight);
    values_ = parts.values(first / kGroup) + first % kGroup * 2;
    scales_ = parts.scales(first / kGroup) + first % kGroup;
    balance_ = Header::of(weight).balanced ? parts.balance() : nullptr;
  }

  FASTGEMM_INLINE Vec at(uint64_t input) const {
    const Ints pair = load_bits<Ints>(values_ + input / 2 * 2 * kGroup);
    const Vec value = __builtin_convertvector((input % 2 ? pair : pair << 16) >> 16, Vec) *
                      load(scales_ + input / kScaleBlock * kGroup);
    return balance_ ? value * balance_[input] : value;
  }

  FASTGEMM_INLINE void decode(Range inputs, float* slab) const {
    uint64_t input = inputs.begin;
    const uint64_t end = inputs.end;
    for (; input % 2 == 0 && !balance_ && input + 2 <= end; input += 2, slab += 2 * kLanes) {
      const Ints pair = load_bits<Ints>(values_ + input * kGroup);
      const Vec scale = load(scales_ + input / kScaleBlock * kGroup);
      store(slab, __builtin_convertvector(pair << 16 >> 16, Vec) * scale);
      store(slab + kLanes, __builtin_convertvector(pair >> 16, Vec) * scale);
    }
    for (; input < end; ++input, slab += kLanes) store(slab, at(input));
  }

 private:
  static constexpr int64_t kGroup = Int16Weight::kGroup;
  const int16_t* values_;
  const float *scales_, *balance_;
};

namespace int16_format {

constexpr int64_t kGroup = Int16Weight::kGroup;

// `to` is padded with zeros to whole vectors.
inline void read_row(const Matrix& weight, int64_t row, int64_t k, float* to) {
  with_type(weight.dtype, [&](auto type) {
    const auto* from = static_cast<const decltype(type)*>(weight.from(0, row, 0).data);
    for (int64_t i = 0; i < k; i += kLanes)
      store(to + i, load(from + i * weight.col_stride, k - i, weight.col_stride));
  });
}

// Input features whose weights are far smaller or larger than the typical feature's are scaled to
// within a factor of four of it; otherwise the large would take all the precision of their blocks.
// The rest are left alone: it saves a pass over the input, and suits the guard better.
inline bool choose_balance(const Matrix& weight, int64_t n, int64_t k, float* balance) {
  std::vector<double> squares(k);
  std::vector<float> row(round_up(k, kLanes));
  for (int64_t i = 0; i < n; ++i) {
    read_row(weight, i, k, row.data());
    for (int64_t j = 0; j < k; ++j) squares[j] += double{row[j]} * row[j];
  }
  const auto usable = [](double value) { return value > 0 && std::isfinite(value); };
  std::vector<double> sorted;
  std::copy_if(squares.begin(), squares.end(), std::back_inserter(sorted), usable);
  const auto median = sorted.begin() + sorted.size() / 2;
  std::nth_element(sorted.begin(), median, sorted.end());
  bool balanced = false;
  for (int64_t j = 0; j < k; ++j) {
    const int octaves =
        usable(squares[j]) ? static_cast<int>(std::log2(squares[j] / *median) / 2) : 0;
    balance[j] = std::abs(octaves) < 2 ? 1 : std::ldexp(1.f, std::clamp(octaves, -100, 100));
    balanced |= balance[j] != 1;
  }
  return balanced;
}

// The smallest scale with 8 significant bits that fits the block; NaN if there is none.
// With so few bits, an int16 times the scale is exact in fp32.
inline float fitting_scale(const float* block, int64_t count) {
  Vec peaks{}, squares{};
  for (int64_t i = 0; i < count; i += kLanes) peaks = max(abs(load(block + i)), peaks);
  const float peak = std::max(max_all(peaks)[0], 0x1p-111f);
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec relative = load(block + i) * (1 / peak);
    squares += relative * relative;
  }
  const float norm = std::sqrt(sum_all(squares)[0]);
  if (!(peak < 0x1p100f) || std::isnan(norm)) return std::numeric_limits<float>::quiet_NaN();
  const Ints bits = Ints(splat(peak * std::max(norm / kBlockNorm, 1 / kBlockPeak)));
  return Vec((bits + 0xffff) & ~0xffff)[0];
}

// Replaces the block by its stored values. They give the same scale again, so that a weight which
// is decoded into a checkpoint and encoded again does not drift.
inline float round_block(float* block, int64_t count) {
  float scale = fitting_scale(block, count);
  for (int attempt = 0; !std::isnan(scale); ++attempt) {
    for (int64_t i = 0; i < count; i += kLanes) {
      store(block + i, (load(block + i) / scale + kRoundingBias - kRoundingBias) * scale);
    }
    const float again = fitting_scale(block, count);
    if (again == scale || attempt == 3) break;
    scale = again;
  }
  return scale;
}

inline Spread spread_of(const float* values, int64_t count) {
  BlockSize size;
  for (int64_t i = 0; i < count; i += kLanes) size.add(load(values + i));
  size.merge_lanes();
  SpreadTally tally(size.total / static_cast<float>(count));
  for (int64_t i = 0; i < count; i += kLanes) tally.add(abs(load(values + i)));
  tally.merge_lanes();
  return tally.summary(0, size.peak[0]);
}

// `row` is scratch that holds the row, padded with zeros.
inline void encode_row(const Weight& to, int64_t index, float* row) {
  const Int16Weight parts(to);
  const int64_t k = to.k, group = index / kGroup, member = index % kGroup;
  if (Header::of(to).balanced) {
    for (int64_t j = 0; j < k; ++j) row[j] /= parts.balance()[j];
  }
  for (int64_t first = 0; first < k; first += kScaleBlock) {
    const int64_t count = std::min(kScaleBlock, k - first);
    const float scale = parts.scales(group)[first / kScaleBlock * kGroup + member] =
        round_block(row + first, count);
    if (std::isnan(scale)) continue;
    for (int64_t j = first; j < first + count; j += kLanes) {
      const Halves values = narrow(__builtin_convertvector(load(row + j) / scale, Ints));
      for (int64_t pair = j; pair < std::min(j + kLanes, k); pair += 2) {
        std::memcpy(parts.values(group) + pair * kGroup + member * 2,
                    reinterpret_cast<const int16_t*>(&values) + (pair - j), 4);
      }
    }
  }
  const int64_t chunk = guard_chunk(k);
  for (int64_t first = 0; first < k; first += chunk) {
    parts.spreads(group)[first / chunk].merge(spread_of(row + first, std::min(chunk, k - first)));
  }
}

// A block with NaN, infinity or values past 2^100 decodes as NaN.
inline void encode(const Source& source, const Weight& to, const Threads& threads) {
  const Int16Weight parts(to);
  const bool balanced = choose_balance(source.weight.stored, to.n, to.k, parts.balance());
  new (to.stored.data) Header{Int16Weight::kMagic, Int16Weight::kVersion, to.n, to.k, balanced, {}};
  std::uninitialized_default_construct(parts.spreads(0), parts.spreads(ceil_div(to.n, kGroup)));
  share_out(threads, to.n, kGroup, to.k, [&](int64_t, Range features) {
    std::vector<float> row(round_up(to.k, kLanes));
    for (int64_t index = features.begin; index < features.end; ++index) {
      read_row(source.weight.stored, index, to.k, row.data());
      encode_row(to, index, row.data());
    }
  });
}

inline StoredShape shape(int64_t n, int64_t k) {
  return {StoredShape::Element::buffer, 1, {Int16Weight({.n = n, .k = k}).bytes() / 2}};
}

inline void check(const Weight& weight) {
  Header::check(weight, Int16Weight::kMagic, Int16Weight::kVersion);
}

inline void decode(const Weight& weight, int64_t feature, Range inputs, float* slab) {
  Int16Features(weight, feature).decode(inputs, slab);
}

inline Runs runs(const Weight& weight, Range features, Range inputs) {
  const Int16Weight parts(weight);
  return {parts.values(features.begin / kGroup) + inputs.begin * kGroup,
          ceil_div(features.size(), kGroup), inputs.size() * kGroup * 2,
          ceil_div(weight.k, 2) * kGroup * 4};
}

// A balance is multiplied into the input.
inline bool shares_input(const Weight& first, const Weight& second) {
  return !Header::of(first).balanced && !Header::of(second).balanced;
}

}  // namespace int16_format

// The encoder's sums depend on the width of the vectors, so only the portable ones run it.
constexpr Format kInt16Format{.name = "int16",
                              .group = Int16Weight::kGroup,
                              .bytes = 2,
                              .decode_cycles = 2,
                              .shape = int16_format::shape,
                              .check = int16_format::check,
                              .encode = kLanes == 4 ? int16_format::encode : nullptr,
                              .decode = int16_format::decode,
                              .runs = int16_format::runs,
                              .shares_input = int16_format::shares_input};

}  // namespace
}  // namespace fastgemm::cpu
