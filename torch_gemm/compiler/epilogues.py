"""Folds the bias, activation and residual that follow a product into it."""

from dataclasses import replace as changed

import torch
from torch import Tensor
from torch.fx import Graph, Node

from .activations import find_activation
from .linear_node import LinearNode
from .nodes import aten, insert, last_size, replace, same, value

Shape = list[int | Node]


def fuse_epilogues(graph: Graph) -> None:
    for node in list(graph.nodes):
        product: Node | None = node if node.users else None  # an erased node has no users
        while product is not None:
            product = _fuse_next(product)


def _fuse_next(product: Node) -> Node | None:
    """Fuses one more step, if there is one, and returns the new product."""
    layer = LinearNode.of(product)
    if layer is None or layer.residual is not None:
        return None
    view, shape = _last_view(product)
    if layer.activation is None and (activation := find_activation(view)):
        name, result = activation
        return _substitute(result, changed(layer, activation=name), shape)

    total = _find_sum(view)
    if total is None or not same(value(view).shape[-1:], value(product).shape[-1:]):
        return None
    term, result = total
    if layer.bias is None and layer.activation is None and value(term).dim() <= 1:
        return _substitute(result, changed(layer, bias=term), shape)
    if shape is not None:  # the residual broadcasts over the view's dimensions, so x takes them
        if layer.bias is not None and value(layer.bias).dim() > 1:
            return None
        x_shape = [*shape[:-1], last_size(layer.x, result)]
        layer = changed(layer, x=insert(result, aten.reshape.default, layer.x, x_shape))
    return _substitute(result, changed(layer, residual=term), None)


def _last_view(node: Node) -> tuple[Node, Shape | None]:
    """Follows the reshapes that nothing else sees. Returns the last, and the shape it asks for."""
    shape = None
    while len(node.users) == 1:
        (user,) = node.users
        if user.target is not aten.reshape.default:
            break
        node, shape = user, user.args[1]
    return node, shape  # type: ignore[return-value]


def _find_sum(node: Node) -> tuple[Node, Node] | None:
    """If all that is done with the node is to add a tensor to it: that tensor, and the sum."""
    if len(node.users) != 1:
        return None
    (total,) = node.users
    if total.target is not aten.add.Tensor or total.kwargs or len(total.all_input_nodes) != 2:
        return None
    (term,) = (source for source in total.all_input_nodes if source is not node)
    before, added, after = value(node), value(term), value(total)
    fits = (
        isinstance(added, Tensor)
        and added.is_floating_point()
        and added.dtype != torch.float64
        and added.device == before.device
        and after.dtype == before.dtype
        and same(after.shape, before.shape)
        and after.is_contiguous()
    )
    return (term, total) if fits else None


def _substitute(result: Node, layer: LinearNode, shape: Shape | None) -> Node:
    """Computes `result` with `layer`. The old product and the steps from it to here are erased."""
    fused = layer.insert(result)
    replace(result, fused if shape is None else insert(result, aten.reshape.default, fused, shape))
    return fused
