"""What a format is. A matrix here is [out_features, in_features]."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, TypedDict

import torch
from torch import Tensor

from ..native import PRECISIONS, ops


class DoesNotFit(ValueError):
    """A format cannot hold a matrix. The message says why, unless the user need not know."""


class Hints(TypedDict, total=False):
    """What helps a format to round well. Pickles hold these."""

    inputs: Tensor | None  # the typical size of each input feature
    shared: dict[str, Any]  # among layers with one input, for what the last of them chose
    follows: bool  # another of those layers is encoded first
    by_rows: bool  # no layer multiplies by it, and its rows are looked up


def dtype_name(dtype: torch.dtype | None) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass(frozen=True, eq=False)
class Format:
    name: str  # in pickles
    kernel_name: str  # in csrc/formats/table.h, and so in exported programs
    weight_dtype: torch.dtype | None  # what users ask for
    bits: int
    tolerance: float  # how far each row and each column may move, in norm
    fallback: "Format | None" = None  # None: the weight stays as it is
    precision: str = "highest"  # its products are never more exact than this
    devices: tuple[str, ...] = ("cpu",)
    most_overhead: float = math.inf  # the factor that scales and padding may add to `bits`
    is_stable: ClassVar[bool] = True  # encoding what it has decoded adds next to no error

    @property
    def label(self) -> str:
        return dtype_name(self.weight_dtype)

    @cached_property
    def units(self) -> tuple[int, int]:
        """The output features and the inputs that are stored together."""
        return ops._format_units(self.kernel_name)

    def precision_for(self, asked: str) -> str:
        return max(asked, self.precision, key=PRECISIONS.index)

    def check_gain(self, matrix: Tensor, device: torch.device) -> None:
        if device.type not in self.devices:
            raise DoesNotFit(f"{self.label} is for the CPU only")
        bits = 8 * ops._stored_bytes(self.kernel_name, *matrix.shape)
        if bits > self.most_overhead * self.bits * matrix.numel():
            raise DoesNotFit(f"too small to gain from {self.label}")

    def encode(self, matrix: Tensor, hints: Hints) -> Tensor:
        return ops._encode(matrix, self.kernel_name)

    def checked_encode(self, matrix: Tensor, device: torch.device, hints: Hints) -> Tensor:
        """The stored form for `device`, still on the CPU. Raises DoesNotFit."""
        self.check_gain(matrix, device)
        stored = self.encode(matrix, hints)
        error = ops._rounding_error(matrix, stored, self.kernel_name)
        if math.isnan(error):
            raise DoesNotFit(f"not finite, so the error of {self.label} is unknown")
        if math.isinf(error):
            raise DoesNotFit(f"too large for {self.label}")
        if error > self.tolerance:
            raise DoesNotFit(
                f"{self.label} would change a row or column by {error:.1e} of its norm"
            )
        return stored

    def check(self, stored: Tensor, shape: tuple[int, int]) -> None:
        """Raises RuntimeError unless `stored` can be read as a matrix of that shape."""
        no_rows = torch.empty(0, dtype=torch.int64, device="cpu")
        ops._decode(stored, self.kernel_name, *shape, no_rows, torch.float32)

    def decode(
        self, stored: Tensor, shape: tuple[int, int], rows: Tensor, dtype: torch.dtype
    ) -> Tensor:
        """The rows with these int64 indices."""
        return ops._decode.default(stored, self.kernel_name, *shape, rows, dtype)
