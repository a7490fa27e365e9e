"""Derivatives of the ops, backward and forward, to any order.

Every op is `product(a, b) + beta * c` for some bilinear product, so one Function serves them all.
The derivatives call the ops again, at the same precision.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from ._aten import ACTIVATIONS, as_rows
from ._fake import Checks, promoted, shared_layers
from ._formats import is_packed
from ._internals import KernelFunction, forward_grad
from ._native import ops


class Operand(NamedTuple):
    """What a gradient must match, which is known even when the operand is not saved."""

    dtype: torch.dtype
    shape: torch.Size
    column_major: bool = False

    @classmethod
    def of(cls, tensor: Tensor) -> "Operand":
        column_major = tensor.dim() >= 2 and tensor.stride(-1) != 1 and tensor.stride(-2) == 1
        return cls(tensor.dtype, tensor.shape, bool(column_major))


def _product_for(operand: Operand, left: Tensor, right: Tensor, precision: str) -> Tensor:
    """left @ right in the operand's type and layout, so that .grad needs no second copy."""
    op = ops.bmm.default if left.dim() == 3 else ops.mm.default
    if operand.column_major:
        return op(right.mT, left.mT, out_dtype=operand.dtype, precision=precision).mT
    return op(left, right, out_dtype=operand.dtype, precision=precision)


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
        return _scaled(ops.mm.default(a, b, **options), self.alpha)

    def grad_a(self, grad: Tensor, a: Operand, b: Tensor) -> Tensor:
        return _scaled(_product_for(a, grad, b.mT, self.precision), self.alpha)

    def grad_b(self, grad: Tensor, a: Tensor, b: Operand) -> Tensor:
        return _scaled(_product_for(b, a.mT, grad, self.precision), self.alpha)


class BatchProduct(MatrixProduct):
    def __call__(self, a: Tensor, b: Tensor, c: Tensor | None) -> Tensor:
        return ops.bmm.default(a, b, out_dtype=self.dtype, precision=self.precision)


@dataclass
class Layer:
    precision: str
    beta = 1

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return ops.linear.default(x, weight, bias, precision=self.precision)

    def grad_a(self, grad: Tensor, x: Operand, weight: Tensor) -> Tensor:
        rows = ops.mm.default(as_rows(grad), weight, out_dtype=x.dtype, precision=self.precision)
        return rows if len(x.shape) == 2 else rows.view(x.shape)

    def grad_b(self, grad: Tensor, x: Tensor, weight: Operand) -> Tensor:
        return _product_for(weight, as_rows(grad).mT, as_rows(x), self.precision)


@dataclass
class PackedLayer:
    out_features: int
    precision: str
    beta = 1

    def __call__(self, x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
        op = ops.linear_packed.default
        return op(x, packed, self.out_features, bias, precision=self.precision)

    def grad_a(self, grad: Tensor, x: Operand, packed: Tensor) -> Tensor:
        return PackedLayerBackward(x.shape[-1], self.precision)(grad, packed, None)


@dataclass
class PackedLayerBackward:
    in_features: int
    precision: str

    def __call__(self, grad: Tensor, packed: Tensor, _: None) -> Tensor:
        return ops._packed_backward.default(grad, packed, self.in_features, self.precision)

    def grad_a(self, grad: Tensor, first_grad: Operand, packed: Tensor) -> Tensor:
        return PackedLayer(first_grad.shape[-1], self.precision)(grad, packed, None)


def _scaled(tensor: Tensor, factor: float) -> Tensor:
    return tensor if factor == 1 else tensor * factor


class Product(KernelFunction):
    """Records product(a, b, c), where `product` is one of the classes above."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, ctx.product, a, b, _ = inputs
        ctx.a, ctx.b, ctx.result = Operand.of(a), Operand.of(b), Operand(output.dtype, output.shape)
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
            _scaled(grad, product.beta) if needs_c else None,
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
                tangent = tangent + _scaled(tangent_c, ctx.product.beta)
            return tangent.to(ctx.result.dtype)


def finish(result: Tensor, activation: str | None, residual: Tensor | None) -> Tensor:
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


def mm(
    a: Tensor, b: Tensor, *, out_dtype: torch.dtype | None = None, precision: str = "highest"
) -> Tensor:
    return Product.record(MatrixProduct(out_dtype or promoted(a, b), precision), a, b, None)


def bmm(
    a: Tensor, b: Tensor, *, out_dtype: torch.dtype | None = None, precision: str = "highest"
) -> Tensor:
    return Product.record(BatchProduct(out_dtype or promoted(a, b), precision), a, b, None)


def addmm(
    c: Tensor,
    a: Tensor,
    b: Tensor,
    *,
    beta: float = 1,
    alpha: float = 1,
    out_dtype: torch.dtype | None = None,
    precision: str = "highest",
) -> Tensor:
    product = MatrixProduct(out_dtype or promoted(a, b, c), precision, beta, alpha)
    return Product.record(product, a, b, c)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
    precision: str = "highest",
) -> Tensor:
    return finish(Product.record(Layer(precision), x, weight, bias), activation, residual)


def linear_packed(
    x: Tensor,
    packed: Tensor,
    out_features: int,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
    precision: str = "highest",
) -> Tensor:
    product = Product.record(PackedLayer(out_features, precision), x, packed, bias)
    return finish(product, activation, residual)


def packed_backward(grad: Tensor, packed: Tensor, in_features: int, precision: str) -> Tensor:
    return Product.record(PackedLayerBackward(in_features, precision), grad, packed, None)


def linear_shared(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    out_features: Sequence[int],
    activations: Sequence[str],
    precision: str,
) -> list[Tensor]:
    layers = shared_layers(x, precision, weights, biases, out_features, activations)
    return [
        ops.linear_packed(x, weight, features, bias, activation=name or None, precision=precision)
        if is_packed(weight)
        else ops.linear(x, weight, bias, activation=name or None, precision=precision)
        for weight, bias, features, name in layers
    ]
