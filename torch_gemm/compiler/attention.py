"""Moves attention on the CPU to our kernels, where no backward pass needs its statistics."""

import torch
from torch.fx import Graph, Node

from ..native import ops
from .nodes import arguments, aten, insert, replace, value
from .torch_private import is_flash_attention


def replace_attention(graph: Graph) -> None:
    for node in list(filter(is_flash_attention, graph.nodes)):
        named = arguments(node)
        operands = [named[name] for name in ("query", "key", "value", "attn_mask")]
        features = value(named["query"]).shape[-1]
        scale = features**-0.5 if named["scale"] is None else named["scale"]
        if (
            [user.args[1] for user in node.users] == [0]
            and all(value(t).dtype != torch.float64 for t in operands if isinstance(t, Node))
            and isinstance(scale, int | float)
            and named["dropout_p"] == 0
        ):
            (result,) = node.users
            ours = insert(node, ops._attention.default, *operands, named["is_causal"], scale)
            replace(result, insert(node, aten.permute.default, ours, [0, 2, 1, 3]))
            graph.erase_node(node)  # its dropout makes it impure, so nothing else would
