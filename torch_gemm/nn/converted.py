"""What `convert` mixes into the class of a layer. The instance, with its hooks, stays.

Our attributes all start with `_fastgemm`, so that none can clash with the user's.
"""

from collections.abc import Callable
from typing import Any, ClassVar, NoReturn, TypedDict

import torch
from torch import Tensor, nn

from ..formats import ORIGINAL, WEIGHT_DTYPES, Hints, dtype_name
from ..native import FLOATING, PRECISIONS
from ..sharding import is_sharded
from ..weight.frozen import FrozenWeight
from ..weight.parameter import compress, format_label, format_of, thaw


class Request(TypedDict, total=False):
    """What `convert` was asked to do with a weight, and how that went. Pickles hold these."""

    weight_dtype: torch.dtype | None  # None if the weight is to stay as it is
    reason: str  # why that is not what the user asked for
    tied: bool
    hints: Hints
    error: float | None  # of the whole model, where a tolerance was given
    compressed: bool
    refusals: str  # why it is not in that format


def check_options(weight_dtype: torch.dtype | None, precision: str) -> None:
    if weight_dtype not in WEIGHT_DTYPES:
        names = ", ".join(str(dtype) for dtype in WEIGHT_DTYPES if dtype)
        raise ValueError(f"weight_dtype must be {names} or None, not {weight_dtype!r}")
    if precision not in ("highest", "high"):
        raise ValueError(f"precision must be 'highest' or 'high', not {precision!r}")


def fulfil(request: Request, weight: Tensor, transposed: bool) -> None:
    hints = request.get("hints", {})
    request["refusals"] = compress(weight, request["weight_dtype"], transposed, hints)
    request["compressed"] = format_of(weight) is not ORIGINAL


def refuse_foreign_export() -> NoReturn:
    raise RuntimeError(
        "TorchScript and ONNX cannot hold a layer that torch_gemm has converted. "
        "Call torch_gemm.revert(model) first."
    )


class Converted(nn.Module):
    _fastgemm_stock_type: ClassVar[type]
    _fastgemm_weights: ClassVar[tuple[str, ...]] = ("weight",)
    _fastgemm_transposed: ClassVar[bool] = False
    _fastgemm_rank: ClassVar[int] = 2
    _fastgemm_multiplies: ClassVar[bool] = True
    _fastgemm_replaces_forward: ClassVar[bool] = True
    _fastgemm_precision: str = "highest"
    _fastgemm_requests: dict[str, Request]  # by weight name

    # These two are also asked of a layer that has yet to get its class.

    @classmethod
    def _fastgemm_names(cls, layer: nn.Module) -> tuple[str, ...]:
        return cls._fastgemm_weights

    @classmethod
    def _fastgemm_is_transposed(cls, layer: nn.Module) -> bool:
        return cls._fastgemm_transposed

    def extra_repr(self) -> str:
        names = self._fastgemm_names(self)
        weights = [w for name in names if (w := getattr(self, name)) is not None]
        labels = "/".join(dict.fromkeys(map(format_label, weights)))
        precisions = (format_of(w).precision_for(self._fastgemm_precision) for w in weights)
        precision = max(precisions, key=PRECISIONS.index, default=self._fastgemm_precision)
        parts = [super().extra_repr(), f"format={labels}"]
        parts += [f"precision={precision}"] * self._fastgemm_multiplies
        return ", ".join(filter(None, parts))

    def __prepare_scriptable__(self) -> NoReturn:
        refuse_foreign_export()

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_fastgemm_requests" not in state:  # a pickle of release 0.2.0
            state["_fastgemm_precision"] = state.pop("precision", "highest")
            state["_fastgemm_requests"] = {
                name: _request_met_by(state["_parameters"].get(name), note)
                for name, note in state.pop("storage_notes").items()
            }
        super().__setstate__(state)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Module._apply would swap a compressed weight for a new one, and lose what it carries."""
        frozen: dict[str, Any] = {
            name: p for name, p in self._parameters.items() if isinstance(p, FrozenWeight)
        }
        with torch.no_grad():
            for weight in frozen.values():
                grad, weight.grad = weight.grad, None
                if (applied := fn(weight)) is not weight:
                    weight.data = applied
                    if not isinstance(applied, FrozenWeight):
                        thaw(weight)
                weight.grad = grad if grad is None else fn(grad)
        self._parameters.update(dict.fromkeys(frozen))
        try:
            return super()._apply(fn, recurse)
        finally:
            self._parameters.update(frozen)  # type: ignore[arg-type]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """Entries get real memory, so that any serializer can read them."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, weight in self._parameters.items():
            if isinstance(weight, FrozenWeight) and not (
                keep_vars or weight._fastgemm_store.is_fake
            ):
                destination[prefix + name]._take_memory()

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *rest: Any) -> None:  # type: ignore[override]
        super()._load_from_state_dict(state, prefix, metadata, *rest)
        assigns = metadata.get("assign_to_params_buffers", False)
        for name, request in self._fastgemm_requests.items():
            weight, weight_dtype = self._parameters.get(name), request["weight_dtype"]
            if weight is None or prefix + name not in state or weight_dtype is None:
                continue
            if assigns and (request["tied"] or weight is state[prefix + name]):
                continue  # the weight now shares its memory with another parameter
            if format_of(weight) is ORIGINAL and not weight_obstacle(weight, self._fastgemm_rank):
                fulfil(request, weight, self._fastgemm_is_transposed(self))
                request["error"] = None


def _request_met_by(weight: Tensor | None, note: str) -> Request:
    weight_dtype = (
        weight._fastgemm_store.spec.weight_dtype if isinstance(weight, FrozenWeight) else None
    )
    return Request(
        weight_dtype=weight_dtype, tied=True, compressed=bool(weight_dtype), refusals=note
    )


def own_forwards(layer: nn.Module) -> list[str]:
    """The attributes in which the layer keeps its class's `forward`, as accelerate has it do."""
    return [
        name
        for name, value in vars(layer).items()
        if getattr(value, "__self__", None) is layer
        and getattr(value, "__func__", None) is type(layer).forward
    ]


def change_class(layer: nn.Module, new: type) -> None:
    kept = own_forwards(layer)
    layer.__class__ = new
    vars(layer).update(dict.fromkeys(kept, new.forward.__get__(layer)))  # type: ignore[attr-defined]


def obstacle(layer: nn.Module, kind: type[Converted]) -> str:
    """Why `layer` cannot be converted, or "" if it can."""
    if nn.utils.parametrize.is_parametrized(layer):
        return "parametrized"
    # accelerate's hooks wrap `_old_forward`, and leave it as `forward` when they are removed.
    innermost = "_old_forward" if "_hf_hook" in vars(layer) else "forward"
    patched = "forward" in vars(layer) and innermost not in own_forwards(layer)
    definers = [cls for cls in type(layer).__mro__ if "forward" in vars(cls)]  # nn.Module is one
    overridden = len(definers) > 2 and type(layer).forward is not kind.forward
    if (patched or overridden) and kind._fastgemm_replaces_forward:
        return "has its own forward"
    for name in kind._fastgemm_names(layer):
        if name not in layer._parameters:
            return "its weight is computed, as in pruning"
        if (weight := layer._parameters[name]) is not None and (
            reason := weight_obstacle(weight, kind._fastgemm_rank)
        ):
            return reason
    return ""


def weight_obstacle(weight: Tensor, rank: int) -> str:
    if type(weight) not in (nn.Parameter, FrozenWeight) and not is_sharded(weight):
        return f"its weight is a {type(weight).__name__}"
    if weight.dtype not in FLOATING:
        return f"its weight is {dtype_name(weight.dtype)}"
    if weight.layout != torch.strided or weight.dim() != rank:
        return "its weight is not a dense matrix"
    if weight.device.type not in ("cpu", "cuda", "meta"):
        return f"its weight is on {weight.device.type}"
    return ""
