"""_attention: scaled_dot_product_attention for inference on the CPU."""

from torch import Tensor

from ..native import ops
from .registry import Op, register


def _fake(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float
) -> Tensor:
    batch, heads, positions, _ = query.shape
    return query.new_empty((batch, positions, heads, value.shape[-1]))


register(Op(ops._attention.default, fake=_fake))
