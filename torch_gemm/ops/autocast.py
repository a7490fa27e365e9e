"""What the functions add to the ops in torch.ops.fastgemm."""

import torch
from torch import Tensor

from ..torch_private import any_autocast_enabled


def autocast_dtype(first: Tensor) -> torch.dtype | None:
    """The type that autocast gives a product of `first`, or None where autocast leaves it alone."""
    if not any_autocast_enabled() or first.dtype == torch.float64 or not first.is_floating_point():
        return None
    device = first.device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return None
    return torch.get_autocast_dtype(device)


def narrowed(operand: Tensor, dtype: torch.dtype) -> Tensor:
    """Autocast's cast of an operand. One that has 16 bits already is read as it is."""
    return operand.to(dtype) if operand.dtype == torch.float32 else operand
