"""linear_stored: `linear` on a weight as it is stored, on a window of it, or on its transpose."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..native import FORMAT_NAMES, ops
from .batching import any_batched, over_leading
from .checks import Checks, layer_result, promoted
from .derivatives import Like, Product, finish
from .registry import Op, product_flops, register


@dataclass
class StoredProduct:
    """The op's arguments but for its tensors and its epilogue."""

    format: str
    out_features: int
    in_features: int
    precision: str = "highest"
    backward: bool = False
    window: Sequence[int] | None = None
    beta = 1

    @property
    def dense_precision(self) -> str:
        return "high" if self.precision == "int8" else self.precision

    def __call__(self, x: Tensor, stored: Tensor, bias: Tensor | None, **epilogue: Any) -> Tensor:
        options = {"precision": self.precision, "backward": self.backward, "window": self.window}
        weight = stored, self.format, self.out_features, self.in_features
        return ops.linear_stored.default(x, *weight, bias, **options, **epilogue)

    def grad_a(self, grad: Tensor, x: Like, stored: Tensor) -> Tensor:
        return replace(self, backward=not self.backward)(grad, stored, None)

    def grad_b(self, grad: Tensor, x: Tensor, stored: Like) -> None:
        return None  # its bits are no numbers to differentiate by


def _on_product(kernel: Any) -> Any:
    """Has the op's arguments reach `kernel` as (product, x, stored, bias, **epilogue)."""

    def gathered(
        x: Tensor, stored: Tensor, name: str, n: int, k: int, bias: Any = None, **options: Any
    ) -> Tensor:
        epilogue = {key: options.pop(key, None) for key in ("activation", "residual")}
        return kernel(StoredProduct(name, n, k, **options), x, stored, bias, **epilogue)

    return gathered


def _fake(product: StoredProduct, x: Tensor, stored: Tensor, bias: Any, **epilogue: Any) -> Tensor:
    if product.format == "dense":
        return ops.linear.default(x, stored, bias, **epilogue)
    checks = Checks("linear", "x", x, product.dense_precision)
    checks.require(
        product.format in FORMAT_NAMES,
        lambda: f"there is no weight format called '{product.format}'",
    )
    checks.same_device("weight", stored)
    checks.require(
        promoted(x, bias, epilogue["residual"]) != torch.float64,
        lambda: "a compressed weight cannot be used with float64 operands",
    )
    top, bottom, left, right = product.window or (0, product.out_features, 0, product.in_features)
    shape = [bottom - top, right - left]
    return layer_result(checks, x, shape[::-1] if product.backward else shape, bias, **epilogue)


def _recorded(product: StoredProduct, x: Tensor, stored: Tensor, bias: Any, **rest: Any) -> Tensor:
    if product.format == "dense":
        return ops.linear.default(x, stored, bias, precision=product.dense_precision, **rest)
    return finish(Product.record(product, x, stored, bias), **rest)


def _vmap(product: StoredProduct, x: Tensor, stored: Tensor, bias: Any, **epilogue: Any) -> Tensor:
    if product.format == "dense":
        return ops.linear.default(x, stored, bias, precision=product.dense_precision, **epilogue)
    if any_batched(stored):
        raise RuntimeError("fastgemm.linear: vmap cannot map over a compressed weight")
    if not any_batched(bias, *epilogue.values()):
        return over_leading(product, x, stored, bias, **epilogue)
    return finish(finish(product(x.float(), stored, None), residual=bias), **epilogue).to(x.dtype)


register(
    Op(
        ops.linear_stored.default,
        fake=_on_product(_fake),
        recorded=_on_product(_recorded),
        vmap=_on_product(_vmap),
        flops=product_flops,
        on_gpu=True,
        fuses=True,
    )
)
