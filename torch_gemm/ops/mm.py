"""mm."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ..native import ops
from .autocast import autocast_dtype, narrowed
from .batching import batched_product
from .checks import matrix_result, promoted
from .derivatives import Like, Product, product_like, scaled
from .registry import Op, product_flops, register


def mm(
    a: Tensor, b: Tensor, *, out_dtype: torch.dtype | None = None, precision: str = "highest"
) -> Tensor:
    """a @ b for matrices, in their promoted type unless `out_dtype` says otherwise."""
    if dtype := autocast_dtype(a):
        a, b, out_dtype = narrowed(a, dtype), narrowed(b, dtype), out_dtype or dtype
    return ops.mm.default(a, b, out_dtype=out_dtype, precision=precision)


@dataclass
class MatrixProduct:
    dtype: torch.dtype
    precision: str
    beta: float = 1
    alpha: float = 1

    def __call__(self, a: Tensor, b: Tensor, c: Tensor | None) -> Tensor:
        options = {"out_dtype": self.dtype, "precision": self.precision}
        if c is not None:
            return ops.addmm.default(c, a, b, beta=self.beta, alpha=self.alpha, **options)
        op = ops.bmm.default if a.dim() == 3 else ops.mm.default
        return scaled(op(a, b, **options), self.alpha)

    def grad_a(self, grad: Tensor, a: Like, b: Tensor) -> Tensor:
        return scaled(product_like(a, grad, b.mT, self.precision), self.alpha)

    def grad_b(self, grad: Tensor, a: Tensor, b: Like) -> Tensor:
        return scaled(product_like(b, a.mT, grad, self.precision), self.alpha)


def recorded_product(
    op: str,
    a: Tensor,
    b: Tensor,
    *,
    out_dtype: torch.dtype | None = None,
    precision: str = "highest",
) -> Tensor:
    if a.dim() != (3 if op == "bmm" else 2):
        matrix_result(op, None, a, b)  # raises
    return Product.record(MatrixProduct(out_dtype or promoted(a, b), precision), a, b, None)


register(
    Op(
        ops.mm.default,
        fake=partial(matrix_result, "mm", None),
        recorded=partial(recorded_product, "mm"),
        vmap=partial(batched_product, ops.mm.default),
        flops=product_flops,
        on_gpu=True,
        replaces=torch.ops.aten.mm.default,
        fuses=True,
    )
)
