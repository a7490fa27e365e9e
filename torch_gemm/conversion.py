"""convert and revert."""

from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor, nn

from . import _memory
from ._freezing import in_format, thaw
from ._kinds import converted_type, why_not
from ._sharding import is_sharded
from .layers import Converted, check_options
from .weights import FrozenWeight

Slot = tuple[nn.Module, str]  # a module, and the name of one of its parameters


def convert(
    model: nn.Module,
    *,
    weight_dtype: torch.dtype | None = torch.float16,
    precision: str = "highest",
    filter: Callable[[str, nn.Module], bool] | None = None,
) -> nn.Module:
    """Moves the Linear, Conv1D and MultiheadAttention layers of `model` to our kernels, in place.

    Args:
        weight_dtype: float16, bfloat16 or int16 stores weights frozen, in half the bytes of
            float32. None keeps them as they are, and trainable.
        precision: "highest", or "high" to permit the error of TF32. int16 is always "high".
        filter: called as filter(name, layer). A layer for which it is false is left as it is.

    `summary(model)` tells what was done, and `revert(model)` undoes it.
    """
    check_model("convert", model)
    check_options(weight_dtype, precision)
    layers = _choose(model, filter)
    overlapping, untrimmed = _overlapping(model), 0
    for slots in slots_by_parameter(model):
        served = [(m, name) for m, name in slots if m in layers and name in _weight_names(m)]
        if served:
            note = _must_stay(slots, served, overlapping)
            untrimmed += _convert_weight(slots, served, weight_dtype, precision, note)
        if untrimmed >= _memory.WORTH_TRIMMING:
            _memory.trim_heap()
            untrimmed = 0
    _update_encoder_layers(model)
    return model


def revert(model: nn.Module) -> nn.Module:
    """Gives the layers of `model` their original types and ordinary weights again, in place.

    The weights keep the values they were rounded to, and get back their `requires_grad`.
    """
    check_model("revert", model)
    for slots in slots_by_parameter(model):
        _assign(slots, thaw(_parameter(slots)))
    for module in model.modules():
        if isinstance(module, Converted) and type(module) is converted_type(module.stock_type):
            module.__class__ = module.stock_type  # type: ignore[assignment]
            for name in ("precision", "storage_notes"):
                vars(module).pop(name, None)
    _update_encoder_layers(model)
    return model


def check_model(caller: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{caller} needs a torch.nn.Module, not {type(model).__name__}")


def slots_by_parameter(model: nn.Module) -> list[list[Slot]]:
    """For each parameter, the places that hold it. The list keeps no parameter alive."""
    slots = defaultdict(list)
    for module in model.modules():
        for name, parameter in module._parameters.items():
            if parameter is not None:
                slots[id(parameter)].append((module, name))
    return list(slots.values())


def _parameter(slots: list[Slot]) -> nn.Parameter:
    module, name = slots[0]
    return getattr(module, name)


def _assign(slots: list[Slot], parameter: nn.Parameter) -> None:
    for module, name in slots:
        module._parameters[name] = parameter


def _type_for(layer: nn.Module) -> type[Converted]:
    return type(layer) if isinstance(layer, Converted) else converted_type(type(layer))  # type: ignore[arg-type]


def _weight_names(layer: nn.Module) -> tuple[str, ...]:
    return _type_for(layer).weight_names


def _choose(model: nn.Module, filter: Callable[[str, nn.Module], bool] | None) -> set[nn.Module]:
    """The layers to convert. An attention module and its out_proj go together."""
    inner = {m.out_proj for m in model.modules() if isinstance(m, nn.MultiheadAttention)}
    layers = {
        module
        for name, module in model.named_modules()
        if module not in inner and not why_not(module) and (filter is None or filter(name, module))
    }
    return layers | {m.out_proj for m in layers if isinstance(m, nn.MultiheadAttention)}


def _overlapping(model: nn.Module) -> set[int]:
    """The ids of tensors whose memory is also that of another parameter or buffer."""

    def span(t: Tensor) -> tuple[int, int, int]:
        last = sum((size - 1) * stride for size, stride in zip(t.shape, t.stride(), strict=True))
        return t.data_ptr(), t.data_ptr() + (last + 1) * t.element_size(), id(t)

    tensors = [t for t in (*model.parameters(), *model.buffers()) if _has_memory(t)]
    found, reach, furthest = set(), 0, 0
    for start, end, identity in sorted(map(span, tensors)):
        if start < reach:
            found |= {identity, furthest}
        if end > reach:
            reach, furthest = end, identity
    return found


def _has_memory(t: Tensor) -> bool:
    ordinary = type(t) in (Tensor, nn.Parameter) and t.layout == torch.strided
    return ordinary and not t.is_meta and not t.is_nested and t.numel() > 0


def _must_stay(slots: list[Slot], served: list[Slot], overlapping: set[int]) -> str:
    """Why a weight has to remain the parameter that it is, or "" if it may be replaced."""
    weight = _parameter(slots)
    if is_sharded(weight) and hasattr(slots[0][0], "_is_fsdp_managed_module"):
        return "held by FSDP"
    if is_sharded(weight) and len(slots) > len(served):
        return "sharded and tied"
    if id(weight) in overlapping:
        return "shares memory with another tensor of the model"
    for module, name in slots:
        is_lookup = isinstance(module, nn.Embedding) and module.max_norm is None
        if (module, name) not in served and not (is_lookup and name == "weight"):
            return f"shared with a {type(module).__name__} that is not converted"
    if len({_type_for(module).transposed for module, _ in slots}) > 1:
        return "shared by layers that read it in different orders"
    return ""


def _convert_weight(
    slots: list[Slot],
    served: list[Slot],
    weight_dtype: torch.dtype | None,
    precision: str,
    must_stay: str,
) -> int:
    """Returns the bytes of the weight that it replaced, if any."""
    weight = old = _parameter(slots)
    note = must_stay if weight_dtype is not None else ""
    if not must_stay:
        weight, note = in_format(old, weight_dtype, _type_for(served[0][0]).transposed)
    for module, name in slots if isinstance(weight, FrozenWeight) and not must_stay else served:
        module.__class__ = _type_for(module)
        vars(module).setdefault("storage_notes", {})[name] = note
        vars(module)["precision"] = precision
    _assign(slots, weight)
    if weight is not old and _has_memory(old):
        _memory.release_if_mapped(old)
    return 0 if weight is old else old.numel() * old.element_size()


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
