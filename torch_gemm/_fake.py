"""Fake kernels: the checks and the result's metadata, as the native ops give them."""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.library import register_fake

from ._aten import ACTIVATIONS
from ._formats import is_packed
from ._internals import check

FLOATING = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


class Checks:
    """The argument checks of one call. Every tensor must be on the device of the first."""

    def __init__(self, op: str, name: str, first: Tensor, precision: str = "highest") -> None:
        self.op, self.first_name, self.device = op, name, first.device
        self.require(
            precision in ("highest", "high"),
            lambda: f"precision must be 'highest' or 'high', not '{precision}'",
        )
        self.operand(name, first)

    def require(self, condition: Any, message: Callable[[], str]) -> None:
        check(condition, lambda: f"fastgemm.{self.op}: {message()}")

    def activation(self, name: str | None) -> None:
        self.require(
            name is None or name in ACTIVATIONS,
            lambda: (
                "activation must be None, 'relu', 'relu6', 'gelu', 'gelu_tanh' or 'silu', "
                f"not '{name}'"
            ),
        )

    def floating(self, name: str, dtype: torch.dtype) -> None:
        self.require(
            dtype in FLOATING,
            lambda: f"{name} must have dtype float32, float16, bfloat16 or float64, not {dtype}",
        )

    def same_device(self, name: str, tensor: Tensor) -> None:
        self.require(
            tensor.device == self.device,
            lambda: f"{name} and {self.first_name} must be on the same device",
        )

    def operand(self, name: str, tensor: Tensor) -> None:
        self.floating(name, tensor.dtype)
        self.same_device(name, tensor)

    def dim(self, name: str, tensor: Tensor, dim: int) -> None:
        self.require(
            tensor.dim() == dim,
            lambda: f"{name} must be {dim}-D, but has shape {list(tensor.shape)}",
        )

    def multiplies(self, a: Tensor, b: Tensor) -> None:
        def message() -> str:
            return f"shapes {list(a.shape)} and {list(b.shape)} cannot be multiplied"

        dim = 3 if self.op == "bmm" else 2
        self.dim("a", a, dim)
        self.operand("b", b)
        self.dim("b", b, dim)
        self.require(a.shape[-1] == b.shape[-2], message)
        self.require(dim == 2 or a.shape[0] == b.shape[0], message)

    def term(self, name: str, tensor: Tensor, shape: list[int]) -> None:
        def message() -> str:
            own = list(tensor.shape)
            return f"{name} of shape {own} does not broadcast to the result's shape {shape}"

        self.operand(name, tensor)
        self.require(tensor.dim() <= len(shape), message)
        for size, target in zip(reversed(tensor.shape), reversed(shape), strict=False):
            self.require((size == target) | (size == 1), message)


def _product(
    op: str, c: Tensor | None, a: Tensor, b: Tensor, out_dtype: torch.dtype | None, precision: str
) -> Tensor:
    checks = Checks(op, "a", a, precision)
    checks.multiplies(a, b)
    shape = [*a.shape[:-1], b.shape[-1]]
    if c is not None:
        checks.term("c", c, shape)
    dtype = out_dtype or promoted(a, b, c)
    checks.floating("out_dtype", dtype)
    return a.new_empty(shape, dtype=dtype)


def promoted(*tensors: Tensor | None) -> torch.dtype:
    return reduce(torch.promote_types, [t.dtype for t in tensors if t is not None])


def _layer(
    x: Tensor,
    weight: Tensor,
    packed_features: int | None,
    bias: Tensor | None,
    activation: str | None,
    residual: Tensor | None,
    precision: str,
) -> Tensor:
    checks = Checks("linear", "x", x, precision)
    checks.require(x.dim() > 0, lambda: "x must have at least one dimension")
    checks.activation(activation)
    if packed_features is None:
        checks.operand("weight", weight)
        checks.dim("weight", weight, 2)
    else:
        checks.same_device("weight", weight)
        checks.require(
            is_packed(weight)
            and (weight.dtype != torch.int16 or weight.dim() == 1)
            and weight.is_contiguous(),
            lambda: "a packed weight must be a contiguous 1-D int16 or 3-D float16 tensor",
        )
        checks.require(
            promoted(x, bias, residual) != torch.float64,
            lambda: "a packed weight cannot be used with float64 operands",
        )
    features = weight.shape[0] if packed_features is None else packed_features
    checks.require(  # an int16 weight has its shape in its data, which is not there to be read
        weight.dtype == torch.int16 or weight.shape[1] == x.shape[-1],
        lambda: (
            f"x of shape {list(x.shape)} does not fit a weight of shape "
            f"{[features, weight.shape[1]]}"
        ),
    )
    shape = [*x.shape[:-1], features]
    for name, term in (("bias", bias), ("residual", residual)):
        if term is not None:
            checks.term(name, term, shape)
    return x.new_empty(shape)


def shared_layers(x: Tensor, precision: str, *lists: Sequence[Any]) -> Iterator[tuple[Any, ...]]:
    """The lists that linear_shared takes, layer by layer."""
    Checks("linear_shared", "x", x, precision).require(
        len({len(values) for values in lists}) == 1,
        lambda: "weights, biases, out_features and activations must have the same length",
    )
    return zip(*lists, strict=True)


def _if_packed(weight: Tensor, out_features: int) -> int | None:
    return out_features if is_packed(weight) else None


@register_fake("fastgemm::mm")
def _mm(
    a: Tensor, b: Tensor, *, out_dtype: torch.dtype | None = None, precision: str = "highest"
) -> Tensor:
    return _product("mm", None, a, b, out_dtype, precision)


@register_fake("fastgemm::bmm")
def _bmm(
    a: Tensor, b: Tensor, *, out_dtype: torch.dtype | None = None, precision: str = "highest"
) -> Tensor:
    return _product("bmm", None, a, b, out_dtype, precision)


@register_fake("fastgemm::addmm")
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
    return _product("addmm", c, a, b, out_dtype, precision)


@register_fake("fastgemm::_addmm_into")
def _addmm_into(
    out: Tensor, c: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float, precision: str
) -> None:
    shape = list(_product("addmm", c, a, b, None, precision).shape)
    checks = Checks("addmm", "a", a, precision)
    checks.operand("out", out)
    checks.require(
        list(out.shape) == shape,
        lambda: f"out has shape {list(out.shape)}, but the result has shape {shape}",
    )


@register_fake("fastgemm::linear")
def _linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
    precision: str = "highest",
) -> Tensor:
    return _layer(x, weight, None, bias, activation, residual, precision)


@register_fake("fastgemm::linear_packed")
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
    return _layer(x, packed, out_features, bias, activation, residual, precision)


@register_fake("fastgemm::_packed_backward")
def _packed_backward(grad: Tensor, packed: Tensor, in_features: int, precision: str) -> Tensor:
    return grad.new_empty((*grad.shape[:-1], in_features))


@register_fake("fastgemm::_forward")
def _forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, out_features: int, high: bool
) -> Tensor:
    return _layer(x, weight, _if_packed(weight, out_features), bias, None, None, "highest")


@register_fake("fastgemm::linear_shared")
def _linear_shared(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    out_features: Sequence[int],
    activations: Sequence[str],
    precision: str,
) -> list[Tensor]:
    layers = shared_layers(x, precision, weights, biases, out_features, activations)
    return [
        _layer(x, weight, _if_packed(weight, features), bias, activation or None, None, precision)
        for weight, bias, features, activation in layers
    ]


@register_fake("fastgemm::_attention")
def _attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float
) -> Tensor:
    batch, heads, positions, _ = query.shape
    return query.new_empty((batch, positions, heads, value.shape[-1]))


@register_fake("fastgemm::_unpack_int16")
def _unpack_int16(packed: Tensor, rows: Tensor, in_features: int) -> Tensor:
    return packed.new_empty((rows.shape[0], in_features), dtype=torch.float32)


@register_fake("fastgemm::_unpack_panels")
def _unpack_panels(packed: Tensor, rows: Tensor, out_features: int) -> Tensor:
    return packed.new_empty((rows.shape[0], packed.shape[1]))
