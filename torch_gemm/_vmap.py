"""vmap rules: a batch of products is one larger product.

torch.library.register_vmap takes no op with a keyword-only tensor, such as `residual`. These are
kernels instead: they see batched tensors, and the ops they call on those are batched in turn.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ._aten import as_rows
from ._autograd import finish, linear_shared
from ._fake import Checks, promoted
from ._internals import OpOverload, below_vmap, rebatch, unbatch
from ._native import ops


def _any_batched(*values: Any) -> bool:
    return any(unbatch(value)[1] for value in values)


def _over_leading(op: OpOverload, first: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Calls an op whose first operand takes any leading dimensions and is the only batched one."""
    first, batched = unbatch(first)
    with below_vmap():
        result = op(first, *args, **kwargs)
    return rebatch(result) if batched else result


def _product(op: OpOverload, a: Tensor, b: Tensor, **options: Any) -> Tensor:
    checks = Checks(op.overloadpacket.__name__, "a", a)
    checks.multiplies(a, b)
    (a, a_batched), (b, b_batched) = unbatch(a), unbatch(b)
    with below_vmap():
        if not a_batched and not b_batched:
            return op(a, b, **options)
        if op is ops.mm.default and not b_batched:
            result = op(a.flatten(0, 1), b, **options)
        else:
            a = a if a_batched else a.expand(b.shape[0], *a.shape)
            b = b if b_batched else b.expand(a.shape[0], *b.shape)
            result = ops.bmm.default(a.flatten(0, -3), b.flatten(0, -3), **options)
        result = result.view(*a.shape[:-1], b.shape[-1])
    return rebatch(result)


def _addmm(
    c: Tensor,
    a: Tensor,
    b: Tensor,
    *,
    beta: float = 1,
    alpha: float = 1,
    out_dtype: torch.dtype | None = None,
    precision: str = "highest",
) -> Tensor:
    dtype = out_dtype or promoted(a, b, c)
    wide = torch.promote_types(dtype, torch.float32)
    result = alpha * ops.mm.default(a, b, out_dtype=wide, precision=precision)
    Checks("addmm", "a", a).term("c", c, list(result.shape))
    return (result if beta == 0 else result + beta * c.to(wide)).to(dtype)


def _linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
    precision: str = "highest",
) -> Tensor:
    if not _any_batched(weight, bias, residual):
        epilogue = {"activation": activation, "residual": residual}
        return _over_leading(ops.linear.default, x, weight, bias, **epilogue, precision=precision)
    wide = torch.promote_types(x.dtype, torch.float32)
    rows = ops.mm.default(as_rows(x), weight.mT, out_dtype=wide, precision=precision)
    result = rows.reshape(*x.shape[:-1], weight.shape[0])
    return finish(finish(result, None, bias), activation, residual).to(x.dtype)


def _linear_packed(
    x: Tensor,
    packed: Tensor,
    out_features: int,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
    precision: str = "highest",
) -> Tensor:
    if _any_batched(packed):
        raise RuntimeError("fastgemm.linear: vmap cannot map over a packed weight")
    op = ops.linear_packed.default
    if not _any_batched(bias, residual):
        options = {"activation": activation, "residual": residual, "precision": precision}
        return _over_leading(op, x, packed, out_features, bias, **options)
    result = op(x.float(), packed, out_features, precision=precision)
    return finish(finish(result, None, bias), activation, residual).to(x.dtype)


def register(library: torch.library.Library) -> None:
    kernels: dict[str, Any] = {
        "mm": partial(_product, ops.mm.default),
        "bmm": partial(_product, ops.bmm.default),
        "addmm": _addmm,
        "linear": _linear,
        "linear_packed": _linear_packed,
        "linear_shared": linear_shared,
        "_packed_backward": partial(_over_leading, ops._packed_backward.default),
    }
    for name, kernel in kernels.items():
        library.impl(name, kernel, "FuncTorchBatched")
