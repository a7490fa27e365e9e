"""Completes the native ops: autograd, fake kernels, vmap, and the ops written in Python."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from . import _aten, _autograd, _fake, _flops, _vmap  # noqa: F401  (_aten and _fake register kernels)
from ._internals import (
    AFTER_AUTOGRAD,
    KeySet,
    OpOverload,
    any_requires_grad,
    dispatch_modes,
    has_tangent,
    is_transforming,
)
from ._native import ops

library = torch.library.Library("fastgemm", "FRAGMENT")


@torch.library.impl("fastgemm::addmm.out", "CompositeImplicitAutograd", lib=library)
def _addmm_out(
    c: Tensor,
    a: Tensor,
    b: Tensor,
    *,
    beta: float = 1,
    alpha: float = 1,
    precision: str = "highest",
    out: Tensor,
) -> Tensor:
    operands = c, a, b, out
    if (is_grad_enabled() and any_requires_grad(*operands)) or (
        (is_transforming() or dispatch_modes()) and has_tangent(*operands)
    ):
        raise RuntimeError(
            "fastgemm.addmm: out= does not support automatic differentiation, "
            "but one of the arguments requires a gradient or has a tangent"
        )
    if out.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError("fastgemm.addmm: out is an inference tensor, outside inference_mode")
    ops._addmm_into.default(out, c, a, b, beta, alpha, precision)
    torch.autograd.graph.increment_version(out)
    return out


# Exported programs that users have saved call this.
library.define(
    "linear_int16(Tensor x, Tensor packed, int out_features, Tensor? bias=None, *, "
    "str? activation=None, Tensor? residual=None) -> Tensor"
)
library.impl("linear_int16", ops.linear_packed.default, "CompositeImplicitAutograd")


def _register_autograd(op: OpOverload, recorded: Callable[..., Any]) -> None:
    """Unlike torch.library.register_autograd, keeps tangents and is cheap when untracked."""

    def kernel(keys: KeySet, *args: Any, **kwargs: Any) -> Any:
        if (
            (is_grad_enabled() and any_requires_grad(*args, **kwargs))
            or is_transforming()
            or (dispatch_modes() and has_tangent(*args, **kwargs))
        ):
            return recorded(*args, **kwargs)
        return op.redispatch(keys & AFTER_AUTOGRAD, *args, **kwargs)

    library.impl(op, kernel, "Autograd", with_keyset=True)


_register_autograd(ops.mm.default, _autograd.mm)
_register_autograd(ops.bmm.default, _autograd.bmm)
_register_autograd(ops.addmm.default, _autograd.addmm)
_register_autograd(ops.linear.default, _autograd.linear)
_register_autograd(ops.linear_packed.default, _autograd.linear_packed)
_register_autograd(ops.linear_shared.default, _autograd.linear_shared)
_register_autograd(ops._packed_backward.default, _autograd.packed_backward)
# Their callers have made sure that nothing needs a derivative.
for _name in ("_forward", "_backward", "_addmm_into", "_aten_product", "_attention"):
    library.impl(_name, torch.library.fallthrough_kernel, "Autograd")

_vmap.register(library)
_flops.register()
