"""Our attention kernel, for converted modules that ask transformers for "sdpa".

transformers' own function still decides on masks, causality and position biases. A copy of it runs,
in which only the call of PyTorch's kernel is ours.
"""

import functools
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

from ..native import FLOATING, ops
from ..nn.fused import Fused
from ..torch_private import any_autocast_enabled, any_requires_grad, direct, is_traced

_STOCK_KERNEL, _attend = F.scaled_dot_product_attention, direct(ops._attention.default)


def _kernel(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    **rest: Any,
) -> Tensor:
    operands = query, key, value, attn_mask
    plain = all(t is None or type(t) is Tensor for t in operands) and not any(rest.values())
    tracked = torch.is_grad_enabled() and any_requires_grad(*operands)
    if plain and not tracked and query.dtype == key.dtype == value.dtype:
        factor = query.size(-1) ** -0.5 if scale is None else scale
        try:
            return _attend(*operands, is_causal, factor).transpose(1, 2)
        except RuntimeError:  # PyTorch also broadcasts keys, and takes none at all
            pass
    options = {"is_causal": is_causal, "scale": scale, **rest, "enable_gqa": True}
    return F.scaled_dot_product_attention(*operands, **options)


class _Except:
    """Another object, but for some attributes. One that is None is missing."""

    def __init__(self, other: Any, **own: Any) -> None:
        self._other, self._own = other, own

    def __getattr__(self, name: str) -> Any:
        if name not in self._own:
            return getattr(self._other, name)
        if self._own[name] is None:
            raise AttributeError(name)
        return self._own[name]


def _calling(function: Any, kernel: Any) -> Any:
    functional = SimpleNamespace(**vars(F) | {"scaled_dot_product_attention": kernel})
    shim = _Except(torch)
    vars(shim).update(
        nn=SimpleNamespace(**vars(torch.nn) | {"functional": functional}), jit=torch.jit
    )
    names = function.__globals__ | {"torch": shim}
    copy = FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _ungrouped(module: Any) -> Any:
    """Our kernel takes grouped heads as they are, so there is no need to repeat the keys."""
    return _Except(module, num_key_value_groups=None)


def _reaches_kernel(stock: Any) -> bool:
    """Whether this release's function gives the same with our kernel in it, on grouped heads."""
    calls, module = [], SimpleNamespace(num_key_value_groups=2, is_causal=True)

    def kernel(*args: Any, **kwargs: Any) -> Tensor:
        calls.append(args)
        return _kernel(*args, **kwargs)

    query = torch.arange(96.0, device="cpu", dtype=torch.float32).view(1, 4, 3, 8).sin()
    operands = query, query[:, :2], query[:, 2:], None
    try:
        got = _calling(stock, kernel)(_ungrouped(module), *operands)[0]
        return bool(calls) and torch.allclose(got, stock(module, *operands)[0], atol=1e-5)
    except Exception:
        return False


@functools.cache
def install() -> None:
    """Wraps the registry's entry. It does as before for every module that we do not serve."""
    stock = AttentionInterface()["sdpa"]
    if not _reaches_kernel(stock):
        return
    ours = _calling(stock, _kernel)

    @functools.wraps(stock)
    def attention(module: Any, query: Tensor, *args: Any, **kwargs: Any) -> Any:
        serves = isinstance(module, Fused) and not (is_traced() or any_autocast_enabled())
        suits = query.is_cpu and query.dtype in FLOATING and not query.requires_grad
        is_plain = F.scaled_dot_product_attention is _STOCK_KERNEL and not kwargs.get("dropout")
        if serves and suits and is_plain:
            return ours(_ungrouped(module), query, *args, **kwargs)
        return stock(module, query, *args, **kwargs)

    AttentionInterface.register("sdpa", attention)
