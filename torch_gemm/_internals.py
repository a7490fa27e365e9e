"""What the package takes from PyTorch's private modules. The backend has more of its own."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._C import _functorch
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction
from torch.compiler import is_compiling
from torch.utils._python_dispatch import _disable_current_modes, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

OpOverload = torch._ops.OpOverload
KeySet = torch._C.DispatchKeySet
AFTER_AUTOGRAD = torch._C._after_autograd_keyset
below_autograd = torch._C._AutoDispatchBelowAutograd
any_requires_grad = torch._C._any_requires_grad
any_autocast_enabled = torch._C._is_any_autocast_enabled
functorch_active = torch._C._are_functorch_transforms_active
forward_grad = forward_ad._set_fwd_grad_enabled
check = torch._check
fused_encoder_layer = torch._transformer_encoder_layer_fwd
real_tensors = _disable_current_modes  # while the compiler has made new tensors fake
check_attention_shapes = F._mha_shape_check  # type: ignore[attr-defined]
dispatch_modes = torch._C._len_torch_dispatch_stack
is_jit_tracing = torch._C._is_tracing
function_mode_enabled = torch._C._is_torch_function_mode_enabled
is_key_included = torch._C._dispatch_tls_is_dispatch_key_included
is_legacy_batched = _functorch.is_legacy_batchedtensor  # as in autograd.grad(is_grads_batched=True)

# For tensor subclasses.
NO_TORCH_FUNCTION = torch._C._disabled_torch_function_impl
without_subclasses = torch._C.DisableTorchFunctionSubclass
make_wrapper = Tensor._make_wrapper_subclass
forbid_data_pointer = torch._C._set_throw_on_mutable_data_ptr  # type: ignore[attr-defined]
as_alias = return_and_correct_aliasing
is_alias_of = torch._C._is_alias_of  # type: ignore[attr-defined]
swap_contents = torch._C._swap_tensor_impl
leaves, map_only = tree_leaves, tree_map_only


def is_transforming() -> bool:
    """Whether torch.func or forward-mode differentiation is at work."""
    return forward_ad._current_level >= 0 or functorch_active()


def has_tangent(*args: Any, **kwargs: Any) -> bool:
    """Unlike is_transforming, sees the dual level that a graph being compiled has entered."""
    return any(
        forward_ad.unpack_dual(value, level=0).tangent is not None
        for value in tree_leaves((args, kwargs))
        if isinstance(value, Tensor) and value.is_floating_point() and not value.is_inference()
    )


def is_intercepted() -> bool:
    """Whether a compiler, autocast, a transform or a tracer has to see the public ops."""
    return (
        is_compiling()
        or any_autocast_enabled()
        or forward_ad._current_level >= 0
        or functorch_active()
        or dispatch_modes() > 0
        or is_jit_tracing()
        or (function_mode_enabled() and is_key_included(torch.DispatchKey.PreDispatch))
    )


class BareFunction(_SingleLevelFunction):
    """torch.autograd.Function without the Python that its `apply` runs for torch.func."""

    _compiled_autograd_key = staticmethod(torch.autograd.Function._compiled_autograd_key)


class KernelFunction(BareFunction):
    """An autograd Function for use inside an op's Autograd kernel.

    torch.func reaches such a kernel once for each nested transform, as it does PyTorch's own, so
    this must record for the current level only. torch.autograd.Function would start over.
    """

    @classmethod
    def record(cls, call: Callable[..., Any], *args: Any) -> Any:
        """Returns call(*args). The subclass's setup_context, backward and jvp see all arguments."""
        if not functorch_active():
            return cls.apply(None, call, *args)  # type: ignore[attr-defined]
        modes = torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()
        with enable_single_level_autograd_function():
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
    tensor, dim = _functorch._unwrap_batched(value, _functorch.current_level())
    with below_vmap():
        return (tensor, False) if dim is None else (tensor.movedim(dim, 0), True)


def rebatch(tensor: Tensor) -> Tensor:
    return _functorch._add_batch_dim(tensor, 0, _functorch.current_level())


def below_vmap() -> Any:
    return torch._C._ExcludeDispatchKeyGuard(KeySet(torch.DispatchKey.FuncTorchBatched))


def direct(op: OpOverload) -> Callable[..., Tensor]:
    """The op without the Python frame of its __call__, for code that is never traced."""
    return op._op


def schema(op: Any) -> torch.FunctionSchema:
    return op._schema
