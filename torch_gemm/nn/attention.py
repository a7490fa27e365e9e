"""nn.MultiheadAttention with both of its projections on our kernels.

PyTorch's own forward multiplies by the weights inside one function, so it has to be replaced whole.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..native import ops
from ..torch_private import any_autocast_enabled, is_traced
from .converted import Converted
from .project import project


class Attention(Converted, nn.MultiheadAttention):
    _fastgemm_weights = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")
    _fastgemm_watcher: Callable[[Tensor], None] | None = None

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if is_causal and attn_mask is None:
            if not _stock_ignores_hint(self, query, key, value):
                raise RuntimeError("is_causal is a hint about attn_mask, which must be given too.")
            is_causal = False
        if query.is_nested:
            if attn_mask is not None or key_padding_mask is not None:
                raise ValueError("Nested inputs carry their own lengths, and take no mask.")
            mixed, weights = _attend_nested(self, query, key, value, need_weights)
        else:
            _check_shapes(query, key, value)
            batched = query.dim() == 3
            q, k, v = _project_inputs(self, query, key, value)
            if not batched:
                q, k, v = q[None], k[None], v[None]
            elif not self.batch_first:
                q, k, v = q.transpose(0, 1), k.transpose(0, 1), v.transpose(0, 1)
            causal = is_causal and key_padding_mask is None and not need_weights
            mask = None if causal else _merged_mask(self, attn_mask, key_padding_mask, q, k)
            mixed, weights = _attend(self, q, k, v, mask, causal, need_weights)
            if not batched:
                mixed, weights = mixed[0], None if weights is None else weights[0]
            elif not self.batch_first:
                mixed = mixed.transpose(0, 1)
        if weights is not None and average_attn_weights:
            weights = weights.mean(-3)
        if self._fastgemm_watcher:
            self._fastgemm_watcher(mixed)
        # As in PyTorch, out_proj only holds parameters: its hooks do not run.
        return project(
            mixed, self.out_proj.weight, self.out_proj.bias, self._fastgemm_precision
        ), weights


@contextlib.contextmanager
def watching_out_proj(layer: nn.Module, watcher: Callable[[Tensor], None]) -> Iterator[None]:
    """Shows `watcher` the input of the output projection, which no hook would see."""
    vars(layer)["_fastgemm_watcher"] = watcher
    try:
        yield
    finally:
        del vars(layer)["_fastgemm_watcher"]


def _project_inputs(layer: Attention, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """Neighbours among the three that are one tensor share a product."""
    if not layer._qkv_same_embed_dim:
        weights = layer.q_proj_weight, layer.k_proj_weight, layer.v_proj_weight
        biases = [None] * 3 if layer.in_proj_bias is None else layer.in_proj_bias.chunk(3)
        operands = zip((query, key, value), weights, biases, strict=True)
        return [project(x, weight, bias, layer._fastgemm_precision) for x, weight, bias in operands]
    inputs = query, key, value
    results: list[Tensor] = []
    for last in range(3):
        if last == 2 or inputs[last] is not inputs[last + 1]:
            rows = slice(len(results) * layer.embed_dim, (last + 1) * layer.embed_dim)
            results += _project_rows(layer, inputs[last], rows).chunk(last + 1 - len(results), -1)
    return results


def _project_rows(layer: Attention, x: Tensor, rows: slice) -> Tensor:
    weight: Tensor = layer.in_proj_weight
    bias: Tensor | None = layer.in_proj_bias
    if rows != slice(0, 3 * layer.embed_dim):
        weight, bias = weight[rows], None if bias is None else bias[rows]
    return project(x, weight, bias, layer._fastgemm_precision)


def _merged_mask(
    layer: Attention, attn_mask: Tensor | None, padding: Tensor | None, q: Tensor, k: Tensor
) -> Tensor | None:
    """One additive mask that broadcasts to [batch, heads, targets, sources]."""
    batch, targets, sources = q.shape[0], q.shape[1], k.shape[1]
    mask = None
    if attn_mask is not None:
        heads = (batch * layer.num_heads,) if attn_mask.dim() == 3 else ()
        mask = _additive("attn_mask", attn_mask, (*heads, targets, sources), q.dtype)
        if heads:
            mask = mask.unflatten(0, (batch, layer.num_heads))
    if padding is not None:
        shape = (sources,) if padding.dim() == 1 and batch == 1 else (batch, sources)
        padding = _additive("key_padding_mask", padding, shape, q.dtype)[..., None, None, :]
        mask = padding if mask is None else mask + padding
    return mask


def _attend(
    layer: Attention,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    need_weights: bool,
) -> tuple[Tensor, Tensor | None]:
    """Takes and returns [batch, length, embed_dim]."""
    sources = k.shape[1]
    if layer.bias_k is not None and layer.bias_v is not None:
        k = torch.cat([k, layer.bias_k.to(k.dtype).expand(k.shape[0], 1, -1)], 1)
        v = torch.cat([v, layer.bias_v.to(v.dtype).expand(v.shape[0], 1, -1)], 1)
    if layer.add_zero_attn:
        k, v = F.pad(k, (0, 0, 0, 1)), F.pad(v, (0, 0, 0, 1))
    if mask is not None and k.shape[1] > sources:
        mask = F.pad(mask, (0, k.shape[1] - sources))
    q, k, v = (t.unflatten(-1, (layer.num_heads, -1)).transpose(1, 2) for t in (q, k, v))
    dropout, weights = layer.dropout if layer.training else 0.0, None
    if need_weights:
        scores = (q * layer.head_dim**-0.5) @ k.mT
        weights = F.dropout((scores if mask is None else scores + mask).softmax(-1), dropout)
        mixed = weights @ v
    elif not dropout and _is_plain_inference(q, k, v, mask):
        return ops._attention(q, k, v, mask, causal, layer.head_dim**-0.5).flatten(2), None
    else:
        mixed = F.scaled_dot_product_attention(q, k, v, mask, dropout, causal)
    return mixed.transpose(1, 2).flatten(2), weights


def _attend_nested(
    layer: Attention, query: Tensor, key: Tensor, value: Tensor, need_weights: bool
) -> tuple[Tensor, Tensor | None]:
    """Projects all sequences at once, and attends within each."""
    if query is not key or key is not value:
        raise ValueError("Nested inputs are for self-attention only.")
    parts = query.unbind()
    rows, lengths = torch.cat(parts), [len(part) for part in parts]
    q, k, v = (t[None].split(lengths, 1) for t in _project_inputs(layer, rows, rows, rows))
    results: list[Any] = [
        _attend(layer, *qkv, None, False, need_weights)  # type: ignore[call-arg]
        for qkv in zip(q, k, v, strict=True)
    ]
    mixed = torch.nested.as_nested_tensor([values[0] for values, _ in results])
    if not need_weights:
        return mixed, None
    weights = torch.nested.as_nested_tensor([weights[0] for _, weights in results])
    return mixed, weights.to_padded_tensor(0.0)


def _stock_ignores_hint(layer: Attention, query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Whether PyTorch would take its inference path, which does not look at `is_causal`."""
    tracked = torch.is_grad_enabled() and any(t.requires_grad for t in (query, *layer.parameters()))
    batched = layer.batch_first and query.dim() == 3
    return query is key is value and batched and not layer.training and not tracked


def _check_shapes(query: Tensor, key: Tensor, value: Tensor) -> None:
    if query.dim() not in (2, 3) or key.dim() != query.dim() or key.shape[:-1] != value.shape[:-1]:
        shapes = ", ".join(str(tuple(t.shape)) for t in (query, key, value))
        raise AssertionError(  # as PyTorch raises
            "query, key and value must all be 2-D or all 3-D, with as many values as keys, but "
            f"have shapes {shapes}."
        )


def _is_plain_inference(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> bool:
    """Whether our attention kernel can serve: it is for the CPU, and has no derivative."""
    fits = q.is_cpu and q.dtype == k.dtype == v.dtype != torch.float64
    tracked = any(t is not None and t.requires_grad for t in (q, k, v, mask))
    return fits and not (is_traced() or any_autocast_enabled()) and not tracked and k.numel() > 0


def _additive(name: str, mask: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    if mask.shape != shape:
        raise RuntimeError(f"{name} has shape {tuple(mask.shape)}, but must have shape {shape}.")
    if mask.is_floating_point():
        return mask.to(dtype)
    if mask.dtype != torch.bool:
        raise TypeError(f"{name} must be boolean or floating-point, not {mask.dtype}.")
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(mask, -torch.inf)
