"""Spells out the one op in which nn.TransformerEncoderLayer hides its products in eval mode."""

from typing import Any

import torch.nn.functional as F
from torch.fx import GraphModule, Proxy
from torch.fx.node import map_arg
from torch.fx.proxy import GraphAppendingTracer

from .torch_private import is_fused_encoder_layer

KEY_PADDING = 1  # the mask_type of a [batch, length] mask; the others broadcast as they are


def open_encoder_layers(module: GraphModule) -> None:
    """Traces `_encoder_layer` into Dynamo's graph in place of the op."""
    graph = module.graph
    tracer = GraphAppendingTracer(graph)
    for node in list(filter(is_fused_encoder_layer, graph.nodes)):
        args: Any = map_arg(node.args, lambda source: Proxy(source, tracer))  # type: ignore[arg-type, return-value]
        with graph.inserting_before(node):
            node.replace_all_uses_with(_encoder_layer(*args).node)
        graph.erase_node(node)
    module.recompile()


def _encoder_layer(x: Any, width: int, heads: int, *rest: Any) -> Any:
    """Takes the op's arguments, in which each weight is followed by its bias."""
    in_proj, out_proj, (use_gelu, norm_first, eps) = rest[:2], rest[2:4], rest[4:7]
    first_norm, second_norm, up, down = rest[7:9], rest[9:11], rest[11:13], rest[13:15]
    mask, mask_type = rest[15:]
    if mask is not None:
        mask = mask.eq(0)  # the op hides every position whose mask is not zero, in any dtype
        mask = mask[:, None, None] if mask_type == KEY_PADDING else mask

    def attend(x: Any) -> Any:
        projected = F.linear(x, *in_proj).unflatten(-1, (3, heads, width // heads))
        query, key, value = (projected.select(2, part).transpose(1, 2) for part in range(3))
        mixed = F.scaled_dot_product_attention(query, key, value, mask)
        return F.linear(mixed.transpose(1, 2).flatten(2), *out_proj)

    def feed_forward(x: Any) -> Any:
        return F.linear((F.gelu if use_gelu else F.relu)(F.linear(x, *up)), *down)

    for step, (weight, bias) in ((attend, first_norm), (feed_forward, second_norm)):
        if norm_first:
            x = x + step(F.layer_norm(x, (width,), weight, bias, eps))
        else:
            x = F.layer_norm(x + step(x), (width,), weight, bias, eps)
    return x
