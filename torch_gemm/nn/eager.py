"""The cheapest route for a layer in plain eager mode: one native call forward, and one backward.

The ops' own autograd serves every transform, but costs more than a small layer's arithmetic.
"""

from typing import Any

import torch
from torch import Tensor, float64, is_grad_enabled
from torch.nn import Parameter

from ..formats import ORIGINAL
from ..native import PRECISIONS
from ..ops.derivatives import Like
from ..ops.layer_call import backward, forward, how
from ..ops.linear import LinearProduct
from ..torch_private import BareFunction, is_legacy_batched, is_traced
from ..weight.frozen import FrozenWeight
from ..weight.geometry import Geometry

_DENSE = {precision: how(precision) for precision in PRECISIONS}


def native_weight(
    weight: Tensor, precision: str, transposed: bool, input_dtype: torch.dtype
) -> tuple[Tensor | None, int]:
    """The native calls' `stored` and `how`, or None for a weight that has to go through the ops."""
    if type(weight) is FrozenWeight:
        store = weight._fastgemm_store
        suits = weight._fastgemm_flipped is transposed and input_dtype is not float64
        if suits and (ready := store.ready):
            return ready[0], ready[1][precision]
        format, stored = store.current()
        if format is not ORIGINAL:
            return (stored if suits else None), store.call(format, stored)[1][precision]
        weight = store.read(Geometry.of(weight))
    elif type(weight) is not Parameter and type(weight) is not Tensor:
        return None, 0
    return (weight.mT if transposed else weight), _DENSE[precision]


def native_stack(weight: Tensor, precision: str, transposed: bool) -> tuple[Tensor, int]:
    """The same for a stack of matrices. Raises RuntimeError where that returns None."""
    stored, how = native_weight(weight, precision, transposed, torch.float32)
    if stored is None:
        raise RuntimeError("the kernels cannot read this weight")
    is_flat = stored.dim() == 2  # row-major 16-bit
    return stored.unflatten(0, (len(weight), -1)) if is_flat else stored, how


class FastLinearFunction(BareFunction):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, call: Any) -> Tensor:  # type: ignore[override]
        stored, how, ctx.precision, ctx.transposed = call
        result = forward(x, stored, bias, how)
        needs_x, needs_weight, _, _ = ctx.needs_input_grad
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x if needs_weight else None, weight if needs_x else None)
        # That of the weight's gradient, as [out_features, in_features].
        ctx.dtype = weight.dtype
        ctx.column_major = needs_weight and weight.stride(int(ctx.transposed)) == 1 != x.size(-1)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        if grad is None:
            return (None,) * 4
        needs_bias = ctx.needs_input_grad[2]
        x, weight = ctx.saved_tensors
        is_plain = (
            not (is_grad_enabled() or is_traced() or is_legacy_batched(grad))
            and type(grad) is Tensor
            and float64 not in (grad.dtype, ctx.dtype)
        )
        stored, how = None, _DENSE[ctx.precision]
        if is_plain and weight is not None:
            stored, how = native_weight(weight, ctx.precision, ctx.transposed, grad.dtype)
        if is_plain and (weight is None) == (stored is None):
            grad_x, grad_weight, grad_bias = backward(
                grad, stored, how, x, ctx.dtype, ctx.column_major, needs_bias
            )
        else:
            (grad_x, grad_weight), grad_bias = _differentiable_gradients(ctx, grad, x, weight), None
        if ctx.transposed and grad_weight is not None:
            grad_weight = grad_weight.t()
        if needs_bias and grad_bias is None:
            grad_bias = grad  # which the engine sums
        return grad_x, grad_weight, grad_bias, None


def _differentiable_gradients(
    ctx: Any, grad: Tensor, x: Tensor | None, weight: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    """Of x and of the weight, through the public ops."""
    product, grad_x, grad_weight = LinearProduct(ctx.precision), None, None
    if weight is not None:
        weight = weight.t() if ctx.transposed else weight
        like_x = Like(grad.dtype, torch.Size((*grad.shape[:-1], weight.shape[1])))
        grad_x = product.grad_a(grad, like_x, weight)
    if x is not None:
        grad_weight = product.grad_b(grad, x, Like(ctx.dtype, torch.Size(), ctx.column_major))
    return grad_x, grad_weight


record = FastLinearFunction.apply  # type: ignore[attr-defined]
