"""Watches all that a module's code could have read while it was traced."""

import gc
import sys
import threading
from collections.abc import Callable, Iterable
from operator import is_
from types import FrameType, ModuleType
from typing import Any

from torch import nn

from ..torch_private import global_hooks, module_tables
from .trace import refuse

# Code from anywhere else might have effects that a trace cannot see.
_TRUSTED = {"torch", "torch_gemm", "builtins", "math", "inspect", "functools", "collections"}
_TRUSTED |= {"typing", "contextlib", "enum", "abc", "_abc", "_collections_abc", "_operator"}
_TRUSTED |= {"_contextvars"}
_one_at_a_time = threading.Lock()


def _overridden(owner: object, name: str) -> list[type]:
    """The base classes whose definitions of `name` a class hides, and may still call."""
    bases = owner.__mro__ if isinstance(owner, type) else ()
    return [base for base in bases if name in vars(base)][1:]


class Guards:
    """Never holds the module itself, which the table of programs must be able to let go of."""

    def __init__(self, module: nn.Module, settings: Iterable[dict]) -> None:
        tables = [*global_hooks(), *settings]
        self._attributes: dict[tuple[int, str], object] = {}
        for each in module.modules():
            tables += [vars(each), *module_tables(each, hooks=each is not module)]
            tables += [v for k, v in vars(each).items() if type(v) in (list, dict) and k[0] != "_"]
            self.add((type(each), name) for name in ("forward", "__call__"))
            self.add([(each, "__class__")] * (each is not module))
        self._tables = list({id(table): table for table in tables}.values())
        self._copies = [dict(t) if isinstance(t, dict) else list(t) for t in self._tables]

    def add(self, attributes: Iterable[tuple[object, str]]) -> None:
        for owner, name in attributes:
            for each in (owner, *_overridden(owner, name)):
                if getattr(each, name, self) is getattr(each, name, None):  # no bound method, say
                    self._attributes[id(each), name] = each
        self._owners = list(self._attributes.values())
        self._names = [name for _, name in self._attributes]
        self._values = list(map(getattr, self._owners, self._names))

    def hold(self) -> bool:
        try:
            found = map(getattr, self._owners, self._names)
            return self._tables == self._copies and all(map(is_, found, self._values))
        except (RuntimeError, ValueError, AttributeError):  # tensors have no truth value
            return False

    def undo_symbols(self) -> None:
        """Puts back what the traced code has changed, since its own run is still to come."""
        for table, copy in zip(self._tables, self._copies, strict=True):
            if isinstance(table, list):
                table[:] = copy
                continue
            table.update(copy)
            for name in set(table) - set(copy):
                del table[name]


class Profiler:
    """It refuses untrusted code, and notes what the library's code names."""

    def __init__(self, packages: set[str]) -> None:
        self._packages, self._seen = packages, set[Any]()
        self.attributes: list[tuple[object, str]] = []

    def watch(self, work: Callable[[], Any]) -> Any:
        """The collector waits meanwhile, or it would run anyone's finalizers in here."""
        with _one_at_a_time:
            collects = gc.isenabled()
            gc.disable()
            sys.setprofile(self)
            try:
                result = work()
                watched = sys.getprofile() is self  # a refusal that was swallowed ends the watch
            finally:
                sys.setprofile(None)
                if collects:
                    gc.enable()
        return result if watched else refuse("it hides errors")

    def __call__(self, frame: FrameType, event: str, arg: Any) -> None:
        home = frame.f_globals.get("__name__") or ""
        package = home.partition(".")[0]
        if event == "c_call" and package in self._packages:
            owner = getattr(arg, "__module__", None) or type(getattr(arg, "__self__", 0)).__module__
            if owner.partition(".")[0] not in _TRUSTED:
                refuse(f"it calls {owner}.{arg.__name__}")
        if event != "call" or frame.f_code.co_filename == "<string>":  # a dataclass's own methods
            return
        if package not in self._packages | _TRUSTED:
            refuse(f"it runs code from {home}")
        if package in self._packages or home.startswith("torch.nn.modules"):
            self._note(frame, sys.modules.get(home))

    def _note(self, frame: FrameType, home: ModuleType | None) -> None:
        names, kind = frame.f_code.co_names, type(frame.f_locals.get("self"))
        is_machinery = frame.f_globals["__name__"] == "torch.nn.modules.module"
        if is_machinery or (frame.f_code, kind) in self._seen:
            return
        self._seen.add((frame.f_code, kind))
        owners, modules = [kind] * (kind is not type(None)), [home] if home else []
        for module in modules:  # as in `nn.functional.gelu`
            members = [vars(module)[name] for name in names if name in vars(module)]
            modules += [m for m in members if isinstance(m, ModuleType) and m not in modules]
            self.attributes += [
                (module, name)
                for name in names
                if not isinstance(vars(module).get(name, sys), ModuleType)
            ]
        self.attributes += [(owner, n) for owner in owners for n in (*names, frame.f_code.co_name)]
