"""FrozenWeight: a tensor that reports its original dtype and shape, and is stored compressed."""

import copy
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, UntypedStorage, nn

from .. import torch_private
from ..formats import FORMATS, ORIGINAL, PANELS, WEIGHT_DTYPES, dtype_name
from . import dispatch
from .geometry import Geometry, Spec
from .memory import SharedFile
from .store import Store
from .swap import swap, user_marks
from .view import DATA, View


class SavedForm(NamedTuple):
    """The arguments of `restore_weight`."""

    stored: Tensor
    out_features: int
    in_features: int
    transposed: bool
    dtype: torch.dtype
    weight_dtype: torch.dtype | None
    requires_grad: bool
    format_name: str
    marks: dict[str, Any]
    stack: int


class FrozenWeight(View):
    """A compressed weight, or a view of one. It behaves as an ordinary tensor of the same values.

    Products and row look-ups read the stored form. Other reads decode it, and a write thaws it.
    """

    __torch_function__ = torch_private.NO_TORCH_FUNCTION  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, data: Tensor, requires_grad: bool = True, **marks: Any) -> Any:  # type: ignore[no-untyped-def]
        """For libraries that make a new parameter of an old one's type."""
        parameter = nn.Parameter(data, requires_grad)
        vars(parameter).update({k: v for k, v in marks.items() if not k.startswith("_fastgemm")})
        return parameter

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return dispatch.run(func, args, kwargs or {})

    # What torch.compile and torch.export use to trace through to the stored form.

    @property
    def stored(self) -> Tensor:
        return self._fastgemm_store.current()[1]

    @property
    def _fastgemm_inner(self) -> Tensor:
        """`stored`, in a floating-point type: torch.export gives it this tensor's requires_grad."""
        return self._fastgemm_store.as_floats(self.stored)

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        store = self._fastgemm_store
        view = self.storage_offset(), self.dtype
        return ["_fastgemm_inner"], (tuple(store.spec), store.current()[0].name, *view)

    @staticmethod
    def __tensor_unflatten__(inner: Any, context: Any, size: Any, stride: Any) -> "FrozenWeight":
        spec, format, *view = context
        store = Store(Spec(*spec), FORMATS[format], inner["_fastgemm_inner"])
        return FrozenWeight.of(store, Geometry(tuple(size), tuple(stride), *view))

    def _stable_hash_for_caching(self) -> str:
        stored = self.stored
        views = Geometry.of(self), Geometry.of(stored), self.device, self.requires_grad
        return repr((views, self.__tensor_flatten__()))

    # Tensor methods that do not pass through __torch_dispatch__.

    def _set_data(self, values: Tensor) -> None:
        if not isinstance(values, Tensor):
            raise TypeError(f"Variable data has to be a tensor, but got {type(values).__name__}")
        with torch.inference_mode(False):
            if values.is_meta and isinstance(self, nn.Parameter):
                swap(self, nn.Parameter(values, False))
            else:
                self._alias(values.detach())

    data = property(DATA.__get__, _set_data)  # type: ignore[assignment]

    def untyped_storage(self) -> UntypedStorage:
        store = self._fastgemm_store
        if store.is_fake:
            return super().untyped_storage()
        if torch_private.is_making_fakes():  # which asks only to learn who shares it
            return store.placeholder
        memory = self._own_memory()
        return store.lend() if memory is None else memory

    def data_ptr(self) -> int:
        """Always the same address, but it holds the values only until the weight is next used."""
        return self.untyped_storage().data_ptr() + int(self.storage_offset()) * self.element_size()

    def const_data_ptr(self) -> int:
        return self.data_ptr()

    def contiguous(self, memory_format: torch.memory_format = torch.contiguous_format) -> Tensor:
        """A view gets real memory, since torch.distributed scatters views without dispatching."""
        result = super().contiguous(memory_format=memory_format)
        if result is self and not (isinstance(self, nn.Parameter) or self._fastgemm_store.is_fake):
            self._take_memory()
        return result

    def numpy(self, *, force: bool = False) -> np.ndarray:
        return self._borrowed().numpy(force=force)

    def __dlpack__(self, **options: Any) -> Any:  # type: ignore[override]
        return self._borrowed().__dlpack__(**options)

    def tolist(self) -> Any:
        return self._fastgemm_store.read(Geometry.of(self)).tolist()

    def apply_(self, callable: Any) -> Tensor:
        self._borrowed().apply_(callable)
        return self

    def map_(self, other: Tensor, callable: Any) -> Tensor:  # type: ignore[override]
        self._borrowed().map_(other.clone(), callable)
        return self

    def share_memory_(self) -> "FrozenWeight":
        self._fastgemm_store.share()
        return self

    def is_shared(self) -> bool:
        return self._fastgemm_store.shared is not None or self.stored.is_shared()

    def __repr__(self) -> str:  # type: ignore[override]
        format = self._fastgemm_store.current()[0]
        label = dtype_name(format.weight_dtype or self.dtype)
        values = list(self.shape) if self._fastgemm_store.is_fake else self.detach().clone()
        return f"FrozenWeight({label}, {values})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A compressed parameter keeps its format. Anything else is saved as an ordinary tensor."""
        if (arguments := self._saved_form()) is None:
            return self._ordinary().__reduce_ex__(protocol)
        return restore_weight, tuple(arguments)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if (arguments := self._saved_form()) is None:
            return copy.deepcopy(self._ordinary(), memo)
        return restore_weight(arguments.stored.clone(), *copy.deepcopy(arguments[1:], memo))

    def _saved_form(self) -> SavedForm | None:
        store = self._fastgemm_store
        format, stored = store.current()
        is_whole = self._fastgemm_flipped is store.spec.transposed
        if format is ORIGINAL or not is_whole or not isinstance(self, nn.Parameter):
            return None
        rest: dict[str, Any] = {"requires_grad": self.requires_grad, "format_name": format.name}
        return SavedForm(stored, **store.spec._asdict(), **rest, marks=user_marks(self))

    def _ordinary(self) -> Tensor:
        store, view = self._fastgemm_store, Geometry.of(self)
        values = store.read(view) if store.is_fake else view.over(store.mirror())
        values = nn.Parameter(values) if isinstance(self, nn.Parameter) else values
        vars(values).update(user_marks(self))
        return values.requires_grad_(self.requires_grad)


def _unnamed_format(stored: Tensor) -> str:
    """Release 0.2.0 did not name a weight's format, which its type and rank then gave away."""
    return PANELS.name if stored.dim() == 3 else dtype_name(stored.dtype)


def restore_weight(
    stored: Tensor,
    out_features: int,
    in_features: int,
    transposed: bool,
    dtype: torch.dtype,
    weight_dtype: torch.dtype | None,
    requires_grad: bool,
    format_name: str | None = None,
    marks: dict[str, Any] | None = None,
    stack: int = 0,
) -> nn.Parameter:
    """Builds a compressed parameter. Pickles call this, so its arguments are only ever added to."""
    format_name = format_name or _unnamed_format(stored)
    if format_name not in FORMATS or weight_dtype not in WEIGHT_DTYPES:
        raise RuntimeError(f"A weight in the format '{format_name}' needs a newer torch_gemm.")
    format, device = FORMATS[format_name], stored.device
    if stack < 0 or out_features % (stack or 1):
        raise RuntimeError(f"A weight of {out_features} rows is no stack of {stack} matrices.")
    spec = Spec(out_features, in_features, transposed, dtype, weight_dtype, stack)
    weight: Tensor
    if stored.is_meta:  # by torch.load(map_location=...), as below
        weight = torch.empty(spec.whole.size, dtype=dtype, device=device)
    else:
        stored = stored if device.type in format.devices else stored.cpu()
        if type(stored) is Tensor:
            format.check(stored, spec.matrix_shape)
        weight = FrozenWeight.of(Store(spec, format, stored)).to(device)
    parameter = nn.Parameter(weight, requires_grad)
    vars(parameter).update(marks or {})
    return parameter


def _reduce_for_process(weight: FrozenWeight) -> Any:
    """As for any tensor that is sent to another process, both then share its memory."""
    store = weight.share_memory_()._fastgemm_store
    state = store.spec, *store.shared_state(), Geometry.of(weight)
    return _rebuild_shared, (*state, isinstance(weight, nn.Parameter), weight.requires_grad)


def _rebuild_shared(
    spec: Spec,
    format: str,
    stored: Tensor,
    file: SharedFile | None,
    view: Geometry,
    is_parameter: bool,
    requires_grad: bool,
) -> Tensor:
    store = Store(spec, FORMATS[format], stored)
    store.share(file)
    weight = FrozenWeight.of(store, view)
    return (nn.Parameter(weight) if is_parameter else weight).requires_grad_(requires_grad)


def _before_data_assignment(target: Tensor, source: Tensor) -> None:
    """An ordinary tensor that takes a weight as its `data` borrows it while it keeps it."""
    if isinstance(source, View) and not (
        isinstance(target, View) or source._fastgemm_store.is_fake
    ):
        source._move_to(source._fastgemm_store.lend())


torch_private.hide_from_compiler(*vars(FrozenWeight).values(), *vars(View).values())
ForkingPickler.register(FrozenWeight, _reduce_for_process)
torch_private.watch_data_assignments(_before_data_assignment)
