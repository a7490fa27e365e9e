"""What one run of a module on symbols records."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor

from ..torch_private import without_function_modes


class Unfusable(BaseException):
    """Says why the module must run its own code. No `except Exception` in that code catches it."""


def refuse(what: str) -> NoReturn:
    raise Unfusable(what)


class Call:
    """The arguments of one call of a module, flattened."""

    __slots__ = ("objects", "tensors", "traced")

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.objects: list[Any] = []  # those of which only a description is in the key
        self.traced = False


class State(Protocol):
    """Tensors that a program finds in an argument, such as a cache, and its effect on that."""

    def tensors(self, call: Call) -> list[Tensor]:
        """Changes nothing that the caller sees. Raises RuntimeError if the program cannot run."""

    def commit(self, call: Call, tensors: list[Tensor]) -> None:
        """After the program has run."""


@dataclass(eq=False)
class Node:
    op: str
    args: tuple[Any, ...]
    dtype: torch.dtype
    width: int = 0  # of its rows


@dataclass
class Trace:
    call: Call
    conditions: list[tuple[Callable[[Call], Any], Any]] = field(default_factory=list)
    attributes: list[tuple[object, str]] = field(default_factory=list)  # that must not be rebound
    states: list[State] = field(default_factory=list)
    held: int = 0  # how many tensors the states give
    appends: list[Node] = field(default_factory=list)
    unchanged: list[tuple[dict, dict]] = field(default_factory=list)  # stand-ins, and as they were

    def decide(self, question: Callable[[Call], Any]) -> Any:
        """The answer for this call, which the program then needs of every call."""
        with without_function_modes():
            answer = question(self.call)
        self.conditions.append((question, answer))
        return answer


class Opaque:
    """Stands for a value that the code may pass along, but not look at."""

    def _refuse(self, *_: Any) -> NoReturn:
        refuse("it reads an argument that only its own code can follow")

    __bool__ = __len__ = __iter__ = __getitem__ = __setitem__ = __contains__ = _refuse
    __eq__ = __ne__ = __index__ = __getattr__ = __setattr__ = __call__ = _refuse  # type: ignore[assignment]
    __hash__ = __repr__ = _refuse  # type: ignore[assignment]

    @property  # type: ignore[misc]
    def __class__(self) -> NoReturn:  # type: ignore[override]
        self._refuse()


def _comparison(compare: Callable[[Any, Any], bool]) -> Any:
    def method(self: "Length", other: Any) -> bool:
        if other is self:
            return compare(0, 0)
        read = self.read
        if isinstance(other, Length):
            read_other = other.read
            return self.trace.decide(lambda call: compare(read(call), read_other(call)))
        return self.trace.decide(lambda call: compare(read(call), other))

    return method


class Length:
    """A size that differs from call to call. It can be passed to `view`, and compared."""

    def __init__(self, trace: Trace, read: Callable[[Call], int]) -> None:
        self.trace, self.read = trace, read

    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)

    def __bool__(self) -> bool:
        return self != 0
