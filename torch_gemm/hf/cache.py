"""Caches of keys and values, as a fused module sees them.

A dynamic cache copies all its keys for each new token. Here they are views of a larger buffer, at
whose end a program writes. The cache remains an ordinary one that any other code can go on with.
"""

import copy
import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

from ..fusion.symbols import Symbol
from ..fusion.trace import Call, Length, Node, Opaque, Trace, refuse

Find = Callable[[Call], Any]
_PLAIN = (bool, int, str, type, type(None))
_SLIDING = cache_utils.DynamicSlidingWindowLayer
Cache = cache_utils.Cache


def describe(cache: Any) -> tuple[Any, ...]:
    return type(cache), *[
        value if isinstance(value, _PLAIN) else describe(value) if isinstance(value, Cache) else ...
        for value in vars(cache).values()
    ]


def stand_in(trace: Trace, main: Symbol, find: Find) -> Any:
    """A copy of the cache whose own code runs, down to its layers."""
    cache = find(trace.call)
    other = object.__new__(type(cache))
    for name, value in vars(cache).items():
        inner = functools.partial(_attribute, find, name)
        if isinstance(value, Cache):
            value = stand_in(trace, main, inner)
        elif name == "layers":
            value = _Layers(trace, main, inner)
        elif type(value) is dict:
            value = _Flags(trace, inner)
        elif not isinstance(value, _PLAIN):
            value = Opaque()
        vars(other)[name] = value
    trace.unchanged.append((vars(other), dict(vars(other))))
    return other


def _attribute(find: Find, name: str, call: Call) -> Any:
    return getattr(find(call), name)


class _Flags:
    """A dictionary such as `is_updated`."""

    def __init__(self, trace: Trace, find: Find) -> None:
        self._trace, self._find, self._written = trace, find, dict[Any, Any]()
        trace.states.append(self)

    def get(self, key: Any) -> Any:
        if key in self._written:
            return self._written[key]
        found = self._trace.decide(lambda call: self._find(call).get(key))
        return found if isinstance(found, _PLAIN) else refuse("it reads an unusual cache")

    def __setitem__(self, key: Any, value: Any) -> None:
        self._written[key] = (
            value if isinstance(value, _PLAIN) else refuse("it fills a cache itself")
        )

    def tensors(self, call: Call) -> list[Tensor]:
        return []

    def commit(self, call: Call, tensors: list[Tensor]) -> None:
        self._find(call).update(self._written)


class _Layers:
    def __init__(self, trace: Trace, main: Symbol, find: Find) -> None:
        self._trace, self._main, self._find, self._seen = trace, main, find, dict[int, Any]()

    @functools.cached_property
    def _count(self) -> int:
        return self._trace.decide(lambda call: len(self._find(call)))

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Any:
        if index not in self._seen:
            find = self._find
            if not 0 <= index < len(self):
                refuse("its cache has no layer for it yet")
            self._seen[index] = _Layer(self._trace, self._main, lambda call: find(call)[index])
        return self._seen[index]


class _Layer:
    """The stand-in for a layer of a cache, and the state through which a program gets at it."""

    def __init__(self, trace: Trace, main: Symbol, find: Find) -> None:
        self._trace, self._main, self._find = trace, main, find
        self._kind = trace.decide(lambda call: type(find(call)))
        if self._kind not in _known or _known[self._kind] is not self._kind.update:
            refuse(f"its cache has a {self._kind.__name__}")
        trace.attributes.append((self._kind, "update"))
        self._new: list[tuple[int, int, torch.dtype]] = []  # heads, features and type, if it grows
        self._held: list[Symbol] = []

    __class__ = property(lambda self: self._kind)  # type: ignore[assignment]
    keys = property(lambda self: self._contents()[0])
    values = property(lambda self: self._contents()[1])

    def get_seq_length(self) -> Length:
        if self._new:
            return Length(self._trace, lambda _: refuse("it measures a cache that it has filled"))
        return Length(self._trace, lambda call: self._find(call).get_seq_length())

    def update(self, keys: Any, values: Any, *_: Any, **__: Any) -> Any:
        if self._held or any(getattr(t, "form", "") != "heads" for t in (keys, values)):
            refuse("it uses its cache in an unusual way")
        self._new = [(t.node.width // t.group, t.group, t.dtype) for t in (keys, values)]
        self._hold(self._new, lambda call: _length(self._find(call)) + call.tensors[0].size(1))
        for new, held in zip((keys, values), self._held, strict=True):
            self._trace.appends.append(new.then("append", new.group, held.node.args[0]).node)
        return tuple(self._held)

    def _contents(self) -> list[Symbol]:
        if self._new or not self._trace.decide(lambda call: _length(self._find(call)) > 0):
            refuse("it reads a cache that is empty, or that it has filled")
        if not self._held:
            sizes = self._trace.decide(lambda call: _sizes(self._find(call)))
            self._hold(sizes, lambda call: _length(self._find(call)))
        return self._held

    def _hold(self, sizes: Any, length: Callable[[Call], int]) -> None:
        trace, lead = self._trace, (self._main.lead[0], Length(self._trace, length))
        for heads, features, dtype in sizes:
            node = Node("held", (trace.held,), dtype, heads * features)
            self._held.append(Symbol.of(trace, node, lead, "heads", features))
            trace.held += 1
        trace.states.append(self)

    def tensors(self, call: Call) -> list[Tensor]:
        layer = self._find(call)
        if not self._new:
            return [layer.keys, layer.values]
        batch, count, _ = call.tensors[0].shape
        return _extended(layer, batch, count, self._new)

    def commit(self, call: Call, tensors: list[Tensor]) -> None:
        if self._new:
            _adopt(self._find(call), tensors, call.tensors[0].size(1))


def _length(layer: Any) -> int:
    keys = layer.keys
    return keys.size(2) if keys is not None and keys.dim() == 4 else 0


def _sizes(layer: Any) -> list[tuple[int, int, torch.dtype]]:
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


def _extended(layer: Any, batch: int, count: int, sizes: Any) -> list[Tensor]:
    """The layer's keys and values, with `count` more positions that are yet to be written."""
    if "update" in vars(layer) or getattr(layer, "record_past", False):
        raise RuntimeError("the layer keeps its keys in another way")
    room = _rooms.get(layer)
    is_ours = room and room.keys is layer.keys and room.values is layer.values
    if not (room and is_ours and room.batch == batch and room.sizes == sizes) or (
        room.start + room.length + count > room.capacity
    ):
        room = _rooms[layer] = _new_room(layer, batch, count, sizes)
    return [buffer.narrow(2, room.start, room.length + count) for buffer in room.buffers]


def _new_room(layer: Any, batch: int, count: int, sizes: Any) -> _Room:
    length, buffers = _length(layer), []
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


def _adopt(layer: Any, extended: list[Tensor], count: int) -> None:
    """Leaves the layer as its own `update` would."""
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


_known: dict[type, Any] = {}  # the kinds of layer that a program may fill, and their `update`


def check_layers() -> None:
    with torch.inference_mode(False), torch.device("cpu"):
        kinds: Any = filter(_is_as_expected, (cache_utils.DynamicLayer, _SLIDING))
        _known.update({kind: kind.update for kind in kinds})


def _is_as_expected(kind: Any) -> bool:
    """Whether this release's layers of that kind do just what `_extended` and `_adopt` do."""
    if kind.update.__module__ != cache_utils.__name__:
        return False

    def same(first: Any, second: Any) -> bool:
        return torch.equal(first, second) if isinstance(first, Tensor) else first == second

    theirs = kind(sliding_window=4) if kind is _SLIDING else kind()
    ours = copy.deepcopy(theirs)
    for count in (2, 1, 1, 1, 5, 1):
        new = torch.arange(count * 24.0).view(2, 1, 3, count, 4).add(count).cos()
        extended = _extended(ours, 1, count, [(3, 4, new.dtype)] * 2)
        for tensor, part in zip(extended, new, strict=True):
            tensor[:, :, -count:] = part
        _adopt(ours, extended, count)
        if (
            not all(map(same, extended, theirs.update(*new)))
            or vars(ours).keys() != vars(theirs).keys()
        ):
            return False
        if not all(same(value, vars(theirs)[name]) for name, value in vars(ours).items()):
            return False
    return True
