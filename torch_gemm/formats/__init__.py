"""The formats of a weight, and the rule that chooses among them."""

from typing import NamedTuple

import torch
from torch import Tensor

from .dense import BFLOAT16, FLOAT16, ORIGINAL
from .format import DoesNotFit, Format, dtype_name
from .int16 import INT16
from .panels import PANELS

__all__ = [
    "FORMATS",
    "ORIGINAL",
    "PANELS",
    "WEIGHT_DTYPES",
    "Encoded",
    "Format",
    "dtype_name",
    "encode",
]

FORMATS = {
    format.name: format
    for format in (
        ORIGINAL,
        FLOAT16,
        BFLOAT16,
        PANELS,
        INT16,
    )
}
# Where two formats answer to one weight_dtype, the later is tried first.
WEIGHT_DTYPES = {format.weight_dtype: format for format in FORMATS.values()}


class Encoded(NamedTuple):
    format: Format
    stored: Tensor
    note: str  # why narrower formats were refused


def encode(matrix: Tensor, weight_dtype: torch.dtype | None, device: torch.device) -> Encoded:
    """A CPU `matrix` in the format asked for, or in its first fallback that holds it."""
    format = WEIGHT_DTYPES[weight_dtype]
    refusals: list[str] = []
    while format is not ORIGINAL:
        try:
            if format.weight_dtype == weight_dtype or format.bits < 8 * matrix.element_size():
                return Encoded(format, format.checked_encode(matrix, device), _joined(refusals))
        except DoesNotFit as refusal:
            refusals.append(str(refusal))
        format = format.fallback or ORIGINAL
    return Encoded(ORIGINAL, matrix, _joined(refusals))


def _joined(refusals: list[str]) -> str:
    return "; ".join(dict.fromkeys(filter(None, refusals)))
