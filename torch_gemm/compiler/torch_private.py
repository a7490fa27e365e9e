"""What the backend takes from the private modules of PyTorch's compiler.

They take seconds to load, so they are imported by the functions that use them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from ..torch_private import OpOverload


def has_kernel(op: OpOverload, device: torch.device) -> bool:
    return op.has_kernel_for_dispatch_key(torch._C._dispatch_key_for_device(device.type))  # type: ignore[arg-type]


def enables_grad(node: Node) -> bool:
    return node.target is torch._C._set_grad_enabled and bool(node.args[0])


def is_fused_encoder_layer(node: Node) -> bool:
    return node.target is torch._transformer_encoder_layer_fwd


def is_flash_attention(node: Node) -> bool:
    return node.target is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default


def sort_graph(graph: Graph) -> None:
    """Moves nodes, as little as possible, until each comes after its inputs."""
    from torch._inductor.pattern_matcher import stable_topological_sort

    stable_topological_sort(graph)


def compile_with_inductor(
    module: GraphModule,
    inputs: Sequence[Any],
    mode: str | None,
    options: dict[str, Any],
    rewrite: Callable[[Graph], None],
    cache_key: str,
) -> Callable[..., Any]:
    """Compiles with `rewrite` applied to the forward and the backward graph of ATen ops."""
    from torch._inductor import config, list_mode_options
    from torch._inductor.compile_fx import compile_fx
    from torch._inductor.custom_graph_pass import CustomGraphPass

    hook = "post_grad_custom_pre_pass"
    patches = {**(list_mode_options(mode) if mode else {}), **options}
    given = patches.get(hook, getattr(config, hook)) or []
    users_passes = given if isinstance(given, list | tuple) else [given]

    class Rewrite(CustomGraphPass):
        def __call__(self, graph: Graph) -> None:
            for step in (*users_passes, rewrite):
                step(graph)

        def uuid(self) -> Any:
            keys = [p.uuid() if isinstance(p, CustomGraphPass) else None for p in users_passes]
            return None if None in keys else (cache_key, *keys)  # None turns the cache off

    return compile_fx(module, inputs, config_patches={**patches, hook: Rewrite()})  # type: ignore[return-value]
