"""Compresses a parameter in place, or this process's shard of one, and makes it ordinary again."""

import gc

import torch
from torch import Tensor, nn

from .. import formats
from ..formats import ORIGINAL, Encoded, Format, Hints
from ..threads import on_new_thread
from ..torch_private import has_native_holders, local_shard
from .frozen import FrozenWeight
from .geometry import Geometry, Spec
from .memory import has_memory, release_if_mapped
from .store import Store
from .swap import swap, user_marks


def format_of(weight: Tensor) -> Format:
    shard = local_shard(weight)
    return shard._fastgemm_store.current()[0] if isinstance(shard, FrozenWeight) else ORIGINAL


def format_label(weight: Tensor) -> str:
    return formats.dtype_name(format_of(weight).weight_dtype or weight.dtype)


def compress(
    weight: Tensor, weight_dtype: torch.dtype | None, transposed: bool, hints: Hints
) -> str:
    """Returns why it is not in the format asked for, or ""."""
    shard = local_shard(weight)
    store = shard._fastgemm_store if isinstance(shard, FrozenWeight) else None
    if weight_dtype is None:
        thaw(weight)
        return ""
    if format_of(weight).weight_dtype == weight_dtype:
        return ""
    if weight.is_meta or shard.numel() == 0:
        return "has no values to compress"
    if weight.dtype == torch.float64:
        return "its weight is float64"
    if store and store.shared:
        return "shared with other processes"
    if store is None and _is_held_by_ddp(weight):
        return "held by DistributedDataParallel"
    if shard.dim() > 2 and not shard.is_cpu:
        return "experts are compressed only on the CPU"

    spec = Spec.of(shard, transposed, weight_dtype)
    format, stored, note = _encode(shard, spec, hints)
    if format is ORIGINAL:
        thaw(weight)
    elif format is not format_of(weight):
        with torch.inference_mode(False):
            _install(shard, spec, format, stored)
    return note


def compressed_copy(
    weight: nn.Parameter, weight_dtype: torch.dtype | None, transposed: bool, hints: Hints
) -> tuple[nn.Parameter, str]:
    """What `compress` would make of it and say. It is a new parameter, unless nothing changes."""
    if weight_dtype == format_of(weight).weight_dtype or local_shard(weight) is not weight:
        return weight, ""
    with torch.inference_mode(weight.is_inference()):
        values = weight.detach().clone() if isinstance(weight, FrozenWeight) else weight.detach()
        copy = nn.Parameter(values, weight.requires_grad)
    vars(copy).update(user_marks(weight))
    note = compress(copy, weight_dtype, transposed, hints)
    changed = isinstance(copy, FrozenWeight) or isinstance(weight, FrozenWeight)
    return copy if changed else weight, note


def _encode(weight: Tensor, spec: Spec, hints: Hints) -> Encoded:
    def encode() -> Encoded:
        values = weight.detach()
        if isinstance(weight, FrozenWeight):
            values = weight._fastgemm_store.read(Geometry.of(weight))
        matrix, present = spec.matrices(values).flatten(0, 1).cpu(), format_of(weight)
        format, stored, note = formats.encode(
            matrix, spec.weight_dtype, weight.device, hints, present
        )
        return Encoded(format, stored if stored is matrix else stored.to(weight.device), note)

    if not weight.is_cpu:
        with torch.inference_mode(False):
            return encode()
    return on_new_thread(encode)


def _install(weight: Tensor, spec: Spec, format: Format, stored: Tensor) -> None:
    if isinstance(weight, FrozenWeight):
        store = weight._fastgemm_store
        foreign = store.spec.is_foreign and Tensor.untyped_storage(weight).nbytes() == spec.nbytes
        if (foreign or store.spec._replace(weight_dtype=spec.weight_dtype) == spec) and Geometry.of(
            weight
        ) == spec.whole:
            weight._alias(FrozenWeight.of(store, spec.whole))  # lets go of any memory of its own
            store.replace(spec, format, stored)
        else:
            store = Store(spec, format, stored)
        return weight._alias(FrozenWeight.of(store))
    other: Tensor = FrozenWeight.of(Store(spec, format, stored))
    other = nn.Parameter(other) if isinstance(weight, nn.Parameter) else other
    swap(weight, other)
    if has_memory(other):
        release_if_mapped(other)


def thaw(weight: Tensor) -> None:
    """It becomes an ordinary tensor with the same values. Its views remain views of it."""
    shard = local_shard(weight)
    if not isinstance(shard, FrozenWeight):
        return
    with torch.inference_mode(False):
        values = Geometry.of(shard).over(shard._fastgemm_store.thaw().untyped_storage())
        if not _is_held_by_ddp(weight):
            swap(shard, nn.Parameter(values) if isinstance(shard, nn.Parameter) else values)


def _is_held_by_ddp(weight: Tensor) -> bool:
    """Its reducer keeps to the native half of a parameter, which `swap` replaces."""
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    if not (distributed and weight.requires_grad and has_native_holders(weight)):
        return False
    wrapper = nn.parallel.DistributedDataParallel
    wrappers = (each for each in gc.get_objects() if issubclass(type(each), wrapper))
    return any(parameter is weight for each in wrappers for parameter in each.parameters())
