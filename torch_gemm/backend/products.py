"""Moves ATen's products to our ops. By now, linear and matmul have become these three."""

import torch
from torch.fx import Graph, Node

from .._native import ops
from ._internals import has_kernel
from .nodes import arguments, aten, insert, replace, value

OURS = {
    aten.mm.default: ops.mm.default,
    aten.addmm.default: ops.addmm.default,
    aten.bmm.default: ops.bmm.default,
}
DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def replace_products(graph: Graph, precision: str) -> None:
    for node in list(graph.nodes):
        if node.target in OURS and _is_supported(node):
            replace(node, insert(node, OURS[node.target], *node.args, **node.kwargs))
    if precision == "high":
        for node in graph.nodes:
            if node.target in (*OURS.values(), ops.linear.default, ops.linear_packed.default):
                node.update_kwarg("precision", precision)
            elif node.target is ops._packed_backward.default:
                node.update_arg(3, precision)


def _is_supported(node: Node) -> bool:
    result = value(node)
    scales = [arguments(node).get(name, 1) for name in ("alpha", "beta")]
    return (
        result.dtype in DTYPES
        and has_kernel(ops.mm.default, result.device)
        and all(isinstance(scale, int | float) for scale in scales)
    )
