"""A compressed weight as one tensor of a file, and an entry of its manifest."""

from typing import Any

import torch
from torch import Tensor, nn

from ..formats import FORMATS, dtype_name
from ..weight.frozen import restore_weight

Entry = dict[str, Any]


def as_words(saved_form: tuple[Any, ...]) -> tuple[Tensor, Entry]:
    """In 64-bit words, which safetensors aligns as the kernels need."""
    stored, out_features, in_features, transposed, dtype, weight_dtype, _, format, _ = saved_form
    data = stored.cpu().reshape(-1).view(torch.uint8)
    if padding := -len(data) % 8:
        data = nn.functional.pad(data, (0, padding))
    return data.view(torch.int64), {
        "format": format,
        "out_features": out_features,
        "in_features": in_features,
        "transposed": transposed,
        "dtype": dtype_name(dtype),
        "weight_dtype": dtype_name(weight_dtype),
        "stored_dtype": dtype_name(stored.dtype),
        "stored_shape": list(stored.shape),
    }


def from_words(words: Tensor, entry: Entry) -> nn.Parameter:
    if entry["format"] not in FORMATS:
        raise ValueError(f"A weight in the format '{entry['format']}' needs a newer torch_gemm.")
    shape = torch.Size(entry["stored_shape"])
    stored = words.view(getattr(torch, entry["stored_dtype"]))[: shape.numel()].view(shape)
    dtype, weight_dtype = (getattr(torch, entry[key]) for key in ("dtype", "weight_dtype"))
    sizes = entry["out_features"], entry["in_features"], entry["transposed"]
    return restore_weight(stored, *sizes, dtype, weight_dtype, False, entry["format"])
