"""Our grouped product, for converted experts that ask transformers' registry for a general one."""

import functools
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import ExpertsInterface

from ..nn.eager import native_stack
from ..nn.eager_first import NOT_RUN, eager_first
from ..nn.experts import Experts
from ..ops.layer_call import batched_product, grouped_linear
from ..torch_private import any_requires_grad

_GENERAL = "auto", "grouped_mm", "batched_mm"


def _layer(module: Any, name: str, x: Tensor, choices: Tensor) -> Tensor:
    weight = getattr(module, name)
    stored, how = native_stack(weight, module._fastgemm_precision, module.is_transposed)
    bias = getattr(module, f"{name}_bias") if module.has_bias else None
    return grouped_linear(x.contiguous(), stored, bias, how, len(weight), choices)


def _mixture(module: Any, x: Tensor, choices: Tensor, shares: Tensor) -> Tensor:
    """A row of each intermediate result is one token's pick of an expert."""
    choices = choices.long().contiguous()
    if module.has_gate:
        rows = module._apply_gate(_layer(module, "gate_up_proj", x, choices))
    else:
        rows = module.act_fn(_layer(module, "up_proj", x, choices))
    rows = _layer(module, "down_proj", rows, choices)
    if getattr(module, "has_post_expert_norm", False):
        rows = module._apply_post_expert_norm(rows, choices.flatten())
    mixed = batched_product(shares.unsqueeze(1), rows.view(*choices.shape, -1), out_dtype=x.dtype)
    return mixed.squeeze(1)


def _attempt(module: Any, args: Any, kwargs: Any) -> Any:
    """All else goes through the stock function, whose products also read compressed weights."""
    if getattr(module, "_is_expert_parallel", False):
        return NOT_RUN
    if kwargs or len(args) != 3 or any(type(t) is not Tensor or not t.is_cpu for t in args):
        return NOT_RUN
    if torch.is_grad_enabled() and any_requires_grad(*args, *module.parameters()):
        return NOT_RUN
    try:
        return _mixture(module, *args)
    except RuntimeError:  # the stock function will make sense of it, or say what is wrong
        return NOT_RUN


def _agrees_with(stock: Any) -> bool:
    """Whether this release's function is still the mixture that ours computes."""
    values = torch.arange(576.0, device="cpu", dtype=torch.float32).square().sin()
    module = SimpleNamespace(
        **dict.fromkeys(("has_gate", "has_bias", "is_concatenated"), True),
        **dict.fromkeys(("is_transposed", "has_post_expert_norm", "_is_expert_parallel"), False),
        gate_up_proj=values[:384].view(3, 16, 8),
        gate_up_proj_bias=values[:48].view(3, 16),
        down_proj=values[384:].view(3, 8, 8),
        down_proj_bias=values[:24].view(3, 8),
        num_experts=3,
        _apply_gate=lambda rows: rows[:, :8] * rows[:, 8:].cos(),
        _fastgemm_precision="highest",
    )
    choices = torch.tensor([[2, 0], [1, 2]], device="cpu")
    operands = module, values[8:24].view(2, 8), choices, values[3:7].view(2, 2)
    try:
        return torch.allclose(_mixture(*operands), stock(*operands), atol=1e-4)
    except Exception:
        return False


@functools.cache
def install() -> None:
    """Wraps the registry's entries. They do as before for every module that we do not serve."""
    stock = SimpleNamespace(**ExpertsInterface())
    for name in _GENERAL:
        if hasattr(stock, name) and _agrees_with(getattr(stock, name)):
            ExpertsInterface.register(name, eager_first(_attempt, stock, name, Experts))
