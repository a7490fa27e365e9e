"""Which layers can be converted, and the class that each one gets."""

import functools
import sys
from typing import Any

from torch import nn

from .attention import Attention
from .converted import Converted, obstacle
from .experts import Experts, is_experts
from .fused import Fused, fused_forward
from .linear import FastLinear, Projection, TransposedProjection
from .lookup import Lookup


def kind_of(stock_type: type) -> type[Converted] | None:
    """The mixin that serves layers of this type."""
    if issubclass(stock_type, nn.Linear):
        return Projection
    if issubclass(stock_type, nn.MultiheadAttention):
        return Attention
    if issubclass(stock_type, nn.Embedding):
        return Lookup
    # No Conv1D can exist unless transformers, which is optional, has been imported.
    if issubclass(stock_type, getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", ())):
        return TransposedProjection
    return Experts if is_experts(stock_type) else None


def why_not(layer: nn.Module) -> str:
    """Why `layer` cannot be converted, or "" if it can."""
    if isinstance(layer, nn.utils.parametrize.ParametrizationList):  # holds such a layer's weight
        return "parametrized"
    kind = kind_of(type(layer))
    if kind is None:
        return "not a Linear layer"
    if isinstance(layer, nn.Embedding) and layer.max_norm is not None:
        return "max_norm writes to it"
    if reason := obstacle(layer, kind):
        return reason
    if isinstance(layer, nn.MultiheadAttention) and (reason := why_not(layer.out_proj)):
        return f"out_proj: {reason}"
    return ""


@functools.cache
def converted_type(stock_type: type) -> type[Any]:
    """A subclass of `stock_type`, so that its methods and isinstance checks keep working."""
    if stock_type is nn.Linear:
        return FastLinear

    def reduce(self: nn.Module, protocol: Any) -> Any:
        return restore_layer, (stock_type,), self.__getstate__()

    members = {
        "_fastgemm_stock_type": stock_type,
        "__reduce_ex__": reduce,
        "__module__": "torch_gemm",
    }
    kind: Any = kind_of(stock_type)
    if kind is None:  # under its own name, by which transformers knows the blocks of a model
        members |= {"forward": fused_forward(stock_type), "__module__": stock_type.__module__}
        return type(stock_type.__name__, (stock_type, Fused), members)
    bases: tuple[type, ...] = (stock_type, kind) if kind is Lookup else (kind, stock_type)
    bases = (kind,) if issubclass(kind, stock_type) else bases
    return type(f"Fast{stock_type.__name__}", bases, members)


def type_for(layer: nn.Module) -> type[Converted]:
    return type(layer) if isinstance(layer, Converted) else converted_type(type(layer))  # type: ignore[arg-type]


def weight_names(layer: nn.Module) -> tuple[str, ...]:
    return type_for(layer)._fastgemm_names(layer)


def is_transposed(layer: nn.Module) -> bool:
    return type_for(layer)._fastgemm_is_transposed(layer)


def restore_layer(stock_type: type) -> nn.Module:
    """An empty converted layer. Pickles call this, so its name and arguments never change."""
    return object.__new__(converted_type(stock_type))
