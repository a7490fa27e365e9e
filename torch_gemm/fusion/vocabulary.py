"""The functions of PyTorch that symbols can go through. Any other ends the trace."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..native import FLOATING
from .symbols import Symbol
from .trace import Node, Trace, refuse


class Vocabulary(TorchFunctionMode):
    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.trace = trace
        self.main = Symbol.argument(trace, 0)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__name__.removeprefix("__").removesuffix("__")
        if name == "get":  # a property
            name = func.__self__.__name__
            if name in ("dtype", "shape", "device") and isinstance(args[0], nn.Parameter):
                self.trace.attributes += [(args[0], "dtype")]
                return func(*args)
        if name == "as_subclass" and args[1] is Symbol:
            return func(*args)
        if (
            name not in _FUNCTIONS
            or getattr(func, "__module__", "torch").partition(".")[0] != "torch"
        ):
            refuse(f"it calls {name}")
        return _FUNCTIONS[name](self, *args, **(kwargs or {}))

    def rows(self, value: Any) -> Symbol:
        """An argument, or what was computed from one."""
        if not isinstance(value, Symbol) or value.dtype not in FLOATING or value.form == "vector":
            refuse("it computes with a tensor that is no input")
        if value.form != "side":
            return value
        given, main = self.trace.call.tensors[value.node.args[0]], self.trace.call.tensors[0]
        if value.node.op != "input" or given.shape[:-1] != main.shape[:-1]:
            index = value.node.args[0]
            self.trace.decide(
                lambda call: call.tensors[index].shape[:-1] == call.tensors[0].shape[:-1]
            )
            refuse("it computes on inputs of different lengths")
        return self.main.like(value.node)  # whose shape the program checks

    def vector(self, value: Any) -> Node | None:
        """A 1-D parameter, perhaps cast, and perhaps plus one."""
        if isinstance(value, nn.Parameter) and value.dim() == 1 and value.dtype in FLOATING:
            return Node("vector", (value, 0), value.dtype, len(value))
        return value.node if isinstance(value, Symbol) and value.form == "vector" else None


def _number(value: Any) -> bool:
    return type(value) in (int, float)


def _arithmetic(op: str, words: Vocabulary, a: Any, b: Any) -> Symbol:
    if _number(a) or words.vector(a) or getattr(a, "form", "") == "angles":
        a, b = (b, a) if not _number(b) else (a, b)
    if (vector := words.vector(a)) and op == "add" and _number(b) and b == 1 and not vector.args[1]:
        return words.main.like(
            Node("vector", (vector.args[0], 1), vector.dtype, vector.width), "vector"
        )
    if getattr(a, "form", "") == "mean" and _number(b):
        return a.then(op, b)
    if getattr(a, "form", "") == "mean":
        a, b = b, a
    a = words.rows(a)
    if _number(b):
        return a.then(op, b)
    if other := words.vector(b):
        fits = other.width == a.features
    elif isinstance(b, Symbol) and b.form == "angles":
        other, fits = b.node, a.form == "heads"
    else:
        b = words.rows(b)
        same = a.form == b.form or b.form == "mean"
        other, fits = b.node, same and (a.node.width, a.group) == (b.node.width, b.group)
    if not fits or a.form not in ("rows", "split", "heads"):
        refuse("it broadcasts")
    return a.then(op, other, dtype=torch.promote_types(a.dtype, other.dtype))


def _elementwise(
    function: Callable[..., Tensor], words: Vocabulary, x: Any, *args: Any, **options: Any
) -> Symbol:
    if options.pop("inplace", False) or not all(map(_number, args)):
        refuse("it works in place, or on two tensors")
    return words.rows(x).then("elementwise", function, args, options)


def _cast(words: Vocabulary, x: Any, dtype: Any) -> Symbol:
    """Values keep fp32's precision in any case, so a cast only says what type a result has."""
    if dtype not in (torch.float32, words.main.dtype):
        refuse(f"it casts to {dtype}")
    if vector := words.vector(x):
        if dtype not in (torch.float32, vector.dtype):
            refuse("it rounds a parameter")
        return words.main.like(Node("vector", vector.args, dtype, vector.width), "vector")
    return words.rows(x).then("cast", dtype=dtype)


def _mean(words: Vocabulary, x: Any, dim: Any, keepdim: bool = False) -> Symbol:
    x = words.rows(x)
    if not (x.is_last(dim) and keepdim):
        refuse("it takes a mean across rows")
    return x.like(x.then("mean", x.features).node, "mean")


def _norm(
    centers: bool,
    words: Vocabulary,
    x: Any,
    shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: Any = None,
) -> Symbol:
    x, terms = words.rows(x), [words.vector(term) for term in (weight, bias)]
    unknown = [term is None for term in terms] != [weight is None, bias is None]
    if unknown or tuple(shape) != (x.features,) or eps is None or x.form == "mean":
        refuse("it has an unusual norm")
    return x.then("norm", x.features, eps, centers, *terms)


def _dropout(
    words: Vocabulary, x: Any, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Any:
    return refuse("it is training, with dropout") if training and p else x


def _unsqueeze(words: Vocabulary, x: Any, dim: int) -> Symbol:
    if not (isinstance(x, Symbol) and x.form == "side" and x.dim() == 3 and dim == 1):
        refuse("it unsqueezes")
    return x.like(Node("angles", x.node.args, x.dtype), "angles")


def _cat(words: Vocabulary, parts: Any, dim: int = 0) -> Symbol:
    first, second = map(words.rows, parts)
    if not first.is_last(dim) or first.form != "heads" or second.form != "heads":
        refuse("it concatenates")
    joined = first.then("cat", second.node, width=first.node.width + second.node.width)
    return joined.like(joined.node, group=first.group + second.group)


def _attention(
    words: Vocabulary,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Symbol:
    query, key, value = operands = [words.rows(t) for t in (query, key, value)]
    masked = attn_mask is not None
    if dropout_p or (masked and (is_causal or getattr(attn_mask, "form", "") != "side")):
        refuse("its attention has dropout, or a mask that it has computed")
    heads = [t.node.width // max(t.group, 1) for t in operands]
    fits = (
        all(t.form == "heads" and t.dtype == query.dtype for t in operands)
        and query.group == key.group
    )
    if not fits or heads[1] != heads[2] or not (enable_gqa or heads[0] == heads[1]):
        refuse("its attention has unusual operands")
    scale = query.group**-0.5 if scale is None else scale
    options = attn_mask.node.args[0] if masked else None, is_causal, scale, query.group
    mixed = query.then("attend", key.node, value.node, *options, width=heads[0] * value.group)
    return mixed.like(mixed.node, group=value.group)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("add", "radd"), partial(_arithmetic, "add")),
    **dict.fromkeys(("mul", "rmul"), partial(_arithmetic, "mul")),
    **{
        name: partial(_elementwise, getattr(torch, name))
        for name in ("pow", "neg", "rsqrt", "tanh", "erf", "sigmoid", "relu", "div")
    },
    **{
        name: partial(_elementwise, getattr(nn.functional, name))
        for name in ("gelu", "silu", "relu6")
    },
    "to": _cast,
    "float": lambda words, x: _cast(words, x, torch.float32),
    "type_as": lambda words, x, other: _cast(words, x, other.dtype),
    "mean": _mean,
    "layer_norm": partial(_norm, True),
    "rms_norm": lambda words, x, shape, weight, eps: _norm(
        False, words, x, shape, weight, None, eps
    ),
    "dropout": _dropout,
    "unsqueeze": _unsqueeze,
    "cat": _cat,
    "scaled_dot_product_attention": _attention,
}
