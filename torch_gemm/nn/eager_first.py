"""Puts a native call, which serves only plain eager inference, in front of a module's own code."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from ..torch_private import any_autocast_enabled, hide_from_compiler, is_traced, may_break_graph

NOT_RUN: Any = object()


def eager_first(
    attempt: Callable[[Any, Any, Any], Any], owner: Any, name: str, served: type
) -> Any:
    """Stands in for the function `name` of `owner`, whose first argument is a module.

    One of the type `served` first gets attempt(module, args, kwargs), which may return NOT_RUN.
    """

    def if_plain(module: Any, args: Any, kwargs: Any) -> Any:
        return NOT_RUN if is_traced() or any_autocast_enabled() else attempt(module, args, kwargs)

    outside_graph = torch.compiler.disable(if_plain)

    @functools.wraps(getattr(owner, name))
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = NOT_RUN
        if isinstance(self, served):
            if not is_dynamo_compiling():
                result = if_plain(self, args, kwargs)
            elif _is_inference_on_cpu(*args, *kwargs.values()) and may_break_graph():
                result = outside_graph(self, args, kwargs)  # which is faster than any graph of it
        return getattr(owner, name)(self, *args, **kwargs) if result is NOT_RUN else result

    hide_from_compiler(if_plain)
    hide_from_compiler(forward, callees=False)
    return forward


def _is_inference_on_cpu(first: Any = None, *_: Any) -> bool:
    on_cpu = isinstance(first, torch.Tensor) and first.is_cpu
    return on_cpu and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
