"""A module's programs: one for each kind of call, made when that kind is first seen."""

import contextvars
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, is_grad_enabled, nn

from ..native import FLOATING
from ..nn.eager_first import NOT_RUN
from ..ops.layer_call import run_program
from ..threads import on_new_thread
from ..torch_private import any_requires_grad
from .code import Writer
from .guards import Guards, Profiler
from .steps import lower
from .symbols import Symbol
from .trace import Call, Opaque, Trace, Unfusable, refuse
from .vocabulary import Vocabulary

_PLAIN = {type(None), bool, int, float, str}
_MOST_VARIANTS = 32


class Library(Protocol):
    """What fusion needs to know of the library that a module's code is from."""

    packages: set[str]  # whose code has no effects but on its module and its arguments

    def settings(self, module: nn.Module) -> Iterable[dict]:
        """Other tables than the modules' own, which their code reads."""

    def context(self) -> Any:
        """A key for what the code reads from elsewhere."""

    def prepare(self, module: nn.Module) -> None:
        """In a copy of the caller's context, before a trace. It may refuse the module."""

    def describe(self, argument: Any) -> Any:
        """A key for an argument that the code may look into, or None."""

    def stand_in(self, trace: Trace, main: Symbol, index: int) -> Any:
        """For the described argument that is `objects[index]` of the call."""


class Program:
    """For calls that meet its conditions. Without `code`, `refusal` says why there is none."""

    code: Tensor | None = None
    refusal = ""

    def __init__(self, trace: Trace) -> None:
        self.conditions, self.states = trace.conditions, trace.states

    def write(self, trace: Trace, output: Any) -> None:
        """`output` is what `forward` returned: one computed tensor, alone or in a tuple."""
        items = list(output) if type(output) is tuple else [output]
        if not all(type(item) in _PLAIN or isinstance(item, Symbol) for item in items):
            refuse("it returns more than tensors")
        computed = [i for i in items if isinstance(i, Symbol) and i.node.op != "input"]
        if len(computed) != 1 or computed[0].form != "rows":
            refuse("it does not return just one new tensor")
        writer = Writer(trace, lower(computed[0].node, trace.appends))
        self.arguments, self.constants = writer.arguments, writer.constants
        self.parameters, self.is_tuple = writer.parameters, type(output) is tuple
        # Each item of the output: the index of an argument, or -1 for the result; or else itself.
        self.output = [
            (-1 if item is computed[0] else item.node.args[0], None)
            if isinstance(item, Symbol)
            else (None, item)
            for item in items
        ]
        self.code = writer.code

    def run(self, call: Call) -> Any:
        tensors = call.tensors
        if self.code is None or (is_grad_enabled() and any_requires_grad(*self.parameters)):
            return NOT_RUN
        operands = [tensors[index] for index in self.arguments] + self.constants
        try:
            held = [state.tensors(call) for state in self.states]
            for each in held:
                operands += each
            result = run_program(self.code, operands)
        except RuntimeError:  # its own code will make sense of the arguments, or say what is wrong
            return NOT_RUN
        for state, each in zip(self.states, held, strict=True):
            state.commit(call, each)
        if not self.is_tuple:
            return result
        tensors.append(result)
        return tuple([item if index is None else tensors[index] for index, item in self.output])


class Programs:
    def __init__(self) -> None:
        self.guards: Guards | None = None
        self.by_key: dict[Any, list[Program]] = {}
        self.credit = 400  # a call earns one and a trace costs 50, so tracing never takes over


_programs: "weakref.WeakKeyDictionary[nn.Module, Programs]" = weakref.WeakKeyDictionary()


def forget(module: nn.Module) -> None:
    _programs.pop(module, None)


def known(module: nn.Module) -> list[Program]:
    programs = _programs.get(module)
    holds = programs and programs.guards and programs.guards.hold()
    return (
        [each for some in programs.by_key.values() for each in some] if programs and holds else []
    )


def run_fused(
    module: nn.Module, forward: Callable[..., Any], library: Library, args: Any, kwargs: Any
) -> Any:
    """What forward(module, *args, **kwargs) gives, or NOT_RUN."""
    call = Call()
    key = _key((*args, *kwargs.values()), call, library), *kwargs, library.context()
    tensors = call.tensors
    if call.traced or not tensors or (main := tensors[0]).dim() < 2 or not main.is_cpu:
        return NOT_RUN
    if is_grad_enabled() and any_requires_grad(*tensors):
        return NOT_RUN
    key += main.size(-1), is_grad_enabled()
    programs = _programs.get(module) or _programs.setdefault(module, Programs())
    programs.credit += 1
    if programs.guards and programs.guards.hold():
        for program in programs.by_key.get(key, ()):
            for question, answer in program.conditions:
                if question(call) != answer:
                    break
            else:
                return program.run(call)
    else:
        programs.guards, programs.by_key = None, {}
    trains = is_grad_enabled() and any(p.requires_grad for p in module.parameters())
    if trains or programs.credit < 50 or sum(map(len, programs.by_key.values())) >= _MOST_VARIANTS:
        return NOT_RUN
    programs.credit = min(programs.credit, 400) - 50
    guards = programs.guards or Guards(module, library.settings(module))
    work = partial(_trace, module, forward, library, guards, call, args, kwargs, is_grad_enabled())
    # A new thread has no profiler or mode to displace.
    program = on_new_thread(partial(contextvars.copy_context().run, work))
    programs.guards = guards
    programs.by_key.setdefault(key, []).append(program)
    return program.run(call)


def _key(values: Any, call: Call, library: Library) -> tuple[Any, ...]:
    """All that a program may depend on, but for the sizes. It fills in the call."""
    key: list[Any] = []
    for value in values:
        kind = type(value)
        if kind is Tensor and value.layout is torch.strided and not value.is_nested:
            call.tensors.append(value)
            key += value.dtype, value.dim()
        elif kind in _PLAIN:
            key += kind, value
        elif kind is tuple:
            key.append(_key(value, call, library))
        else:
            call.objects.append(value)
            call.traced |= kind is Symbol  # as part of a larger module
            key += Opaque, library.describe(value)
    return tuple(key)


def _trace(
    module: nn.Module,
    forward: Callable[..., Any],
    library: Library,
    guards: Guards,
    call: Call,
    args: Any,
    kwargs: Any,
    grad_enabled: bool,
) -> Program:
    trace, profiler = Trace(call), Profiler(library.packages)
    program, words = Program(trace), Vocabulary(trace)
    tensors, objects = iter(range(len(call.tensors))), iter(range(len(call.objects)))

    def stand_in(value: Any) -> Any:
        if type(value) in _PLAIN or type(value) is tuple:
            return tuple(map(stand_in, value)) if type(value) is tuple else value
        if any(value is tensor for tensor in call.tensors):
            return Symbol.argument(trace, index) if (index := next(tensors)) else words.main
        index = next(objects)
        return library.stand_in(trace, words.main, index) if library.describe(value) else Opaque()

    try:
        if words.main.dtype not in FLOATING or any(p.numel() < 2 for p in module.parameters()):
            refuse("it has an unusual input or parameter")
        library.prepare(module)
        args, kwargs = stand_in(args), {name: stand_in(value) for name, value in kwargs.items()}
        with torch.set_grad_enabled(grad_enabled), words:
            output = profiler.watch(partial(forward, module, *args, **kwargs))
        if not guards.hold() or any(now != before for now, before in trace.unchanged):
            refuse("it changes itself or an argument")
        program.write(trace, output)
    except Unfusable as refusal:
        program.refusal = str(refusal)
    except Exception as error:
        program.refusal = f"it cannot be followed ({type(error).__name__}: {error})"
    if not guards.hold():
        guards.undo_symbols()
    guards.add([*profiler.attributes, *trace.attributes])
    trace.call = Call()  # the conditions keep the trace, which must not keep the arguments
    return program
