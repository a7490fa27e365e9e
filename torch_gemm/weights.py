"""FrozenWeight: a tensor that reports its original dtype and shape, and is stored in 16 bits."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from . import _formats
from ._formats import Layout
from ._internals import (
    NO_TORCH_FUNCTION,
    as_alias,
    forbid_data_pointer,
    leaves,
    make_wrapper,
    map_only,
    real_tensors,
    schema,
    swap_contents,
)
from ._native import ops
from ._state import StateTensor

aten = torch.ops.aten
NOT_TRAINABLE = (
    "A compressed weight cannot be trained, because small updates vanish in 16 bits. "
    "Use torch_gemm.convert(model, weight_dtype=None) for trainable weights."
)
_UNMAPPED = 1 << 62  # outside the address space of any process


class FrozenWeight(Tensor):
    """A compressed weight, or a view of one. `stored` is the only copy of its values.

    The tensor's sizes, strides and offset address the contiguous weight that `stored` stands for.
    Products and row look-ups read `stored` itself. Any other op works on a decoded copy, which is
    encoded into `stored` again if the op writes to it.
    """

    stored: Tensor
    stored_layout: Layout
    # False if this is the whole [out_features, in_features] matrix, True if it is the transpose of
    # that, and None for any other view.
    as_transpose: bool | None
    was_trainable = False  # the requires_grad that `thaw` restores

    __torch_function__ = NO_TORCH_FUNCTION  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, stored: Tensor, layout: Layout, *view: Any) -> "FrozenWeight":  # type: ignore[no-untyped-def]
        size, stride, offset = view or (layout.shape, None, None)
        # Never an inference tensor, which could not be a view of a weight made outside that mode.
        with torch.inference_mode(False):
            self = make_wrapper(cls, size, stride, offset, dtype=layout.dtype, device=stored.device)
        forbid_data_pointer(self)  # native code that bypasses dispatch would otherwise crash
        self.stored, self.stored_layout = stored, layout
        self.as_transpose = layout.orientation(self.shape, self.stride())
        return self

    def __init__(self, stored: Tensor, layout: Layout, *view: Any) -> None:
        pass

    def decoded(self) -> Tensor:
        """The values, as an ordinary tensor with memory of its own."""
        return self._view_of(self._whole())

    def _whole(self) -> Tensor:
        layout = self.stored_layout
        matrix = _formats.decode(self.stored, layout.out_features, layout.in_features)
        return (matrix.t() if layout.transposed else matrix).to(layout.dtype).contiguous()

    def _view_of(self, whole: Tensor) -> Tensor:
        return whole.as_strided(self.shape, self.stride(), self.storage_offset()).detach()

    def _encoded(self, whole: Tensor) -> Tensor:
        matrix = whole.t() if self.stored_layout.transposed else whole
        try:
            stored = _formats.encode(matrix, self.stored.dtype)
        except _formats.DoesNotFit as refusal:
            raise RuntimeError(
                f"A compressed weight cannot hold the values written to it ({refusal}), and is "
                "unchanged. Call torch_gemm.revert(model), write them, and convert again."
            ) from None
        return _formats.arranged(stored) if _formats.is_packed(self.stored) else stored

    def _is_whole(self) -> bool:
        return self.as_transpose is self.stored_layout.transposed

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func in _SHORTCUTS and (result := _SHORTCUTS[func](*args, **kwargs)) is not None:
            return result
        # Under inference_mode, ops such as `reshape` and `to` arrive whole.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if torch.Tag.inplace_view in func.tags:
            raise RuntimeError(f"{func} cannot change the layout of a compressed weight in place.")
        if func.is_view:
            return _view(func, args, kwargs)
        return _on_decoded(func, args, kwargs)

    # What torch.compile and torch.export use to trace through to `stored`.

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        return ["stored"], (tuple(self.stored_layout), self.storage_offset())

    def _stable_hash_for_caching(self) -> str:
        view = self.shape, self.stride(), self.storage_offset(), self.device
        return repr((view, self.stored_layout, self.stored.dtype, self.stored.shape))

    @staticmethod
    def __tensor_unflatten__(inner: Any, context: Any, size: Any, stride: Any) -> "FrozenWeight":
        layout, offset = context
        return FrozenWeight(inner["stored"], Layout(*layout), size, stride, offset)

    # Tensor methods that do not pass through __torch_dispatch__.

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        """As on any tensor, this one becomes an alias of `values`, so it takes their format."""
        if isinstance(values, FrozenWeight) and values.is_set_to(self):  # `weight.data += ...`
            return
        with torch.inference_mode(False):
            other = values.detach()
            self._become(nn.Parameter(other, False) if isinstance(self, nn.Parameter) else other)

    def _become(self, other: Tensor) -> None:
        """torch.utils.swap_tensors, without its refusal of the weak references of torch.compile.

        Compiled code checks the type of each tensor at each call.
        """
        if self._use_count() > 1:  # type: ignore[attr-defined]
            raise RuntimeError(
                "A compressed weight cannot be replaced while a view of it, or an autograd graph "
                "that uses one, is alive."
            )
        copy_attributes(self, other)
        self.__class__, other.__class__ = other.__class__, self.__class__  # type: ignore[assignment]
        self.__dict__, other.__dict__ = other.__dict__, self.__dict__
        swap_contents(self, other)

    def contiguous(self, memory_format: torch.memory_format = torch.contiguous_format) -> Tensor:
        """A view gets real memory, since torch.distributed scatters views without dispatching."""
        if not self.is_contiguous() or isinstance(self, nn.Parameter):
            return super().contiguous(memory_format=memory_format)
        return StateTensor.of(self)

    def is_set_to(self, other: Tensor) -> bool:
        def address(t: Tensor) -> tuple[Any, ...]:
            return id(getattr(t, "stored", None)), t.shape, t.stride(), t.storage_offset()

        return address(self) == address(other)

    @property
    def requires_grad(self) -> bool:
        return super().requires_grad

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        self.requires_grad_(value)

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        if isinstance(self, nn.Parameter):
            if requires_grad:
                raise RuntimeError(NOT_TRAINABLE)
            self.was_trainable = False
        elif requires_grad:
            self.as_transpose = None  # a product with `stored` would give this alias no gradient
        return super().requires_grad_(requires_grad)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_is_param" and self.requires_grad:  # nn.Parameter(weight), to be trained
            self._become(nn.Parameter(self.decoded()))
        else:
            super().__setattr__(name, value)

    def share_memory_(self) -> "FrozenWeight":
        self.stored.share_memory_()
        return self

    def is_shared(self) -> bool:
        return self.stored.is_shared()

    def data_ptr(self) -> int:
        """Equal for tied weights only, as callers expect, but never an address that can be read."""
        return _UNMAPPED + 2 * self.stored.data_ptr() + 4 * int(self.storage_offset())

    def __dlpack__(self, **options: Any) -> Any:  # type: ignore[override]
        raise BufferError("A compressed weight has no memory to share. Export weight.clone().")

    def numpy(self, *, force: bool = False) -> np.ndarray:
        """A copy, which is read-only because a write to it could not reach the weight."""
        array = self.decoded().numpy(force=force)
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self.decoded().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"FrozenWeight({_formats.dtype_name(self.stored.dtype)}, {self.detach().clone()})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A parameter keeps its format. Anything else is saved as an ordinary tensor."""
        if not (isinstance(self, nn.Parameter) and self._is_whole()):
            return self._ordinary().__reduce_ex__(protocol)
        return restore_weight, (self.stored, *self.stored_layout, self.was_trainable)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if not (isinstance(self, nn.Parameter) and self._is_whole()):
            return self._ordinary()
        return restore_weight(self.stored.clone(), *self.stored_layout, self.was_trainable)

    def _ordinary(self) -> Tensor:
        values = self.decoded()
        return nn.Parameter(values, False) if isinstance(self, nn.Parameter) else values


def restore_weight(
    stored: Tensor,
    out_features: int,
    in_features: int,
    transposed: bool,
    dtype: torch.dtype,
    weight_dtype: torch.dtype,
    was_trainable: bool,
) -> nn.Parameter:
    """Builds a frozen parameter. Pickles call this, so its name and arguments never change."""
    layout = Layout(out_features, in_features, transposed, dtype, weight_dtype)
    weight: Tensor = FrozenWeight(stored, layout)
    if _formats.is_packed(stored) and stored.is_cuda:  # torch.load(map_location=...)
        on_cpu = FrozenWeight(stored.cpu(), layout)
        weight = on_cpu.to(stored.device)
    parameter = nn.Parameter(weight, requires_grad=False)
    parameter.was_trainable = was_trainable  # type: ignore[attr-defined]
    return parameter


def copy_attributes(source: Tensor, target: Tensor) -> None:
    """Carries over `was_trainable`, and the marks that other libraries leave on parameters."""
    own = "stored", "stored_layout", "as_transpose", "_is_param"
    vars(target).update({name: mark for name, mark in vars(source).items() if name not in own})


def _view(func: Any, args: Any, kwargs: Any) -> Any:
    base, *rest = args
    with real_tensors():
        whole = torch.empty(base.stored_layout.shape, dtype=base.dtype, device="meta")
        views = func(base._view_of(whole), *rest, **kwargs)

    def wrap(view: Tensor) -> FrozenWeight:
        if view.dtype != base.dtype:
            raise RuntimeError("A compressed weight has no bits to view as another dtype.")
        geometry = view.shape, view.stride(), view.storage_offset()
        return FrozenWeight(base.stored, base.stored_layout, *geometry)

    return as_alias(func, args, kwargs, map_only(Tensor, wrap, views))


def _on_decoded(func: Any, args: Any, kwargs: Any) -> Any:
    """Runs any op on decoded copies. Every write is checked before the first one is stored."""
    wholes: dict[int, Tensor] = {}
    origins: dict[int, FrozenWeight] = {}

    def decode(weight: FrozenWeight) -> Tensor:
        if id(weight.stored) not in wholes:
            wholes[id(weight.stored)] = weight._whole()
        values = weight._view_of(wholes[id(weight.stored)])
        origins[id(values)] = weight
        return values

    plain_args, plain_kwargs = map_only(FrozenWeight, decode, (args, kwargs))
    result = func(*plain_args, **plain_kwargs)

    formal = schema(func).arguments
    given = dict(zip((argument.name for argument in formal), args, strict=False)) | kwargs
    targets = leaves([given.get(argument.name) for argument in formal if argument.is_write])
    if func.namespace == "c10d":  # collectives write in the background, and do not declare it
        torch.distributed.Work.unbox(leaves(result)[-1]).wait()
        targets = list(origins.values())
    written = {id(t.stored): t for t in targets if isinstance(t, FrozenWeight)}
    for stored, update in [(w.stored, w._encoded(wholes[key])) for key, w in written.items()]:
        stored.copy_(update)
        torch.autograd.graph.increment_version(stored)  # autograd is off inside a dispatch
    return map_only(Tensor, lambda t: origins.get(id(t), t), result)


# Ops that can do without a decoded copy. Each returns None where it cannot.


def _to_copy(weight: FrozenWeight, **options: Any) -> Tensor | None:
    """A move to another device keeps the weight compressed, in a format for that device."""
    layout, device = weight.stored_layout, options.get("device") or weight.device
    moves = device != weight.device and device.type in ("cpu", "cuda")
    if not moves or options.get("dtype") not in (None, weight.dtype):
        return None
    if not weight._is_whole():
        return None
    if layout.weight_dtype != torch.int16:
        matrix = _formats.decode(weight.stored, layout.out_features, layout.in_features)
        return FrozenWeight(_formats.arranged(matrix.to(device)), layout)
    values = weight.decoded().to(device)
    stored, _ = _formats.encode_first(values.t() if layout.transposed else values, torch.int16)
    return values if stored is None else FrozenWeight(stored, layout)


def _detach(weight: FrozenWeight) -> Tensor:
    """What `_view` would give, in a third of the time. Making a parameter calls it."""
    geometry = weight.shape, weight.stride(), weight.storage_offset()
    alias = FrozenWeight(weight.stored, weight.stored_layout, *geometry)
    return as_alias(aten.detach.default, (weight,), {}, alias)


def _embedding(weight: Tensor, indices: Tensor, *_: Any) -> Tensor | None:
    if not isinstance(weight, FrozenWeight) or weight.as_transpose is not False:
        return None
    if indices.dtype not in (torch.int32, torch.int64):
        return None
    count, width = weight.shape
    rows = _formats.decode_rows(weight.stored, indices.reshape(-1).long(), count, width)
    return rows.to(weight.dtype).view(*indices.shape, width)


def _mm(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    """Serves code that multiplies by a layer's weight without calling the layer."""
    if isinstance(x, FrozenWeight) or not isinstance(weight, FrozenWeight):
        return None
    if isinstance(bias, FrozenWeight) or x.dim() != 2 or not weight.as_transpose:
        return None
    if x.dtype == torch.float64:
        return None
    if _formats.is_packed(weight.stored):
        return ops.linear_packed(x, weight.stored, weight.stored_layout.out_features, bias)
    return ops.linear(x, weight.stored, bias)


def _addmm(bias: Tensor, x: Tensor, weight: Tensor, **scales: float) -> Tensor | None:
    return None if scales else _mm(x, weight, bias)


_SHORTCUTS: dict[Any, Callable[..., Tensor | None]] = {
    aten._to_copy.default: _to_copy,
    aten.detach.default: _detach,
    aten.embedding.default: _embedding,
    aten.mm.default: _mm,
    aten.addmm.default: _addmm,
}
