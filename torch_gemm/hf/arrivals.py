"""Compresses weights while `from_pretrained` reads them, just as `convert` would afterwards."""

from typing import Any

import torch
from torch import Tensor, nn

from ..conversion.choices import Choice, Filter, choose
from ..weight.memory import Heap
from ..weight.parameter import compress


class Arrivals:
    """A conversion op for transformers. It holds the weights of one module at most."""

    def __init__(self, model: Any, weight_dtype: torch.dtype | None, filter: Filter | None) -> None:
        self._choices = _choose_as_if_tied(model, filter)
        paths = {module: path for path, module in model.named_modules()}
        self._awaited: dict[str, Choice] = {}
        for choice in self._choices:
            choice.ask_for(weight_dtype)
            for module, name in choice.slots if choice.weight_dtype else ():
                self._awaited[f"{paths[module]}.{name}"] = choice
        self._arrived: list[tuple[Choice, nn.Parameter]] = []
        self._parent, self._heap = "", Heap()

    def awaits(self, name: str) -> bool:
        """Not once it has arrived, so that transformers still checks its shape."""
        return name in self._awaited

    def convert(self, tensors: dict[str, Any], **_: Any) -> dict[str, Tensor]:
        results = {}
        for name, value in tensors.items():
            results[name] = weight = value[0] if isinstance(value, list) else value
            choice = self._awaited.pop(name, None)
            if choice is None or weight.shape != choice.weight.shape:
                continue
            if (parent := name.rsplit(".", 2)[0]) != self._parent:
                self.compress()
            self._parent, results[name] = parent, nn.Parameter(weight)
            self._arrived.append((choice, results[name]))  # type: ignore[arg-type]
        return results

    def compress(self) -> None:
        """In the model's order, in which layers of one input pass on how they round it."""
        self._arrived.sort(key=lambda pair: self._choices.index(pair[0]))
        while self._arrived:
            choice, weight = self._arrived.pop(0)
            compress(weight, choice.weight_dtype, choice.transposed, choice.hints)
            self._heap.freed(weight.numel() * weight.element_size())


def _choose_as_if_tied(model: Any, filter: Filter | None) -> list[Choice]:
    """transformers ties weights only once it has read them."""
    untied = {}
    for target, source in model.all_tied_weights_keys.items():
        path, _, name = target.rpartition(".")
        module = model.get_submodule(path)
        if name in module._parameters:
            untied[module, name] = module._parameters[name]
            module._parameters[name] = model.get_parameter(source)
    try:
        return choose(model, filter)
    finally:
        for (module, name), parameter in untied.items():
            module._parameters[name] = parameter
