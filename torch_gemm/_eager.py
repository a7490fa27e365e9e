"""The cheapest route for a layer in plain eager mode: one native call forward, and one backward.

The ops' own autograd serves every transform, but costs more than a small layer's arithmetic.
"""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from . import functional
from ._autograd import Layer, Operand, PackedLayer
from ._formats import is_packed
from ._internals import (
    SingleLevelFunction,
    direct,
    is_intercepted,
    is_legacy_batched,
)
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
        if type(x) is Tensor and x.is_cpu and (bias is None or bias.dim() == 1):
            return _record(x, weight, bias, out_features, precision)
    if is_packed(weight):
        return functional.linear_packed(x, weight, out_features, bias, precision)
    return functional.linear(x, weight, bias, precision=precision)


class FastLinearFunction(SingleLevelFunction):
    @staticmethod
    def forward(  # type: ignore[override]
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, out_features: int, precision: str
    ) -> Tensor:
        result = _forward(x, weight, bias, out_features, precision == "high")
        needs_x, needs_weight, needs_bias, _, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if needs_weight else None, weight if needs_x else None)
        in_features = x.size(-1) if needs_x else -1
        # Without a gradient for x, only the weight's type and layout are read, and it may change.
        ctx.details = None if needs_x else weight, in_features, needs_bias, precision
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, saved_weight = ctx.saved_tensors
        weight, in_features, needs_bias, precision = ctx.details
        weight = saved_weight if weight is None else weight
        if (
            type(grad) is Tensor
            and not (is_grad_enabled() or is_intercepted() or is_legacy_batched(grad))
            and torch.float64 not in (grad.dtype, weight.dtype)
        ):
            high = precision == "high"
            return *_backward(grad, x, weight, in_features, needs_bias, high), None, None
        grad_x = grad_weight = None
        if saved_weight is not None:
            plain, packed = Layer(precision), PackedLayer(grad.shape[-1], precision)
            like_x = Operand(grad.dtype, torch.Size((*grad.shape[:-1], in_features)))
            grad_x = (packed if is_packed(weight) else plain).grad_a(grad, like_x, weight)
        if x is not None:
            grad_weight = Layer(precision).grad_b(grad, x, Operand.of(weight))
        return grad_x, grad_weight, grad if needs_bias else None, None, None


_record = FastLinearFunction.apply  # type: ignore[attr-defined]
