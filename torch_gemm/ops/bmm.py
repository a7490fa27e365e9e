"""bmm."""

from functools import partial

import torch
from torch import Tensor

from ..native import ops
from .autocast import autocast_dtype, narrowed
from .batching import batched_product
from .checks import matrix_result
from .mm import recorded_product
from .registry import Op, product_flops, register


def bmm(
    a: Tensor, b: Tensor, *, out_dtype: torch.dtype | None = None, precision: str = "highest"
) -> Tensor:
    """a @ b for batches of matrices, in their promoted type unless `out_dtype` says otherwise."""
    if dtype := autocast_dtype(a):
        a, b, out_dtype = narrowed(a, dtype), narrowed(b, dtype), out_dtype or dtype
    return ops.bmm.default(a, b, out_dtype=out_dtype, precision=precision)


register(
    Op(
        ops.bmm.default,
        fake=partial(matrix_result, "bmm", None),
        recorded=partial(recorded_product, "bmm"),
        vmap=partial(batched_product, ops.bmm.default),
        flops=product_flops,
        on_gpu=True,
        replaces=torch.ops.aten.bmm.default,
    )
)
