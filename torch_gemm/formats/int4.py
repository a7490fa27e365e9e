"""Rotated weights in four bits each."""

import torch

from .int8 import INT8
from .rotated import Rotated

# Rows move by 0.08.
INT4 = Rotated(
    "int4",
    "int4",
    torch.int4,  # type: ignore[attr-defined]
    bits=4,
    tolerance=0.5,
    fallback=INT8,
    precision="int8",
    most_overhead=4.5 / 4,
)
