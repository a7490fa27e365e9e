"""Products in which one factor is a compressed weight, a slice of it, or a transpose of either.

Each takes the arguments of an op, and returns None where it cannot do without a decoded copy.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..formats import ORIGINAL
from ..native import ops
from ..ops.checks import promoted
from ..ops.derivatives import finish
from .geometry import Geometry
from .store import Store
from .view import store_of

aten = torch.ops.aten


def _multiply(
    x: Tensor,
    store: Store | None,
    view: Geometry,
    bias: Tensor | None = None,
    *,
    precision: str = "highest",
    **epilogue: Any,
) -> Tensor | None:
    """`linear` on a view of the store's weight."""
    others = x, bias, epilogue.get("residual")
    if store is None or any(map(store_of, others)) or x.layout != torch.strided:
        return None
    (format, stored), block = store.current(), store.spec.block(view)
    if format is ORIGINAL or block is None or promoted(*others) == torch.float64:
        return None
    features, inputs, flipped = block
    n, k = store.spec.matrix_shape
    options = {"precision": format.precision_for(precision), **epilogue}
    if format.kernel_name == "dense":
        if len(features) < n or len(inputs) < k:
            stored = stored[features.start : features.stop, inputs.start : inputs.stop]
        return ops.linear.default(x, stored.t() if flipped else stored, bias, **options)

    # The kernels start at whole groups of features. What that adds meets zeros, or is cut off.
    extra = features.start % format.units[0]
    window = [features.start - extra, features.stop, inputs.start, inputs.stop]
    weight = stored, format.kernel_name, n, k
    options |= {"backward": flipped, "window": None if window == [0, n, 0, k] else window}
    if not extra or flipped:
        return ops.linear_stored.default(
            F.pad(x, (extra, 0)) if extra else x, *weight, bias, **options
        )
    options |= {"activation": None, "residual": None}
    wider = ops.linear_stored.default(x, *weight, **options)
    return finish(finish(wider[..., extra:], residual=bias), **epilogue).contiguous()


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, **options: Any) -> Tensor | None:
    return _multiply(x, store_of(weight), Geometry.of(weight), bias, **options)


def _mm(
    a: Tensor, b: Tensor, c: Tensor | None = None, *, out_dtype: Any = None, **options: Any
) -> Tensor | None:
    dtype = out_dtype or promoted(a, b, c)
    if a.dim() != 2 or b.dim() != 2 or a.shape[1] != b.shape[0]:
        return None
    if store := store_of(b):
        x, weight = a, Geometry.of(b).transposed()
    else:
        x, store, weight = b.t(), store_of(a), Geometry.of(a)
        c = c if c is None else torch.atleast_2d(c).t()
    x = x if x.dtype == dtype else x.to(torch.promote_types(promoted(x, b), dtype))
    result = _multiply(x, store, weight, c, **options)
    if result is None:
        return None
    return (result if store_of(b) else result.t().contiguous()).to(dtype)


def _addmm(
    c: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1, **options: Any
) -> Tensor | None:
    if store_of(c) or alpha == 0:
        return None
    if beta == 1 and alpha == 1:
        return _mm(a, b, c, **options)
    if (product := _mm(a, b, **options)) is None:
        return None
    return product.mul_(alpha) if beta == 0 else product.mul_(alpha).add_(c, alpha=beta)


def _mv(matrix: Tensor, vector: Tensor) -> Tensor | None:
    fits = matrix.dim() == 2 and vector.dim() == 1
    return _linear(vector, matrix) if fits else None


def _addmv(c: Tensor, matrix: Tensor, vector: Tensor, **scales: float) -> Tensor | None:
    if c.dim() != 1 or vector.dim() != 1 or store_of(matrix) is None:
        return None
    result = _addmm(c[:, None], matrix, vector[:, None], **scales)
    return None if result is None else result[:, 0]


def _bmm(a: Tensor, b: Tensor) -> Tensor | None:
    """What `matmul` calls when it does not fold a batch into rows."""
    weight = b if store_of(b) else a
    if a.dim() != 3 or b.dim() != 3 or len(a) != len(b) or (len(a) > 1 and weight.stride(0)):
        return None
    size, stride, offset, dtype = Geometry.of(weight)
    matrix = Geometry(size[1:], stride[1:], offset, dtype)
    if weight is b:
        return _multiply(a, store_of(b), matrix.transposed())
    result = _multiply(b.mT, store_of(a), matrix)
    return None if result is None else result.mT.contiguous()


def _grouped_mm(
    a: Tensor, b: Tensor, ends: Any = None, *rest: Any, **options: Any
) -> Tensor | None:
    """Runs of rows, each by its own matrix of a stack."""
    fits = a.dim() == 2 and b.dim() == 3 and ends is not None and a.dtype == b.dtype
    if (
        not fits
        or any(x is not None for x in (*rest, *options.values()))
        or type(ends) is not Tensor
    ):
        return None
    size, stride, offset, dtype = Geometry.of(b)
    result = a.new_zeros(len(a), size[2])
    for index, (first, end) in enumerate(pairwise([0, *ends.tolist()])):
        if end > first:
            matrix = Geometry(size[1:], stride[1:], offset + index * stride[0], dtype)
            if (part := _multiply(a[first:end], store_of(b), matrix.transposed())) is None:
                return None
            result[first:end] = part
    return result


def _in_one_dtype(product: Callable[..., Tensor | None]) -> Callable[..., Tensor | None]:
    """ATen refuses mixed types."""

    def checked(*tensors: Tensor, **scales: float) -> Tensor | None:
        return product(*tensors, **scales) if len({t.dtype for t in tensors}) == 1 else None

    return checked


PRODUCTS: dict[Any, Callable[..., Tensor | None]] = {
    ops.linear.default: _linear,
    ops.mm.default: _mm,
    ops.addmm.default: _addmm,
    aten.mm.default: _in_one_dtype(_mm),
    aten.addmm.default: _in_one_dtype(_addmm),
    aten.mv.default: _in_one_dtype(_mv),
    aten.addmv.default: _in_one_dtype(_addmv),
    aten.bmm.default: _in_one_dtype(_bmm),
    aten._grouped_mm.default: _grouped_mm,
}
