"""Ops that pick rows of a compressed matrix, or matrices of a stack, and decode only those.

Each takes the arguments of an op, and returns None where it cannot do without a decoded copy.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..formats import ORIGINAL
from .view import store_of

aten = torch.ops.aten


def _pick(weight: Any, indices: Tensor) -> Tensor | None:
    store = store_of(weight)
    if store is None or weight._fastgemm_flipped is not bool(
        store.spec.stack and store.spec.transposed
    ):
        return None
    (format, stored), spec = store.current(), store.spec
    usable = indices.dtype in (torch.int32, torch.int64) and indices.layout is torch.strided
    if format is ORIGINAL or not usable or indices.is_nested or indices.device != stored.device:
        return None
    rows = indices.reshape(-1).long().contiguous()
    if not spec.stack:
        values = format.decode(stored, spec.matrix_shape, rows, spec.dtype)
        return values.view(*indices.shape, spec.in_features)
    rows = (rows[:, None] * spec.height + torch.arange(spec.height, device=rows.device)).flatten()
    values = format.decode(stored, spec.matrix_shape, rows, spec.dtype)
    values = values.view(*indices.shape, spec.height, spec.in_features)
    return values.mT.contiguous() if spec.transposed else values


def look_up(weight: Tensor, indices: Tensor, *_: Any) -> Tensor | None:
    return _pick(weight, indices) if weight.dim() == 2 else None


def _index_select(weight: Tensor, dim: int, indices: Tensor) -> Tensor | None:
    return _pick(weight, indices) if dim == 0 and indices.dim() == 1 else None


def _index(weight: Tensor, indices: list[Tensor | None]) -> Tensor | None:
    first, *others = indices
    if others or first is None or first.dtype != torch.int64:
        return None
    return _pick(weight, torch.where(first < 0, first + len(weight), first))


ROWS: dict[Any, Callable[..., Tensor | None]] = {
    aten.embedding.default: look_up,
    aten.index_select.default: _index_select,
    aten.index.Tensor: _index,
}
