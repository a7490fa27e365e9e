"""What `convert` mixes into the modules around its layers, so that each can be one native call."""

import functools
from typing import Any, ClassVar

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from ..threads import on_new_thread
from ..torch_private import any_autocast_enabled, hide_from_compiler, is_traced, may_break_graph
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

    def attempt(self: nn.Module, args: Any, kwargs: Any) -> Any:
        if not library or is_traced() or any_autocast_enabled():
            return NOT_RUN
        return run_fused(self, stock_type.forward, library, args, kwargs)

    outside_graph = torch.compiler.disable(attempt)

    @functools.wraps(stock_type.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = NOT_RUN
        if not is_dynamo_compiling():
            result = attempt(self, args, kwargs)
        elif _is_inference_on_cpu(*args, *kwargs.values()) and may_break_graph():
            result = outside_graph(self, args, kwargs)  # which is faster than any graph of it
        return stock_type.forward(self, *args, **kwargs) if result is NOT_RUN else result

    hide_from_compiler(attempt)
    hide_from_compiler(forward, callees=False)
    return forward


def _is_inference_on_cpu(first: Any = None, *_: Any) -> bool:
    on_cpu = isinstance(first, torch.Tensor) and first.is_cpu
    return on_cpu and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
