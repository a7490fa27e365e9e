"""FastLinear, and the forward of every converted layer that is one product."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from ..formats import ORIGINAL
from ..weight.parameter import compressed_copy, format_of
from .converted import Converted, Request, check_options, obstacle
from .project import project

torch.fx.wrap("project")  # one node for torch.fx.symbolic_trace, which cannot follow its branches


class Projection(Converted):
    def forward(self, input: Tensor) -> Tensor:
        # Module.__getattr__ costs as much as a small product. It is needed only once pruning or a
        # parametrization has moved a parameter.
        own: dict[str, Any] = self._parameters
        if "weight" in own and "bias" in own:
            weight, bias = own["weight"], own["bias"]
        else:
            weight, bias = self.weight, self.bias
        return project(input, weight, bias, self._fastgemm_precision, self._fastgemm_transposed)


class TransposedProjection(Projection):
    """Hugging Face's Conv1D, whose weight is [in_features, out_features]."""

    _fastgemm_transposed = True
    __repr__ = nn.Module.__repr__

    def extra_repr(self) -> str:
        return f"nf={self.nf}, nx={self.nx}, {super().extra_repr()}"


class FastLinear(Projection, nn.Linear):
    """nn.Linear on torch_gemm's kernels. As built, its weight is not compressed."""

    _fastgemm_stock_type = nn.Linear

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        precision: str = "highest",
    ) -> None:
        check_options(None, precision)
        super().__init__(in_features, out_features, bias, device, dtype)
        self._fastgemm_precision = precision
        self._fastgemm_requests = {}

    @classmethod
    def from_linear(
        cls,
        linear: nn.Linear,
        *,
        weight_dtype: torch.dtype | None = torch.float16,
        precision: str = "highest",
    ) -> "FastLinear":
        """A new layer with `linear`'s hooks, bias and weight, the last stored as `weight_dtype`.

        `linear` is not changed. A parameter that is not compressed is shared with it.
        """
        check_options(weight_dtype, precision)
        if not isinstance(linear, nn.Linear):
            raise TypeError(f"from_linear needs an nn.Linear, not {type(linear).__name__}")
        if reason := obstacle(linear, Projection):
            raise ValueError(f"This layer cannot become a FastLinear: {reason}.")
        layer = cls(linear.in_features, linear.out_features, device="meta", precision=precision)
        weight, refusals = compressed_copy(linear.get_parameter("weight"), weight_dtype, False, {})
        layer.weight = weight
        layer._fastgemm_requests["weight"] = Request(
            # No later load may compress a weight that is still that of `linear`.
            weight_dtype=None if weight is linear.weight else weight_dtype,
            tied=False,
            compressed=format_of(weight) is not ORIGINAL,
            refusals=refusals,
        )
        layer.bias = linear.bias
        vars(layer).update(
            {k: copy.copy(v) for k, v in vars(linear).items() if "_hook" in k and k != "_hf_hook"}
        )
        return layer.train(linear.training)
