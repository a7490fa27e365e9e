#include "cpu/rounding_error.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "cpu/int16_weight.h"

namespace fastgemm::cpu {

double rounding_error(const Matrix& given, const Matrix& kept, const void* int16_weight, int64_t n,
                      int64_t k, const Machine& machine, const Threads& threads) {
  const int64_t workers = std::clamp<int64_t>(std::min(n, n * k >> 15), 1, threads.count);
  const int64_t width = round_up(k, machine.kernels->geometry.lanes);
  std::vector<Squares<double>> lines(n + k);
  std::vector<double> columns(workers * 2 * width);
  threads.run(workers, [&](int64_t worker) {
    double* const sums = columns.data() + worker * 2 * width;
    std::vector<float> unpacked(int16_weight ? k : 0);
    const Range mine = split(n, workers, worker, kGroup);
    for (int64_t row = mine.begin; row < mine.end; ++row) {
      if (int16_weight) Int16Weight(int16_weight).unpack_row(row, unpacked.data());
      const Matrix stored = int16_weight ? Matrix{unpacked.data()} : kept.from(0, row, 0);
      lines[row] =
          machine.kernels->add_squares(given.from(0, row, 0), stored, k, {sums, sums + width});
    }
  });
  for (int64_t worker = 0; worker < workers; ++worker) {
    for (int64_t col = 0; col < k; ++col) {
      lines[n + col].values += columns[worker * 2 * width + col];
      lines[n + col].errors += columns[(worker * 2 + 1) * width + col];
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

}  // namespace fastgemm::cpu
