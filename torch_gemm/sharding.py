"""A Linear layer on DTensors: each process multiplies its own shards."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")  # a DTensor, without importing torch.distributed


def on_shards(
    layer: Callable[[Tensor, Tensor], Tensor],
    x: Any,
    weight: Any,
    bias: Any,
    transposed: bool = False,
) -> Tensor:
    """x @ weight.T + bias, or x @ weight + bias if `transposed`, on DTensors.

    `layer` multiplies the local x and weight. The weight stays where it is, since it may be
    compressed, and x moves to match it.
    """
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    if not is_sharded(x) or not (bias is None or is_sharded(bias)):
        raise RuntimeError("fastgemm.linear: the weight is a DTensor, so x and bias must be too")
    if x.device_mesh != weight.device_mesh:
        raise RuntimeError("fastgemm.linear: x and weight must be on the same device mesh")
    mesh, last = weight.device_mesh, x.dim() - 1
    out_dim, in_dim = (1, 0) if transposed else (0, 1)
    if x.shape[-1] != weight.shape[in_dim]:
        raise RuntimeError(
            f"fastgemm.linear: x of shape {list(x.shape)} does not fit a weight of shape "
            f"{list(weight.shape)}"
        )

    # For each dimension of the mesh, the placements of x, its gradient, the weight's gradient and
    # the result.
    plans: list[tuple[Any, ...]] = []
    for given, held in zip(x.placements, weight.placements, strict=True):
        if held == Shard(out_dim):
            plans.append((Replicate(), Partial(), held, Shard(last)))
        elif held == Shard(in_dim):
            plans.append((Shard(last), Shard(last), held, Partial()))
        elif not held.is_replicate():
            raise RuntimeError(f"fastgemm.linear: cannot multiply a weight placed as {held}")
        elif given.is_shard() and not given.is_shard(last):
            plans.append((given, given, Partial(), given))
        else:
            plans.append((Replicate(), Replicate(), held, Replicate()))
    x_at, x_grad_at, weight_grad_at, result_at = zip(*plans, strict=True)

    local = layer(
        x.redistribute(mesh, x_at).to_local(grad_placements=x_grad_at),
        weight.to_local(grad_placements=weight_grad_at),
    )
    whole = torch.empty((*x.shape[:-1], weight.shape[out_dim]), device="meta")
    result = DTensor.from_local(local, mesh, result_at, shape=whole.shape, stride=whole.stride())
    return result if bias is None else result + bias.to(result.dtype)
