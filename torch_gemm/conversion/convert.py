"""convert and revert."""

import warnings
from collections import Counter
from collections.abc import Callable

import torch
from torch import nn

from ..nn.converted import Converted, Request, change_class, check_options, fulfil
from ..nn.kinds import converted_type, kind_of, why_not
from ..sharding import is_sharded
from ..torch_private import is_held_by_fsdp
from ..weight import memory
from ..weight.parameter import thaw
from .slots import Slot, check_model, overlapping, slots_by_parameter

Filter = Callable[[str, nn.Module], bool]


def convert(
    model: nn.Module,
    *,
    weight_dtype: torch.dtype | None = torch.float16,
    precision: str = "highest",
    filter: Filter | None = None,
) -> nn.Module:
    """Moves the Linear, Conv1D and MultiheadAttention layers of `model` to our kernels, in place.

    Args:
        weight_dtype: float16, bfloat16 or int16 stores weights in half the bytes of float32, until
            they are written to. None keeps them as they are.
        precision: "highest", or "high" to permit the error of TF32. int16 is always "high".
        filter: called as filter(name, layer). A layer for which it is false is left as it is.

    `summary(model)` tells what was done, and `revert(model)` undoes it.
    """
    check_model("convert", model)
    check_options(weight_dtype, precision)
    layers = _choose(model, filter)
    if not layers:
        warnings.warn(f"convert serves no layer of this model: {_why_none(model)}.", stacklevel=2)
    aliased, heap = overlapping(model), memory.Heap()
    for weight, slots in slots_by_parameter(model):
        served = [(m, name) for m, name in slots if m in layers and name in _weight_names(m)]
        if not served:
            continue
        reason = _must_stay(weight, slots, served, aliased)
        if reason and weight_dtype is not None:
            request = Request(weight_dtype=None, tied=True, compressed=False, note=reason)
        else:
            transposed = _type_for(served[0][0])._fastgemm_transposed
            request = fulfil(weight, weight_dtype, transposed, len(slots) > 1)
            heap.freed(request["compressed"] * weight.numel() * weight.element_size())
        for module, name in slots if request["compressed"] else served:
            change_class(module, _type_for(module))
            vars(module).setdefault("_fastgemm_requests", {})[name] = request
            vars(module)["_fastgemm_precision"] = precision
    _update_encoder_layers(model)
    return model


def revert(model: nn.Module) -> nn.Module:
    """Gives the layers of `model` their original types and ordinary weights again, in place.

    The weights keep the values they were rounded to.
    """
    check_model("revert", model)
    for parameter in model.parameters():
        thaw(parameter)
    for module in model.modules():
        if isinstance(module, Converted):
            stock_type = module._fastgemm_stock_type
            if type(module) is converted_type(stock_type):
                change_class(module, stock_type)
                for name in ("_fastgemm_precision", "_fastgemm_requests"):
                    vars(module).pop(name, None)
    _update_encoder_layers(model)
    return model


def _type_for(layer: nn.Module) -> type[Converted]:
    return type(layer) if isinstance(layer, Converted) else converted_type(type(layer))  # type: ignore[arg-type]


def _weight_names(layer: nn.Module) -> tuple[str, ...]:
    return _type_for(layer)._fastgemm_weights


def _choose(model: nn.Module, filter: Filter | None) -> set[nn.Module]:
    """The layers to convert. An attention module and its out_proj go together."""
    inner = {m.out_proj for m in model.modules() if isinstance(m, nn.MultiheadAttention)}
    layers = {
        module
        for name, module in model.named_modules()
        if module not in inner and not why_not(module) and (filter is None or filter(name, module))
    }
    return layers | {m.out_proj for m in layers if isinstance(m, nn.MultiheadAttention)}


def _why_none(model: nn.Module) -> str:
    layers = (m for m in model.modules() if kind_of(type(m)) and not isinstance(m, nn.Embedding))
    reasons = Counter(why_not(layer) or "refused by the filter" for layer in layers)
    counted = "; ".join(f"{reason} ({count})" for reason, count in reasons.items())
    return counted or "it has no Linear, Conv1D or MultiheadAttention layer"


def _must_stay(
    weight: nn.Parameter, slots: list[Slot], served: list[Slot], aliased: set[int]
) -> str:
    """Why a weight cannot be compressed where it is, or ""."""
    if is_sharded(weight) and is_held_by_fsdp(slots[0][0]):
        return "held by FSDP"
    if is_sharded(weight) and len(slots) > len(served):
        return "sharded and tied"
    if id(weight) in aliased:
        return "shares memory with another tensor of the model"
    for module, name in slots:
        is_lookup = isinstance(module, nn.Embedding) and module.max_norm is None
        if (module, name) not in served and not (is_lookup and name == "weight"):
            return f"shared with a {type(module).__name__} that is not converted"
    if len({_type_for(module)._fastgemm_transposed for module, _ in slots}) > 1:
        return "shared by layers that read it in different orders"
    return ""


def _update_encoder_layers(model: nn.Module) -> None:
    """Turns TransformerEncoderLayer's fused path, which calls no sublayer, off or back on.

    `activation_relu_or_gelu` is read only to choose that path.
    """
    for layer in model.modules():
        if not isinstance(layer, nn.TransformerEncoderLayer):
            continue
        state = vars(layer)
        if any(isinstance(module, Converted) for module in layer.modules()):
            state.setdefault("stock_activation_relu_or_gelu", layer.activation_relu_or_gelu)
            layer.activation_relu_or_gelu = 0
        elif "stock_activation_relu_or_gelu" in state:
            layer.activation_relu_or_gelu = state.pop("stock_activation_relu_or_gelu")
