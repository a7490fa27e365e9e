"""linear."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..native import ops
from ..sharding import is_sharded, on_shards
from .autocast import autocast_dtype, narrowed
from .batching import any_batched, over_leading
from .checks import Checks, layer_result
from .derivatives import Like, Product, as_rows, finish, product_like
from .registry import Op, product_flops, register


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
    precision: str = "highest",
) -> Tensor:
    """activation(x @ weight.T + bias) + residual, in the type of x.

    `activation` is None, "relu", "relu6", "gelu", "gelu_tanh" or "silu". Under autocast the result
    has the type that F.linear(x, weight, bias) + residual has, so an fp32 residual stays fp32.
    """
    if is_sharded(weight):
        product = on_shards(partial(linear, precision=precision), x, weight, bias)
        return finish(product, activation, residual)
    if dtype := autocast_dtype(x):
        x, weight = x.to(dtype), narrowed(weight, dtype)
        result = ops.linear.default(x, weight, bias, activation=activation, precision=precision)
        return result if residual is None else result + residual
    return ops.linear.default(
        x, weight, bias, activation=activation, residual=residual, precision=precision
    )


@dataclass
class LinearProduct:
    precision: str
    beta = 1

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return ops.linear.default(x, weight, bias, precision=self.precision)

    def grad_a(self, grad: Tensor, x: Like, weight: Tensor) -> Tensor:
        rows = ops.mm.default(as_rows(grad), weight, out_dtype=x.dtype, precision=self.precision)
        return rows if len(x.shape) == 2 else rows.view(x.shape)

    def grad_b(self, grad: Tensor, x: Tensor, weight: Like) -> Tensor:
        return product_like(weight, as_rows(grad).mT, as_rows(x), self.precision)


def _fake(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    precision: str = "highest",
    **rest: Any,
) -> Tensor:
    checks = Checks("linear", "x", x, precision)
    checks.operand("weight", weight)
    checks.dim("weight", weight, 2)
    return layer_result(checks, x, list(weight.shape), bias, **rest)


def _recorded(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    precision: str = "highest",
    **rest: Any,
) -> Tensor:
    return finish(Product.record(LinearProduct(precision), x, weight, bias), **rest)


def _vmap(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    precision: str = "highest",
    **rest: Any,
) -> Tensor:
    if not any_batched(weight, bias, *rest.values()):
        return over_leading(ops.linear.default, x, weight, bias, precision=precision, **rest)
    wide = torch.promote_types(x.dtype, torch.float32)
    rows = ops.mm.default(as_rows(x), weight.mT, out_dtype=wide, precision=precision)
    result = rows.reshape(*x.shape[:-1], weight.shape[0])
    return finish(finish(result, residual=bias), **rest).to(x.dtype)


register(
    Op(
        ops.linear.default,
        fake=_fake,
        recorded=_recorded,
        vmap=_vmap,
        flops=product_flops,
        on_gpu=True,
        fuses=True,
    )
)
