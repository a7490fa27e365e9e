"""The layers of transformers' caches that a program can write to in place.

A dynamic one copies all its keys for each new token. Here they are views of a larger buffer, at
whose end a program writes. The cache remains an ordinary one that any other code can go on with.
"""

import copy
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

_SLIDING, STATIC = cache_utils.DynamicSlidingWindowLayer, cache_utils.StaticLayer


def length_of(layer: Any) -> int:
    keys = layer.keys
    return keys.size(2) if keys is not None and keys.dim() == 4 else 0


def sizes_of(layer: Any) -> list[tuple[int, int, torch.dtype]]:
    return [(t.size(1), t.size(3), t.dtype) for t in (layer.keys, layer.values)]


@dataclass
class _Room:
    buffers: list[Tensor]
    batch: int
    sizes: Any
    capacity: int
    # What the layer was last given, and where that lies. No one has seen the buffers past it.
    keys: Tensor | None
    values: Tensor | None
    start: int
    length: int


_rooms: "weakref.WeakKeyDictionary[Any, _Room]" = weakref.WeakKeyDictionary()


def extend(layer: Any, batch: int, count: int, sizes: Any) -> list[Tensor]:
    """What `update` would return, and then the part of each that ends with `count` new positions.

    The second pair is left out where it is the first. The new positions are yet to be written.
    """
    if "update" in vars(layer) or getattr(layer, "record_past", False):
        raise RuntimeError("the layer keeps its keys in another way")
    if type(layer) is STATIC:
        return _extend_static(layer, batch, count, sizes)
    room = _rooms.get(layer)
    is_ours = room and room.keys is layer.keys and room.values is layer.values
    if not (room and is_ours and room.batch == batch and room.sizes == sizes) or (
        room.start + room.length + count > room.capacity
    ):
        room = _rooms[layer] = _new_room(layer, batch, count, sizes)
    return [buffer.narrow(2, room.start, room.length + count) for buffer in room.buffers]


def _extend_static(layer: Any, batch: int, count: int, sizes: Any) -> list[Tensor]:
    if not layer.is_initialized:
        layer.lazy_initialization(
            *(torch.empty(batch, h, 0, f, dtype=dtype, device="cpu") for h, f, dtype in sizes)
        )
    whole, end = [layer.keys, layer.values], int(layer.cumulative_length) + count
    if sizes_of(layer) != sizes or any(type(t) is not Tensor or t.requires_grad for t in whole):
        raise RuntimeError("the cache does not fit")
    return whole + [tensor.narrow(2, 0, end) for tensor in whole]


def _new_room(layer: Any, batch: int, count: int, sizes: Any) -> _Room:
    length, buffers = length_of(layer), []
    capacity = (length + count) * 5 // 4 + 32
    for old, (heads, features, dtype) in zip((layer.keys, layer.values), sizes, strict=True):
        buffer = torch.empty(batch, heads, capacity, features, dtype=dtype, device="cpu")
        buffer[:, :, length + count :] = 0  # a pickle of a view holds its whole buffer
        if old is not None and old.numel():
            plain = type(old) is Tensor and old.is_cpu and not old.requires_grad
            if not plain or (old.shape, old.dtype) != ((batch, heads, length, features), dtype):
                raise RuntimeError("the cache does not fit")
            buffer[:, :, :length] = old
        buffers.append(buffer)
    return _Room(buffers, batch, sizes, capacity, layer.keys, layer.values, 0, length)


def adopt(layer: Any, extended: list[Tensor], count: int) -> None:
    """Leaves the layer as its own `update` would."""
    if type(layer) is STATIC:
        layer.cumulative_length.add_(count)
        return
    room, (keys, values) = _rooms[layer], extended
    if not layer.is_initialized:
        layer.lazy_initialization(keys, values)
    room.length += count
    if type(layer) is _SLIDING:
        layer.cumulative_length += count
        if 1 < layer.sliding_window <= room.length:
            dropped = room.length - layer.sliding_window + 1
            keys, values = keys[:, :, dropped:], values[:, :, dropped:]
            room.start, room.length = room.start + dropped, room.length - dropped
    room.keys, room.values = layer.keys, layer.values = keys, values


known: dict[type, Any] = {}  # the kinds of layer that a program may fill, and their `update`


def check_layers() -> None:
    with torch.inference_mode(False), torch.device("cpu"):
        kinds: Any = filter(_is_as_expected, (cache_utils.DynamicLayer, _SLIDING, STATIC))
        known.update({kind: kind.update for kind in kinds})


def _is_as_expected(kind: Any) -> bool:
    """Whether this release's layers of that kind do just what `extend` and `adopt` do."""
    if kind.update.__module__ != cache_utils.__name__:
        return False

    def same(first: Any, second: Any) -> bool:
        return torch.equal(first, second) if isinstance(first, Tensor) else first == second

    sizes: Any = {_SLIDING: {"sliding_window": 4}, STATIC: {"max_cache_len": 16}}
    theirs = kind(**sizes.get(kind, {}))
    ours = copy.deepcopy(theirs)
    for count in (2, 1, 1, 1, 5, 1):
        new = torch.arange(count * 24.0).view(2, 1, 3, count, 4).add(count).cos()
        extended = extend(ours, 1, count, [(3, 4, new.dtype)] * 2)
        for tensor, part in zip(extended[-2:], new, strict=True):
            tensor[:, :, -count:] = part
        adopt(ours, extended, count)
        if (
            not all(map(same, extended, theirs.update(*new)))
            or vars(ours).keys() != vars(theirs).keys()
        ):
            return False
        if not all(same(value, vars(theirs)[name]) for name, value in vars(ours).items()):
            return False
    return True
