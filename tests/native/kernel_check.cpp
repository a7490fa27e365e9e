// Runs random products on the kernels alone, without torch, for sanitizers and other processors.
// Every operand lies against an unmapped page, at its start or at its end.
//
//   kernel_check CASES MOST_THREADS
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <optional>
#include <random>
#include <thread>
#include <vector>

#include "cpu/attention/attention.h"
#include "cpu/gemm.h"
#include "cpu/grouped/grouped.h"
#include "cpu/stored.h"

using namespace fastgemm;

namespace {

std::mt19937 generator;

int64_t draw(int64_t low, int64_t high) { return low + generator() % (high - low + 1); }

int64_t draw_size(int bits) {
  const int64_t power = int64_t{1} << draw(0, bits);
  return std::max<int64_t>(draw(0, 1) ? power + draw(-1, 1) : draw(1, 2 * power), 1);
}

class Fenced {
 public:
  explicit Fenced(int64_t bytes) : size_(round_up(bytes, kPage) + 2 * kPage) {
    base_ = static_cast<char*>(mmap(nullptr, size_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    mprotect(base_ + kPage, size_ - 2 * kPage, PROT_READ | PROT_WRITE);
    data = draw(0, 1) ? base_ + kPage : base_ + size_ - kPage - bytes;
  }
  Fenced(const Fenced&) = delete;
  ~Fenced() { munmap(base_, size_); }

  char* data;

 private:
  static inline const int64_t kPage = sysconf(_SC_PAGESIZE);
  int64_t size_;
  char* base_;
};

double read(const Matrix& matrix, int64_t row, int64_t col) {
  const void* at = matrix.from(0, row, col).data;
  if (matrix.dtype == Dtype::f32) return *static_cast<const float*>(at);
  const uint32_t bits = *static_cast<const uint16_t*>(at);
  if (matrix.dtype == Dtype::bf16) return std::bit_cast<float>(bits << 16);
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const double magnitude =
      exponent ? std::ldexp(1024 + fraction, exponent - 25) : std::ldexp(fraction, -24);
  return bits >> 15 ? -magnitude : magnitude;
}

Matrix draw_layout(int64_t rows, int64_t cols, Dtype dtype) {
  const int64_t step = draw(0, 7) ? 1 : 2, gap = draw(0, 1) * draw(1, 5);
  const Matrix by_rows{nullptr, dtype, 0, cols * step + gap, step},
      by_cols{nullptr, dtype, 0, step, rows * step + gap};
  return draw(0, 1) ? by_rows : by_cols;
}

// Random values under 2 in magnitude. In a `hostile` matrix some are tiny, to trip the guard.
struct RandomMatrix {
  RandomMatrix(int64_t rows, int64_t cols, Dtype dtype, bool hostile = false)
      : view(draw_layout(rows, cols, dtype)),
        memory(((rows - 1) * view.row_stride + (cols - 1) * view.col_stride + 1) * size_of(dtype)) {
    view.data = memory.data;
    for (int64_t row = 0; row < rows; ++row) {
      const bool faint = hostile && draw(0, 3) == 0;
      for (int64_t col = 0; col < cols; ++col) {
        const uint32_t random = generator(), sign = random >> 31,
                       below_one = random % 4 + (faint && col % 64 ? 11 : 0);
        const uint32_t wide = sign << 31 | (127 - below_one) << 23 | (random >> 2 & 0x7fffff);
        void* at = view.from(0, row, col).data;
        if (dtype == Dtype::f32) *static_cast<uint32_t*>(at) = wide;
        if (dtype == Dtype::bf16) *static_cast<uint16_t*>(at) = wide >> 16;
        if (dtype == Dtype::f16)
          *static_cast<uint16_t*>(at) = sign << 15 | (15 - below_one) << 10 | (wide >> 13 & 1023);
      }
    }
  }

  Matrix view;
  Fenced memory;
};

void run_on_new_threads(int64_t workers, const std::function<void(int64_t)>& work) {
  std::vector<std::thread> threads;
  for (int64_t worker = 0; worker < workers; ++worker) threads.emplace_back(work, worker);
  for (std::thread& thread : threads) thread.join();
}

// `b` holds the values of the problem's B. Checks the corners and a sample of the rest.
bool is_right(const Problem& problem, const Matrix& b) {
  const Epilogue& epilogue = problem.epilogue;
  const double share = problem.precision == Precision::high ? 0x1p-9 : problem.k * 0x1p-24;
  // Rounding the input moves a sum by a share of the product of the norms.
  const double norm_share = problem.precision == Precision::int8 ? 0.05 / std::sqrt(problem.k) : 0;
  const double rounding = problem.out.dtype == Dtype::f32 ? 0x1p-22 : 0x1p-8;
  for (int sample = 0; sample < 100; ++sample) {
    const int64_t row = sample < 4 ? (problem.m - 1) * (sample % 2) : draw(0, problem.m - 1);
    const int64_t col = sample < 4 ? (problem.n - 1) * (sample / 2) : draw(0, problem.n - 1);
    double want = 0, magnitude = 0, a_squares = 0, b_squares = 0;
    for (int64_t k = 0; k < problem.k; ++k) {
      const double product = read(problem.a, row, k) * read(b, k, col);
      want += product;
      a_squares += std::pow(read(problem.a, row, k), 2);
      b_squares += std::pow(read(b, k, col), 2);
      magnitude += std::abs(product);
    }
    if (epilogue.addend.data) want += read(epilogue.addend, row, col);
    if (epilogue.activation == Activation::relu) want = std::max(want, 0.0);
    if (epilogue.residual.data) want += read(epilogue.residual, row, col);
    const double allowed = share * magnitude * 1.01 +
                           2 * norm_share * std::sqrt(a_squares * b_squares) +
                           rounding * (std::abs(want) + 2);
    if (!(std::abs(read(problem.out, row, col) - want) <= allowed)) return false;
  }
  return true;
}

// Makes the problem's B a window of a weight in that format, whose values it returns.
Matrix store_b(Problem& problem, FormatId id, const cpu::Machine& machine,
               const cpu::Threads& threads, std::optional<Fenced>& memory,
               std::vector<float>& values) {
  const cpu::Format& format = machine.kernels->format(id);
  const bool backward = draw(0, 2) == 0, whole = draw(0, 3);
  Weight weight{id, {}, backward ? problem.k : problem.n, backward ? problem.n : problem.k};
  if (!whole) {
    weight.first_feature = draw(0, 1) * format.group;
    weight.first_input = draw(0, 1) * draw(1, 300);
    weight.n += weight.first_feature + draw(0, 20);
    weight.k += weight.first_input + draw(0, 1) * draw(1, 300);
  }
  const RandomMatrix source(weight.n, weight.k, static_cast<Dtype>(draw(0, 2)));
  memory.emplace(round_up(format.shape(weight.n, weight.k).bytes(), 8));
  weight.stored.data = memory->data;
  cpu::encode({{FormatId::dense, source.view, weight.n, weight.k}}, weight, machine, threads);
  cpu::use_weight(weight, backward, machine, problem);
  problem.row_invariant &= !backward;

  std::vector<int64_t> rows(weight.n);
  std::iota(rows.begin(), rows.end(), 0);
  values.resize(weight.n * weight.k);
  const Matrix decoded{values.data(), Dtype::f32, 0, weight.k, 1};
  cpu::decode_rows(weight, rows, decoded, machine, threads);
  const Matrix window = decoded.from(0, weight.first_feature, weight.first_input);
  return backward ? window : window.transposed();
}

bool check_product(const cpu::Machine& machine, const cpu::Threads& threads) {
  Problem problem;
  do {
    problem.m = draw_size(8), problem.n = draw_size(8), problem.k = draw_size(12);
  } while (problem.m * problem.n * problem.k > 1 << 23);
  const int64_t m = problem.m, n = problem.n, k = problem.k;
  const int64_t mix = draw(0, 3);  // some kernels need all their operands in one type
  const auto dtype = [&] {
    return mix == 0 ? Dtype::bf16 : mix == 1 ? Dtype::f32 : static_cast<Dtype>(draw(0, 2));
  };
  const RandomMatrix a(m, k, dtype(), draw(0, 1)), b(k, n, dtype()), out(m, n, dtype());
  const RandomMatrix addend(m, n, dtype()), residual(m, n, dtype());
  problem.a = a.view, problem.b = b.view, problem.out = out.view;
  if (draw(0, 1)) problem.epilogue = {1, 1, addend.view, Activation::relu, residual.view};
  const RandomMatrix bias(1, n, dtype());
  if (draw(0, 2) == 0) {
    problem.epilogue = {.addend = bias.view};
    problem.epilogue.addend.row_stride = 0;
  }

  const int64_t mode = draw(0, 3);
  problem.row_invariant = mode == 0;
  problem.precision = mode < 2 ? Precision::highest : Precision::high;
  std::optional<Fenced> stored;
  std::vector<float> decoded;
  Matrix b_values = b.view;
  if (draw(0, 2) == 0) {
    if (mode == 3) problem.precision = Precision::int8;
    const auto format = static_cast<FormatId>(draw(1, machine.kernels->formats.size() - 1));
    b_values = store_b(problem, format, machine, threads, stored, decoded);
  }
  cpu::force_route(draw(0, 1) ? cpu::kAnyRoute : draw(0, cpu::route_names().size() - 1));
  cpu::gemm({&problem, 1}, machine, threads);
  if (is_right(problem, b_values)) return true;
  std::printf("wrong: %ldx%ldx%ld, %s\n", m, n, k, describe(cpu::last_plan()).c_str());
  return false;
}

// Any bytes at all, as a damaged file might hold, are read without a bad access.
bool check_damaged_weight(const cpu::Machine& machine, const cpu::Threads& threads) {
  Problem problem;
  problem.m = draw_size(5), problem.n = draw_size(7), problem.k = draw_size(11);
  const RandomMatrix a(problem.m, problem.k, Dtype::f32), out(problem.m, problem.n, Dtype::f32);
  problem.a = a.view, problem.out = out.view;
  problem.precision = draw(0, 1) ? Precision::high : Precision::int8;
  const bool backward = draw(0, 2) == 0;
  const auto id = static_cast<FormatId>(draw(1, machine.kernels->formats.size() - 1));
  Weight weight{id, {}, backward ? problem.k : problem.n, backward ? problem.n : problem.k};
  const int64_t bytes = round_up(machine.kernels->format(id).shape(weight.n, weight.k).bytes(), 8);
  const Fenced memory(bytes);
  std::generate_n(memory.data, bytes, std::ref(generator));
  weight.stored.data = memory.data;
  cpu::use_weight(weight, backward, machine, problem);
  cpu::force_route(draw(0, 1) ? cpu::kAnyRoute : draw(0, cpu::route_names().size() - 1));
  cpu::gemm({&problem, 1}, machine, threads);
  return true;
}

// A stack whose matrices need not start at a group of the format. Checks one row.
bool check_grouped(const cpu::Machine& machine, const cpu::Threads& threads) {
  const int64_t stack = draw(1, 5), n = draw_size(7), k = draw_size(9), rows = draw_size(7);
  const auto id = static_cast<FormatId>(draw(1, machine.kernels->formats.size() - 1));
  const RandomMatrix source(stack * n, k, Dtype::f32);
  const Fenced stored(round_up(machine.kernels->format(id).shape(stack * n, k).bytes(), 8)),
      a(rows * k * 4), out(rows * n * 4);
  std::generate_n(reinterpret_cast<float*>(a.data), rows * k, [] { return draw(-99, 99) / 64.f; });
  const Weight weight{id, {stored.data}, stack * n, k};
  cpu::encode({{FormatId::dense, source.view, weight.n, k}}, weight, machine, threads);
  std::vector<int64_t> choices(rows), features(n);
  std::ranges::generate(choices, [&] { return draw(0, stack - 1); });
  Problem problem{.n = n,
                  .k = k,
                  .a = {a.data, Dtype::f32, 0, k, 1},
                  .out = {out.data, Dtype::f32, 0, n, 1},
                  .weight = weight};
  if (machine.kernels->format(id).rounds_input) problem.precision = Precision::int8;
  cpu::multiply({problem, stack, choices, 1}, machine, threads);

  const int64_t row = draw(0, rows - 1);
  std::iota(features.begin(), features.end(), choices[row] * n);
  std::vector<float> values(n * k);
  const Matrix decoded{values.data(), Dtype::f32, 0, k, 1};
  cpu::decode_rows(weight, features, decoded, machine, threads);
  problem.m = 1;
  problem.a = problem.a.from(0, row, 0), problem.out = problem.out.from(0, row, 0);
  return is_right(problem, decoded.transposed());
}

// Two heads, which read the same operands. Checks one row.
bool check_attention(const cpu::Machine& machine, const cpu::Threads& threads) {
  const int64_t queries = draw_size(7), keys = draw_size(10), width = draw_size(6),
                values = draw_size(6);
  const RandomMatrix query(queries, width, Dtype::f32), key(keys, width, Dtype::f32),
      value(keys, values, Dtype::f32), mask(queries, keys, Dtype::f32),
      out(2 * queries, values, Dtype::f32);
  Matrix added = mask.view;  // whose rows must be contiguous
  if (added.col_stride != 1) added = {};
  cpu::Attention in{1,
                    2,
                    draw(1, 2),
                    queries,
                    keys,
                    width,
                    values,
                    {query.view},
                    {key.view},
                    {value.view},
                    {{out.view.data, Dtype::f32, 0, values, 1}},
                    {added},
                    false,
                    0.125f,
                    draw(0, 1) == 1};
  in.out.matrix.batch_stride = queries * values;
  cpu::attend(in, machine, threads);

  const int64_t row = draw(0, queries - 1), col = draw(0, values - 1);
  double total = 0, weighted = 0;
  for (int64_t seen = 0; seen < (in.causal ? std::min(row + 1, keys) : keys); ++seen) {
    double score = added.data ? read(added, row, seen) : 0;
    for (int64_t i = 0; i < width; ++i)
      score += in.scale * read(query.view, row, i) * read(key.view, seen, i);
    total += std::exp(score);
    weighted += std::exp(score) * read(value.view, seen, col);
  }
  return std::abs(read(in.out.matrix, queries + row, col) - weighted / total) < 1e-5;
}

}  // namespace

int main(int, char** arguments) {
  for (const cpu::Machine& machine : cpu::supported_machines()) {
    for (int seed = 0; seed < std::atoi(arguments[1]); ++seed) {
      generator.seed(seed);
      const cpu::Threads threads{static_cast<int>(draw(1, std::atoi(arguments[2]))),
                                 run_on_new_threads};
      const auto check = seed % 10 == 9   ? check_attention
                         : seed % 10 == 8 ? check_damaged_weight
                         : seed % 10 == 7 ? check_grouped
                                          : check_product;
      if (!check(machine, threads)) {
        std::printf("%s failed at seed %d\n", machine.name.c_str(), seed);
        return 1;
      }
    }
    std::printf("%s\n", machine.name.c_str());
  }
}
