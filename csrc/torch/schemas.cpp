// The signatures of the product ops. torch_gemm/_ops.py adds their fake kernels and autograd.
#include <torch/csrc/stable/library.h>

STABLE_TORCH_LIBRARY(fastgemm, m) {
  m.def("mm(Tensor a, Tensor b, *, ScalarType? out_dtype=None, str precision='highest') -> Tensor");
  m.def(
      "bmm(Tensor a, Tensor b, *, ScalarType? out_dtype=None, str precision='highest') -> Tensor");
  m.def(
      "addmm(Tensor c, Tensor a, Tensor b, *, float beta=1., float alpha=1., "
      "ScalarType? out_dtype=None, str precision='highest') -> Tensor");
  m.def(
      "addmm.out(Tensor c, Tensor a, Tensor b, *, float beta=1., float alpha=1., "
      "str precision='highest', Tensor(a!) out) -> Tensor(a!)");
  m.def(
      "linear(Tensor x, Tensor weight, Tensor? bias=None, *, str? activation=None, "
      "Tensor? residual=None, str precision='highest') -> Tensor");

  // `linear` on a packed weight: fp16 panels, or int16, which is always multiplied at 'high'.
  m.def(
      "linear_packed(Tensor x, Tensor packed, int out_features, Tensor? bias=None, *, "
      "str? activation=None, Tensor? residual=None, str precision='highest') -> Tensor");
  // Several layers on one input, which is prepared once. Weights may be packed. An activation of
  // '' is none.
  m.def(
      "linear_shared(Tensor x, Tensor[] weights, Tensor?[] biases, int[] out_features, "
      "str[] activations, str precision) -> Tensor[]");

  // addmm.out in the form that torch.compile can functionalize.
  m.def(
      "_addmm_into(Tensor(a!) out, Tensor c, Tensor a, Tensor b, float beta, float alpha, "
      "str precision) -> ()");
  // The cheapest call of a layer: no autograd, no strings. The weight may be packed.
  m.def("_forward(Tensor x, Tensor weight, Tensor? bias, int out_features, bool high) -> Tensor");
  m.def(
      "_aten_product(Tensor(a!) out, Tensor a, Tensor b, bool transpose_b, Tensor? addend, "
      "float alpha, float beta, str? activation, Tensor? residual) -> ()");
  // Whether _aten_product, under PyTorch's present settings, keeps the contracts on a GPU.
  m.def("_cublas_keeps_contracts(ScalarType dtype, bool high) -> bool");
}
