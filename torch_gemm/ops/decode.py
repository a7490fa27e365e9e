"""_decode: rows of a stored weight."""

import torch
from torch import Tensor

from ..native import ops
from .registry import Op, register


def _fake(stored: Tensor, name: str, n: int, k: int, rows: Tensor, dtype: torch.dtype) -> Tensor:
    return stored.new_empty((rows.shape[0], k), dtype=dtype)


register(Op(ops._decode.default, fake=_fake))
