"""Recognizes an activation by what it computes, however it is spelled.

Inductor has broken every activation into arithmetic by the time we see it, and models write their
own GELUs with constants and groupings of their own. So the elementwise expression that follows a
product is evaluated in float64, from the smallest fp32 values to the largest, and compared with the
activations that the kernels have.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from ..ops.activations import ACTIVATIONS
from ..torch_private import real_tensors
from .nodes import CAST, aten, value

ELEMENTWISE = {
    *(op.Tensor for op in (aten.add, aten.sub, aten.mul, aten.div)),
    *(op.default for op in (aten.neg, aten.exp, aten.erf, aten.tanh, aten.sigmoid, aten.relu)),
    *(op.default for op in (aten.clamp_min, aten.clamp_max, aten.reciprocal)),
    aten.pow.Tensor_Scalar,
}


def find_activation(start: Node) -> tuple[str, Node] | None:
    """The activation that is all that is done with `start`, and the node that holds its result."""
    with real_tensors():
        x = _probes()
        values = {start: x}
        waiting = set(start.users)  # nodes not yet evaluated that use an evaluated one
        found = None
        while ready := [node for node in waiting if _can_evaluate(node, values, start)]:
            node = min(ready)  # the first in the graph
            values[node] = _evaluate(node, values)
            waiting = (waiting - {node}) | set(node.users)
            is_sole_result = all(
                user in values for inner in values if inner is not node for user in inner.users
            )
            if is_sole_result and value(node).dtype == value(start).dtype:
                name = _identify(x, values[node])
                found = (name, node) if name else found
    return found


def _probes() -> Tensor:
    options: dict[str, Any] = {"dtype": torch.float64, "device": "cpu"}
    positive = torch.cat(
        [torch.linspace(0, 16, 1025, **options), torch.logspace(-149, 128, 555, base=2, **options)]
    )
    return torch.cat([-positive, positive])


def _can_evaluate(node: Node, values: dict[Node, Tensor], start: Node) -> bool:
    if node.target is CAST:  # up to fp32 and back, around the arithmetic of a 16-bit activation
        return value(node).dtype in (torch.float32, value(start).dtype)
    return (
        node.target in ELEMENTWISE
        and all(source in values for source in node.all_input_nodes)
        and value(node).is_floating_point()
    )


def _evaluate(node: Node, values: dict[Node, Tensor]) -> Tensor:
    args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
    return args[0] if node.target is CAST else node.target(*args, **kwargs)  # type: ignore[operator, return-value]


def _identify(x: Tensor, y: Tensor) -> str | None:
    for name, activation in ACTIVATIONS.items():
        want = activation(x)
        # Room for constants written to fp32's digits, and for 1 + tanh(x) cancelling in float64.
        if ((y - want).abs() <= 2**-22 * want.abs() + 2**-50 * x.abs().clamp(max=16)).all():
            return name
    return None
