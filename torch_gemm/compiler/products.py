"""Moves ATen's products to our ops. By now, linear and matmul have become these three."""

from torch.fx import Graph, Node

from ..native import FLOATING, ops
from ..ops.registry import OPS
from .nodes import arguments, insert, replace, set_argument, value
from .torch_private import has_kernel

OURS = {op.replaces: op.overload for op in OPS.values() if op.replaces}


def replace_products(graph: Graph, precision: str) -> None:
    for node in list(graph.nodes):
        if node.target in OURS and _is_supported(node):
            replace(node, insert(node, OURS[node.target], *node.args, **node.kwargs))
    if precision == "high":
        for node in graph.nodes:
            if node.target in OPS and arguments(node).get("precision") == "highest":
                set_argument(node, "precision", precision)


def _is_supported(node: Node) -> bool:
    result = value(node)
    scales = [arguments(node).get(name, 1) for name in ("alpha", "beta")]
    return (
        result.dtype in FLOATING
        and has_kernel(ops.mm.default, result.device)
        and all(isinstance(scale, int | float) for scale in scales)
    )
