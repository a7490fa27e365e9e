"""The ops that programs exported by release 0.2.0 hold. That release did not name formats."""

from typing import Any

import torch
from torch import Tensor

from ..native import ops
from .registry import Op, library, register

library.define(
    "linear_packed(Tensor x, Tensor packed, int out_features, Tensor? bias=None, *, "
    "str? activation=None, Tensor? residual=None, str precision='highest') -> Tensor"
)
library.define("_unpack_panels(Tensor packed, Tensor rows, int out_features) -> Tensor")
library.define("_unpack_int16(Tensor packed, Tensor rows, int in_features) -> Tensor")


def _linear_packed(x: Tensor, packed: Tensor, n: int, bias: Any = None, **options: Any) -> Tensor:
    if packed.dim() == 1:
        return ops.linear_stored(
            x, packed, "int16", n, int(x.shape[-1]), bias, **{**options, "precision": "high"}
        )
    return ops.linear_stored(x, packed, "panels", n, int(x.shape[-1]), bias, **options)


def _unpack_panels(packed: Tensor, rows: Tensor, n: int) -> Tensor:
    return ops._decode(packed, "panels", n, packed.shape[1], rows.contiguous(), torch.float16)


def _unpack_int16(packed: Tensor, rows: Tensor, k: int) -> Tensor:
    n = int(packed[4:8].view(torch.int64))  # from the header
    return ops._decode(packed, "int16", n, k, rows.contiguous(), torch.float32)


def _fake_unpack_int16(packed: Tensor, rows: Tensor, k: int) -> Tensor:
    return packed.new_empty((rows.shape[0], k), dtype=torch.float32)


library.impl("_unpack_int16", _unpack_int16, "CPU")
register(Op(ops.linear_packed.default, composite=_linear_packed))
register(Op(ops._unpack_panels.default, composite=_unpack_panels))
register(Op(ops._unpack_int16.default, fake=_fake_unpack_int16))
