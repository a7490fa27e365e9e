// The signatures of the product ops. torch_gemm/ops adds their fake kernels and autograd.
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

  // `linear` on a weight of [out_features, in_features] that is stored in the named format. With
  // `window`, on its rows from window[0] to window[1] and its columns from window[2] to window[3].
  // With `backward`, x is multiplied by the weight itself instead of its transpose.
  m.def(
      "linear_stored(Tensor x, Tensor stored, str format, int out_features, int in_features, "
      "Tensor? bias=None, *, str? activation=None, Tensor? residual=None, str precision='highest', "
      "bool backward=False, int[]? window=None) -> Tensor");
  // Several layers on one input, which is prepared once. An activation of '' is none.
  m.def(
      "linear_shared(Tensor x, Tensor[] stored, str[] formats, int[] out_features, "
      "Tensor?[] biases, str[] activations, str precision) -> Tensor[]");

  // addmm.out in the form that torch.compile can functionalize.
  m.def(
      "_addmm_into(Tensor(a!) out, Tensor c, Tensor a, Tensor b, float beta, float alpha, "
      "str precision) -> ()");
  // The cheapest call of a layer: no autograd, no strings. `how` is described in products.h.
  m.def("_forward(Tensor x, Tensor stored, Tensor? bias, int how) -> Tensor");
  m.def(
      "_aten_product(Tensor(a!) out, Tensor a, Tensor b, bool transpose_b, Tensor? addend, "
      "float alpha, float beta, str? activation, Tensor? residual) -> ()");
  m.def("_large_result(int size, ScalarType dtype) -> Tensor");
  // Whether PyTorch's present settings let cuBLAS take fp32 as TF32, or sum fp16 in fp16.
  m.def("_cublas_may_round(ScalarType dtype) -> bool");
}
