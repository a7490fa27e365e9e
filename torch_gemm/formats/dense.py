"""Plain matrices: the weight as it is, and its row-major 16-bit forms."""

import torch
from torch import Tensor

from .format import DoesNotFit, Format, Hints, dtype_name


class Dense(Format):
    def check_gain(self, matrix: Tensor, device: torch.device) -> None:
        if matrix.dtype != torch.float32:
            raise DoesNotFit

    def encode(self, matrix: Tensor, hints: Hints) -> Tensor:
        return matrix.to(self.weight_dtype, memory_format=torch.contiguous_format)

    def check(self, stored: Tensor, shape: tuple[int, int]) -> None:
        if (stored.dtype, stored.shape) != (self.weight_dtype, shape):
            raise RuntimeError(
                f"The tensor is not a weight of shape {list(shape)} in the format '{self.name}': "
                f"it is {dtype_name(stored.dtype)}{list(stored.shape)}"
            )

    def decode(
        self, stored: Tensor, shape: tuple[int, int], rows: Tensor, dtype: torch.dtype
    ) -> Tensor:
        return torch.embedding(stored, rows).to(dtype)


_ANYWHERE = ("cpu", "cuda")
ORIGINAL = Dense("original", "dense", None, bits=64, tolerance=0, devices=_ANYWHERE)
FLOAT16 = Dense("float16", "dense", torch.float16, bits=16, tolerance=1e-3, devices=_ANYWHERE)
# Rounding moves any value by up to 2^-8, so the tolerance only catches overflow and underflow.
BFLOAT16 = Dense("bfloat16", "dense", torch.bfloat16, bits=16, tolerance=4e-3, devices=_ANYWHERE)
