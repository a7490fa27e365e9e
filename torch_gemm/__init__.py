"""Faster Linear layers for PyTorch, in a fraction of the memory."""

import torch

from .conversion.convert import convert, revert
from .conversion.summary import Summary, summary
from .files.model import load, save
from .nn.kinds import restore_layer
from .nn.linear import FastLinear
from .ops.addmm import addmm
from .ops.bmm import bmm
from .ops.linear import linear
from .ops.mm import mm
from .version import __version__
from .weight.frozen import FrozenWeight, restore_weight

__all__ = [
    "FastLinear",
    "FrozenWeight",
    "Summary",
    "__version__",
    "addmm",
    "bmm",
    "convert",
    "linear",
    "load",
    "mm",
    "revert",
    "save",
    "summary",
]

# Pickles find these by name, here, wherever their code moves to.
for _pickled in (FastLinear, FrozenWeight, restore_layer, restore_weight):
    _pickled.__module__ = __name__
torch.serialization.add_safe_globals([restore_weight])
