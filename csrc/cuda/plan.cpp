#include "cuda/plan.h"

#include <algorithm>
#include <sstream>

namespace fastgemm::cuda {
namespace {

// Each kStreamRows rows read b again, from L2, which is about twice as fast as device memory.
constexpr int64_t kMaxStreamRows = 2 * kStreamRows;
// A tensor core truncates as it sums. From this K on, that fits in the bound of an fp32 sum.
constexpr int64_t kMinTensorDepth = 128;
constexpr int64_t kMaxParts = 64;
// The launch that adds up the parts takes about as long as this many dependent reads of memory.
constexpr int64_t kReductionSteps = 4;

bool has_vectors(const Problem& problem) {
  return source_a(problem).has_whole_pieces(problem.m) &&
         source_b(problem).has_whole_pieces(problem.n);
}

// The stream kernel has no scalar loads, and a short line of b leaves most of its threads idle.
bool can_stream(const Problem& problem) {
  return has_vectors(problem) && source_a(problem).along_k && problem.k % kStreamDepth == 0 &&
         (!source_b(problem).along_k || problem.k >= kWarpSize * kStreamDepth);
}

Kernel choose_kernel(const Problem& problem, const Device& device) {
  if (problem.m <= kMaxStreamRows && can_stream(problem)) return Kernel::stream;
  if (!device.tensor_cores || problem.k < kMinTensorDepth) return Kernel::fma;
  const Dtype a = problem.a.dtype, b = problem.b.dtype;
  if (a == b && a != Dtype::f32) return a == Dtype::f16 ? Kernel::f16 : Kernel::bf16;
  // One TF32 term holds any fp16 or bf16 value exactly.
  const bool exact = problem.precision == Precision::highest;
  const bool split_a = exact && a == Dtype::f32, split_b = exact && b == Dtype::f32;
  if (split_a) return split_b ? Kernel::tf32_2x2 : Kernel::tf32_2x1;
  return split_b ? Kernel::tf32_1x2 : Kernel::tf32_1x1;
}

Tile tile_of(Kernel kernel, const Problem& problem) {
  if (kernel == Kernel::stream)
    return stream_tile(problem.m == 1 ? 1 : kStreamRows, problem.b.dtype,
                       source_b(problem).along_k);
  if (kernel == Kernel::fma) return kFmaTile;
  if (kernel == Kernel::tf32_2x2) return kTf32x2Tile;
  return kernel == Kernel::f16 || kernel == Kernel::bf16 ? kHalfTile : kTf32Tile;
}

// Splits K until one wave of blocks fills the device, if that saves more than it costs.
int64_t steps_per_part(int64_t steps, int64_t tiles, int64_t wave) {
  const int64_t parts = std::clamp<int64_t>(wave / tiles, 1, kMaxParts);
  const int64_t share = std::max<int64_t>(ceil_div(steps, parts), 2);
  return steps - share >= kReductionSteps ? share : steps;
}

}  // namespace

Plan make_plan(const Problem& given, const Device& device) {
  Plan plan{};
  plan.transposed = given.m > given.n;
  const Problem problem = plan.transposed ? given.transposed() : given;
  plan.kernel = choose_kernel(problem, device);
  plan.tile = tile_of(plan.kernel, problem);
  plan.vectors = has_vectors(problem);
  if (!plan.vectors) plan.tile.resident = kScalarResident;
  plan.row_tiles = ceil_div(problem.m, plan.tile.rows);
  plan.col_tiles = ceil_div(problem.n, plan.tile.cols);
  const int64_t tiles = problem.batch * plan.row_tiles * plan.col_tiles;
  const int64_t steps = std::max<int64_t>(ceil_div(problem.k, plan.tile.depth), 1);
  const int64_t share = steps_per_part(steps, tiles, plan.tile.resident * device.multiprocessors);
  plan.parts = ceil_div(steps, share);
  plan.part_depth = share * plan.tile.depth;
  if (plan.parts > 1) plan.workspace = plan.parts * problem.batch * problem.m * problem.n;
  return plan;
}

std::string describe(const Plan& plan) {
  constexpr const char* kNames[] = {"stream",   "fma",      "f16",      "bf16",
                                    "tf32_1x1", "tf32_2x1", "tf32_1x2", "tf32_2x2"};
  std::ostringstream text;
  text << kNames[static_cast<int>(plan.kernel)] << (plan.transposed ? " transposed" : "")
       << (plan.vectors ? "" : " scalar") << " tile=" << plan.tile.rows << "x" << plan.tile.cols
       << "x" << plan.tile.depth << " grid=" << plan.row_tiles << "x" << plan.col_tiles << "x"
       << plan.parts;
  return text.str();
}

bool cublas_can_read(const Problem& problem) {
  const auto is_dense = [&](const Source& source, int64_t lines) {
    const int64_t inner = source.along_k ? problem.k : lines;
    const int64_t outer = source.along_k ? lines : problem.k;
    if (inner == 1) return outer == 1 || source.outer_stride > 0;
    return source.inner_stride == 1 && (outer == 1 || source.outer_stride >= inner) &&
           std::max({inner, outer, source.outer_stride}) <= INT32_MAX;
  };
  // The copy takes 1 GiB at most.
  const auto may_widen = [&](const Matrix& matrix, int64_t lines, int64_t other_lines) {
    return matrix.dtype == Dtype::f32 ||
           (other_lines > kFmaTile.rows && problem.batch * lines * problem.k <= 1 << 28);
  };
  const bool types_fit =
      problem.a.dtype == problem.b.dtype ||
      (may_widen(problem.a, problem.m, problem.n) && may_widen(problem.b, problem.n, problem.m));
  return types_fit && is_dense(source_a(problem), problem.m) &&
         is_dense(source_b(problem), problem.n);
}

bool cublas_is_faster(const Problem& problem, const Plan& plan, bool tf32) {
  // A few microseconds of multiply-adds: less than handing the call over costs.
  constexpr double kSmallWork = 0x1p26;
  const double rows = plan.row_tiles * plan.tile.rows, cols = plan.col_tiles * plan.tile.cols;
  if (problem.batch * rows * cols * problem.k <= kSmallWork) return false;

  const bool narrow = problem.batch * cols <= 1024, mixed = problem.a.dtype != problem.b.dtype;
  // Past one tile of rows the FMA kernel is bound by arithmetic, of which TF32 has eight times
  // more.
  if (tf32 && plan.kernel == Kernel::fma && plan.row_tiles > 1 &&
      (mixed || problem.a.dtype == Dtype::f32))
    return true;
  // A widened copy moves five times the bytes, which takes about as long as 64 rows on that kernel.
  if (mixed) return plan.kernel == Kernel::fma && rows > (narrow ? 128 : 64);
  // Larger tiles win once they are full and there are enough of them.
  if (rows > 128 || !plan.vectors) return true;
  if (problem.a.dtype == Dtype::f32) return plan.kernel == Kernel::fma && rows > 64 && !narrow;
  // On half operands cuBLAS has tensor cores, and nearly all the bandwidth when N is wide.
  if (plan.kernel == Kernel::stream) return plan.row_tiles > 1 && !narrow;
  return plan.kernel == Kernel::fma || !narrow;
}

}  // namespace fastgemm::cuda
