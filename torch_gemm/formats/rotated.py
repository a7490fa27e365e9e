"""What int8 and int4 share: a balance for each input feature, which comes before the rotation.

The input is multiplied by it and the weight divided. That leaves the product as it is, and moves
the rounding errors to where they matter least.
"""

import torch
from torch import Tensor

from ..native import ops
from .format import Format, Hints

_BLOCK = 1 << 18  # elements


class Rotated(Format):
    is_stable = False

    def encode(self, matrix: Tensor, hints: Hints) -> Tensor:
        sizes, inputs, shared = _column_sizes(matrix), hints.get("inputs"), hints.get("shared", {})
        if hints.get("follows") and _serves(shared, sizes, inputs):
            return ops._encode(matrix, self.kernel_name, shared["balance"])
        shared.update(balance=_balance(sizes, inputs), inputs=inputs)
        return ops._encode(matrix, self.kernel_name, shared["balance"])


def _column_sizes(matrix: Tensor) -> Tensor:
    """The norm of each column, once every row has norm 1, relative to the median column's."""
    squares = torch.zeros(matrix.shape[1], dtype=torch.float64, device="cpu")
    for rows in matrix.split(-(-_BLOCK // max(matrix.shape[1], 1))):
        sizes = rows.abs().float()
        sizes.div_(sizes.amax(1, keepdim=True).clamp_(min=1e-38)).square_()
        squares += sizes.div_(sizes.sum(1, keepdim=True).clamp_(min=1)).sum(0)
    return _relative(squares.sqrt())


def _balance(sizes: Tensor, inputs: Tensor | None) -> Tensor:
    """With `inputs`, both operands get the same size in each feature, which has the least error.

    Without, a column is taken halfway to the typical size, as small columns tend to meet large
    inputs. Either way none is left so far from the others that one's rounding drowns the other.
    """
    if inputs is None:
        return (sizes / sizes.sqrt().clamp(1 / 2, 2)).float()
    return (sizes / _relative((sizes * inputs).sqrt()).clamp(1 / 2, 8)).float()


def _serves(shared: dict, sizes: Tensor, inputs: Tensor | None) -> bool:
    """Whether another layer's balance is nearly as good as this layer's own."""
    if "balance" not in shared or (inputs is None) != (shared["inputs"] is None):
        return False
    if inputs is not None and not torch.equal(inputs, shared["inputs"]):
        return False
    own, other = _balance(sizes, inputs), shared["balance"]
    ratios = torch.where(own == other, 1, other / own)
    added_error = ratios.square().mean() * ratios.square().reciprocal().mean()
    return bool(added_error < 1.05 and ratios.max() < 2)


def _relative(sizes: Tensor) -> Tensor:
    usable = sizes[sizes.isfinite() & (sizes > 0)]
    return (sizes / usable.median()).nan_to_num(1, 1) if len(usable) else torch.ones_like(sizes)
