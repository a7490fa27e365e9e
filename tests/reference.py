"""The float64 reference, and the contracts as element-by-element assertions."""

import contextlib
from dataclasses import dataclass

import torch

from torch_gemm.formats import FORMATS
from torch_gemm.ops.activations import ACTIVATIONS

ops = torch.ops.fastgemm
DTYPES = (torch.float32, torch.float16, torch.bfloat16)
LAYOUTS = ("rows", "cols", "padded_rows", "padded_cols", "strided")


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def laid_out(values, layout):
    """The same values in other strides. What lies between them is NaN."""
    if layout in ("cols", "padded_cols"):
        return laid_out(values.mT, layout.replace("cols", "rows")).mT
    if layout == "rows":
        return values.contiguous()
    *batch, rows, cols = values.shape
    step = 2 if layout == "strided" else 1
    buffer = values.new_full((*batch, rows + 1, cols * step + 3), torch.nan)
    return buffer[..., 1:, 1 : 1 + cols * step : step].copy_(values)


@contextlib.contextmanager
def on_route(name):
    """The products inside take this route wherever it applies. The last of them must have."""
    ops._force_route(name)
    try:
        yield
        assert ops._last_plan().split()[0] == name
    finally:
        ops._force_route("")


@dataclass
class Stored:
    """A weight in a native format, with the precision that layers multiply it at."""

    tensor: torch.Tensor
    format: str
    n: int
    k: int

    @classmethod
    def of(cls, weight, format):
        return cls(FORMATS[format].encode(weight, {}), format, *weight.shape)

    @property
    def arguments(self):
        return self.tensor, self.format, self.n, self.k

    @property
    def precision(self):
        return FORMATS[self.format].precision

    def decoded(self):
        return ops._decode(*self.arguments, torch.arange(self.n), torch.float32)

    def linear(self, x, bias=None, **options):
        return ops.linear_stored(
            x, *self.arguments, bias, **{"precision": self.precision} | options
        )


def assert_product(
    got, a, b, *, precision="highest", alpha=1, beta=1, c=None, activation=None, residual=None
):
    """Checks got = activation(alpha * a @ b + beta * c) + residual against the contract."""
    a, b = a.detach().double(), b.detach().double()
    want = alpha * (a @ b)
    share = 2**-9 if precision == "high" else max(a.shape[-1], 1) * 2**-24
    allowed = abs(alpha) * share * (a.abs() @ b.abs())
    rounding = 2**-23 * want.abs() * (alpha != 1)
    if c is not None and beta != 0:
        want = want + beta * c.double()
        rounding = rounding + 2**-23 * (want.abs() + (beta * c.double()).abs())
    allowed = allowed + rounding
    if activation is not None:
        allowed = 1.2 * allowed + 2**-21 * want.abs()  # no slope is above 1.2
        want = ACTIVATIONS[activation](want)
    if residual is not None:
        want = want + residual.double()
        allowed = allowed + 2**-23 * want.abs()
    info = torch.finfo(got.dtype)
    allowed = allowed + info.eps / 2 * (want.abs() + allowed)
    allowed = allowed + info.tiny * info.eps * (max(a.shape[-1], 1) if info.bits == 32 else 1)

    assert got.shape == want.shape
    finite = want.isfinite()
    got = got.detach().double()
    torch.testing.assert_close(got[~finite], want[~finite], rtol=0, atol=0, equal_nan=True)
    outside = finite & ~((got - want).abs() <= allowed)
    assert not outside.any(), (
        f"{int(outside.sum())} of {got.numel()} elements are outside the bound, first at "
        f"{outside.nonzero()[0].tolist()}: {got[outside][0]} for {want[outside][0]}"
    )
