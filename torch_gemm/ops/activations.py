"""The activations that the kernels have, in plain PyTorch, and how to know one by its values."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "relu6": F.relu6,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


def probes() -> Tensor:
    """From the smallest fp32 values to the largest, in float64."""
    options: dict[str, Any] = {"dtype": torch.float64, "device": "cpu"}
    positive = torch.cat(
        [torch.linspace(0, 16, 1025, **options), torch.logspace(-149, 128, 555, base=2, **options)]
    )
    return torch.cat([-positive, positive])


def identify(x: Tensor, y: Tensor) -> str | None:
    for name, activation in ACTIVATIONS.items():
        want = activation(x)
        # Room for constants written to fp32's digits, and for 1 + tanh(x) cancelling in float64.
        if ((y - want).abs() <= 2**-22 * want.abs() + 2**-50 * x.abs().clamp(max=16)).all():
            return name
    return None
