"""What `convert` is to do with each weight of a model, before it changes anything."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

from ..formats import INT4, Hints
from ..nn.kinds import is_transposed, kind_of, weight_names, why_not
from ..sharding import is_sharded
from ..torch_private import is_held_by_fsdp
from .slots import Slot, overlapping, slots_by_parameter

Filter = Callable[[str, nn.Module], bool]

# Layers of these names, in one module, usually have one input. A wrong guess costs nothing.
_SIBLINGS = (
    r"([qkv]|query|key|value|w[qkv]|to_[qkv])(_proj|_lin)?",
    r"(gate|up)_proj|wi_[01]|w[13]",
)
_SMALL_TABLES = 0.01  # the share of the weights that tables may keep uncompressed
_HEAD = r"(\D*\.)?(lm_head|head|classifier|score|proj_out|qa_outputs)"


@dataclass(eq=False)
class Choice:
    name: str
    weight: nn.Parameter
    slots: list[Slot]
    served: list[Slot]  # those of layers that are converted; one that multiplies comes first
    must_stay: str  # why it cannot be compressed, or ""
    is_head: bool
    hints: Hints
    weight_dtype: torch.dtype | None = None
    note: str = ""  # why that is not the format asked for

    @property
    def transposed(self) -> bool:
        return is_transposed(self.served[0][0])

    def ask_for(self, weight_dtype: torch.dtype | None, note: str = "") -> None:
        if self.must_stay:
            weight_dtype, note = None, self.must_stay if weight_dtype else ""
        elif self.is_head and weight_dtype == INT4.weight_dtype:
            weight_dtype, note = torch.int8, "an output head takes int8"
            note = "a table takes int8" if self.hints.get("by_rows") else note
        self.weight_dtype, self.note = weight_dtype, note


def choose(model: nn.Module, filter: Filter | None) -> list[Choice]:
    layers, aliased = _layers(model, filter), overlapping(model)
    paths = {module: path for path, module in model.named_modules()}
    heads = {_output_embeddings(module) for module in paths}
    shared: dict[tuple, dict] = {}
    choices = []
    for weight, slots in slots_by_parameter(model):
        served = [(m, name) for m, name in slots if m in layers and name in weight_names(m)]
        if not served:
            continue
        served.sort(key=lambda slot: isinstance(slot[0], nn.Embedding))
        layer, name = served[0]
        is_table = any(isinstance(module, nn.Embedding) for module, _ in slots)
        is_head = is_table or layer in heads or re.fullmatch(_HEAD, paths[layer])
        parent, _, own_name = paths[layer].rpartition(".")
        hints = Hints(by_rows=True) if isinstance(layer, nn.Embedding) else Hints()
        for pattern in _SIBLINGS:
            if re.fullmatch(pattern, own_name) and isinstance(layer, nn.Linear):
                group = parent, pattern, weight.shape[1]
                hints = Hints(follows=group in shared, shared=shared.setdefault(group, {}))
        reason = _must_stay(weight, slots, served, aliased)
        path = f"{paths[layer]}.{name}"
        choices.append(Choice(path, weight, slots, served, reason, bool(is_head), hints))
    _spare_small_tables(choices)
    return choices


def _spare_small_tables(choices: list[Choice]) -> None:
    """Such as those of positions, which take next to no memory, and are often read whole."""
    room = _SMALL_TABLES * sum(choice.weight.numel() for choice in choices)
    tables = (choice for choice in choices if choice.hints.get("by_rows"))
    for choice in sorted(tables, key=lambda choice: choice.weight.numel()):
        if (room := room - choice.weight.numel()) >= 0:
            choice.must_stay = choice.must_stay or "a small table"


def why_none(model: nn.Module) -> str:
    layers = (m for m in model.modules() if kind_of(type(m)))
    reasons = Counter(why_not(layer) or "refused by the filter" for layer in layers)
    counted = "; ".join(f"{reason} ({count})" for reason, count in reasons.items())
    return counted or "it has no Linear, Conv1D, MultiheadAttention or Embedding layer"


def _passes(filter: Filter | None, name: str, layer: nn.Module) -> bool:
    try:
        return filter is None or filter(name, layer)
    except AttributeError as error:
        asks_for_linear = re.search("'(in_features|out_features|bias)'", str(error))
        if asks_for_linear and not isinstance(layer, nn.Linear):
            return False
        raise


def _layers(model: nn.Module, filter: Filter | None) -> set[nn.Module]:
    """Those to convert. An attention module and its out_proj go together."""
    inner = {m.out_proj for m in model.modules() if isinstance(m, nn.MultiheadAttention)}
    layers = {
        module
        for name, module in model.named_modules()
        if module not in inner and not why_not(module) and _passes(filter, name, module)
    }
    return layers | {m.out_proj for m in layers if isinstance(m, nn.MultiheadAttention)}


def _output_embeddings(module: nn.Module) -> nn.Module | None:
    """What a Hugging Face model calls its head."""
    getter = getattr(type(module), "get_output_embeddings", None)
    try:
        head = getter(module) if getter else None
    except (AttributeError, NotImplementedError):
        return None
    return head if isinstance(head, nn.Module) else None


def _must_stay(
    weight: nn.Parameter, slots: list[Slot], served: list[Slot], aliased: set[int]
) -> str:
    """Why a weight cannot be compressed where it is, or ""."""
    if is_sharded(weight) and is_held_by_fsdp(slots[0][0]):
        return "held by FSDP"
    is_table = any(isinstance(module, nn.Embedding) for module, _ in slots)
    if is_sharded(weight) and (is_table or weight.dim() > 2 or len(slots) > len(served)):
        return "sharded and tied" if len(slots) > 1 else "sharded"
    if id(weight) in aliased:
        return "shares memory with another tensor of the model"
    for module, name in slots:
        is_lookup = isinstance(module, nn.Embedding) and module.max_norm is None
        if (module, name) not in served and not (is_lookup and name == "weight"):
            return f"shared with a {type(module).__name__} that is not converted"
    if len({is_transposed(module) for module, _ in slots}) > 1:
        return "shared by layers that read it in different orders"
    return ""
