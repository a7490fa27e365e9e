"""A cache of keys and values, as a module sees it while it is traced."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

from ..fusion.symbols import Symbol
from ..fusion.trace import Call, Length, Node, Opaque, Trace, refuse
from .cache_layers import STATIC, adopt, extend, known, length_of, sizes_of

Find = Callable[[Call], Any]
_PLAIN = (bool, int, str, type, type(None))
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
        if self._kind not in known or known[self._kind] is not self._kind.update:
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
        return Length(self._trace, lambda call: int(self._find(call).get_seq_length()))

    def update(self, keys: Any, values: Any, *_: Any, **__: Any) -> Any:
        if self._held or any(getattr(t, "form", "") != "heads" for t in (keys, values)):
            refuse("it uses its cache in an unusual way")
        self._new = [(t.node.width // t.group, t.group, t.dtype) for t in (keys, values)]
        is_static = self._kind is STATIC

        def length(call: Call) -> int:
            layer = self._find(call)
            return layer.max_cache_len if is_static else length_of(layer) + call.tensors[0].size(1)

        self._hold(self._new, length)
        self._trace.held += 2 * is_static  # see `extend`
        for index, new in enumerate((keys, values), self._trace.held - 2):
            self._trace.appends.append(new.then("append", new.group, index).node)
        return tuple(self._held)

    def _contents(self) -> list[Symbol]:
        if self._new or not self._trace.decide(lambda call: length_of(self._find(call)) > 0):
            refuse("it reads a cache that is empty, or that it has filled")
        if not self._held:
            sizes = self._trace.decide(lambda call: sizes_of(self._find(call)))
            self._hold(sizes, lambda call: length_of(self._find(call)))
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
        return extend(layer, batch, count, self._new)

    def commit(self, call: Call, tensors: list[Tensor]) -> None:
        if self._new:
            adopt(self._find(call), tensors, call.tensors[0].size(1))
