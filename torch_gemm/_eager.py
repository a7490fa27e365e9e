"""The cheapest route for a layer in plain eager mode: one native call forward, and one backward.

The ops' own autograd serves every transform, but costs more than a small layer's arithmetic.
"""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from . import functional
from ._autograd import Layer, Operand, PackedLayer
from ._formats import is_packed
from ._internals import BareFunction, direct, is_intercepted, is_legacy_batched
from ._native import ops

_forward = direct(ops._forward.default)
_backward = direct(ops._backward.default)


def run_layer(
    x: Tensor, weight: Tensor, out_features: int, bias: Tensor | None, precision: str
) -> Tensor:
    """x @ weight.T + bias. `out_features` is read only if the weight is packed."""
    if not is_intercepted():
        if not is_grad_enabled() or not (
            x.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
        ):
            return _forward(x, weight, bias, out_features, precision == "high")
        plain = type(x) is Tensor and x.is_cpu and (bias is None or bias.dim() == 1)
        # The node holds the weight in any case. It would keep a computed one alive for nothing.
        if plain and (x.requires_grad or weight.is_leaf):
            return _record(x, weight, bias, out_features, precision)
    if is_packed(weight):
        return functional.linear_packed(x, weight, out_features, bias, precision)
    return functional.linear(x, weight, bias, precision=precision)


class FastLinearFunction(BareFunction):
    @staticmethod
    def forward(  # type: ignore[override]
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, out_features: int, precision: str
    ) -> Tensor:
        result = _forward(x, weight, bias, out_features, precision == "high")
        needs_x, needs_weight, _, _, _ = ctx.needs_input_grad
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x if needs_weight else None, weight if needs_x else None)
        # Without a gradient for x, only the weight's type and layout are read, and it may change.
        ctx.unsaved_weight = weight if needs_weight and not needs_x else None
        ctx.in_features, ctx.precision = x.size(-1), precision
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        if grad is None:
            return (None,) * 5
        needs_x, _, needs_bias, _, _ = ctx.needs_input_grad
        x, weight = ctx.saved_tensors
        weight = weight if needs_x else ctx.unsaved_weight
        grad_x = grad_weight = grad_bias = None
        if (
            weight is not None
            and type(grad) is Tensor
            and not (is_grad_enabled() or is_intercepted() or is_legacy_batched(grad))
            and torch.float64 not in (grad.dtype, weight.dtype)
        ):
            grad_x, grad_weight, grad_bias = _backward(
                grad, x, weight, ctx.in_features, needs_x, needs_bias, ctx.precision == "high"
            )
        elif weight is not None:
            grad_x, grad_weight = _differentiable_gradients(ctx, grad, x, weight)
        if needs_bias and grad_bias is None:
            grad_bias = grad  # which the engine sums
        return grad_x, grad_weight, grad_bias, None, None


def _differentiable_gradients(
    ctx: Any, grad: Tensor, x: Tensor | None, weight: Tensor
) -> tuple[Tensor | None, Tensor | None]:
    """Of x and of the weight, through the public ops."""
    layer: Any = Layer(ctx.precision)
    if is_packed(weight):
        layer = PackedLayer(grad.shape[-1], ctx.precision)
    like_x = Operand(grad.dtype, torch.Size((*grad.shape[:-1], ctx.in_features)))
    return (
        layer.grad_a(grad, like_x, weight) if ctx.needs_input_grad[0] else None,
        None if x is None else layer.grad_b(grad, x, Operand.of(weight)),
    )


_record = FastLinearFunction.apply  # type: ignore[attr-defined]
