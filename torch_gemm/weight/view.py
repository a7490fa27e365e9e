"""A tensor whose values are a store's."""

from typing import Any, TypeVar

import torch
from torch import Tensor, UntypedStorage

from ..formats import ORIGINAL
from ..torch_private import make_wrapper
from .geometry import Geometry, Spec
from .store import Store

DATA: Any = Tensor.data
V = TypeVar("V", bound="View")


class View(Tensor):
    """Its sizes, strides and offset address the contiguous weight that its store stands for.

    Its own storage is either empty or a copy of the values, and ops never read it.
    """

    _fastgemm_store: Store
    # False if this is the whole [out_features, in_features] matrix, True if it is the transpose of
    # that, and None for any other view.
    _fastgemm_flipped: bool | None

    @classmethod
    def of(
        cls: type[V],
        store: Store,
        view: Geometry | None = None,
        memory: UntypedStorage | None = None,
    ) -> V:
        whole, transposed = store.spec.whole, store.spec.transposed
        view = view or whole
        # Never an inference tensor, which could not be a view of a weight made outside that mode.
        with torch.inference_mode(False):
            self = make_wrapper(cls, view, store.device, memory)
        flipped = transposed if view == whole else None
        if flipped is None and not store.spec.stack and view == whole.transposed():
            flipped = not transposed
        self._fastgemm_store, self._fastgemm_flipped = store, flipped
        return self

    def _own_memory(self) -> UntypedStorage | None:
        """Its storage, if that has the present values."""
        memory = Tensor.untyped_storage(self)
        return memory if self._fastgemm_store.holds(memory) else None

    def _view(self: V, view: Geometry) -> V:
        return self.of(self._fastgemm_store, view, self._own_memory())

    def _alias(self, other: Tensor) -> None:
        """Makes this very tensor an alias of `other`. Autograd keeps all that it knows of it."""
        if not isinstance(other, View):
            store = Store(Spec.of_foreign(other.dtype), ORIGINAL, other)
            other = self.of(store, Geometry.of(other), other.untyped_storage())
        DATA.__set__(self, other)
        self._fastgemm_store, self._fastgemm_flipped = (
            other._fastgemm_store,
            other._fastgemm_flipped,
        )

    def _move_to(self, memory: UntypedStorage) -> None:
        self._alias(self.of(self._fastgemm_store, Geometry.of(self), memory))

    def _take_memory(self) -> None:
        """Gives it a decoded copy to keep, for native code that reads it without dispatching."""
        self._move_to(self._fastgemm_store.mirror())

    def _borrowed(self) -> Tensor:
        """An ordinary tensor, through which the weight can be read and written."""
        plain = Geometry.of(self).over(self._fastgemm_store.lend())
        return plain.requires_grad_(self.requires_grad)


def store_of(tensor: Tensor | None) -> Store | None:
    return tensor._fastgemm_store if isinstance(tensor, View) else None
