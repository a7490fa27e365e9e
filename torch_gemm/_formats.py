"""The 16-bit formats of a weight, and the rule that decides whether one may be used.

A matrix here is [out_features, in_features]. Its stored form is a row-major float16 or bfloat16
tensor of that shape, or one of the packed forms for the CPU that docs/formats.md describes: 3-D
float16 panels, or a 1-D int16 buffer.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ._native import ops

# How far each row and each column may move, in norm. Rounding to bfloat16 moves any value by up
# to 2^-8, so its limit only catches overflow and underflow.
TOLERANCE = {torch.float16: 1e-3, torch.bfloat16: 4e-3, torch.int16: 1e-3}
# Scales and padding may add this much to the two bytes an element of an int16 weight.
_INT16_OVERHEAD = 1.25
PANEL = 64  # output features; kStoredPanel in csrc/core/problem.h
_PANEL_OVERHEAD = 1.0625  # the most that padding may add


class Layout(NamedTuple):
    """How the stored matrix relates to the weight that it stands for."""

    out_features: int
    in_features: int
    transposed: bool  # the weight is [in_features, out_features], as in Conv1D
    dtype: torch.dtype  # the dtype that the weight reports
    weight_dtype: torch.dtype  # the format asked for, which a move to another device tries again

    @property
    def shape(self) -> tuple[int, int]:
        n, k = self.out_features, self.in_features
        return (k, n) if self.transposed else (n, k)

    def orientation(self, size: tuple[int, ...], stride: tuple[int, ...]) -> bool | None:
        """`as_transpose` for a view of the contiguous weight."""
        rows, columns = self.shape
        if (size, stride) == ((rows, columns), (columns, 1)):
            return self.transposed
        if (size, stride) == ((columns, rows), (1, columns)):
            return not self.transposed
        return None


class DoesNotFit(ValueError):
    """A format cannot hold a matrix. The message says why."""


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_packed(stored: Tensor) -> bool:
    return stored.dtype == torch.int16 or (stored.dtype == torch.float16 and stored.dim() == 3)


def arranged(matrix: Tensor) -> Tensor:
    """A result of `encode` in the form that its device multiplies fastest."""
    padding = -len(matrix) % PANEL
    suits = matrix.is_cpu and matrix.dtype == torch.float16
    if not suits or len(matrix) + padding > _PANEL_OVERHEAD * len(matrix):
        return matrix
    return ops._pack_panels(matrix)


def slice_rows(stored: Tensor, rows: slice) -> Tensor | None:
    """The stored form of those rows as a view, if there is one."""
    if not is_packed(stored):
        return stored[rows]
    if stored.dtype == torch.int16 or rows.start % PANEL:
        return None
    return stored[rows.start // PANEL : -(-rows.stop // PANEL)]


def encode(matrix: Tensor, storage: torch.dtype) -> Tensor:
    """Returns `matrix` row-major or as packed int16, or raises DoesNotFit."""
    matrix = matrix.contiguous()
    if storage != torch.int16:
        stored = matrix.to(storage, copy=True)
    elif matrix.device.type != "cpu":
        raise DoesNotFit("int16 is for the CPU only")
    else:
        stored = ops._pack_int16(matrix)
        if stored.numel() > _INT16_OVERHEAD * matrix.numel():
            raise DoesNotFit("too small to gain from int16")
    _check_error(matrix, stored)
    return stored


def encode_first(matrix: Tensor, weight_dtype: torch.dtype) -> tuple[Tensor | None, str]:
    """The stored form in `weight_dtype` or its fallback, if any, and why a format was refused."""
    storages = [weight_dtype]
    if weight_dtype == torch.int16 and matrix.dtype == torch.float32:
        storages.append(torch.float16)
    refusals: list[str] = []
    for storage in storages:
        try:
            return arranged(encode(matrix, storage)), "; ".join(refusals)
        except DoesNotFit as refusal:
            refusals.append(str(refusal))
    return None, "; ".join(refusals)


def decode_rows(stored: Tensor, rows: Tensor, out_features: int, in_features: int) -> Tensor:
    """The rows with these int64 indices, in a type that holds them exactly."""
    if stored.dtype == torch.int16:
        return ops._unpack_int16(stored, rows, in_features)
    if is_packed(stored):
        return ops._unpack_panels(stored, rows, out_features)
    return stored.index_select(0, rows)


def decode(stored: Tensor, out_features: int, in_features: int) -> Tensor:
    """The whole matrix, likewise. It is `stored` itself unless that is packed."""
    if not is_packed(stored):
        return stored
    return decode_rows(stored, torch.arange(out_features, device="cpu"), out_features, in_features)


def _check_error(matrix: Tensor, stored: Tensor) -> None:
    error, name = ops._rounding_error(matrix.cpu(), stored.cpu()), dtype_name(stored.dtype)
    if math.isnan(error):
        raise DoesNotFit(f"not finite, so the error of {name} is unknown")
    if math.isinf(error):
        raise DoesNotFit(f"too large for {name}")
    if error > TOLERANCE[stored.dtype]:
        raise DoesNotFit(f"{name} would change a row or column by {error:.1e} of its norm")
