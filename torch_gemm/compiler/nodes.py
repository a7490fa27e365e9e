"""Reading and editing a graph of ATen ops, whose nodes carry fake tensors as their values."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.fx.node import map_arg

from ..torch_private import schema

aten, prims = torch.ops.aten, torch.ops.prims
CAST = prims.convert_element_type.default


def value(node: Node) -> Tensor:
    return node.meta["val"]


def same(first: Any, second: Any) -> bool:
    """Whether two sizes or shapes are equal for all inputs. Adds no guard."""
    return statically_known_true(sym_eq(first, second))


def arguments(node: Node) -> dict[str, Any]:
    """The arguments of an op's node by name, defaults included."""
    defaults = {argument.name: argument.default_value for argument in schema(node.target).arguments}
    return {**defaults, **dict(zip(defaults, node.args, strict=False)), **node.kwargs}


def set_argument(node: Node, name: str, given: Any) -> None:
    index = list(arguments(node)).index(name)
    node.update_arg(index, given) if index < len(node.args) else node.update_kwarg(name, given)


def insert(before: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, kwargs)
    fake_args, fake_kwargs = map_arg((args, kwargs), value)
    node.meta["val"] = target(*fake_args, **fake_kwargs)
    return node


def last_size(node: Node, before: Node) -> int | Node:
    """The size of the node's last dimension, in the form that another node takes as an argument."""
    *leading, size = value(node).shape
    return size if isinstance(size, int) else insert(before, aten.sym_size.int, node, len(leading))


def replace(old: Node, new: Node) -> None:
    """Also erases what only `old` used, so that the users of every node are its true ones."""
    old.replace_all_uses_with(new)
    unused = [old]
    while unused:
        node = unused.pop()
        sources = node.all_input_nodes
        node.graph.erase_node(node)
        unused += [source for source in sources if not source.users and not source.is_impure()]
