"""Watches all that a module's code could have read while it was traced."""

import ctypes
import gc
import sys
import threading
from collections.abc import Callable, Iterable
from itertools import chain
from types import FrameType, ModuleType
from typing import Any

from torch import nn

from ..native import CPU_LIBRARY
from ..torch_private import global_hooks, module_tables
from .trace import refuse

# Code from anywhere else might have effects that a trace cannot see.
_TRUSTED = {"torch", "torch_gemm", "builtins", "math", "inspect", "functools", "collections"}
_TRUSTED |= {"typing", "contextlib", "enum", "abc", "_abc", "_collections_abc", "_operator"}
_TRUSTED |= {"_contextvars"}
_one_at_a_time = threading.Lock()
_unchanged = ctypes.PyDLL(CPU_LIBRARY).fastgemm_unchanged  # csrc/python/unchanged.cpp


def _overridden(owner: object, name: str) -> list[type]:
    """The base classes whose definitions of `name` a class hides, and may still call."""
    bases = owner.__mro__ if isinstance(owner, type) else ()
    return [base for base in bases if name in vars(base)][1:]


class Guards:
    """Never holds the module itself, which the table of programs must be able to let go of."""

    def __init__(self, module: nn.Module, settings: Iterable[dict]) -> None:
        tables = [*global_hooks(), *settings]
        attributes: list[tuple[object, str]] = []
        for each in module.modules():
            tables += [vars(each), *module_tables(each, hooks=each is not module)]
            tables += [v for k, v in vars(each).items() if type(v) in (list, dict) and k[0] != "_"]
            attributes += [(type(each), name) for name in ("forward", "__call__")]
            attributes += [(each, "__class__")] * (each is not module)
        self._tables = list({id(table): table for table in tables}.values())
        self._copies = [dict(dict.items(t)) if isinstance(t, dict) else t[:] for t in self._tables]
        self._attributes: dict[tuple[int, str], tuple[object, str, object]] = {}
        self.add(attributes)

    def add(self, attributes: Iterable[tuple[object, str]]) -> None:
        """What is watched already keeps its value, so that no change in between is missed."""
        for owner, name in attributes:
            for each in (owner, *_overridden(owner, name)):
                value = getattr(each, name, self)
                if value is getattr(each, name, None):  # no bound method, say
                    self._attributes.setdefault((id(each), name), (each, sys.intern(name), value))
        words, contents = [len(self._tables), len(self._attributes)], list[object]()
        for table, copy in zip(self._tables, self._copies, strict=True):
            words += id(table), isinstance(copy, list), len(copy)
            contents += copy if isinstance(copy, list) else chain(*copy.items())
        words += map(id, chain(*self._attributes.values(), contents))
        self._words = (ctypes.c_ssize_t * len(words))(*words)

    def hold(self) -> bool:
        try:
            return _unchanged(self._words) != 0
        except AttributeError:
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
