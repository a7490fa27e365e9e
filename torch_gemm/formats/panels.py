"""fp16 in the kernel's panels."""

import torch
from torch import Tensor

from .dense import FLOAT16
from .format import DoesNotFit, Format, Hints


class Panels(Format):
    def check_gain(self, matrix: Tensor, device: torch.device) -> None:
        FLOAT16.check_gain(matrix, device)
        try:
            super().check_gain(matrix, device)
        except DoesNotFit:
            raise DoesNotFit from None  # the fallback is fp16 too

    def encode(self, matrix: Tensor, hints: Hints) -> Tensor:
        if hints.get("by_rows"):
            raise DoesNotFit
        return super().encode(matrix, hints)


PANELS = Panels(
    "panels",
    "panels",
    torch.float16,
    bits=16,
    tolerance=FLOAT16.tolerance,
    fallback=FLOAT16,
    most_overhead=17 / 16,
)
