"""What `convert` mixes into the modules around its layers, so that each can be one native call."""

import functools
from typing import Any, ClassVar

from torch import nn

from ..threads import on_new_thread
from .converted import Converted
from .eager_first import NOT_RUN, eager_first

MOST_LAYERS = 12  # those of a decoder block that also attends to an encoder, and some to spare


class Fused(nn.Module):
    _fastgemm_stock_type: ClassVar[type]


def may_fuse(module: nn.Module) -> bool:
    """Whether it is worth trying. That is decided for good only when it is called."""
    stock_type = module._fastgemm_stock_type if isinstance(module, Fused) else type(module)
    if not stock_type.__module__.startswith("transformers.models."):
        return False
    if (
        isinstance(module, nn.Linear | nn.Embedding | nn.MultiheadAttention | Converted)
        or hasattr(module, "base_model_prefix")
        or not _library()
    ):
        return False
    parts = list(module.modules())
    is_norm = len(parts) == 1 and "Norm" in stock_type.__name__
    layers = [part for part in parts if isinstance(part, Converted) and part._fastgemm_multiplies]
    return is_norm or 0 < len(layers) <= MOST_LAYERS


@functools.cache
def _library() -> Any:
    """None for a release of transformers that lacks what we rely on."""
    try:
        from ..hf.library import Transformers

        return on_new_thread(Transformers)  # its trials start OpenMP's workers
    except (ImportError, AttributeError):
        return None


def fused_forward(stock_type: Any) -> Any:
    from ..fusion.program import run_fused

    library = _library()

    def attempt(self: nn.Module, args: Any, kwargs: Any) -> Any:
        return run_fused(self, stock_type.forward, library, args, kwargs) if library else NOT_RUN

    return eager_first(attempt, stock_type, "forward", Fused)
