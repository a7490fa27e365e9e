"""Runs the user's `calibrate`, and learns from it how large each layer's inputs are."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..nn.attention import watching_out_proj
from ..nn.kinds import weight_names
from ..ops.derivatives import as_rows
from ..sharding import is_sharded
from .choices import Choice
from .slots import tensors_in

Calibrate = Callable[[Any], Any]


def run(model: nn.Module, calibrate: Calibrate) -> list[Tensor]:
    """Its floating-point outputs: in eval mode, and with the same random numbers every time."""
    modes = {module: module.training for module in model.modules()}
    try:
        for module in modes:
            module.training = False
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            output = calibrate(model)
    finally:
        for module, training in modes.items():
            module.training = training
    return [t for t in tensors_in(output, set()) if t.is_floating_point()]


class Inputs:
    """The rows that one weight has met."""

    def __init__(self) -> None:
        self.squares: Any = 0
        self.rows = 0

    def add(self, x: Tensor) -> None:
        """Each row counts alike: a token with massive activations would otherwise count alone."""
        if is_sharded(x) or x.layout != torch.strided or x.numel() == 0:
            return
        rows = as_rows(torch.cat(x.unbind()) if x.is_nested else x).float()
        squares = (rows / rows.abs().amax(1, keepdim=True)).square_()
        self.squares += squares.div_(squares.sum(1, keepdim=True)).nansum(0).double().cpu()
        self.rows += len(rows)

    def sizes(self) -> Tensor | None:
        """Of each feature. Few rows say little, so they are mixed with one of equal sizes."""
        if not isinstance(self.squares, Tensor) or not self.squares.any():
            return None
        return (self.squares + 1 / len(self.squares)).sqrt().float()


@contextlib.contextmanager
def observing(choices: list[Choice]) -> Iterator[dict[Choice, Inputs]]:
    """The layers must have their converted classes."""
    seen = {choice: Inputs() for choice in choices}
    by_slot = {slot: seen[choice] for choice in choices for slot in choice.served}
    with contextlib.ExitStack() as stack:
        for layer in {layer for layer, _ in by_slot if not isinstance(layer, nn.Embedding)}:
            hook = partial(_before_call, by_slot)
            stack.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
            if isinstance(layer, nn.MultiheadAttention):
                stack.enter_context(watching_out_proj(layer, by_slot[layer.out_proj, "weight"].add))
        yield seen


def _before_call(by_slot: dict[Any, Inputs], layer: nn.Module, args: Any, kwargs: Any) -> None:
    inputs = list(inspect.signature(type(layer).forward).bind(layer, *args, **kwargs).args[1:])
    if not isinstance(layer, nn.MultiheadAttention):
        first, *others = (by_slot[layer, name] for name in weight_names(layer))
        first.add(inputs[0])
        for other in others:  # each expert has hidden features of its own
            other.rows = first.rows
        return
    for x, own in zip(inputs, ("q_proj_weight", "k_proj_weight", "v_proj_weight"), strict=False):
        by_slot[layer, own if layer.in_proj_weight is None else "in_proj_weight"].add(x)
