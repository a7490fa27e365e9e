"""What state_dict returns for a compressed weight."""

import copy
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from ._internals import is_alias_of, leaves, map_only, without_subclasses


class StateTensor(Tensor):
    """The decoded values of a weight, in real memory, so that any serializer can read them.

    A state_dict entry is an alias of its parameter, so a write to this tensor or to a view of it
    is passed on to the weight. Results, copies and pickles are ordinary tensors.
    """

    _whole: Tensor
    _weight: Tensor

    @classmethod
    def of(cls, weight: Tensor) -> "StateTensor":
        with torch.inference_mode(False):
            values = weight.clone()  # which decodes it
        return cls._linked(values, values, weight)

    @staticmethod
    def _linked(view: Tensor, values: Tensor, weight: Tensor) -> "StateTensor":
        with torch.inference_mode(False):  # an inference tensor does not count its writes
            self = view.as_subclass(StateTensor)
        self._whole, self._weight = values, weight
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_subclasses():
            operands = [t for t in leaves((args, kwargs)) if isinstance(t, StateTensor)]
            versions = [t._version for t in operands]
            result = func(*args, **(kwargs or {}))
            for operand, version in zip(operands, versions, strict=True):
                if operand._version != version:
                    operand._weight.detach().copy_(operand._whole)

            def link(tensor: Tensor) -> Tensor:
                if type(tensor) is not Tensor or tensor.layout != torch.strided:
                    return tensor
                for operand in operands:
                    if is_alias_of(tensor, operand):
                        return cls._linked(tensor, operand._whole, operand._weight)
                return tensor

            return map_only(Tensor, link, result)

    @property
    def _is_param(self) -> bool:
        return False

    @_is_param.setter
    def _is_param(self, value: bool) -> None:
        """nn.Parameter sets this, as in load_state_dict(assign=True): become an ordinary one."""
        self.__dict__.clear()
        self.__class__ = nn.Parameter  # type: ignore[assignment]

    def _plain(self) -> Tensor:
        with without_subclasses():
            return self.detach()

    def numpy(self, *, force: bool = False) -> Any:
        """Read-only, because a write to the array could not reach the weight."""
        array = self._plain().numpy(force=force)
        array.flags.writeable = False
        return array

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._plain())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self._plain(), memo)


def save_decoded(destination: dict[str, Any], key: str) -> None:
    """Decodes the frozen weight under `key`. Tied weights get one tensor, and are saved once."""
    weight = destination[key]
    first_key, first = _last_saved.get(id(weight.stored), (key, lambda: None))
    if first_key != key and first() is not None and destination.get(first_key) is first():
        destination[key] = first()
        return
    entry = destination[key] = StateTensor.of(weight)
    address = id(weight.stored)
    _last_saved[address] = key, weakref.ref(entry, lambda _: _last_saved.pop(address, None))


# For each stored tensor, its latest state_dict entry and the key of that, while the entry lives.
_last_saved: dict[int, tuple[str, Any]] = {}
