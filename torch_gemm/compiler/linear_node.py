"""One description of every product that the linear ops can stand for."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from ..native import ops
from ..ops.registry import OPS
from .nodes import arguments, aten, insert, value


@dataclass(frozen=True)
class LinearNode:
    """activation(x @ weight.T + bias) + residual"""

    x: Node
    weight: Node
    precision: str
    bias: Node | None = None
    activation: str | None = None
    residual: Node | None = None
    # The other arguments of linear_stored, for a weight that needs them.
    stored_as: dict[str, Any] = field(default_factory=dict)
    from_mm: bool = False  # then the weight is [in_features, out_features]

    @classmethod
    def of(cls, node: Node) -> "LinearNode | None":
        op = OPS.get(node.target)  # type: ignore[call-overload]
        if op is None or not op.fuses or value(node).dtype == torch.float64:
            return None
        named = arguments(node)
        if node.target is ops.linear.default:
            return cls(**named)
        if node.target is ops.linear_stored.default:
            common = {
                key: named.pop(key) for key in ("x", "precision", "bias", "activation", "residual")
            }
            return cls(weight=named.pop("stored"), stored_as=named, **common)
        is_scaled = named.get("alpha", 1) != 1 or named.get("beta", 1) != 1
        if is_scaled or value(node).dtype != value(named["a"]).dtype:
            return None
        return cls(named["a"], named["b"], named["precision"], named.get("c"), from_mm=True)

    def linear_weight(self, before: Node) -> Node:
        """The weight as the linear ops take it: a view, never a copy."""
        if self.from_mm:
            return insert(before, aten.permute.default, self.weight, [1, 0])
        return self.weight

    def insert(self, before: Node) -> Node:
        x, bias, precision = self.x, self.bias, self.precision
        options = {"activation": self.activation, "residual": self.residual, "precision": precision}
        if self.stored_as:
            options |= self.stored_as
            weight_is = [options.pop(key) for key in ("format", "out_features", "in_features")]
            operands = x, self.weight, *weight_is, bias
            return insert(before, ops.linear_stored.default, *operands, **options)
        terms = [term for term in (bias, self.residual) if term is not None]
        if self.from_mm and not self.activation and len(terms) == 1 and value(x).dim() == 2:
            # addmm has more plans to choose from: it need not sum alike for every batch size.
            typed = {"out_dtype": value(x).dtype, "precision": precision}
            return insert(before, ops.addmm.default, *terms, x, self.weight, **typed)
        weight = self.linear_weight(before)
        return insert(before, ops.linear.default, x, weight, bias, **options)
