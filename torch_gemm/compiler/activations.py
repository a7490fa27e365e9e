"""Recognizes an activation by what it computes, however it is spelled.

Inductor has broken every activation into arithmetic by the time we see it, and models write their
own GELUs with constants and groupings of their own. So the elementwise expression that follows a
product is evaluated in float64, from the smallest fp32 values to the largest, and compared with the
activations that the kernels have.
"""

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from ..ops.activations import identify, probes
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
        x = probes()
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
                name = identify(x, values[node])
                found = (name, node) if name else found
    return found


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
