"""The raw ops: their contracts, on unusual operands too."""

import threading

import pytest
import torch
import torch.nn.functional as F
from reference import DTYPES, LAYOUTS, assert_product, laid_out, ops, threads

from torch_gemm.ops.activations import ACTIVATIONS


@pytest.mark.parametrize("layout", ["rows", "cols", "strided"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("n", "k"), [(200, 2100), (131, 1024), (333, 401), (260, 64), (70, 65), (2, 26)]
)
def test_a_row_has_the_same_bits_in_any_batch_on_any_threads(isa, layout, dtype, n, k):
    x, bias = torch.randn(300, k), torch.randn(n)
    weight = laid_out(torch.randn(n, k).to(dtype), layout)
    whole = ops.linear(x, weight, bias, activation="gelu")
    for count in (1, 2, 5):
        with threads(count):
            for first, rows in [(0, 1), (7, 2), (11, 7), (40, 33), (150, 150)]:
                part = ops.linear(x[first : first + rows], weight, bias, activation="gelu")
                assert torch.equal(part, whole[first : first + rows])


def test_the_batch_sizes_above_really_take_different_kernels(isa):
    for weight in (torch.empty(200, 2100).T, torch.empty(2100, 200)):
        plans = (ops._plan(torch.empty(m, 2100), weight, "highest", True, 1) for m in (1, 300))
        assert len({plan.split()[0] for plan in plans}) == 2


@pytest.mark.parametrize(("m", "n", "k"), [(64, 256, 4096), (3, 40, 300_000), (1, 512, 20_000)])
@pytest.mark.parametrize("layout", ["rows", "cols"])
def test_highest_is_about_a_millionth_in_norm_and_repeatable(device, m, n, k, layout):
    a, b = torch.randn(m, k, device=device), laid_out(torch.randn(k, n, device=device), layout)
    got, want = ops.mm(a, b), a.double() @ b.double()
    assert torch.dist(got.double(), want) < 2e-6 * want.norm()
    assert torch.equal(got, ops.mm(a, b))


def test_the_global_matmul_precision_does_not_turn_high_on(device):
    a, b = torch.randn(2, 300, 300, device=device)
    torch.set_float32_matmul_precision("medium")
    try:
        got = ops.mm(a, b)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert_product(got, a, b)


@pytest.mark.parametrize("precision", ["highest", "high"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("m", [3, 400])
def test_nan_and_infinity_come_out_where_they_belong(device, precision, dtype, m):
    a, b = torch.randn(m, 301).to(device, dtype), torch.randn(301, 270).to(device, dtype)
    a[0, 300], a[1, 7], b[7, 2], b[100, 3], b[300, 269] = (
        torch.inf,
        -torch.inf,
        0,
        torch.nan,
        torch.inf,
    )
    for layout in LAYOUTS:
        got = ops.mm(a, laid_out(b, layout), precision=precision)
        assert_product(got, a, b, precision=precision)


def test_subnormal_operands_are_not_flushed(device):
    a, b = torch.randn(9, 100, device=device) * 1e-41, torch.randn(100, 70, device=device) * 1e30
    assert_product(ops.mm(a, b), a, b)


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_every_half_value_is_read_exactly_and_results_round_to_even(device, dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(dtype)
    one = torch.ones(1, 1, device=device)
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(ops.mm(one, values[None])[0], values.float(), **exactly)
    ties = (values[:-1].double() + values[1:].double()).div(2).float()
    wide = torch.cat([ties, ties.nextafter(one[0]), ties * 1.0001, 65520 * one[0]])
    torch.testing.assert_close(
        ops.mm(one, wide[None], out_dtype=dtype)[0], wide.to(dtype), **exactly
    )


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_hold_over_the_whole_range(device, name):
    large = torch.logspace(-30, 38, 500)
    x = torch.cat([torch.linspace(-100, 100, 20001), large, -large, torch.tensor([torch.nan])])
    x, one = x.to(device)[None], torch.ones(1, 1, device=device)
    assert_product(ops.linear(one, x.T, activation=name), one, x, activation=name)


def test_a_huge_bias_costs_one_rounding(device):
    x, weight = torch.rand(5, 3000, device=device), torch.rand(70, 3000, device=device) * 1e-2
    bias = torch.full((70,), 1e6, device=device)
    assert_product(ops.linear(x, weight, bias), x, weight.T, c=bias)


def test_c_is_not_read_when_beta_is_zero(device):
    a, b = torch.randn(2, 20, 20, device=device)
    c = torch.full_like(a, torch.nan)
    assert_product(ops.addmm(c, a, b, beta=0), a, b)
    assert_product(ops.addmm.out(c, a, b, beta=0, out=c), a, b)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_out_is_written_and_nothing_beside_it(device, layout):
    a, b = torch.randn(37, 50, device=device), torch.randn(50, 71, device=device)
    c = torch.randn(37, 71, device=device)
    out = laid_out(c.clone(), layout)
    assert ops.addmm.out(out, a, b, beta=2, alpha=-1, out=out) is out
    assert_product(out, a, b, c=c, beta=2, alpha=-1)
    whole = out.as_strided((out.untyped_storage().nbytes() // 4,), (1,), 0)
    assert (~whole.isnan()).sum() == out.numel()


def test_out_may_be_interleaved_with_an_operand(device):
    buffer, b = torch.randn(8, 30, device=device), torch.randn(20, 10, device=device)
    a, out = buffer.split([20, 10], dim=1)
    assert_product(ops.addmm.out(out, a, b, beta=0, out=out), a, b)


INPUTS = {
    "1-D": lambda x: x[0, 0, 0],
    "4-D": lambda x: x,
    "no rows": lambda x: x[:, :0],
    "permuted": lambda x: x.permute(2, 0, 1, 3),
    "sliced": lambda x: x[:, ::2, 1:],
    "expanded": lambda x: x[:1, :, :1].expand(5, -1, 6, -1),
    "lazily negated": lambda x: torch.complex(x, x).conj().imag,
}


@pytest.mark.parametrize("view", INPUTS.values(), ids=INPUTS)
def test_linear_takes_any_input_that_f_linear_takes(device, view):
    x = view(torch.randn(2, 3, 4, 70, device=device))
    weight, bias = torch.randn(9, 70, device=device), torch.randn(9, device=device)
    residual = torch.randn(*x.shape[-2:-1], 9, device=device)
    got = ops.linear(x, weight, bias, residual=residual)
    assert got.is_contiguous()
    assert_product(got, x, weight.T, c=bias, residual=residual)


@pytest.mark.parametrize(("n", "k"), [(0, 5), (5, 0), (0, 0)])
def test_zero_features(device, n, k):
    x, weight, bias = (torch.randn(size, device=device) for size in [(3, k), (n, k), (n,)])
    assert torch.equal(ops.linear(x, weight, bias), F.linear(x, weight, bias))


def test_float64_stays_float64(device):
    c, a, b = torch.randn(3, 30, 30, dtype=torch.float64, device=device)
    close = {"rtol": 1e-12, "atol": 1e-12}
    torch.testing.assert_close(ops.mm(a, b.float()), a @ b.float().double(), **close)
    torch.testing.assert_close(ops.bmm(a[None], b[None])[0], a @ b, **close)
    torch.testing.assert_close(
        ops.addmm(c, a, b, beta=0.1, alpha=0.3), 0.1 * c + 0.3 * a @ b, **close
    )
    got = ops.linear(a, b, c[0], activation="silu", residual=c)
    torch.testing.assert_close(got, F.silu(F.linear(a, b, c[0])) + c, **close)


def test_eight_python_threads_at_once(device):
    pairs = [torch.randn(2, 40 + 9 * i, 40 + 9 * i, device=device) for i in range(8)]
    wanted = [ops.linear(a, b) for a, b in pairs]
    matched = [False] * 8

    def work(i):
        matched[i] = all(torch.equal(ops.linear(*pairs[i]), wanted[i]) for _ in range(50))

    workers = [threading.Thread(target=work, args=(i,)) for i in range(8)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert all(matched)


def test_a_and_b_are_not_read_when_alpha_is_zero(device):
    a = torch.full((20, 20), torch.nan, device=device)
    c = torch.randn_like(a)
    assert torch.equal(ops.addmm(c, a, a, beta=2, alpha=0), 2 * c)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_alpha_0_reads_neither_matrix_on_either_path(dtype):
    c, a = torch.randn(3, 3, dtype=dtype), torch.full((3, 3), torch.nan, dtype=dtype)
    assert torch.equal(ops.addmm(c, a, a, alpha=0), c)
    assert not ops.addmm(c, a, a, alpha=0, beta=0, out_dtype=torch.float64).any()
