"""Tensors that have no values, and know only how their rows are viewed."""

import math
from typing import Any

import torch
from torch import Tensor

from ..torch_private import NO_TORCH_FUNCTION
from .trace import Length, Node, Trace, refuse


class Symbol(Tensor):
    """Its `form` is one of:

    rows    [*lead, width]
    split   [*lead, width / group, group]
    heads   [batch, width / group, length, group]
    side    an argument that has not been used as rows, such as a mask
    """

    trace: Trace  # type: ignore[assignment]
    node: Node
    form: str
    lead: tuple[Length, ...]
    group: int

    __torch_function__ = NO_TORCH_FUNCTION  # type: ignore[assignment]

    @classmethod
    def of(
        cls, trace: Trace, node: Node, lead: tuple[Length, ...], form: str = "rows", group: int = 0
    ) -> "Symbol":
        self = _EMPTY.as_subclass(cls)
        self.trace, self.node, self.lead, self.form, self.group = trace, node, lead, form, group
        return self

    @classmethod
    def argument(cls, trace: Trace, index: int) -> "Symbol":
        """The first is the main input, whose width is in the key."""
        tensor = trace.call.tensors[index]

        def size(axis: int) -> Length:
            return Length(trace, lambda call: call.tensors[index].size(axis))

        node = Node("input", (index,), tensor.dtype, tensor.shape[-1] if tensor.dim() else 0)
        sizes = tuple(map(size, range(tensor.dim())))
        return cls.of(trace, node, sizes, "side") if index else cls.of(trace, node, sizes[:-1])

    def like(self, node: Node, form: str | None = None, group: int | None = None) -> "Symbol":
        form, group = form or self.form, self.group if group is None else group
        return Symbol.of(self.trace, node, self.lead, form, group)

    def then(self, op: str, *args: Any, dtype: Any = None, width: int = 0) -> "Symbol":
        node = self.node
        return self.like(Node(op, (node, *args), dtype or node.dtype, width or node.width))

    @property
    def features(self) -> int:
        return self.node.width if self.form == "rows" else self.group

    def is_last(self, dim: Any) -> bool:
        return dim in (-1, self.dim() - 1)

    # The methods that take or give sizes, which PyTorch's own would need as integers.

    @property
    def shape(self) -> Any:  # type: ignore[override]
        if self.form in ("side", "rows"):
            return self.lead if self.form == "side" else (*self.lead, self.node.width)
        *first, length = self.lead
        heads = self.node.width // self.group
        return (*first, *((length, heads) if self.form == "split" else (heads, length)), self.group)

    dtype = property(lambda self: self.node.dtype)  # type: ignore[assignment]
    ndim = property(lambda self: len(self.shape))  # type: ignore[assignment]
    device, is_cpu, is_nested, requires_grad = torch.device("cpu"), True, False, False  # type: ignore[assignment]
    layout = None  # type: ignore[assignment]  # which sends a converted layer to `_fastgemm_project`

    def dim(self) -> int:
        return len(self.shape)

    def size(self, dim: Any = None) -> Any:  # type: ignore[override]
        return self.shape if dim is None else self.shape[dim]

    def contiguous(self) -> Any:  # type: ignore[override]
        return self

    def view(self, *sizes: Any) -> Any:  # type: ignore[override]
        sizes = tuple(sizes[0]) if len(sizes) == 1 and isinstance(sizes[0], tuple | list) else sizes
        if _fits(sizes, self.shape):
            return self
        width, rest = self.node.width, sizes[len(self.lead) :]
        if self.form in ("rows", "split") and all(type(size) is int for size in rest):
            if _fits(sizes, (*self.lead, width)):
                return self.like(self.node, "rows", 0)
            group = 0 if len(rest) != 2 else rest[1] if rest[1] != -1 else width // rest[0]
            if (
                group > 0
                and width % group == 0
                and _fits(sizes, (*self.lead, width // group, group))
            ):
                return self.like(self.node, "split", group)
        refuse("it reshapes across rows")

    reshape = view  # type: ignore[assignment]

    def transpose(self, first: int, second: int) -> Any:  # type: ignore[override]
        if (
            self.form not in ("split", "heads")
            or self.dim() != 4
            or {first % 4, second % 4} != {1, 2}
        ):
            refuse("it transposes more than heads and positions")
        return self.like(self.node, "heads" if self.form == "split" else "split")

    def permute(self, *order: Any) -> Any:  # type: ignore[override]
        return self.transpose(1, 2) if order == (0, 2, 1, 3) else refuse("it permutes")

    def __getitem__(self, index: Any) -> Any:
        last = (
            index[-1] if isinstance(index, tuple) and len(index) == 2 and index[0] is ... else None
        )
        if not isinstance(last, slice) or last.step or self.form == "side":
            refuse("it indexes")
        start, stop, _ = last.indices(self.features)
        if self.form == "rows" and stop > start:
            return self.then("columns", start, width=stop - start)
        part = self.then("part", start, stop, width=self.node.width // self.group * (stop - start))
        return part.like(part.node, group=stop - start)

    def split(self, size: Any, dim: int = 0) -> Any:  # type: ignore[override]
        if not self.is_last(dim) or type(size) is not int:
            refuse("it splits across rows")
        return tuple(self[..., first : first + size] for first in range(0, self.features, size))

    def chunk(self, chunks: int, dim: int = 0) -> Any:  # type: ignore[override]
        return self.split(math.ceil(self.features / chunks), dim)

    def _fastgemm_project(self, weight: Tensor, bias: Any, precision: str, transposed: bool) -> Any:
        if self.form != "rows" or isinstance(weight, Symbol) or isinstance(bias, Symbol):
            refuse("it multiplies what are not rows by a layer's weight")
        width = weight.shape[transposed]
        return self.then("product", weight, bias, precision, transposed, width=width)


_EMPTY = torch.empty(0, device="meta")


def _fits(sizes: tuple[Any, ...], shape: tuple[Any, ...]) -> bool:
    """Whether the arguments of `view` ask for that shape."""
    if len(sizes) != len(shape):
        return False
    pairs = zip(sizes, shape, strict=True)
    left = [a for a, b in pairs if not (a is b or (type(a) is type(b) is int and a == b))]
    return len(left) <= 1 and all(type(size) is int and size == -1 for size in left)
