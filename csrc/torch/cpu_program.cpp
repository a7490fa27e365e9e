// Checks a program's code against the tensors of one call, and runs it. torch_gemm/fusion/code.py
// describes the code. Nothing is written until every check has passed.
#include <torch/csrc/stable/library.h>

#include <algorithm>
#include <bit>

#include "cpu/program/program.h"
#include "torch/cpu_attention.h"
#include "torch/cpu_threads.h"
#include "torch/products.h"

namespace fastgemm {
namespace {

constexpr const char* kOp = "_run_program";
constexpr int64_t kNone = -1, kResult = -2, kLargest = 1 << 24;
constexpr ScalarType kTypes[] = {ScalarType::Float, ScalarType::Half, ScalarType::BFloat16};

struct PlaceCode {
  int64_t tensor, offset, stride, col, width, dtype;
};

struct StepCode {
  cpu::Step::Kind kind;
  PlaceCode out, a, b, c;
  int64_t tensors[3];
  int64_t how, group, activation, flag, other_flag;
  double scalar;
};

void require(bool condition, const char* what) {
  if (!condition) fail(kOp, what, " does not fit the program");
}

class Binding {
 public:
  Binding(const std::vector<Tensor>& tensors, int64_t row_bytes)
      : tensors_(tensors), first_(operand(0)), row_bytes_(row_bytes) {
    require(first_.dim() >= 2 && row_bytes >= 0 && row_bytes < kLargest && row_bytes % 64 == 0,
            "the input");
    shape_.assign(first_.sizes.begin(), first_.sizes.end());
    rows_ = first_.tensor.numel() / std::max<int64_t>(shape_.back(), 1);
    require(rows_ > 0, "an empty input");
    batch_ = first_.dim() > 2 ? shape_[0] : 1;
    length_ = rows_ / batch_;
  }

  Tensor run(std::span<const StepCode> codes) {
    std::vector<cpu::Step> steps;
    steps.reserve(codes.size());
    for (const StepCode& code : codes) steps.push_back(step(code));
    require(result_.has_value(), "the lack of a result");
    const cpu::Threads threads = torch_threads();
    const cpu::Program program{batch_, length_, row_bytes_, steps};
    // Rounded up, so that calls of similar sizes can use the same memory.
    const int64_t bytes = program.arena_bytes(threads.count) + 64;
    const int64_t floats = round_up(bytes, std::bit_floor<uint64_t>(bytes) / 4) / 4;
    const Tensor arena = allocate_result(first_, {&floats, 1}, ScalarType::Float);
    const auto address = round_up(reinterpret_cast<intptr_t>(arena.mutable_data_ptr()), 64);
    cpu::run_program(program, reinterpret_cast<char*>(address), cpu::current_machine(), threads);
    return *result_;
  }

 private:
  Operand operand(int64_t index, int64_t type = kNone) const {
    require(index >= 0 && index < std::ssize(tensors_), "the number of tensors");
    Operand found(kOp, "a tensor", tensors_[index]);
    require(found.tensor.is_cpu(), "a tensor's device");
    require(type == kNone || (type >= 0 && type < 3 && found.type == kTypes[type]),
            "a tensor's dtype");
    return found;
  }
  Operand operand(const StepCode& code, int which) const { return operand(code.tensors[which]); }

  cpu::Place place(const PlaceCode& code, bool written = false) {
    if (code.width == 0) return {};
    require(code.dtype >= 0 && code.dtype < 3 && code.col >= 0 && code.width > 0 &&
                code.stride < kLargest && code.col <= code.stride - code.width,
            "a place");
    cpu::Place found{
        {nullptr, static_cast<Dtype>(code.dtype), 0, code.stride, 1}, kNone, code.col, code.width};
    if (code.tensor == kNone) {
      require(code.offset >= 0 && code.offset % 64 == 0 &&
                  code.offset <= row_bytes_ - code.stride * size_of(found.matrix.dtype),
              "the arena");
      found.offset = code.offset;
      return found;
    }
    shape_.back() = code.stride;
    if (code.tensor == kResult) {
      require(written && !result_, "a second result");
      result_ = allocate_result(first_, shape_, kTypes[code.dtype]);
      found.matrix.data = result_->mutable_data_ptr();
      return found;
    }
    const Operand input = operand(code.tensor, code.dtype);
    require(!written && std::ranges::equal(input.sizes, shape_), "an input's shape");
    require(input.strides.back() == 1, "an input's layout");
    found.matrix = input.rows(shape_, copies_);
    found.matrix.col_stride = 1;
    return found;
  }

  Matrix vector(const StepCode& code, int which, int64_t width) const {
    if (code.tensors[which] == kNone) return {};
    const Operand found = operand(code, which);
    found.check_narrow_on_cpu();
    require(found.dim() == 1 && found.sizes[0] == width && found.strides[0] == 1, "a parameter");
    return found.matrix();
  }

  cpu::Step step(const StepCode& code) {
    using Kind = cpu::Step::Kind;
    cpu::Step step{code.kind, place(code.out, true), place(code.a), place(code.b), place(code.c)};
    const int64_t width = step.a.width;
    require(width > 0 && code.group > 0 && width % code.group == 0 && code.activation >= 0 &&
                code.activation <= static_cast<int>(Activation::silu),
            "a step");
    step.rows = {.width = width,
                 .group = code.group,
                 .scalar = static_cast<float>(code.scalar),
                 .activation = static_cast<Activation>(code.activation),
                 .multiplies = code.flag != 0};
    if (code.kind != Kind::attend)
      require(step.b.width == 0 || step.b.width == step.out.width, "a term");
    if (code.kind == Kind::norm || code.kind == Kind::rotary || code.kind == Kind::combine)
      require(step.out.width == width, "a width");
    switch (code.kind) {
      case Kind::product:
        return product(code, step), step;
      case Kind::norm:
        step.rows.weight = vector(code, 0, code.group);
        step.rows.bias = vector(code, 1, code.group);
        step.rows.centers = code.flag;
        step.rows.weight_offset = code.other_flag;
        return step;
      case Kind::rotary:
        step.cache = angles(code, 0);
        step.sines = angles(code, 1);
        return step;
      case Kind::combine:
        return step;
      case Kind::append:
        return append(code, step), step;
      case Kind::attend:
        return attend(code, step), step;
    }
    fail(kOp, "there is no such step");
  }

  void product(const StepCode& code, cpu::Step& step) const {
    const How how(code.how);
    const Operand stored = operand(code, 0);
    Problem& problem = step.product;
    problem.n = step.out.width;
    problem.k = step.a.width;
    problem.precision = how.precision;
    if (how.weight.format == FormatId::dense) {
      stored.check_dim(2);
      stored.check_narrow_on_cpu();
      const bool transposed = code.other_flag;
      require(stored.sizes[transposed] == problem.n && stored.sizes[!transposed] == problem.k,
              "a weight");
      problem.b = transposed ? stored.matrix() : stored.matrix().transposed();
    } else {
      require(how.weight.n == problem.n && how.weight.k == problem.k, "a weight");
      use_stored(stored, how.weight, false, problem);
    }
    problem.row_invariant =
        step.a.matrix.dtype == Dtype::f32 && problem.precision == Precision::highest;
    problem.epilogue.addend = vector(code, 1, problem.n);
    problem.epilogue.activation = step.rows.activation;
    problem.epilogue.residual_multiplies = step.rows.multiplies;
  }

  // [batch or 1, length, features of a head]
  cpu::Heads angles(const StepCode& code, int which) const {
    const Operand found = operand(code, which);
    found.check_narrow_on_cpu();
    require(found.dim() == 3 && (found.sizes[0] == 1 || found.sizes[0] == batch_) &&
                found.sizes[1] == length_ && found.sizes[2] == code.group &&
                found.strides[2] == 1 && code.group % 2 == 0,
            "a rotary embedding");
    return {found.matrix(), found.matrix().batch_stride};
  }

  // The cache's last positions are the new ones.
  void append(const StepCode& code, cpu::Step& step) const {
    const Operand cache = operand(code, 0);
    step.cache = heads_of(cache);
    require(cache.sizes[0] == batch_ && cache.sizes[1] * code.group == step.a.width &&
                cache.sizes[2] >= length_ && cache.sizes[3] == code.group && cache.strides[3] == 1,
            "the cache");
    step.cache.matrix = step.cache.matrix.from(0, cache.sizes[2] - length_, 0);
  }

  void attend(const StepCode& code, cpu::Step& step) {
    cpu::Attention& problem = step.attention;
    problem = {batch_,    step.a.width / code.group, step.b.width / code.group, length_, length_,
               code.group};
    if (step.b.width == 0) {
      require(step.c.width == 0, "the values");
      use_keys(operand(code, 0), operand(code, 1), problem);
    } else {
      require(step.b.width % code.group == 0 && problem.heads % problem.key_heads == 0 &&
                  step.c.width > 0 && step.c.width % problem.key_heads == 0,
              "the keys");
      problem.value_features = step.c.width / problem.key_heads;
    }
    require(step.out.width == problem.heads * problem.value_features && step.out.width > 0,
            "the values");
    problem.scale = static_cast<float>(code.scalar);
    problem.causal = code.flag;
    if (code.tensors[2] != kNone) use_mask(operand(code, 2), problem, copies_);
  }

  const std::vector<Tensor>& tensors_;
  const Operand first_;
  const int64_t row_bytes_;
  std::vector<int64_t> shape_;
  int64_t rows_, batch_, length_;
  std::vector<Tensor> copies_;
  OptionalTensor result_;
};

Tensor run_program(const Tensor& code, const std::vector<Tensor>& tensors) {
  constexpr int64_t kStepWords = sizeof(StepCode) / 8;
  require(code.scalar_type() == ScalarType::Long && code.is_contiguous() &&
              code.numel() % kStepWords == 1,
          "the code");
  const auto* const words = static_cast<const int64_t*>(code.const_data_ptr());
  return Binding(tensors, words[0])
      .run({reinterpret_cast<const StepCode*>(words + 1),
            static_cast<size_t>(code.numel() / kStepWords)});
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fastgemm, m) {
  m.def("_run_program(Tensor code, Tensor[] tensors) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(fastgemm, CPU, m) { m.impl("_run_program", TORCH_BOX(&run_program)); }

}  // namespace fastgemm
