"""Embedding tables, of which only the rows that are asked for are decoded."""

from torch import Tensor, is_grad_enabled, nn

from ..torch_private import is_traced
from ..weight.frozen import FrozenWeight
from ..weight.rows import look_up
from .converted import Converted


class Lookup(Converted, nn.Embedding):
    _fastgemm_multiplies = False
    _fastgemm_replaces_forward = False  # a subclass's own comes first

    def forward(self, input: Tensor) -> Tensor:
        """PyTorch's own forward gets to the same rows, but takes 20 us longer."""
        weight = self.weight
        is_plain = type(weight) is FrozenWeight and type(input) is Tensor and self.max_norm is None
        is_plain = is_plain and not (is_traced() or (is_grad_enabled() and weight.requires_grad))
        rows = look_up(weight, input) if is_plain else None
        return super().forward(input) if rows is None else rows
