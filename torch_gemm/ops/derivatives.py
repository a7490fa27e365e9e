"""Derivatives of the ops, backward and forward, to any order.

Every op is `product(a, b) + beta * c` for some bilinear product, so one Function serves them all.
The derivatives call the ops again, at the same precision.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from ..native import ops
from ..torch_private import KernelFunction, forward_grad
from .activations import ACTIVATIONS
from .checks import Checks


def as_rows(tensor: Tensor) -> Tensor:
    """All dimensions but the last as one. A view, if the tensor is contiguous."""
    if tensor.dim() == 2:
        return tensor
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


class Like(NamedTuple):
    """What a gradient must match, which is known even when the operand is not saved."""

    dtype: torch.dtype
    shape: torch.Size
    column_major: bool = False

    @classmethod
    def of(cls, tensor: Tensor) -> "Like":
        column_major = tensor.dim() >= 2 and tensor.stride(-1) != 1 and tensor.stride(-2) == 1
        return cls(tensor.dtype, tensor.shape, bool(column_major))


def product_like(operand: Like, left: Tensor, right: Tensor, precision: str) -> Tensor:
    """left @ right in the operand's type and layout, so that .grad needs no second copy."""
    op = ops.bmm.default if left.dim() == 3 else ops.mm.default
    if operand.column_major:
        return op(right.mT, left.mT, out_dtype=operand.dtype, precision=precision).mT
    return op(left, right, out_dtype=operand.dtype, precision=precision)


def scaled(tensor: Tensor, factor: float) -> Tensor:
    return tensor if factor == 1 else tensor * factor


class Product(KernelFunction):
    """Records product(a, b, c), where `product` also has `beta`, `grad_a` and `grad_b`."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, ctx.product, a, b, _ = inputs
        ctx.a, ctx.b, ctx.result = Like.of(a), Like.of(b), Like(output.dtype, output.shape)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(a if b.requires_grad else None, b if a.requires_grad else None)
        ctx.save_for_forward(a, b)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        if grad is None:
            return (None,) * 5
        (a, b), product = ctx.saved_tensors, ctx.product
        *_, needs_a, needs_b, needs_c = ctx.needs_input_grad
        return (
            None,
            None,
            product.grad_a(grad, ctx.a, b) if needs_a else None,
            product.grad_b(grad, a, ctx.b) if needs_b else None,
            # The engine sums this over the dimensions that were broadcast, and casts it.
            scaled(grad, product.beta) if needs_c else None,
        )

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor:
        *_, tangent_a, tangent_b, tangent_c = tangents
        # An outer jvp differentiates these products in turn; this level must not.
        with forward_grad(True):
            a, b = (unpack_dual(saved, level=0).primal for saved in ctx.saved_tensors)
            tangent = a.new_zeros(ctx.result.shape, dtype=ctx.result.dtype)
            if tangent_a is not None:
                tangent = tangent + ctx.product(tangent_a, b, None)
            if tangent_b is not None:
                tangent = tangent + ctx.product(a, tangent_b, None)
            if tangent_c is not None and ctx.product.beta != 0:
                tangent = tangent + scaled(tangent_c, ctx.product.beta)
            return tangent.to(ctx.result.dtype)


def finish(result: Tensor, activation: str | None = None, residual: Tensor | None = None) -> Tensor:
    """Activation and residual as ops of their own, which keep what their derivatives need."""
    if activation is None and residual is None:
        return result
    checks = Checks("linear", "x", result)
    if activation is not None:
        checks.activation(activation)
        result = ACTIVATIONS[activation](result)
    if residual is not None:
        checks.term("residual", residual, list(result.shape))
        result = (result + residual).to(result.dtype)
    return result
