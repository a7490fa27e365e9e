"""Block-scaled int16."""

import torch

from .format import Format
from .panels import PANELS

INT16 = Format(
    "int16",
    "int16",
    torch.int16,
    bits=16,
    tolerance=1e-3,
    fallback=PANELS,
    precision="high",
    most_overhead=1.25,
)
