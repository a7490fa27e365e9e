"""A compressed weight as one tensor of a file, and an entry of its manifest."""

from typing import Any

import torch
from torch import Tensor, nn

from ..formats import dtype_name
from ..weight.frozen import FrozenWeight, SavedForm, restore_weight

Entry = dict[str, Any]


def as_stored(tensor: Tensor) -> tuple[Tensor, Entry | None]:
    """Any parameter or buffer. Only a compressed one has an entry."""
    if isinstance(tensor, FrozenWeight):
        if saved := tensor._saved_form():
            return _as_words(saved)
        tensor = tensor._ordinary()
    return tensor.detach().cpu().resolve_conj().contiguous(), None


def _as_words(saved: SavedForm) -> tuple[Tensor, Entry]:
    """In 64-bit words, which safetensors aligns as the kernels need."""
    data = saved.stored.cpu().reshape(-1).view(torch.uint8)
    if padding := -len(data) % 8:
        data = nn.functional.pad(data, (0, padding))
    return data.view(torch.int64), {
        "format": saved.format_name,
        "out_features": saved.out_features,
        "in_features": saved.in_features,
        "transposed": saved.transposed,
        "stack": saved.stack,
        "dtype": dtype_name(saved.dtype),
        "weight_dtype": dtype_name(saved.weight_dtype),
        "stored_dtype": dtype_name(saved.stored.dtype),
        "stored_shape": list(saved.stored.shape),
    }


def from_words(words: Tensor, entry: Entry) -> nn.Parameter:
    shape = torch.Size(entry["stored_shape"])
    dtype, weight_dtype = (getattr(torch, entry[key]) for key in ("dtype", "weight_dtype"))
    sizes = entry["out_features"], entry["in_features"], entry["transposed"]
    rest = dtype, weight_dtype, False, entry["format"], None, entry.get("stack", 0)
    try:
        stored = words.view(getattr(torch, entry["stored_dtype"]))[: shape.numel()].view(shape)
        return restore_weight(stored, *sizes, *rest)
    except RuntimeError as error:  # as for all else that is wrong with a file
        raise ValueError(str(error)) from error
