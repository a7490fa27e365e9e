"""torch.compile(model, backend="fastgemm"): Inductor, with the products on our kernels."""

import hashlib
from collections.abc import Callable, Sequence
from functools import cache, partial, wraps
from pathlib import Path
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from ..nn.converted import check_options
from ..torch_private import any_requires_grad, below_autograd
from .attention import replace_attention
from .encoder_layer import open_encoder_layers
from .epilogues import fuse_epilogues
from .products import replace_products
from .sharing import share_inputs
from .torch_private import compile_with_inductor, enables_grad

__all__ = ["fastgemm"]


def fastgemm(
    module: GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """The backend. `options` takes "precision"; `mode` and all other options go to Inductor."""
    # Freezing would hand the weights to oneDNN before the rewrite sees them.
    options = {"cpp.weight_prepack": False, **(options or {})}
    precision = options.pop("precision", "highest")
    check_options(None, precision)
    open_encoder_layers(module)
    forward_only = _is_forward_only(module, inputs)
    compiled = compile_with_inductor(
        module,
        inputs,
        mode,
        options,
        rewrite=partial(rewrite, precision=precision),
        cache_key=f"fastgemm {precision} {_source_digest()}",
    )
    return _skipping_autograd(compiled) if forward_only else compiled


def rewrite(graph: Graph, precision: str) -> None:
    replace_products(graph, precision)
    replace_attention(graph)
    fuse_epilogues(graph)
    share_inputs(graph)


def _is_forward_only(module: GraphModule, inputs: Sequence[Any]) -> bool:
    if not any_requires_grad(*inputs, *module.parameters()):
        return True
    return not torch.is_grad_enabled() and not any(map(enables_grad, module.graph.nodes))


def _skipping_autograd(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Spares each op its Autograd kernel, which is a call into Python."""

    @wraps(compiled)
    def run(*args: Any) -> Any:
        with below_autograd():
            return compiled(*args)

    return run


@cache
def _source_digest() -> str:
    """Inductor's cache holds graphs that were shaped by the rewrite, the fakes and the formulas."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
