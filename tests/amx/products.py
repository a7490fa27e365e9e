"""Whole products on the AMX route, natively or under the emulator. test_amx.py runs them."""

import contextlib
import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from expecttest import assert_expected_inline
from reference import DTYPES, LAYOUTS, Stored, assert_product, laid_out, on_route, ops, threads
from test_differential import Case
from tf32_model import tmmultf32ps

PATHS = [name for name in ops._supported_isas() if name.startswith("amx")]
BF16 = torch.bfloat16


@pytest.fixture(params=PATHS, autouse=True)
def path(request):
    ops._select_isa(request.param)
    with threads(1):  # on many threads, these small products would not be worth the tiles
        yield request.param


@contextlib.contextmanager
def on_tiles():
    """The product inside takes the AMX route. Yields a list for its exact share."""
    ops._take_guard_counts()
    share = []
    with on_route("amx"):
        yield share
    fast, exact = ops._take_guard_counts()
    share.append(exact / (fast + exact))


def checked_mm(a, b, precision="high"):
    """Returns the share of the work that the fp32 kernel did."""
    with on_tiles() as share:
        got = ops.mm(a, b, out_dtype=torch.float32, precision=precision)
    assert_product(got, a, b, precision=precision)
    return share[0]


def tightest_precision(a_dtype, b_dtype):
    return "highest" if a_dtype == b_dtype == BF16 else "high"


@pytest.mark.parametrize(("a_dtype", "b_dtype"), list(itertools.product(DTYPES, DTYPES)), ids=str)
def test_amx_every_tail_and_layout(a_dtype, b_dtype):
    choose = random.Random(0).choice
    for a_layout, b_layout in itertools.product(LAYOUTS, LAYOUTS):
        m, n = (choose([96, 97, 111, 112, 113, 127]) for _ in "mn")
        k = choose([127, 128, 129, 143, 144, 145])
        a = laid_out(torch.randn(m, k).to(a_dtype), a_layout)
        b = laid_out(torch.randn(k, n).to(b_dtype), b_layout)
        assert checked_mm(a, b, tightest_precision(a_dtype, b_dtype)) == 0


@pytest.mark.parametrize("count", [1, 2, 5])
@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
@pytest.mark.parametrize(
    ("m", "n", "k"), [(31, 2100, 530), (560, 70, 200), (270, 40, 2100), (32, 32, 9000)]
)
def test_amx_several_blocks_and_threads(m, n, k, dtype, count):
    a, b = torch.randn(m, k).to(dtype), torch.randn(n, k).to(dtype).T
    with threads(count):
        assert checked_mm(a, b, tightest_precision(dtype, dtype)) == 0


class TileSizedCase(Case):
    def __init__(self, seed):
        super().__init__(seed, "cpu")
        self.m, self.n, self.k = (self.random.randint(8, most) for most in (100, 100, 600))
        if self.dtypes != (BF16,):
            self.precision = "high"


@pytest.mark.parametrize("op", ["mm", "bmm", "addmm", "linear", "linear_shared"])
def test_amx_ops_and_epilogues(op):
    for seed in range(25):
        with threads(1 + seed % 2):
            getattr(TileSizedCase(seed), op)()


def test_amx_from_several_python_threads():
    weight = torch.randn(96, 300).to(BF16)
    inputs = [torch.randn(64, 300).to(BF16) for _ in range(12)]
    with on_tiles(), ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: ops.linear(x, weight), inputs))
        in_turn = [ops.linear(x, weight) for x in inputs]
    for got, want, x in zip(results, in_turn, inputs, strict=True):
        assert torch.equal(got, want)
        assert_product(got, x, weight.T)


def test_amx_error_in_norm(path):
    a, b = torch.randn(64, 1024), torch.randn(64, 1024).T
    with on_tiles():
        got = ops.mm(a, b, precision="high")
    want = a.double() @ b.double()
    assert (got - want).norm() / want.norm() < {"amx": 4e-5, "amx_tf32": 4e-4}[path]


@pytest.mark.parametrize("low_bits", [0xFFFF, 0x7FFF, 0x1FFF, 0x1000, 0x0FFF, 0x7FFFFF])
def test_amx_errors_that_all_point_one_way_use_half_the_bound(low_bits):
    a = torch.full((64, 256), 0x3F800000 | low_bits, dtype=torch.int32).view(torch.float32)
    with on_tiles():
        got = ops.mm(a, a.T, precision="high")
    assert (got / (a.double() @ a.double().T) - 1).abs().max() < 2**-10 * 1.01


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("side", [0, 1])
def test_amx_a_nonfinite_value_sends_only_its_block_to_the_exact_kernel(dtype, value, side):
    operands = torch.randn(2, 128, 100).to(dtype)
    operands[side, 37, 99] = value
    operands[1 - side, 5, 99] = 0
    operands[1 - side, 6, 99] = 1  # has no second term, which would turn infinity into NaN
    assert checked_mm(operands[0], operands[1].T, tightest_precision(dtype, dtype)) == 1 / 4


@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
def test_amx_at_the_ends_of_the_range(dtype):
    exponents = [-140, -130, -126, -118, -109, -70, -55, 0, 50, 54, 107, 126]
    for a_exponent, b_exponent in itertools.product(exponents, exponents):
        if a_exponent + b_exponent > 118:
            continue
        signs = torch.randint(2, (2, 64, 64)) * 2 - 1
        a, b = (1 + torch.rand(2, 64, 64, dtype=torch.float64)) * signs
        a, b = (a * 2.0**a_exponent).to(dtype), (b * 2.0**b_exponent).to(dtype)
        share = checked_mm(a, b.T, tightest_precision(dtype, dtype))
        lifted = a_exponent + 56
        usable = all(abs(e) < 108 for e in (lifted, b_exponent, lifted + b_exponent))
        assert share == 0 or not usable


def test_amx_keeps_the_largest_finite_value_finite():
    a = torch.eye(64) * torch.finfo(torch.float32).max
    assert checked_mm(a, torch.eye(64).T / 2) == 1


def test_amx_keeps_a_subnormal_sum_from_an_earlier_block():
    a, b = torch.zeros(2, 32, 1500, dtype=BF16)
    a[:, 0], b[:, 0] = 2.0**-15, 2.0**-115
    with threads(1):
        assert 0 < checked_mm(a, b.T, "highest") < 1


def test_amx_zeros_and_fp16_subnormals_stay_on_the_tiles():
    a, b = torch.randn(64, 128).relu(), (torch.randn(64, 128) * 1e-6).half()
    a[:32], b[40] = 0, 0
    assert checked_mm(a, b.T) == 0


@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
def test_amx_the_far_tail_of_an_activation_function_stays_on_the_tiles(dtype):
    a = torch.logspace(0, -132, 64, base=2)[:, None].expand(64, 128).contiguous().to(dtype)
    b = (torch.randn(64, 128) * 0.02).to(dtype)
    assert checked_mm(a, b.T, tightest_precision(dtype, dtype)) == 0


def test_amx_is_not_used_for_exact_fp32_or_stored_int16():
    x, weight = torch.randn(128, 256), torch.randn(128, 256)
    stored = Stored.of(weight, "int16")

    def results():
        mixed = ops.mm(x, weight.to(BF16).T)
        return ops.linear(x, weight), mixed, stored.linear(x)

    got = results()
    assert_product(got[2], x, stored.decoded().T, precision="high")
    ops._select_isa("avx512")
    assert all(map(torch.equal, got, results()))


@pytest.mark.parametrize("path", PATHS[:1], indirect=True)
def test_amx_plans():
    def plan(m, a_dtype, b_dtype):
        a, weight = torch.empty(m, 4096, dtype=a_dtype), torch.empty(4096, 4096, dtype=b_dtype)
        return ops._plan(a, weight.T, "high", False, 2)

    assert not any(plan(m, BF16, BF16).startswith("amx") for m in range(1, 8))
    plans = [plan(m, BF16, BF16) for m in (16, 64, 128, 2048)]
    plans += [plan(m, torch.float32, torch.float16) for m in (32, 512)]
    assert_expected_inline(
        "\n".join(plans),
        """\
amx mc=32 nc=2048 kc=512 grid=1x2x1 unit=32 threads=2
amx mc=64 nc=1024 kc=512 grid=1x2x1 unit=32 threads=2
amx mc=128 nc=2048 kc=2048 grid=1x2x1 unit=32 threads=2
amx mc=256 nc=4096 kc=2048 grid=2x1x1 unit=32 threads=2
amx mc=32 nc=2048 kc=256 grid=1x2x1 unit=32 threads=2
amx mc=256 nc=4096 kc=1024 grid=2x1x1 unit=32 threads=2""",
    )


@pytest.mark.parametrize("path", PATHS[1:], indirect=True)
def test_amx_tf32_product_matches_the_model_bit_for_bit():
    a, b = torch.randn(70, 200), torch.randn(50, 200).T
    with threads(1), on_tiles():
        got = ops.mm(a, b, precision="high")
    a, b = ((t.contiguous().view(torch.int32) + 0x1000).view(torch.float32).numpy() for t in (a, b))
    want = np.zeros((70, 50), np.float32)
    for k in range(0, 200, 16):
        want = tmmultf32ps(want, a[:, k : k + 16], b[k : k + 16])
    np.testing.assert_array_equal(got.numpy(), want)


@pytest.mark.parametrize("format", ["int8", "int4"])
def test_amx_int8_gives_the_bits_of_the_vector_kernel(format):
    draw = random.Random(format)
    for _ in range(12):
        m, n, k = draw.randint(1, 70), draw.randint(1, 200), draw.randint(1, 2600)
        stored, x = Stored.of(torch.randn(n, k), format), torch.randn(m, k).to(draw.choice(DTYPES))
        bias, results = torch.randn(n), []
        for route in ("amx_int8", "int8"):
            with threads(draw.randint(1, 3)), on_route(route):
                results.append(stored.linear(x, bias, activation="relu"))
        assert torch.equal(*results)
