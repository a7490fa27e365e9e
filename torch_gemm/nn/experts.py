"""Hugging Face's modules of stacked experts. Their forward stays, and finds ours in a registry."""

import contextlib

from torch import nn

from ..threads import on_new_thread
from .converted import Converted


class Experts(Converted):
    _fastgemm_rank = 3
    _fastgemm_replaces_forward = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        with contextlib.suppress(ImportError):  # a release of transformers that has moved it
            from ..hf.experts import install

            on_new_thread(install)  # its trials start OpenMP's workers

    @classmethod
    def _fastgemm_names(cls, layer: nn.Module) -> tuple[str, ...]:
        return "gate_up_proj" if vars(layer).get("has_gate") else "up_proj", "down_proj"

    @classmethod
    def _fastgemm_is_transposed(cls, layer: nn.Module) -> bool:
        return bool(vars(layer).get("is_transposed"))


def is_experts(stock_type: type) -> bool:
    """transformers gives this method to each class that uses its registry of experts."""
    from_library = any(cls.__module__.startswith("transformers") for cls in stock_type.__mro__)
    return from_library and hasattr(stock_type, "_apply_gate")
