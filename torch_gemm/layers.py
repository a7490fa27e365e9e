"""FastLinear, and the other layers that `convert` makes."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ._eager import run_layer
from ._formats import TOLERANCE, dtype_name
from ._freezing import in_format, storage_dtype
from ._sharding import is_sharded, local_shard, on_shards
from ._state import save_decoded
from .weights import NOT_TRAINABLE, FrozenWeight


def check_options(weight_dtype: torch.dtype | None, precision: str) -> None:
    if weight_dtype is not None and weight_dtype not in TOLERANCE:
        raise ValueError(
            "weight_dtype must be torch.float16, torch.bfloat16, torch.int16 or None, "
            f"not {weight_dtype!r}"
        )
    if precision not in ("highest", "high"):
        raise ValueError(f"precision must be 'highest' or 'high', not {precision!r}")


def on_rows(layer: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Calls `layer` once, on all the rows of a nested tensor."""
    if x.layout == torch.jagged:
        jagged: Any = x
        return torch.nested.nested_tensor_from_jagged(
            layer(x.values()), jagged.offsets(), jagged.lengths(), jagged._ragged_idx
        )
    parts = x.unbind()
    results = layer(torch.cat(parts)).split([len(part) for part in parts])
    return torch.nested.as_nested_tensor(list(results))


def project(
    x: Tensor, weight: Tensor, bias: Tensor | None, precision: str, transposed: bool = False
) -> Tensor:
    """x @ weight.T + bias, or x @ weight + bias if `transposed`, by the cheapest route."""
    if x.is_nested:
        return on_rows(lambda rows: project(rows, weight, bias, precision, transposed), x)
    if type(weight) is FrozenWeight:
        if weight.as_transpose is transposed and x.dtype is not torch.float64:
            return run_layer(x, weight.stored, weight.stored_layout.out_features, bias, precision)
    elif type(weight) is not nn.Parameter and is_sharded(weight):
        if weight.requires_grad and isinstance(local_shard(weight), FrozenWeight):
            raise RuntimeError(NOT_TRAINABLE)
        local = partial(project, bias=None, precision=precision, transposed=transposed)
        return on_shards(local, x, weight, bias, transposed)
    return run_layer(x, weight.t() if transposed else weight, 0, bias, precision)


torch.fx.wrap("project")  # one node for torch.fx.symbolic_trace, which cannot follow its branches


class Converted(nn.Module):
    """What `convert` mixes into the class of a layer. The instance, with its hooks, stays."""

    stock_type: ClassVar[type]
    weight_names: ClassVar[tuple[str, ...]] = ("weight",)
    transposed: ClassVar[bool] = False
    precision: str = "highest"
    storage_notes: dict[str, str]  # by weight name: why it is not in the format asked for

    def extra_repr(self) -> str:
        weights = (getattr(self, name) for name in self.weight_names)
        storages = [storage_dtype(weight) for weight in weights if weight is not None]
        formats = "/".join(dict.fromkeys(map(dtype_name, storages)))
        precision = "high" if torch.int16 in storages else self.precision
        parts = [super().extra_repr(), f"format={formats}", f"precision={precision}"]
        return ", ".join(filter(None, parts))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Module._apply would swap a frozen weight, which it cannot do after torch.compile."""
        frozen: dict[str, Any] = {
            name: p for name, p in self._parameters.items() if isinstance(p, FrozenWeight)
        }
        for weight in frozen.values():
            weight.data = fn(weight)
        self._parameters.update(dict.fromkeys(frozen))
        try:
            return super()._apply(fn, recurse)
        finally:
            self._parameters.update(frozen)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, parameter in self._parameters.items():
            if isinstance(parameter, FrozenWeight) and not keep_vars:
                save_decoded(destination, prefix + name)


class Projection(Converted):
    def forward(self, input: Tensor) -> Tensor:
        # Module.__getattr__ costs as much as a small product. It is needed only once pruning or a
        # parametrization has moved a parameter.
        own: dict[str, Any] = self._parameters
        if "weight" in own and "bias" in own:
            weight, bias = own["weight"], own["bias"]
        else:
            weight, bias = self.weight, self.bias
        return project(input, weight, bias, self.precision, self.transposed)


class TransposedProjection(Projection):
    """Hugging Face's Conv1D, whose weight is [in_features, out_features]."""

    transposed = True
    __repr__ = nn.Module.__repr__

    def extra_repr(self) -> str:
        return f"nf={self.nf}, nx={self.nx}, {super().extra_repr()}"


class FastLinear(Projection, nn.Linear):
    """nn.Linear on torch_gemm's kernels. As built, its weight is an ordinary, trainable one."""

    stock_type = nn.Linear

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
        self.precision = precision
        self.storage_notes = {}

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
        layer.weight, layer.storage_notes["weight"] = in_format(linear.weight, weight_dtype, False)
        layer.bias = linear.bias
        vars(layer).update({k: copy.copy(v) for k, v in vars(linear).items() if "_hook" in k})
        return layer.train(linear.training)


def obstacle(layer: nn.Module, kind: type[Converted]) -> str:
    """Why `layer` cannot be converted, or "" if it can."""
    if nn.utils.parametrize.is_parametrized(layer):
        return "parametrized"
    definers = [cls for cls in type(layer).__mro__ if "forward" in vars(cls)]  # nn.Module is one
    if "forward" in vars(layer) or (len(definers) > 2 and type(layer).forward is not kind.forward):
        return "has its own forward"
    for name in kind.weight_names:
        if name not in layer._parameters:
            return "its weight is computed, as in pruning"
        weight = layer._parameters[name]
        if weight is None:
            continue
        if type(weight) not in (nn.Parameter, FrozenWeight) and not is_sharded(weight):
            return f"its weight is a {type(weight).__name__}"
        if weight.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            return f"its weight is {dtype_name(weight.dtype)}"
        if weight.layout != torch.strided or weight.dim() != 2:
            return "its weight is not a dense matrix"
        if weight.device.type not in ("cpu", "cuda", "meta"):
            return f"its weight is on {weight.device.type}"
    return ""
