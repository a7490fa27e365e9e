"""Where a model holds its parameters, and which of them must stay as they are."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from ..weight.geometry import Geometry
from ..weight.memory import has_memory

Slot = tuple[nn.Module, str]  # a module, and the name of one of its parameters


def check_model(caller: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{caller} needs a torch.nn.Module, not {type(model).__name__}")


def without_numbers(name: str) -> str:
    """What the repeats of a layer have in common."""
    return re.sub(r"\b\d+\b", "*", name)


def slots_by_parameter(model: nn.Module) -> list[tuple[nn.Parameter, list[Slot]]]:
    """Each parameter, with the places that hold it."""
    found: dict[nn.Parameter, list[Slot]] = defaultdict(list)
    for module in model.modules():
        for name, parameter in module._parameters.items():
            if parameter is not None:
                found[parameter].append((module, name))
    return list(found.items())


def overlapping(model: nn.Module) -> set[int]:
    """The ids of tensors whose memory is also that of another tensor that the model holds."""

    def span(t: Tensor) -> tuple[int, int, int]:
        elements = Geometry.of(t).reach() - int(t.storage_offset())
        return t.data_ptr(), t.data_ptr() + elements * t.element_size(), id(t)

    seen: set[int] = set()
    held = (t for module in model.modules() for t in tensors_in(vars(module), seen))
    found, reach, furthest = set(), 0, 0
    for start, end, identity in sorted(map(span, filter(has_memory, held))):
        if start < reach:
            found |= {identity, furthest}
        if end > reach:
            reach, furthest = end, identity
    return found


def tensors_in(value: Any, seen: set[int]) -> Iterator[Tensor]:
    if isinstance(value, Tensor | dict | list | tuple | set) and id(value) not in seen:
        seen.add(id(value))
        if isinstance(value, Tensor):
            yield value
        else:
            for item in value.values() if isinstance(value, dict) else value:
                yield from tensors_in(item, seen)
