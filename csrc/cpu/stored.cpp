#include "cpu/stored.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <vector>

namespace fastgemm::cpu {
namespace {

constexpr int64_t kRowsAtOnce = 16;

// Contiguous rows of a weight, a few at a time.
class RowReader {
 public:
  RowReader(const Weight& weight, const KernelSet& kernels) : weight_(weight), kernels_(kernels) {}

  Matrix read(Range rows) {
    if (weight_.format == FormatId::dense && weight_.stored.col_stride == 1)
      return weight_.stored.from(0, rows.begin, 0);
    Pick picks[kRowsAtOnce];
    for (int64_t i = 0; i < kRowsAtOnce; ++i) picks[i] = {rows.begin + i, i};
    values_.resize(rows.size() * weight_.k);
    const Matrix decoded{values_.data(), Dtype::f32, 0, weight_.k, 1};
    kernels_.decode_rows(weight_, std::span(picks).first(rows.size()), decoded);
    return decoded;
  }

 private:
  const Weight& weight_;
  const KernelSet& kernels_;
  std::vector<float> values_;
};

}  // namespace

FormatId find_format(std::string_view name) {
  const std::span<const Format> formats = kPortableKernels.formats;
  for (size_t row = 0; row < formats.size(); ++row) {
    if (formats[row].name == name) return static_cast<FormatId>(row);
  }
  throw std::invalid_argument("there is no weight format called '" + std::string(name) + "'");
}

void encode(const Source& source, const Weight& to, const Machine& machine,
            const Threads& threads) {
  const Format& format = machine.kernels->format(to.format);
  std::fill_n(static_cast<char*>(to.stored.data), format.shape(to.n, to.k).bytes(), 0);
  (format.encode ? format : kPortableKernels.format(to.format)).encode(source, to, threads);
}

void decode_rows(const Weight& weight, std::span<const int64_t> rows, const Matrix& out,
                 const Machine& machine, const Threads& threads) {
  // Rows that are stored together are then decoded once, however often and wherever they are
  // wanted.
  std::vector<Pick> picks(rows.size());
  for (int64_t place = 0; place < std::ssize(rows); ++place) picks[place] = {rows[place], place};
  std::ranges::sort(picks, {}, &Pick::row);
  share_out(threads, picks.size(), kRowsAtOnce, weight.k, [&](int64_t, Range mine) {
    machine.kernels->decode_rows(weight, std::span(picks).subspan(mine.begin, mine.size()), out);
  });
}

double rounding_error(const Weight& given, const Weight& kept, const Machine& machine,
                      const Threads& threads) {
  const KernelSet& kernels = *machine.kernels;
  const int64_t n = given.n, k = given.k, width = round_up(k, kernels.geometry.lanes);
  std::vector<Squares<double>> lines(n + k);
  std::vector<std::vector<double>> columns(threads.count);
  share_out(threads, n, kRowsAtOnce, k, [&](int64_t worker, Range mine) {
    columns[worker].resize(2 * width);
    const Squares<double*> sums{columns[worker].data(), columns[worker].data() + width};
    RowReader given_rows(given, kernels), kept_rows(kept, kernels);
    for (int64_t first = mine.begin; first < mine.end; first += kRowsAtOnce) {
      const Range rows{first, std::min(first + kRowsAtOnce, mine.end)};
      const Matrix before = given_rows.read(rows), after = kept_rows.read(rows);
      for (int64_t i = 0; i < rows.size(); ++i)
        lines[first + i] = kernels.add_squares(before.from(0, i, 0), after.from(0, i, 0), k, sums);
    }
  });
  for (const std::vector<double>& sums : columns) {
    for (int64_t col = 0; col < k && !sums.empty(); ++col) {
      lines[n + col].values += sums[col];
      lines[n + col].errors += sums[width + col];
    }
  }
  double worst = 0;
  for (const Squares<double>& line : lines) {
    if (!std::isfinite(line.values)) return std::numeric_limits<double>::quiet_NaN();
    if (std::isnan(line.errors)) worst = std::numeric_limits<double>::infinity();
    if (line.errors > 0) worst = std::max(worst, line.errors / line.values);
  }
  return std::sqrt(worst);
}

void use_weight(const Weight& weight, bool backward, const Machine& machine, Problem& problem) {
  problem.weight = weight;
  problem.backward = backward;
  problem.b = {};
  const Format& format = machine.kernels->format(weight.format);
  if (format.describe) format.describe(problem);
  const bool rounds = format.rounds_input && !backward && problem.k == weight.k;
  if (problem.precision == Precision::int8 && !rounds) problem.precision = Precision::high;
}

}  // namespace fastgemm::cpu
