"""Joins the products of one input, such as Q, K and V, so that the input is prepared once."""

import operator
from collections import defaultdict
from collections.abc import Hashable

from torch.fx import Graph, Node

from ..native import ops
from .linear_node import LinearNode
from .nodes import CAST, aten, insert, replace, value
from .torch_private import sort_graph

# A group's results are all alive at once, which the model may have taken care to avoid.
LARGEST_GROUP = 4
SAME_ELEMENTS = (aten.reshape.default, aten.clone.default, CAST)
WEIGHT_STEPS = (aten.permute.default, aten.slice.Tensor, aten.alias.default, *SAME_ELEMENTS)


def share_inputs(graph: Graph) -> None:
    groups: dict[Hashable, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if (layer := LinearNode.of(node)) and _can_share(node, layer):
            groups[_identity(layer.x), layer.precision].append(node)
    for nodes in groups.values():
        for first in range(0, len(nodes) - 1, LARGEST_GROUP):
            _join(nodes[first : first + LARGEST_GROUP])
    sort_graph(graph)  # the views of later weights now come after their use


def _can_share(node: Node, layer: LinearNode) -> bool:
    return (
        layer.residual is None
        and not (layer.stored_as.get("backward") or layer.stored_as.get("window"))
        and isinstance(value(node).shape[-1], int)
        and _is_stored(layer.weight)
        and (layer.bias is None or _is_stored(layer.bias))
    )


def _is_stored(node: Node) -> bool:
    """Whether it comes straight from an input of the graph, and so from no other product."""
    while node.target in WEIGHT_STEPS:
        node = node.all_input_nodes[0]
    return node.op in ("placeholder", "get_attr")


def _identity(node: Node) -> Hashable:
    """Equal for nodes with the same values: each layer reshapes or casts its input for itself."""
    if node.target not in SAME_ELEMENTS:
        return node
    return _identity(node.all_input_nodes[0]), str(value(node).shape), value(node).dtype


def _join(nodes: list[Node]) -> None:
    first = nodes[0]
    layers = [layer for node in nodes if (layer := LinearNode.of(node))]
    shared = insert(
        first,
        ops.linear_shared.default,
        layers[0].x,
        [layer.linear_weight(first) for layer in layers],
        [layer.stored_as.get("format", "dense") for layer in layers],
        [value(node).shape[-1] for node in nodes],
        [layer.bias for layer in layers],
        [layer.activation or "" for layer in layers],
        layers[0].precision,
    )
    results = [insert(first, operator.getitem, shared, index) for index in range(len(nodes))]
    for node, result in zip(nodes, results, strict=True):
        replace(node, result)
