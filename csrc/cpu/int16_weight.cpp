// Packing runs on the portable vectors only, so that a weight packs to the same bytes everywhere.
#include "cpu/int16_weight.h"

#include <stdexcept>
#include <string>
#include <vector>

#include "cpu/isa/prelude.h"

#include "cpu/isa/portable.h"
#include "cpu/kernels/tally.h"

namespace fastgemm::cpu {
namespace {

// `to` is padded with zeros to whole vectors.
void read_row(const Matrix& weight, int64_t row, int64_t k, float* to) {
  with_type(weight.dtype, [&](auto type) {
    const auto* from = static_cast<const decltype(type)*>(weight.from(0, row, 0).data);
    for (int64_t i = 0; i < k; i += kLanes)
      store(to + i, load(from + i * weight.col_stride, k - i, weight.col_stride));
  });
}

// Input features whose weights are far smaller or larger than the typical feature's are scaled to
// within a factor of four of it; otherwise the large would take all the precision of their blocks.
// The rest are left alone: it saves a pass over the input, and suits the guard better.
bool choose_balance(const Matrix& weight, int64_t n, int64_t k, float* balance) {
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
float fitting_scale(const float* block, int64_t count) {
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
// is unpacked into a checkpoint and packed again does not drift.
float round_block(float* block, int64_t count) {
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

Spread spread_of(const float* values, int64_t count) {
  BlockSize size;
  for (int64_t i = 0; i < count; i += kLanes) size.add(load(values + i));
  size.merge_lanes();
  SpreadTally tally(size.total / static_cast<float>(count));
  for (int64_t i = 0; i < count; i += kLanes) tally.add(abs(load(values + i)));
  tally.merge_lanes();
  return tally.summary(0, size.peak[0]);
}

// `row` is scratch that holds the row, padded with zeros.
void pack_row(const Int16Weight& packed, int64_t index, float* row) {
  const int64_t k = packed.header().k, group = index / kGroup, member = index % kGroup;
  if (packed.header().balanced) {
    for (int64_t j = 0; j < k; ++j) row[j] /= packed.balance()[j];
  }
  for (int64_t first = 0; first < k; first += kScaleBlock) {
    const int64_t count = std::min(kScaleBlock, k - first);
    const float scale = packed.scales(group)[first / kScaleBlock * kGroup + member] =
        round_block(row + first, count);
    if (std::isnan(scale)) continue;
    for (int64_t j = first; j < first + count; j += kLanes) {
      const Halves values = narrow(__builtin_convertvector(load(row + j) / scale, Ints));
      for (int64_t pair = j; pair < std::min(j + kLanes, k); pair += 2) {
        std::memcpy(packed.values(group) + pair * kGroup + member * 2,
                    reinterpret_cast<const int16_t*>(&values) + (pair - j), 4);
      }
    }
  }
  const int64_t chunk = guard_chunk(k);
  for (int64_t first = 0; first < k; first += chunk) {
    packed.spreads(group)[first / chunk].merge(spread_of(row + first, std::min(chunk, k - first)));
  }
}

}  // namespace

void Int16Weight::pack(const Matrix& weight, int64_t n, int64_t k, void* buffer,
                       const Threads& threads) {
  std::memset(buffer, 0, bytes(n, k));
  Header* header = new (buffer) Header{kMagic, kVersion, n, k, 0, {}};
  const Int16Weight packed(buffer);
  header->balanced = choose_balance(weight, n, k, packed.balance());
  const int64_t groups = ceil_div(n, kGroup),
                workers = std::clamp<int64_t>(groups, 1, threads.count);
  std::uninitialized_default_construct_n(packed.spreads(0), groups * packed.layout_.chunks);
  threads.run(workers, [&](int64_t worker) {
    std::vector<float> row(round_up(k, kLanes));
    const Range mine = split(n, workers, worker, kGroup);
    for (int64_t index = mine.begin; index < mine.end; ++index) {
      read_row(weight, index, k, row.data());
      pack_row(packed, index, row.data());
    }
  });
}

Int16Weight Int16Weight::checked(const void* buffer, int64_t size) {
  const auto* header = static_cast<const Header*>(buffer);
  if (size < static_cast<int64_t>(sizeof(Header)) ||
      reinterpret_cast<uintptr_t>(buffer) % alignof(Header) || header->magic != kMagic) {
    throw std::invalid_argument(
        "the int16 tensor is not a packed weight; make one with weight_dtype=torch.int16");
  }
  if (header->version != kVersion) {
    throw std::invalid_argument("the packed weight has format version " +
                                std::to_string(header->version) +
                                ", which needs a newer torch_gemm");
  }
  const auto plausible = [](int64_t extent) { return extent >= 0 && extent < int64_t{1} << 30; };
  if (!plausible(header->n) || !plausible(header->k) || bytes(header->n, header->k) != size) {
    throw std::invalid_argument("the packed weight is damaged: its size does not match its header");
  }
  return Int16Weight(buffer);
}

void Int16Weight::unpack_row(int64_t row, float* out) const {
  const int16_t* pairs = values(row / kGroup) + row % kGroup * 2;
  const float* steps = scales(row / kGroup) + row % kGroup;
  const float* factors = balance();
  const int64_t k = header().k;
  int64_t j = 0;
  for (; j + 4 <= k; j += 4) {
    const int32_t two_pairs[] = {load_bits<int32_t>(pairs + j * kGroup),
                                 load_bits<int32_t>(pairs + (j + 2) * kGroup)};
    const Ints values = widen(load_bits<Halves>(two_pairs)) << 16 >> 16;
    store(out + j, __builtin_convertvector(values, Vec) * steps[j / kScaleBlock * kGroup] *
                       load(factors + j));
  }
  for (; j < k; ++j)
    out[j] = pairs[j / 2 * 2 * kGroup + j % 2] * steps[j / kScaleBlock * kGroup] * factors[j];
}

}  // namespace fastgemm::cpu
