"""Changes what a parameter is, while it stays the same object."""

import weakref
from typing import Any

import torch
from torch import Tensor

from .. import torch_private


def user_marks(tensor: Tensor) -> dict[str, Any]:
    """The attributes that users and other libraries have left on it."""
    marks = torch_private.marks(tensor)
    return {name: mark for name, mark in marks.items() if not name.startswith("_fastgemm")}


def swap(parameter: Tensor, other: Tensor) -> None:
    """`parameter` takes the class and values of the new leaf `other`, which takes its old ones.

    It keeps its marks, hooks, gradient and requires_grad. torch.utils.swap_tensors would lose
    those, and refuses a tensor that autograd or torch.compile has seen.
    """
    torch.clear_autocast_cache()  # which holds weak references
    other.requires_grad_(parameter.requires_grad)
    if parameter.grad is not None and not other.is_meta:
        other.grad, parameter.grad = parameter.grad, None
    vars(other).update(user_marks(parameter))
    in_a_graph = parameter.requires_grad and torch_private.has_native_holders(parameter)
    torch_private.swap_contents(parameter, other)
    parameter.__class__, other.__class__ = other.__class__, parameter.__class__
    parameter.__dict__, other.__dict__ = other.__dict__, parameter.__dict__
    if in_a_graph and not other.is_inference():
        _pass_gradients_on(other, weakref.ref(parameter))


def _pass_gradients_on(old: Tensor, new: "weakref.ref[Tensor]") -> None:
    """A graph that was recorded before the swap still leads to the old tensor."""

    def move(leaf: Tensor) -> None:
        grad, leaf.grad = leaf.grad, None
        if (parameter := new()) is not None and grad is not None:
            parameter.grad = grad if parameter.grad is None else parameter.grad + grad

    old.register_post_accumulate_grad_hook(move)
