"""Where a view lies in a weight, and a weight in its stored matrix."""

from typing import NamedTuple

import torch
from torch import Tensor


class Geometry(NamedTuple):
    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "Geometry":
        return cls(tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype)  # type: ignore[arg-type]

    def transposed(self) -> "Geometry":
        return Geometry(self.size[::-1], self.stride[::-1], self.offset, self.dtype)

    def reach(self) -> int:
        """One past the last element of a view that has any."""
        steps = zip(self.size, self.stride, strict=True)
        return self.offset + sum((size - 1) * stride for size, stride in steps) + 1

    def over(self, memory: torch.UntypedStorage) -> Tensor:
        empty = torch.empty(0, dtype=self.dtype, device=memory.device)
        return empty.set_(memory, self.offset, self.size, self.stride)  # type: ignore[call-overload]


class Block(NamedTuple):
    """A rectangle of the stored matrix, or its transpose if `flipped`."""

    features: range
    inputs: range
    flipped: bool


class Spec(NamedTuple):
    """How the stored [out_features, in_features] matrix stands for a contiguous weight.

    A 3-D weight is a stack of matrices, whose output features are stored one after another.
    """

    out_features: int
    in_features: int
    transposed: bool  # the weight is [in_features, out_features], as in Conv1D
    dtype: torch.dtype  # the dtype that the weight reports
    weight_dtype: torch.dtype | None  # asked for, and tried again on another device
    stack: int = 0  # the first size of a 3-D weight

    @classmethod
    def of(cls, weight: Tensor, transposed: bool, weight_dtype: torch.dtype | None) -> "Spec":
        *stack, n, k = weight.shape
        n, k = (k, n) if transposed else (n, k)
        return cls(n * max(stack, default=1), k, transposed, weight.dtype, weight_dtype, *stack)

    @classmethod
    def of_foreign(cls, dtype: torch.dtype) -> "Spec":
        """For memory that was another tensor's. No view of it is taken for the whole matrix."""
        return cls(0, 0, False, dtype, None)

    @property
    def is_foreign(self) -> bool:
        return self.out_features == 0

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self.out_features, self.in_features

    @property
    def height(self) -> int:
        """The output features of one matrix."""
        return self.out_features // (self.stack or 1)

    @property
    def whole(self) -> Geometry:
        sides = self.height, self.in_features
        rows, width = sides[::-1] if self.transposed else sides
        if self.stack:
            return Geometry((self.stack, rows, width), (rows * width, width, 1), 0, self.dtype)
        return Geometry((rows, width), (width, 1), 0, self.dtype)

    def matrices(self, whole: Tensor) -> Tensor:
        """A view of the weight as [matrices, height, in_features]."""
        whole = whole if self.stack else whole[None]
        return whole.mT if self.transposed else whole

    @property
    def nbytes(self) -> int:
        return self.out_features * self.in_features * self.dtype.itemsize

    def block(self, view: Geometry) -> Block | None:
        """The rectangle that a 2-D view is, if it is one."""
        if len(view.size) != 2 or 0 in view.size or view.dtype != self.dtype:
            return None
        width = self.height if self.transposed else self.in_features
        top, left = divmod(int(view.offset), width)
        if self.transposed:  # whose matrices lie side by side in the stored one
            matrix, top = divmod(top, self.in_features)
        for flipped in (False, True):
            (rows, columns), (down, across), _, _ = view.transposed() if flipped else view
            if (rows == 1 or down == width) and (columns == 1 or across == 1):
                if left + columns > width or (self.transposed and top + rows > self.in_features):
                    continue
                left += matrix * width if self.transposed else 0
                sides = range(top, top + rows), range(left, left + columns)
                features, inputs = sides[::-1] if self.transposed else sides
                return Block(features, inputs, flipped != self.transposed)
        return None
