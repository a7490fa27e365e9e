"""What the vmap rules share: a batch of products is one larger product."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..native import ops
from ..torch_private import OpOverload, below_vmap, rebatch, unbatch
from .checks import Checks


def any_batched(*values: Any) -> bool:
    return any(unbatch(value)[1] for value in values)


def over_leading(op: Callable[..., Tensor], first: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Calls an op whose first operand takes any leading dimensions and is the only batched one."""
    first, batched = unbatch(first)
    with below_vmap():
        result = op(first, *args, **kwargs)
    return rebatch(result) if batched else result


def batched_product(op: OpOverload, a: Tensor, b: Tensor, **options: Any) -> Tensor:
    checks = Checks(op.overloadpacket.__name__, "a", a)
    checks.multiplies(a, b)
    (a, a_batched), (b, b_batched) = unbatch(a), unbatch(b)
    with below_vmap():
        if not a_batched and not b_batched:
            return op(a, b, **options)
        if op is ops.mm.default and not b_batched:
            result = op(a.flatten(0, 1), b, **options)
        else:
            a = a if a_batched else a.expand(b.shape[0], *a.shape)
            b = b if b_batched else b.expand(a.shape[0], *b.shape)
            result = ops.bmm.default(a.flatten(0, -3), b.flatten(0, -3), **options)
        result = result.view(*a.shape[:-1], b.shape[-1])
    return rebatch(result)
