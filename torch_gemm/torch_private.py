"""All that the core takes from PyTorch's private modules. compiler/torch_private.py has the rest.

Only the names that every call of a layer needs are bound at import. The others are looked up when
they are used, so a release that lacks one breaks that feature alone.
"""

import contextlib
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

OpOverload = torch._ops.OpOverload
AFTER_AUTOGRAD = torch._C._after_autograd_keyset
NO_TORCH_FUNCTION = torch._C._disabled_torch_function_impl
any_requires_grad = torch._C._any_requires_grad
any_autocast_enabled = torch._C._is_any_autocast_enabled
dispatch_modes = torch._C._len_torch_dispatch_stack
_functorch_active = torch._C._are_functorch_transforms_active
_is_jit_tracing = torch._C._is_tracing
_function_mode_enabled = torch._C._is_torch_function_mode_enabled


# Ops


def direct(op: OpOverload) -> Callable[..., Tensor]:
    """The op without the Python frame of its __call__, for code that is never traced."""
    return op._op


def schema(op: Any) -> torch.FunctionSchema:
    return op._schema


def check(condition: Any, message: Callable[[], str]) -> None:
    """Raises RuntimeError, or for a symbolic condition records it."""
    torch._check(condition, message)


# Autograd and transforms


def is_transforming() -> bool:
    """Whether torch.func or forward-mode differentiation is at work."""
    return forward_ad._current_level >= 0 or _functorch_active()


def is_traced() -> bool:
    """Whether a compiler, a transform or a tracer has to see the public ops."""
    return (
        is_compiling()
        or forward_ad._current_level >= 0
        or _functorch_active()
        or dispatch_modes() > 0
        or _is_jit_tracing()
        or (
            _function_mode_enabled()
            and torch._C._dispatch_tls_is_dispatch_key_included(torch.DispatchKey.PreDispatch)
        )
    )


def below_autograd() -> Any:
    return torch._C._AutoDispatchBelowAutograd()


def forward_grad(enabled: bool) -> Any:
    return forward_ad._set_fwd_grad_enabled(enabled)


def is_legacy_batched(tensor: Tensor) -> bool:
    """As in autograd.grad(is_grads_batched=True)."""
    return torch._C._functorch.is_legacy_batchedtensor(tensor)


class BareFunction(torch.autograd.function._SingleLevelFunction):
    """torch.autograd.Function without the Python that its `apply` runs for torch.func."""

    @staticmethod
    def _compiled_autograd_key(ctx: Any) -> Any:
        return torch.autograd.Function._compiled_autograd_key(ctx)


class KernelFunction(BareFunction):
    """An autograd Function for use inside an op's Autograd kernel.

    torch.func reaches such a kernel once for each nested transform, as it does PyTorch's own, so
    this must record for the current level only. torch.autograd.Function would start over.
    """

    @classmethod
    def record(cls, call: Callable[..., Any], *args: Any) -> Any:
        """Returns call(*args). The subclass's setup_context, backward and jvp see all arguments."""
        if not _functorch_active():
            return cls.apply(None, call, *args)  # type: ignore[attr-defined]
        modes = torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()
        with torch._functorch.utils.enable_single_level_autograd_function():
            return cls.apply(modes, call, *args)  # type: ignore[attr-defined]

    @staticmethod
    def forward(modes: tuple[bool, bool] | None, call: Callable[..., Any], *args: Any) -> Any:
        with below_autograd():
            if modes is None:
                return call(*args)
            # apply() has turned both modes off, but outer transforms have yet to see the call.
            with torch.set_grad_enabled(modes[0]), forward_grad(modes[1]):
                return call(*args)


def unbatch(value: Any) -> tuple[Any, bool]:
    """Inside a vmap kernel: the value with its batch as dimension 0, and whether it has one."""
    if not isinstance(value, Tensor):
        return value, False
    tensor, dim = torch._C._functorch._unwrap_batched(value, torch._C._functorch.current_level())
    with below_vmap():
        return (tensor, False) if dim is None else (tensor.movedim(dim, 0), True)


def rebatch(tensor: Tensor) -> Tensor:
    return torch._C._functorch._add_batch_dim(tensor, 0, torch._C._functorch.current_level())


def below_vmap() -> Any:
    keys = torch.DispatchKeySet(torch.DispatchKey.FuncTorchBatched)
    return torch._C._ExcludeDispatchKeyGuard(keys)


# Tensor subclasses

# `plain.data = wrapper` copies the wrapper's empty storage without asking its class. Wrappers carry
# this key, which PyTorch itself never uses, so that the check before that copy comes to us.
_WRAPPER_KEY = "TESTING_ONLY_GenericWrapper"
_libraries: list[torch.library.Library] = []


def watch_data_assignments(before: Callable[[Tensor, Tensor], None]) -> None:
    """Has before(target, source) called ahead of `target.data = source`, if one is a wrapper."""
    op = torch.ops.aten._has_compatible_shallow_copy_type.default

    def kernel(target: Tensor, source: Tensor) -> bool:
        before(target, source)
        return op.decompose(target, source)

    _libraries.extend(torch.library.Library(name, "IMPL") for name in ("_", "aten"))
    _libraries[-2].fallback(torch.library.fallthrough_kernel, _WRAPPER_KEY)
    _libraries[-1].impl(op, kernel, _WRAPPER_KEY)


def make_wrapper(cls: type, geometry: Any, device: torch.device, memory: Any) -> Any:
    """On the storage `memory`. With None, native code that bypasses dispatch gets an error."""
    size, stride, offset, dtype = geometry
    keys = torch.DispatchKeySet(torch._C._dispatch_key_parse(_WRAPPER_KEY))
    self: Tensor = Tensor._make_wrapper_subclass(  # type: ignore[call-arg]
        cls, size, stride, offset, dtype=dtype, device=device, _extra_dispatch_keys=keys
    )
    if memory is None:
        torch._C._set_throw_on_mutable_data_ptr(self)  # type: ignore[attr-defined]
    else:
        with torch._C._DisableTorchDispatch(), real_tensors():
            self.set_(memory, offset, size, stride)
    return self


def as_alias(func: Any, args: Any, kwargs: Any, result: Any) -> Any:
    """Tells the compiler that the wrappers in `result` are views of the op's argument."""
    return torch.utils._python_dispatch.return_and_correct_aliasing(func, args, kwargs, result)


def without_function_modes() -> Any:
    return torch._C.DisableTorchFunction()


def real_tensors() -> Any:
    """A context for ordinary computation, while the compiler has made new tensors fake."""
    return torch.utils._python_dispatch._disable_current_modes()


def break_graph(func: Any) -> NoReturn:
    """While tracing: has the compiler leave this op to eager mode."""
    raise torch._subclasses.fake_tensor.DataDependentOutputException(func)


def may_break_graph() -> bool:
    """Run by Dynamo as it traces: whether its caller has not asked for one whole graph."""
    try:
        tracer = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()
        return not (tracer.one_graph or tracer.export or tracer.error_on_graph_break)
    except AttributeError:
        return False


may_break_graph._dynamo_marked_constant = True  # type: ignore[attr-defined]


def hide_from_compiler(*members: Any, callees: bool = True) -> None:
    """After a graph break, Dynamo would start compiling these functions and all that they call.

    torch.compiler.disable would import it, which takes a second.
    """
    with contextlib.suppress(AttributeError):
        frames = torch._C._dynamo.eval_frame
        action = frames._FrameAction
        skip = frames._FrameExecStrategy(action.SKIP, action.SKIP if callees else action.DEFAULT)
        for member in members:
            function = getattr(member, "fget", None) or getattr(member, "__func__", member)
            if code := getattr(function, "__code__", None):
                frames.set_code_exec_strategy(code, skip)


def is_making_fakes() -> bool:
    return is_compiling() or torch._guards.detect_fake_mode() is not None


def has_native_holders(tensor: Tensor) -> bool:
    """Whether a view, an autograd graph or other native code holds it."""
    return tensor._use_count() > 1  # type: ignore[attr-defined]


def holders(memory: torch.UntypedStorage) -> tuple[int, int]:
    """How many hold it natively, and how many hold the one Python object that it has."""
    return torch._C._storage_Use_Count(memory._cdata), sys.getrefcount(memory)


def swap_contents(first: Tensor, second: Tensor) -> None:
    """torch.utils.swap_tensors for the native halves alone. `first` keeps its gradient hooks."""
    torch._C._swap_tensor_impl(first, second)
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if (hooks := getattr(first, name)) is not None:
            setattr(first, name, hooks)


def mark_as_parameter(tensor: Tensor) -> None:
    tensor._is_param = True  # type: ignore[attr-defined]


def marks(tensor: Tensor) -> dict[str, Any]:
    """Its attributes, but for PyTorch's own."""
    return {name: mark for name, mark in vars(tensor).items() if name != "_is_param"}


def module_tables(module: torch.nn.Module, hooks: bool) -> list[Any]:
    """The dictionaries in which it keeps its parts and, if asked for, its forward hooks."""
    tables = [module._parameters, module._buffers, module._modules]
    return [*tables, module._forward_pre_hooks, module._forward_hooks] if hooks else tables


def hooks_of(module: torch.nn.Module) -> list[Any]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def global_hooks() -> list[Any]:
    """The dictionaries of forward hooks that are for every module."""
    return [
        torch.nn.modules.module._global_forward_pre_hooks,
        torch.nn.modules.module._global_forward_hooks,
    ]


def ragged_dimension(jagged: Any) -> int:
    return jagged._ragged_idx


def local_shard(tensor: Any) -> Tensor:
    """The part of a DTensor that this process holds, or the whole of any other tensor."""
    return getattr(tensor, "_local_tensor", tensor)


def is_held_by_fsdp(module: torch.nn.Module) -> bool:
    return hasattr(module, "_is_fsdp_managed_module")
