"""The products in plain PyTorch, for fp64 and for the shapes that the CUDA library hands over."""

from typing import Any

import torch
from torch import Tensor

from ..native import ops
from .activations import ACTIVATIONS
from .derivatives import as_rows
from .registry import Op, register


def _cublas_may_round(dtype: torch.dtype) -> bool:
    """The settings are global, so changing them for one call would reach other threads too."""
    if dtype == torch.float32:
        return torch.backends.cuda.matmul.fp32_precision not in ("none", "ieee")
    return dtype == torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation


def _cublas_sums_in_fp32(a: Tensor) -> bool:
    """A GPU for which the library has no code sends every product here."""
    if a.dtype == torch.bfloat16 and a.is_cuda:
        return torch.cuda.get_device_capability(a.device) >= (8, 0)
    return a.dtype != torch.float16 or not _cublas_may_round(a.dtype)


def _rounds_partial_sums(dtype: torch.dtype) -> bool:
    """Whether cuBLAS may keep the parts of a split K in the output's type, as it may by default."""
    if dtype == torch.float16:
        return torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction
    return torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction


def _cublas_can_add(addend: Tensor, a: Tensor) -> bool:
    return addend.dtype == a.dtype and (a.dim() == 2 or addend.dim() <= 1)


def _multiply(a: Tensor, b: Tensor, alpha: float, out: Tensor) -> Tensor:
    """Autocast leaves a call with `out` alone."""
    widen: dict[str, Any] = {} if out.dtype == a.dtype else {"out_dtype": out.dtype}
    if b.dim() == 3:
        torch.bmm(a, b, out=out, **widen)
    else:
        torch.mm(as_rows(a), b, out=as_rows(out), **widen)
    return out if alpha == 1 else out.mul_(alpha)


def _aten_product(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    transpose_b: bool,
    addend: Tensor | None,
    alpha: float,
    beta: float,
    activation: str | None,
    residual: Tensor | None,
) -> None:
    """If a and b have one type and nothing is fp64, cuBLAS reads them in place."""
    b = b.mT if transpose_b else b
    if alpha == 0:  # as in BLAS, neither is read
        a, b = a[..., :0], b[..., :0, :]
    double = any(t is not None and t.dtype == torch.float64 for t in (out, a, b, addend, residual))
    wide = torch.float64 if double else torch.float32
    with torch.no_grad():
        if double or a.dtype != b.dtype or not _cublas_sums_in_fp32(a):
            a, b = a.to(wide), b.to(wide)
        # A 16-bit `out` can take the sums only if nothing follows them and cuBLAS rounds just once.
        direct = out.dtype == a.dtype and (
            a.dtype == wide
            or (activation is None and residual is None and not _rounds_partial_sums(a.dtype))
        )
        if direct and addend is not None and _cublas_can_add(addend, a):
            torch.addmm(addend, as_rows(a), b, beta=beta, alpha=alpha, out=as_rows(out))
            result = out
        elif direct and addend is None and (alpha == 1 or a.dtype == wide):
            result = _multiply(a, b, alpha, out)
        else:
            result = _multiply(a, b, alpha, out.new_empty(out.shape, dtype=wide))
            if addend is not None:
                # The last pass also rounds, into `out`.
                target = out if activation is None and residual is None else result
                result = torch.add(result, addend, alpha=beta, out=target)
        if activation is not None:
            result = ACTIVATIONS[activation](result)
        if residual is not None:
            torch.add(result, residual, out=out)
        elif result is not out:
            out.copy_(result)


torch.library.impl("fastgemm::_aten_product", "default", _aten_product)
torch.library.impl("fastgemm::_cublas_may_round", "default", _cublas_may_round)
register(Op(ops._aten_product.default))
register(Op(ops._cublas_may_round.default))
