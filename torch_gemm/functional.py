"""The products as functions. They add autocast to the ops in torch.ops.fastgemm."""

from functools import partial

import torch
from torch import Tensor

from . import _ops  # noqa: F401  (completes the ops)
from ._autograd import finish
from ._internals import any_autocast_enabled
from ._native import ops
from ._sharding import is_sharded, on_shards


def _autocast_dtype(first: Tensor) -> torch.dtype | None:
    """The type that autocast gives a product of `first`, or None where autocast leaves it alone."""
    if not any_autocast_enabled() or first.dtype == torch.float64 or not first.is_floating_point():
        return None
    device = first.device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return None
    return torch.get_autocast_dtype(device)


def _narrowed(operand: Tensor, dtype: torch.dtype) -> Tensor:
    """Autocast's cast of an operand. One that has 16 bits already is read as it is."""
    return operand.to(dtype) if operand.dtype == torch.float32 else operand


def mm(
    a: Tensor, b: Tensor, *, out_dtype: torch.dtype | None = None, precision: str = "highest"
) -> Tensor:
    """a @ b for matrices, in their promoted type unless `out_dtype` says otherwise."""
    if dtype := _autocast_dtype(a):
        a, b, out_dtype = _narrowed(a, dtype), _narrowed(b, dtype), out_dtype or dtype
    return ops.mm.default(a, b, out_dtype=out_dtype, precision=precision)


def bmm(
    a: Tensor, b: Tensor, *, out_dtype: torch.dtype | None = None, precision: str = "highest"
) -> Tensor:
    """a @ b for batches of matrices, in their promoted type unless `out_dtype` says otherwise."""
    if dtype := _autocast_dtype(a):
        a, b, out_dtype = _narrowed(a, dtype), _narrowed(b, dtype), out_dtype or dtype
    return ops.bmm.default(a, b, out_dtype=out_dtype, precision=precision)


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
    if dtype := _autocast_dtype(a):
        a, b, out_dtype = _narrowed(a, dtype), _narrowed(b, dtype), out_dtype or dtype
    return ops.addmm.default(
        c, a, b, beta=beta, alpha=alpha, out_dtype=out_dtype, precision=precision
    )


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
    if dtype := _autocast_dtype(x):
        x, weight = x.to(dtype), _narrowed(weight, dtype)
        result = ops.linear.default(x, weight, bias, activation=activation, precision=precision)
        return result if residual is None else result + residual
    return ops.linear.default(
        x, weight, bias, activation=activation, residual=residual, precision=precision
    )


def linear_packed(
    x: Tensor, packed: Tensor, out_features: int, bias: Tensor | None, precision: str
) -> Tensor:
    """`linear` on a packed weight, without an epilogue."""
    if dtype := _autocast_dtype(x):
        x = x.to(dtype)
    return ops.linear_packed.default(x, packed, out_features, bias, precision=precision)
