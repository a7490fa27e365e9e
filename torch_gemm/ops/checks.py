"""The native ops' argument checks again, for the fake kernels."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from ..torch_private import check
from .activations import ACTIVATIONS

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


def matrix_result(
    op: str,
    c: Tensor | None,
    a: Tensor,
    b: Tensor,
    *,
    out_dtype: torch.dtype | None = None,
    precision: str = "highest",
    **scales: float,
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


def layer_result(
    checks: Checks,
    x: Tensor,
    weight_shape: list[int],
    bias: Tensor | None,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    checks.require(x.dim() > 0, lambda: "x must have at least one dimension")
    checks.activation(activation)
    checks.require(
        weight_shape[1] == x.shape[-1],
        lambda: f"x of shape {list(x.shape)} does not fit a weight of shape {weight_shape}",
    )
    shape = [*x.shape[:-1], weight_shape[0]]
    for name, term in (("bias", bias), ("residual", residual)):
        if term is not None:
            checks.term(name, term, shape)
    return x.new_empty(shape)
