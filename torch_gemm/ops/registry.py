"""Every op, with what PyTorch and the compile backend need to know of it."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import Any, NoReturn

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd.forward_ad import unpack_dual
from torch.utils.flop_counter import register_flop_formula

from ..native import HAS_CUDA_LIBRARY, HOW_TO_BUILD
from ..torch_private import (
    AFTER_AUTOGRAD,
    OpOverload,
    any_requires_grad,
    dispatch_modes,
    is_transforming,
)

library = torch.library.Library("fastgemm", "FRAGMENT")
Kernel = Callable[..., Any]


@dataclass(frozen=True)
class Op:
    overload: OpOverload
    composite: Kernel | None = None  # the op in terms of others, which leaves nothing more to say
    fake: Kernel | None = None  # the checks and the result's metadata, as the native op gives them
    # The op, recorded for autograd. Without it, callers make sure that nothing needs a derivative.
    recorded: Kernel | None = None
    # torch.library.register_vmap takes no op with a keyword-only tensor, so this is a kernel: it
    # sees batched tensors, and the ops that it calls on those are batched in turn.
    vmap: Kernel | None = None
    flops: Kernel | None = None  # from shapes. As for PyTorch's own ops, only the products count
    on_gpu: bool = False
    replaces: OpOverload | None = None  # ATen's op of the same arguments, in a compiled graph
    fuses: bool = False  # the backend may fold what follows into it


OPS: dict[OpOverload, Op] = {}


def register(op: Op) -> None:
    OPS[op.overload] = op
    if op.composite:
        return library.impl(op.overload, op.composite, "CompositeImplicitAutograd")
    if op.fake:
        torch.library.register_fake(op.overload, op.fake, lib=library)
    if op.recorded:
        library.impl(op.overload, _autograd_kernel(op), "Autograd", with_keyset=True)
    else:
        library.impl(op.overload, torch.library.fallthrough_kernel, "Autograd")
    if op.vmap:
        library.impl(op.overload, op.vmap, "FuncTorchBatched")
    if op.flops:
        register_flop_formula(op.overload.overloadpacket)(op.flops)
    if op.on_gpu and not HAS_CUDA_LIBRARY:
        library.impl(op.overload, _refuse_cuda, "CUDA")


def needs_derivative(*args: Any, **kwargs: Any) -> bool:
    if is_grad_enabled() and any_requires_grad(*args, **kwargs):
        return True
    # A graph that is being compiled enters a dual level that is_transforming does not see.
    return bool(is_transforming() or dispatch_modes()) and _has_tangent([*args, *kwargs.values()])


def _has_tangent(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_has_tangent, value))
    if not isinstance(value, Tensor) or not value.is_floating_point() or value.is_inference():
        return False
    return unpack_dual(value, level=0).tangent is not None


def _autograd_kernel(op: Op) -> Kernel:
    """Unlike torch.library.register_autograd, keeps tangents and is cheap when untracked."""
    recorded: Any = op.recorded
    redispatch = op.overload.redispatch

    def kernel(keys: torch.DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        if is_transforming() or needs_derivative(*args, **kwargs):
            return recorded(*args, **kwargs)
        return redispatch(keys & AFTER_AUTOGRAD, *args, **kwargs)

    return kernel


def _refuse_cuda(*args: object, **kwargs: object) -> NoReturn:
    raise RuntimeError(f"torch_gemm was built without its CUDA library. {HOW_TO_BUILD}")


def product_flops(left: torch.Size, *_: Any, out_shape: torch.Size, **__: Any) -> int:
    """For an op whose first argument is the left factor."""
    return 2 * prod(left) * out_shape[-1]
