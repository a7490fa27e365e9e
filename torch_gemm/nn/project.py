"""A layer's product, for any input and any weight."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, is_grad_enabled, nn, strided

from ..native import ops
from ..ops.autocast import autocast_dtype
from ..ops.layer_call import forward
from ..ops.linear import linear
from ..sharding import is_sharded, on_shards
from ..torch_private import any_autocast_enabled, is_traced, ragged_dimension
from ..weight.frozen import FrozenWeight
from .converted import refuse_foreign_export
from .eager import native_weight, record


def project(
    x: Tensor, weight: Tensor, bias: Tensor | None, precision: str, transposed: bool = False
) -> Tensor:
    """x @ weight.T + bias, or x @ weight + bias if `transposed`, by the cheapest route."""
    if is_traced() or x.is_nested or x.layout is not strided:
        return _through_ops(x, weight, bias, precision, transposed)
    if any_autocast_enabled() and (dtype := autocast_dtype(x)):
        if type(weight) is not FrozenWeight:
            return _through_ops(x, weight, bias, precision, transposed)
        x = x.to(dtype)
    stored, how = native_weight(weight, precision, transposed, x.dtype)
    if stored is not None:
        if not is_grad_enabled() or not (
            x.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
        ):
            return forward(x, stored, bias, how)
        plain = type(x) is Tensor and x.is_cpu and (bias is None or bias.dim() == 1)
        if plain:
            return record(x, weight, bias, (stored, how, precision, transposed))
    return _through_ops(x, weight, bias, precision, transposed)


def _through_ops(
    x: Tensor, weight: Tensor, bias: Tensor | None, precision: str, transposed: bool
) -> Tensor:
    if symbolic := getattr(type(x), "_fastgemm_project", None):  # see fusion/
        return symbolic(x, weight, bias, precision, transposed)
    layer = partial(project, precision=precision, transposed=transposed)
    if x.is_nested:
        return _on_rows(lambda rows: layer(rows, weight, bias), x)
    if type(weight) is not nn.Parameter and is_sharded(weight):
        return on_shards(partial(layer, bias=None), x, weight, bias, transposed)
    compressed = isinstance(weight, FrozenWeight)
    weight = weight.t() if transposed else weight
    foreign = torch.jit.is_tracing() or torch.onnx.is_in_onnx_export()
    if foreign and compressed:
        refuse_foreign_export()
    if foreign or x.layout != strided:
        return F.linear(x, weight, bias)
    if not compressed:
        return linear(x, weight, bias, precision=precision)
    x = x.to(autocast_dtype(x) or x.dtype)  # the weight is read as it is stored
    return ops.linear.default(x, weight, bias, precision=precision)


def _on_rows(layer: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Calls `layer` once, on all the rows of a nested tensor."""
    if x.layout == torch.jagged:
        jagged: Any = x
        return torch.nested.nested_tensor_from_jagged(
            layer(x.values()), jagged.offsets(), jagged.lengths(), ragged_dimension(x)
        )
    parts = x.unbind()
    results = layer(torch.cat(parts)).split([len(part) for part in parts])
    return torch.nested.as_nested_tensor(list(results))
