"""addmm, and its form with `out`."""

from functools import partial
from typing import Any

import torch
from torch import Size, Tensor

from ..native import ops
from .autocast import autocast_dtype, narrowed
from .checks import Checks, matrix_result, promoted
from .derivatives import Product
from .mm import MatrixProduct
from .registry import Op, needs_derivative, product_flops, register


def addmm(
    c: Tensor,
    a: Tensor,
    b: Tensor,
    *,
    beta: float = 1,
    alpha: float = 1,
    out_dtype: torch.dtype | None = None,
    precision: str = "highest",
    out: Tensor | None = None,
) -> Tensor:
    """beta * c + alpha * (a @ b). With beta=0, c is not read.

    `out` may have any strides, and may be `c`. As in PyTorch, a call with `out` has no gradient and
    ignores autocast.
    """
    if out is not None:
        if out_dtype not in (None, out.dtype):
            raise RuntimeError(f"fastgemm.addmm: out_dtype is {out_dtype}, but out is {out.dtype}")
        return ops.addmm.out(c, a, b, beta=beta, alpha=alpha, precision=precision, out=out)
    if dtype := autocast_dtype(a):
        a, b, out_dtype = narrowed(a, dtype), narrowed(b, dtype), out_dtype or dtype
    return ops.addmm.default(
        c, a, b, beta=beta, alpha=alpha, out_dtype=out_dtype, precision=precision
    )


def _product(
    *operands: Tensor,
    out_dtype: torch.dtype | None = None,
    precision: str = "highest",
    **scales: float,
) -> MatrixProduct:
    return MatrixProduct(out_dtype or promoted(*operands), precision, **scales)


def _recorded(c: Tensor, a: Tensor, b: Tensor, **options: Any) -> Tensor:
    return Product.record(_product(c, a, b, **options), a, b, c)


def _vmap(c: Tensor, a: Tensor, b: Tensor, **options: Any) -> Tensor:
    product = _product(c, a, b, **options)
    wide = torch.promote_types(product.dtype, torch.float32)
    result = product.alpha * ops.mm.default(a, b, out_dtype=wide, precision=product.precision)
    Checks("addmm", "a", a).term("c", c, list(result.shape))
    return (result if product.beta == 0 else result + product.beta * c.to(wide)).to(product.dtype)


def _with_out(
    c: Tensor,
    a: Tensor,
    b: Tensor,
    *,
    beta: float = 1,
    alpha: float = 1,
    precision: str = "highest",
    out: Tensor,
) -> Tensor:
    if needs_derivative(c, a, b, out):
        raise RuntimeError(
            "fastgemm.addmm: out= does not support automatic differentiation, "
            "but one of the arguments requires a gradient or has a tangent"
        )
    if out.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError("fastgemm.addmm: out is an inference tensor, outside inference_mode")
    ops._addmm_into.default(out, c, a, b, beta, alpha, precision)
    torch.autograd.graph.increment_version(out)
    return out


def _fake_into(
    out: Tensor, c: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float, precision: str
) -> None:
    shape = list(matrix_result("addmm", c, a, b, precision=precision).shape)
    checks = Checks("addmm", "a", a, precision)
    checks.operand("out", out)
    checks.require(
        list(out.shape) == shape,
        lambda: f"out has shape {list(out.shape)}, but the result has shape {shape}",
    )


def _flops(c: Size, a: Size, *_: Any, out_shape: Size, **__: Any) -> int:
    return product_flops(a, out_shape=out_shape)


def _flops_into(out: Size, c: Size, a: Size, *_: Any, **__: Any) -> int:
    return product_flops(a, out_shape=out)


register(
    Op(
        ops.addmm.default,
        fake=partial(matrix_result, "addmm"),
        recorded=_recorded,
        vmap=_vmap,
        flops=_flops,
        on_gpu=True,
        replaces=torch.ops.aten.addmm.default,
        fuses=True,
    )
)
register(Op(ops.addmm.out, composite=_with_out))
register(Op(ops._addmm_into.default, fake=_fake_into, flops=_flops_into, on_gpu=True))
