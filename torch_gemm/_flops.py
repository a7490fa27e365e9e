"""What FlopCounterMode counts for the ops: as for PyTorch's own, only the products."""

from math import prod
from typing import Any

from torch import Size
from torch.utils.flop_counter import register_flop_formula

from ._native import ops


def _flops(left: Size, result: Size) -> int:
    return 2 * prod(left) * result[-1]


def _first_times_second(left: Size, *_: Any, out_shape: Size, **__: Any) -> int:
    return _flops(left, out_shape)


def _addmm(c: Size, a: Size, *_: Any, out_shape: Size, **__: Any) -> int:
    return _flops(a, out_shape)


def _addmm_into(out: Size, c: Size, a: Size, *_: Any, **__: Any) -> int:
    return _flops(a, out)


def _shared(x: Size, *_: Any, out_shape: list[Size], **__: Any) -> int:
    return sum(_flops(x, shape) for shape in out_shape)


def register() -> None:
    layers = [ops.linear, ops.linear_packed, ops._packed_backward]
    register_flop_formula([ops.mm, ops.bmm, *layers])(_first_times_second)
    register_flop_formula(ops.addmm)(_addmm)
    register_flop_formula(ops._addmm_into)(_addmm_into)
    register_flop_formula(ops.linear_shared)(_shared)
