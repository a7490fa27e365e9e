"""How an op runs when a compressed weight is among its arguments."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .. import formats
from ..formats import ORIGINAL
from ..torch_private import as_alias, break_graph, real_tensors, schema
from .geometry import Geometry
from .products import PRODUCTS
from .rows import ROWS
from .store import Store
from .view import store_of

aten = torch.ops.aten


def run(func: Any, args: Any, kwargs: Any) -> Any:
    if func in _SHORTCUTS and (result := _SHORTCUTS[func](*args, **kwargs)) is not None:
        return result
    # Under inference_mode, ops such as `reshape` and `to` arrive whole.
    if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    if torch.Tag.inplace_view in func.tags or func.overloadpacket is aten.set_:
        return _change_geometry(func, *args, **kwargs)
    if func.is_view and store_of(args[0]):
        return _view(func, args, kwargs)
    return _on_values(func, args, kwargs)


def _map(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Over the tensors in an op's arguments or results."""
    if isinstance(value, list | tuple):
        return type(value)([_map(function, item) for item in value])
    if isinstance(value, dict):
        return {name: _map(function, item) for name, item in value.items()}
    return function(value) if isinstance(value, Tensor) else value


def _meta(weight: Any) -> Tensor:
    store = weight._fastgemm_store
    format, stored = store.current()
    size = stored.untyped_storage().nbytes() if format is ORIGINAL else store.spec.nbytes
    everything = torch.empty(size // weight.element_size(), dtype=weight.dtype, device="meta")
    return everything.as_strided(weight.shape, weight.stride(), weight.storage_offset())


def _view(func: Any, args: Any, kwargs: Any) -> Any:
    base, *rest = args
    if func is aten.detach.default or (func is aten.t.default and base.dim() == 2):
        geometry = Geometry.of(base)  # as below, in a third of the time
        views = base._view(geometry if func is aten.detach.default else geometry.transposed())
    else:
        with real_tensors():
            metas = func(_meta(base), *rest, **kwargs)
        views = _map(lambda meta: base._view(Geometry.of(meta)), metas)
    return as_alias(func, args, kwargs, views) if base._fastgemm_store.is_fake else views


def _change_geometry(func: Any, target: Any, *args: Any, **kwargs: Any) -> Tensor:
    if any(store.is_fake for store in map(store_of, (target, *args)) if store):
        break_graph(func)
    args = _map(lambda t: Geometry.of(t).over(s.lend()) if (s := store_of(t)) else t, args)
    if store_of(target) is None:
        return func(target, *args, **kwargs)
    if func.overloadpacket is aten.set_:
        target._alias(func(torch.empty_like(target), *args, **kwargs))
        return target
    meta = _meta(target)
    room = meta.untyped_storage().nbytes()
    geometry = Geometry.of(func(meta, *args, **kwargs))
    if meta.untyped_storage().nbytes() > room:  # it has grown
        copy = Geometry.of(target).over(target._fastgemm_store.mirror().clone())
        target._alias(func(copy, *args, **kwargs))
    else:
        target._alias(target._view(geometry))
    return target


@cache
def _written(func: Any) -> list[tuple[int, str]]:
    """The places and names of the arguments that an op may write to."""
    collective = func.namespace == "c10d"  # which writes in the background, and does not declare it
    formal = enumerate(schema(func).arguments)
    return [(index, each.name) for index, each in formal if each.is_write or collective]


def _on_values(func: Any, args: Any, kwargs: Any) -> Any:
    targets: list[Tensor] = []
    given = [
        args[index] if index < len(args) else kwargs.get(name) for index, name in _written(func)
    ]
    _map(targets.append, given)
    stores = {store for store in map(store_of, targets) if store}
    if any(store.is_fake and store.current()[0] is not ORIGINAL for store in stores):
        break_graph(func)  # a graph cannot thaw its input
    try:
        return _with_plain_tensors(func, args, kwargs, targets, stores)
    finally:
        for store in stores:
            store.current()  # settles the loan


def _with_plain_tensors(
    func: Any, args: Any, kwargs: Any, targets: list[Tensor], written: set[Store]
) -> Any:
    loans = {s: s.lend() for s in written if s.is_lent or s.current()[0] is not ORIGINAL}
    pairs: dict[int, tuple[Any, Tensor]] = {}

    def unwrap(tensor: Tensor) -> Tensor:
        if (store := store_of(tensor)) is None:
            return tensor
        if id(tensor) not in pairs:
            view = Geometry.of(tensor)
            pairs[id(tensor)] = (
                tensor,
                view.over(loans[store]) if store in loans else store.read(view),
            )
        return pairs[id(tensor)][1]

    result = func(*_map(unwrap, args), **_map(unwrap, kwargs))
    for target in filter(store_of, targets):
        weight, plain = pairs[id(target)]
        if plain.shape != weight.shape:  # resized as `out`
            weight._alias(weight._view(Geometry.of(plain)))
    origins = {id(plain): weight for weight, plain in pairs.values()}
    return _map(lambda t: origins.get(id(t), t), result)


# Ops that can do without a decoded copy, or without a second one. They return None where not.


def _clone(weight: Any, **options: Any) -> Tensor | None:
    store, view = weight._fastgemm_store, Geometry.of(weight)
    format, stored = store.current()
    keeps_layout = options.get("memory_format") in (
        None,
        torch.preserve_format,
        torch.contiguous_format,
    )
    if format is ORIGINAL or view != store.spec.whole or not keeps_layout:
        return None
    return store.decoded(view, format, stored)


def _to_copy(weight: Any, **options: Any) -> Tensor | None:
    """A move to another device keeps the weight compressed, in a format for that device."""
    store, device = weight._fastgemm_store, options.get("device") or weight.device
    moves = device != weight.device and device.type in ("cpu", "cuda")
    if not moves or options.get("dtype") not in (None, weight.dtype) or store.is_fake:
        return None
    if (values := _clone(weight)) is None:
        return None
    if store.spec.stack:  # experts are served only on the CPU
        return values.to(device)
    matrix = values.t() if store.spec.transposed else values
    format, stored, _ = formats.encode(matrix.cpu(), store.spec.weight_dtype, device, {})
    if format is ORIGINAL:
        return values.to(device)
    returns = store.current()[0].is_stable
    spec = store.spec if returns else store.spec._replace(weight_dtype=format.weight_dtype)
    return type(weight).of(Store(spec, format, stored.to(device)))


def _is_set_to(first: Tensor, second: Tensor) -> bool | None:
    if store_of(first) and store_of(first) is store_of(second):
        return Geometry.of(first)[:3] == Geometry.of(second)[:3]
    return None


_SHORTCUTS: dict[Any, Callable[..., Any]] = {
    **PRODUCTS,
    **ROWS,
    aten.clone.default: _clone,
    aten._to_copy.default: _to_copy,
    aten.is_set_to.default: _is_set_to,
}
