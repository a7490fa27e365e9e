"""nn.MultiheadAttention with both of its projections on our kernels.

PyTorch's own forward multiplies by the weights inside one function, so it has to be replaced whole.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ._eager import run_layer
from ._formats import slice_rows
from ._internals import check_attention_shapes, is_intercepted
from ._native import ops
from .layers import Converted, project
from .weights import FrozenWeight


class Attention(Converted, nn.MultiheadAttention):
    weight_names = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")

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
            raise RuntimeError("is_causal is a hint about attn_mask, which must be given too.")
        if query.is_nested:
            if attn_mask is not None or key_padding_mask is not None:
                raise ValueError("Nested inputs carry their own lengths, and take no mask.")
            mixed, weights = self._attend_nested(query, key, value, need_weights)
        else:
            check_attention_shapes(query, key, value, key_padding_mask, attn_mask, self.num_heads)
            batched = query.dim() == 3
            q, k, v = self._project_inputs(query, key, value)
            if not batched:
                q, k, v = q[None], k[None], v[None]
            elif not self.batch_first:
                q, k, v = q.transpose(0, 1), k.transpose(0, 1), v.transpose(0, 1)
            causal = is_causal and key_padding_mask is None and not need_weights
            mask = None if causal else self._merged_mask(attn_mask, key_padding_mask, q, k)
            mixed, weights = self._attend(q, k, v, mask, causal, need_weights)
            if not batched:
                mixed, weights = mixed[0], None if weights is None else weights[0]
            elif not self.batch_first:
                mixed = mixed.transpose(0, 1)
        if weights is not None and average_attn_weights:
            weights = weights.mean(-3)
        # As in PyTorch, out_proj only holds parameters: its hooks do not run.
        return project(mixed, self.out_proj.weight, self.out_proj.bias, self.precision), weights

    def _project_inputs(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """Neighbours among the three that are one tensor share a product."""
        if not self._qkv_same_embed_dim:
            weights = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
            biases = [None] * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
            operands = zip((query, key, value), weights, biases, strict=True)
            return [project(x, weight, bias, self.precision) for x, weight, bias in operands]
        inputs = query, key, value
        results: list[Tensor] = []
        for last in range(3):
            if last == 2 or inputs[last] is not inputs[last + 1]:
                rows = slice(len(results) * self.embed_dim, (last + 1) * self.embed_dim)
                results += self._project_rows(inputs[last], rows).chunk(last + 1 - len(results), -1)
        return results

    def _project_rows(self, x: Tensor, rows: slice) -> Tensor:
        weight: Tensor = self.in_proj_weight
        bias = self.in_proj_bias
        own_bias = None if bias is None else bias[rows]
        if not isinstance(weight, FrozenWeight) or weight.as_transpose is not False:
            return project(x, weight[rows], own_bias, self.precision)
        if (part := slice_rows(weight.stored, rows)) is None:
            return project(x, weight, bias, self.precision)[..., rows]
        return run_layer(x, part, rows.stop - rows.start, own_bias, self.precision)

    def _merged_mask(
        self, attn_mask: Tensor | None, padding: Tensor | None, q: Tensor, k: Tensor
    ) -> Tensor | None:
        """One additive mask that broadcasts to [batch, heads, targets, sources]."""
        batch, targets, sources = q.shape[0], q.shape[1], k.shape[1]
        mask = None
        if attn_mask is not None:
            heads = (batch * self.num_heads,) if attn_mask.dim() == 3 else ()
            mask = _additive("attn_mask", attn_mask, (*heads, targets, sources), q.dtype)
            if heads:
                mask = mask.unflatten(0, (batch, self.num_heads))
        if padding is not None:
            shape = (batch, sources) if padding.dim() == 2 else (sources,)
            padding = _additive("key_padding_mask", padding, shape, q.dtype)[..., None, None, :]
            mask = padding if mask is None else mask + padding
        return mask

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, need_weights: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Takes and returns [batch, length, embed_dim]."""
        sources = k.shape[1]
        if self.bias_k is not None and self.bias_v is not None:
            k = torch.cat([k, self.bias_k.to(k.dtype).expand(k.shape[0], 1, -1)], 1)
            v = torch.cat([v, self.bias_v.to(v.dtype).expand(v.shape[0], 1, -1)], 1)
        if self.add_zero_attn:
            k, v = F.pad(k, (0, 0, 0, 1)), F.pad(v, (0, 0, 0, 1))
        if mask is not None and k.shape[1] > sources:
            mask = F.pad(mask, (0, k.shape[1] - sources))
        q, k, v = (t.unflatten(-1, (self.num_heads, -1)).transpose(1, 2) for t in (q, k, v))
        dropout, weights = self.dropout if self.training else 0.0, None
        if need_weights:
            scores = (q * self.head_dim**-0.5) @ k.mT
            weights = F.dropout((scores if mask is None else scores + mask).softmax(-1), dropout)
            mixed = weights @ v
        elif not dropout and _is_plain_inference(q, k, v, mask):
            return ops._attention(q, k, v, mask, causal, self.head_dim**-0.5).flatten(2), None
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, mask, dropout, causal)
        return mixed.transpose(1, 2).flatten(2), weights

    def _attend_nested(
        self, query: Tensor, key: Tensor, value: Tensor, need_weights: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Projects all sequences at once, and attends within each."""
        if query is not key or key is not value:
            raise ValueError("Nested inputs are for self-attention only.")
        parts = query.unbind()
        rows, lengths = torch.cat(parts), [len(part) for part in parts]
        q, k, v = (t[None].split(lengths, 1) for t in self._project_inputs(rows, rows, rows))
        results: list[Any] = [
            self._attend(*qkv, None, False, need_weights)  # type: ignore[call-arg]
            for qkv in zip(q, k, v, strict=True)
        ]
        mixed = torch.nested.as_nested_tensor([values[0] for values, _ in results])
        if not need_weights:
            return mixed, None
        weights = torch.nested.as_nested_tensor([weights[0] for _, weights in results])
        return mixed, weights.to_padded_tensor(0.0)


def _is_plain_inference(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> bool:
    """Whether our attention kernel can serve: it is fp32, for the CPU, and has no derivative."""
    fits = q.is_cpu and q.dtype == k.dtype == v.dtype == torch.float32
    tracked = any(t is not None and t.requires_grad for t in (q, k, v, mask))
    return fits and not is_intercepted() and not tracked and k.numel() > 0


def _additive(name: str, mask: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    if mask.shape != shape:
        raise RuntimeError(f"{name} has shape {tuple(mask.shape)}, but must have shape {shape}.")
    if mask.is_floating_point():
        return mask.to(dtype)
    if mask.dtype != torch.bool:
        raise TypeError(f"{name} must be boolean or floating-point, not {mask.dtype}.")
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(mask, -torch.inf)
