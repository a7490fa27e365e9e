"""Rotated weights in a byte each."""

import torch

from .int16 import INT16
from .rotated import Rotated

# Rows move by under 1e-2. The tolerance is for columns that single large weights have drowned.
INT8 = Rotated(
    "int8",
    "int8",
    torch.int8,
    bits=8,
    tolerance=0.1,
    fallback=INT16,
    precision="int8",
    most_overhead=1.4,
)
