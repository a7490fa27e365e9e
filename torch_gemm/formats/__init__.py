"""The formats of a weight, and the rule that chooses among them."""

from typing import NamedTuple

import torch
from torch import Tensor

from .dense import BFLOAT16, FLOAT16, ORIGINAL
from .format import DoesNotFit, Format, Hints, dtype_name
from .int4 import INT4
from .int8 import INT8
from .int16 import INT16
from .panels import PANELS

__all__ = [
    "FORMATS",
    "INT4",
    "ORIGINAL",
    "PANELS",
    "WEIGHT_DTYPES",
    "Encoded",
    "Format",
    "Hints",
    "dtype_name",
    "encode",
    "ladder",
]

FORMATS = {
    format.name: format
    for format in (
        ORIGINAL,
        FLOAT16,
        BFLOAT16,
        PANELS,
        INT16,
        INT8,
        INT4,
    )
}
# Where two formats answer to one weight_dtype, the later is tried first.
WEIGHT_DTYPES = {format.weight_dtype: format for format in FORMATS.values()}


class Encoded(NamedTuple):
    format: Format
    stored: Tensor
    note: str  # why narrower formats were refused


def encode(
    matrix: Tensor,
    weight_dtype: torch.dtype | None,
    device: torch.device,
    hints: Hints,
    present: Format = ORIGINAL,
) -> Encoded:
    """A CPU `matrix` in the format asked for, or in its first fallback that holds it.

    A fallback that is the `present` format must not round it again, and returns `matrix`.
    """
    format = WEIGHT_DTYPES[weight_dtype]
    refusals: list[str] = []
    while format not in (ORIGINAL, present):
        try:
            if format.weight_dtype == weight_dtype or format.bits < 8 * matrix.element_size():
                return Encoded(
                    format, format.checked_encode(matrix, device, hints), _joined(refusals)
                )
        except DoesNotFit as refusal:
            refusals.append(str(refusal))
        format = format.fallback or ORIGINAL
    return Encoded(format, matrix, _joined(refusals))


def ladder(weight_dtype: torch.dtype | None, element_size: int) -> list[torch.dtype | None]:
    """The ever wider choices for weights of that size, from `weight_dtype` to None."""
    formats = [WEIGHT_DTYPES[weight_dtype]]
    while fallback := formats[-1].fallback:
        formats.append(fallback)
    narrower = [each for each in formats[1:] if each.bits < 8 * element_size]
    return list(dict.fromkeys([weight_dtype, *(each.weight_dtype for each in narrower), None]))


def _joined(refusals: list[str]) -> str:
    return "; ".join(dict.fromkeys(filter(None, refusals)))
