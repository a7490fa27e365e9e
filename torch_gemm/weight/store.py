"""The values that a compressed weight and all its views share.

They are compressed until they are written to, and from then on ordinary memory. In between:

- The *mirror* is a decoded copy, which lives while a tensor needs real memory to be read from.
- A *loan* hands the mirror to code that may write to it unseen: an op, a collective or an array.
  While a loan lives, the mirror is the weight. Afterwards it is compared with the compressed form,
  and the weight thaws only if a bit has changed.
"""

import os
import threading
import weakref
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ..formats import ORIGINAL, Format
from ..native import PRECISIONS
from ..ops.layer_call import how
from ..torch_private import real_tensors
from .geometry import Geometry, Spec
from .memory import Reservation, SharedFile

_BLOCK = 1 << 19  # elements that are decoded at a time


def _nothing() -> None:
    """A dead weak reference."""


class Store:
    lock = threading.RLock()  # for changes of state, which are rare

    WATCHED = "_state", "_lent", "shared"  # while these stay, `current` gives the same

    _mirror: Callable[[], UntypedStorage | None] = staticmethod(_nothing)
    _loan: Callable[[], UntypedStorage | None] = staticmethod(_nothing)
    _lent: Tensor | None = None  # the mirror, from a loan's start until it is settled
    _pages: Reservation | None = None
    shared: SharedFile | None = None  # where all processes thaw it to

    def __init__(self, spec: Spec, format: Format, stored: Tensor) -> None:
        """In the original format, `stored` is any tensor on the memory that the views address."""
        self.spec, self.device = spec, stored.device
        self._set(format, stored)

    def __reduce__(self) -> Any:
        """None, for libraries that copy a tensor's attributes to an ordinary copy of it."""
        return type(None), ()

    def _set(self, format: Format, stored: Tensor) -> None:
        self._state = format, stored
        self._floats: Tensor | None = None
        # For a layer's call: the stored matrix and each precision's `how`. None: ask `current`.
        self.ready: tuple[Tensor, dict[str, int]] | None = None
        if format is not ORIGINAL and self._lent is None and self.shared is None:
            self.ready = self.call(format, stored)

    def call(self, format: Format, stored: Tensor) -> tuple[Tensor, dict[str, int]]:
        weight = format.kernel_name, *self.spec.matrix_shape
        return stored, {asked: how(format.precision_for(asked), *weight) for asked in PRECISIONS}

    def current(self) -> tuple[Format, Tensor]:
        """The format that the values are in now, and their stored form."""
        if self._lent is None and self.shared is None:
            return self._state
        with self.lock:
            self._settle()
            return self._state if self._lent is None else (ORIGINAL, self._lent)

    @property
    def is_lent(self) -> bool:
        return self.current()[0] is not self._state[0]

    @property
    def is_fake(self) -> bool:
        return type(self._state[1]) not in (Tensor, torch.nn.Parameter)

    @cached_property
    def placeholder(self) -> UntypedStorage:
        return UntypedStorage(self.spec.nbytes, device="meta")

    def as_floats(self, stored: Tensor) -> Tensor:
        """The same tensor at each call."""
        if stored.is_floating_point():
            return stored
        if self._floats is None:
            with torch.inference_mode(False), real_tensors():
                self._floats = stored.view(torch.float16)
        return self._floats

    def read(self, view: Geometry) -> Tensor:
        """The view's values, not to be written to unless the weight has thawed."""
        format, stored = self.current()
        if format is ORIGINAL and self.is_fake and view == Geometry.of(stored):
            return stored  # a graph may write to its input, but not to a view of it
        if format is ORIGINAL and view.dtype == stored.dtype:
            return stored.as_strided(view.size, view.stride, view.offset)
        if format is ORIGINAL or view.dtype != self.spec.dtype or self._mirror() is not None:
            return view.over(self.mirror())
        return self.decoded(view, format, stored)

    def decoded(self, view: Geometry, format: Format, stored: Tensor) -> Tensor:
        """In new memory. Only the rows that the view touches are decoded."""
        if 0 in view.size:
            return stored.new_empty(view.size, dtype=view.dtype)
        spec = self.spec
        height = spec.height if spec.transposed else 1  # of what is decoded whole
        size = height * spec.in_features
        features = range(view.offset // size * height, -(-view.reach() // size) * height)
        values = self._decode(format, stored, features)
        if spec.transposed:
            values = values.view(-1, height, spec.in_features).mT.contiguous()
        return values.as_strided(view.size, view.stride, view.offset % size)

    def mirror(self) -> UntypedStorage:
        with self.lock:
            format, stored = self.current()
            if format is ORIGINAL:
                return stored.untyped_storage()
            if (memory := self._mirror()) is None:
                self._pages = self._pages or Reservation(self.spec.nbytes, stored.device, self.lock)
                memory = self._pages.take()
                self._fill(memory)
                self._mirror = weakref.ref(memory)
            return memory

    def holds(self, memory: UntypedStorage) -> bool:
        """Whether that storage has the present values."""
        format, stored = self.current()
        own = stored.untyped_storage() if format is ORIGINAL else self._mirror()
        return memory is own or memory is self._loan()

    def lend(self) -> UntypedStorage:
        """The loan lasts while anything uses the storage returned, and until `current` is asked."""
        with self.lock, torch.inference_mode(False), real_tensors():
            if (loan := self._loan()) is None:
                memory = self._lent.untyped_storage() if self._lent is not None else self.mirror()
                everything = Geometry((memory.nbytes(),), (1,), 0, torch.uint8).over(memory)
                loan = torch.from_dlpack(everything).untyped_storage()  # one of its own, to watch
                self._loan = weakref.ref(loan)
                if self._state[0] is not ORIGINAL:
                    self._lent, self.ready = self.spec.whole.over(memory), None
            return loan

    def thaw(self) -> Tensor:
        """Returns the stored tensor of the original format."""
        with self.lock, torch.inference_mode(False):
            if self._state[0] is not ORIGINAL:
                self._adopt(self.spec.whole.over(self.mirror()))
            return self._state[1]

    def replace(self, spec: Spec, format: Format, stored: Tensor) -> None:
        """Compresses the same weight anew. Views and arrays that are alive see its new values."""
        with self.lock, torch.inference_mode(False):
            if self.spec.is_foreign:  # whose values are not ours to round
                self._loan = _nothing
            elif self._state[0] is ORIGINAL:
                self._mirror = weakref.ref(self._state[1].untyped_storage())
            loan, memory = self._loan(), None
            if loan is not None:
                memory = self._mirror()
            self.spec, self._lent = spec, None if memory is None else spec.whole.over(memory)
            self._set(format, stored)
            if (memory := self._mirror()) is not None:
                self._fill(memory)

    def share(self, file: SharedFile | None = None) -> None:
        with self.lock:
            if self.shared is None:
                self.current()
                format, stored = self._state
                stored.share_memory_()
                if format is not ORIGINAL and stored.is_cpu:
                    self._compressed = self._state
                    self.shared, self.ready = file or SharedFile(self.spec.nbytes), None

    def shared_state(self) -> tuple[str, Tensor, SharedFile | None]:
        """What another process needs. Once the file is filled, it finds that out for itself."""
        format, stored = self._compressed if self.shared else self._state
        return format.name, stored, self.shared

    def _settle(self) -> None:
        with torch.inference_mode(False), real_tensors():
            if self._lent is not None and self._loan() is None:
                lent = self._lent
                if any(not _same_bits(*pair) for pair in self._beside_decoded(lent)):
                    return self._adopt(lent)
                self._lent = None
                self._set(*self._state)
            behind = self._lent is None and self._state[0] is not ORIGINAL
            if behind and self.shared and self.shared.filled:
                self._set(ORIGINAL, self.spec.whole.over(self.shared.memory))

    def _adopt(self, whole: Tensor) -> None:
        if self.shared:  # another process may have written too, so only the changes go in
            with self.shared.filling(self._fill) as memory:
                common = self.spec.whole.over(memory)
                for (own, before), (target, _) in zip(
                    self._beside_decoded(whole), self._beside_decoded(common), strict=True
                ):
                    changed = _bits(own) != _bits(before)
                    target[changed] = own[changed]
            whole = common
        self._lent = None
        self._set(ORIGINAL, whole)

    def _fill(self, memory: UntypedStorage) -> None:
        with torch.inference_mode(False), real_tensors():
            for part, values in self._beside_decoded(self.spec.whole.over(memory)):
                part.copy_(values)

    def _beside_decoded(self, whole: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each block of `whole`, with the compressed form's values for it."""
        step, height = -(-_BLOCK // self.spec.in_features // 64) * 64, self.spec.height
        for index, matrix in enumerate(self.spec.matrices(whole)):
            for first in range(0, height, step):
                rows = range(index * height + first, index * height + min(first + step, height))
                yield matrix[first : first + step], self._decode(*self._state, rows)

    def _decode(self, format: Format, stored: Tensor, rows: range) -> Tensor:
        indices = torch.arange(rows.start, rows.stop, device=stored.device)
        return format.decode(stored, self.spec.matrix_shape, indices, self.spec.dtype)


def _bits(values: Tensor) -> Tensor:
    return values.view(torch.int32 if values.element_size() == 4 else torch.int16)


def _same_bits(first: Tensor, second: Tensor) -> bool:
    return torch.equal(_bits(first), _bits(second))


os.register_at_fork(
    before=Store.lock.acquire, after_in_parent=Store.lock.release, after_in_child=Store.lock.release
)
