"""What `convert` mixes into the modules around its layers, so that each can be one native call."""

import functools
from typing import Any, ClassVar

from torch import nn

from ..threads import on_new_thread
from ..torch_private import any_autocast_enabled, is_traced
from .converted import Converted

MOST_LAYERS = 12  # those of a decoder block that also attends to an encoder, and some to spare


class Fused(nn.Module):
    _fastgemm_stock_type: ClassVar[type]


def may_fuse(module: nn.Module) -> bool:
    """Whether it is worth trying. That is decided for good only when it is called."""
    stock_type = module._fastgemm_stock_type if isinstance(module, Fused) else type(module)
    if not stock_type.__module__.startswith("transformers.models."):
        return False
    if (
        isinstance(module, nn.Linear | nn.Embedding | nn.MultiheadAttention)
        or hasattr(module, "base_model_prefix")
        or not _library()
    ):
        return False
    parts = list(module.modules())
    is_norm = len(parts) == 1 and "Norm" in stock_type.__name__
    return is_norm or 0 < sum(isinstance(part, Converted) for part in parts) <= MOST_LAYERS


@functools.cache
def _library() -> Any:
    """None for a release of transformers that lacks what we rely on."""
    try:
        from ..hf.library import Transformers

        return on_new_thread(Transformers)  # its trials start OpenMP's workers
    except (ImportError, AttributeError):
        return None


def fused_forward(stock_type: Any) -> Any:
    from ..fusion.program import NOT_RUN, run_fused

    library = _library()

    @functools.wraps(stock_type.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if library and not (is_traced() or any_autocast_enabled()):
            result = run_fused(self, stock_type.forward, library, args, kwargs)
            if result is not NOT_RUN:
                return result
        return stock_type.forward(self, *args, **kwargs)

    return forward
