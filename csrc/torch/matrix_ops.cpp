// mm, bmm and addmm.
#include <algorithm>
#include <array>

#include "core/overlap.h"
#include "torch/aten_product.h"
#include "torch/products.h"

namespace fastgemm {
namespace {

// mm, bmm and addmm, once their operands have passed the checks.
class MatrixProduct {
 public:
  MatrixProduct(const char* op, int64_t dim, const Tensor& left, const Tensor& right,
                const Text& precision)
      : a_(op, "a", left), b_(op, "b", right) {
    problem_.precision = parse_precision(op, precision);
    for (const Operand* operand : {&a_, &b_}) {
      operand->check_beside(a_);
      operand->check_dim(dim);
    }
    if (a_.sizes[dim - 1] != b_.sizes[dim - 2] || (dim == 3 && a_.sizes[0] != b_.sizes[0])) {
      fail(op, "shapes ", to_string(a_.sizes), " and ", to_string(b_.sizes),
           " cannot be multiplied");
    }
    problem_.batch = dim == 3 ? a_.sizes[0] : 1;
    problem_.m = a_.sizes[dim - 2];
    problem_.n = b_.sizes[dim - 1];
    problem_.k = a_.sizes[dim - 1];
    extents_ = {problem_.batch, problem_.m, problem_.n};
  }

  void add(const Tensor& c, double beta, double alpha) {
    c_.emplace(a_.op, "c", c);
    c_->check_beside(a_);
    c_->check_broadcasts_to(shape());
    beta_ = beta;
    alpha_ = alpha;
    if (alpha == 0) problem_.k = 0;  // as in BLAS, a and b are then not read
  }

  Tensor into_new(const std::optional<ScalarType>& out_dtype) {
    const ScalarType operands = promote(a_.type, b_.type);
    const ScalarType type = out_dtype.value_or(c_ ? promote(operands, c_->type) : operands);
    check_floating(a_.op, "out_dtype", type);
    Tensor result = allocate_result(a_, shape(), type);
    run(Operand(a_.op, "out", result));
    return result;
  }

  void into(const Tensor& tensor) {
    const Operand out(a_.op, "out", tensor);
    out.check_beside(a_);
    if (!std::ranges::equal(out.sizes, shape())) {
      fail(a_.op, "out has shape ", to_string(out.sizes), ", but the result has shape ",
           to_string(shape()));
    }
    tensor.mutable_data_ptr();  // gives a copy-on-write tensor storage of its own
    if (problem_.m > 0 && problem_.n > 0) check_overlap(out);
    run(out);
  }

 private:
  Sizes shape() const { return Sizes(extents_).last(a_.dim()); }

  void check_overlap(const Operand& out) const {
    const auto footprint = [](const Operand& operand, int64_t rows, int64_t cols) {
      const Matrix matrix = operand.matrix();
      return Footprint(matrix.data, operand.tensor.element_size(), rows, cols, matrix.row_stride,
                       matrix.col_stride);
    };
    const int64_t m = problem_.m, n = problem_.n, k = problem_.k;
    const Footprint written = footprint(out, m, n);
    if (written.overlaps_itself())
      fail(a_.op, "out overlaps itself: its strides are ", to_string(out.strides));
    if (k > 0 && written.overlaps(footprint(a_, m, k))) fail(a_.op, "out overlaps a");
    if (k > 0 && written.overlaps(footprint(b_, k, n))) fail(a_.op, "out overlaps b");
    const Footprint addend = footprint(*c_, m, n);
    if (beta_ != 0 && written != addend && written.overlaps(addend)) {
      fail(a_.op, "out overlaps c without being the same view of it");
    }
  }

  void run(const Operand& out) {
    if (problem_.batch == 0 || problem_.m == 0 || problem_.n == 0) return;
    const bool adds = c_ && beta_ != 0;
    if (!a_.is_double() && !b_.is_double() && !out.is_double() && !(adds && c_->is_double())) {
      problem_.a = a_.matrix();
      problem_.b = b_.matrix();
      problem_.out = out.matrix();
      problem_.epilogue.alpha = static_cast<float>(alpha_);
      problem_.epilogue.beta = static_cast<float>(beta_);
      if (adds) problem_.epilogue.addend = c_->matrix();
      if (run_on_device({&problem_, 1}, a_.device_index)) return;
    }
    run_aten(out.tensor, a_.tensor, b_.tensor, false,
             adds ? OptionalTensor(c_->tensor) : std::nullopt, alpha_, beta_, {}, {});
  }

  Operand a_, b_;
  std::optional<Operand> c_;
  double alpha_ = 1, beta_ = 0;
  std::array<int64_t, 3> extents_;
  Problem problem_;
};

Tensor mm(const Tensor& a, const Tensor& b, std::optional<ScalarType> out_dtype,
          const Text& precision) {
  return MatrixProduct("mm", 2, a, b, precision).into_new(out_dtype);
}

Tensor bmm(const Tensor& a, const Tensor& b, std::optional<ScalarType> out_dtype,
           const Text& precision) {
  return MatrixProduct("bmm", 3, a, b, precision).into_new(out_dtype);
}

Tensor addmm(const Tensor& c, const Tensor& a, const Tensor& b, double beta, double alpha,
             std::optional<ScalarType> out_dtype, const Text& precision) {
  MatrixProduct product("addmm", 2, a, b, precision);
  product.add(c, beta, alpha);
  return product.into_new(out_dtype);
}

void addmm_into(const Tensor& out, const Tensor& c, const Tensor& a, const Tensor& b, double beta,
                double alpha, const Text& precision) {
  MatrixProduct product("addmm", 2, a, b, precision);
  product.add(c, beta, alpha);
  product.into(out);
}

}  // namespace

void register_matrix_ops(torch::stable::detail::StableLibrary& library) {
  library.impl("mm", TORCH_BOX(&mm));
  library.impl("bmm", TORCH_BOX(&bmm));
  library.impl("addmm", TORCH_BOX(&addmm));
  library.impl("_addmm_into", TORCH_BOX(&addmm_into));
}

}  // namespace fastgemm
