"""Writes steps as the integers that csrc/torch/cpu_program.cpp reads.

The first is the arena's bytes for each row. Each step is then a StepCode, which names tensors by
their place in the call: the module's arguments that are used, the constants, and the states'.
"""

import struct
from typing import Any

import torch
from torch import Tensor, nn

from ..native import FLOATING
from ..nn.eager import native_weight
from ..ops.activations import ACTIVATIONS
from ..weight.frozen import FrozenWeight
from .steps import Step
from .trace import Node, Trace, refuse

_KINDS = ["product", "norm", "rotary", "combine", "append", "attend"]
_NONE, _RESULT = -1, -2
_NOWHERE = [_NONE, 0, 0, 0, 0, 0]


class Writer:
    def __init__(self, trace: Trace, runs: list[list[Step]]) -> None:
        self._trace, self._result = trace, runs[-1][-1]
        self.arguments = [0]  # their indices in the call
        self.constants: list[Tensor] = []
        self.parameters: list[Tensor] = []
        self._offsets, size = _allocate(runs)
        words = [size, *(word for run in runs for step in run for word in self._step(step))]
        first = {"argument": 0, "constant": len(self.arguments)}
        first["held"] = first["constant"] + len(self.constants)
        numbers = [first[word[0]] + word[1] if isinstance(word, tuple) else word for word in words]
        self.code = torch.tensor(numbers, dtype=torch.int64, device="cpu")

    def _argument(self, index: int | None) -> Any:
        if index is None:
            return _NONE
        self.arguments += [index] * (index not in self.arguments)
        return "argument", self.arguments.index(index)

    def _constant(self, tensor: Any, parameter: Tensor | None = None) -> Any:
        if tensor is None:
            return _NONE
        if type(tensor) not in (Tensor, nn.Parameter) or not tensor.is_cpu:
            refuse("it has a parameter that the kernels cannot read")
        self.parameters.append(tensor if parameter is None else parameter)
        self._trace.attributes += [
            (self.parameters[-1], "__class__"),
            (self.parameters[-1], "dtype"),
        ]
        self.constants.append(tensor)
        return "constant", len(self.constants) - 1

    def _place(self, step: Step | None, start: int = 0, width: int = 0) -> list[Any]:
        if step is None or step.kind in ("append", "held"):
            return _NOWHERE
        width = width or step.width
        if step.kind == "columns":
            return self._place(step.a, start + step.details["start"], width)
        where = [_NONE, self._offsets.get(step, 0), _stride(step)]
        if step.kind == "input" or step is self._result:
            tensor = _RESULT if step is self._result else self._argument(step.details["index"])
            where = [tensor, 0, step.width]
        return [*where, start, width, FLOATING.index(step.dtype)]

    def _step(self, step: Step) -> list[Any]:
        details, how, flags = step.details, 0, [step.multiplies, False]
        tensors: list[Any] = []
        if step.kind == "product":
            stored, how, flags[1] = self._weight(**details)
            tensors = [stored, self._constant(details["bias"])]
        elif step.kind == "norm":
            vectors: list[Node | None] = [details["weight"], details["bias"]]
            tensors = [self._constant(node and node.args[0]) for node in vectors]
            offsets = [bool(node and node.args[1]) for node in vectors]
            flags = (
                [details["centers"], offsets[0]] if not offsets[1] else refuse("it shifts a bias")
            )
        elif step.kind == "rotary":
            tensors = list(map(self._argument, details["angles"]))
        elif step.kind == "append":
            tensors = [("held", details["index"])]
        elif step.kind == "attend":
            held = [
                ("held", s.details["index"]) if s.kind == "held" else _NONE for s in step.sources
            ]
            tensors, flags[0] = [*held[1:], self._argument(details["mask"])], details["causal"]
        if any(
            source.kind == "held" for source in step.sources[: 1 if step.kind == "attend" else 3]
        ):
            refuse("it computes on a cache")
        places = (word for each in (step, step.a, step.b, step.c) for word in self._place(each))
        activation = [None, *ACTIVATIONS].index(step.activation)
        (scalar,) = struct.unpack("q", struct.pack("d", step.scalar))
        tensors += [_NONE] * (3 - len(tensors))
        return [
            _KINDS.index(step.kind),
            *places,
            *tensors,
            how,
            step.group,
            activation,
            *flags,
            scalar,
        ]

    def _weight(
        self, weight: Tensor, bias: Any, precision: str, transposed: bool
    ) -> tuple[Any, int, bool]:
        """The constant, its `how`, and whether it is a dense one that is [in, out]."""
        if not isinstance(weight, FrozenWeight):
            _, how = native_weight(weight, precision, False, weight.dtype)
            return self._constant(weight), how, transposed
        store = weight._fastgemm_store
        self._trace.attributes += [(weight, "_fastgemm_store"), (weight, "_fastgemm_flipped")]
        self._trace.attributes += [(store, name) for name in store.WATCHED]
        stored, how = native_weight(weight, precision, transposed, torch.float32)
        if stored is None or store.is_lent or store.shared:
            refuse("it has a weight that others may write to unseen")
        return self._constant(stored, weight), how, False


def _stride(step: Step) -> int:
    """Whole cache lines, and no multiple of the distance at which they meet in one set."""
    lines = -(-step.width * step.dtype.itemsize // 64)
    return (lines + (lines % 16 == 0)) * 64 // step.dtype.itemsize


def _allocate(runs: list[list[Step]]) -> tuple[dict[Step, int], int]:
    """Offsets in the arena. Within a run threads are not in step, so nothing is reused there."""

    def memory_of(step: Any) -> Step:
        return memory_of(step.a) if step.kind == "columns" else step

    last_use = {
        memory_of(s): at for at, run in enumerate(runs) for step in run for s in step.sources
    }
    offsets: dict[Step, int] = {}
    ends: dict[Step, int] = {}
    for at, run in enumerate(runs):
        for step in (step for step in run if step in last_use):
            size, offset = _stride(step) * step.dtype.itemsize, 0
            for start, end in sorted((offsets[s], ends[s]) for s in offsets if last_use[s] >= at):
                offset = max(offset, end) if start < offset + size else offset
            offsets[step], ends[step] = offset, offset + size
    return offsets, max(ends.values(), default=0)
