"""One description of every product that the linear ops can stand for."""

from dataclasses import dataclass

import torch
from torch.fx import Node

from .._native import ops
from .nodes import arguments, aten, insert, value

PRODUCTS = (ops.linear.default, ops.linear_packed.default, ops.mm.default, ops.addmm.default)


@dataclass(frozen=True)
class Layer:
    """activation(x @ weight.T + bias) + residual"""

    x: Node
    weight: Node
    precision: str
    bias: Node | None = None
    activation: str | None = None
    residual: Node | None = None
    packed_features: int | None = None  # out_features, if the weight is a packed one
    from_mm: bool = False  # then the weight is [in_features, out_features]

    @classmethod
    def of(cls, node: Node) -> "Layer | None":
        if node.target not in PRODUCTS or value(node).dtype == torch.float64:
            return None
        named = arguments(node)
        if node.target is ops.linear.default:
            return cls(**named)
        if node.target is ops.linear_packed.default:
            weight, features = named.pop("packed"), named.pop("out_features")
            return cls(weight=weight, packed_features=features, **named)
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
        if self.packed_features is not None:
            operands = x, self.weight, self.packed_features, bias
            return insert(before, ops.linear_packed.default, *operands, **options)
        terms = [term for term in (bias, self.residual) if term is not None]
        if self.from_mm and not self.activation and len(terms) == 1 and value(x).dim() == 2:
            # addmm has more plans to choose from: it need not sum alike for every batch size.
            typed = {"out_dtype": value(x).dtype, "precision": precision}
            return insert(before, ops.addmm.default, *terms, x, self.weight, **typed)
        weight = self.linear_weight(before)
        return insert(before, ops.linear.default, x, weight, bias, **options)
