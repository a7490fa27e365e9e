"""linear_shared: several layers on one input, which is prepared once."""

from collections.abc import Sequence
from typing import Any

from torch import Size, Tensor

from ..native import ops
from .checks import Checks
from .linear_stored import StoredProduct
from .registry import Op, product_flops, register


def _one_by_one(
    x: Tensor,
    stored: Sequence[Tensor],
    formats: Sequence[str],
    out_features: Sequence[int],
    biases: Sequence[Tensor | None],
    activations: Sequence[str],
    precision: str,
) -> list[Tensor]:
    lists = stored, formats, out_features, biases, activations
    Checks("linear_shared", "x", x).require(
        len(set(map(len, lists))) == 1, lambda: "the lists must have the same length"
    )
    return [
        # A dense weight has its own shape, and only then may that of x be symbolic.
        StoredProduct(name, features, 0 if name == "dense" else int(x.shape[-1]), precision)(
            x, weight, bias, activation=activation or None
        )
        for weight, name, features, bias, activation in zip(*lists, strict=True)
    ]


def _flops(x: Size, *_: Any, out_shape: list[Size], **__: Any) -> int:
    return sum(product_flops(x, out_shape=shape) for shape in out_shape)


register(
    Op(
        ops.linear_shared.default,
        fake=_one_by_one,
        recorded=_one_by_one,
        vmap=_one_by_one,
        flops=_flops,
        on_gpu=True,
    )
)
