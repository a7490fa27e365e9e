"""int8 and int4 weights: their stored bytes, and the contract of their products."""

import hashlib
import random

import pytest
import torch
from model_helpers import relative_error
from reference import DTYPES, LAYOUTS, Stored, assert_product, laid_out, on_route, ops, threads
from rotated_model import Parts, assert_contract, rotated
from torch import nn

import torch_gemm

formats = pytest.mark.parametrize("format", ["int8", "int4"])
WEIGHT_ERROR = {"int8": 8e-3, "int4": 8.5e-2}


@pytest.mark.parametrize(
    ("format", "digest"), [("int8", "1e90ed9d407d4e7d"), ("int4", "733cfff8a5a7dce0")]
)
def test_version_1_is_laid_out_as_the_docs_say(isa, format, digest):
    weight = (torch.arange(83 * 2301) * 7919 % 1009 - 504.0).view(83, 2301) / 1024
    balance = 2.0 ** (torch.arange(2301) % 3)
    stored = Stored(ops._encode(weight, format, balance), format, *weight.shape)
    described = Parts.of(stored).matrix(stored.k)
    torch.testing.assert_close(stored.decoded().double(), described, rtol=0, atol=5e-6)
    assert relative_error(described, weight) < 2 * WEIGHT_ERROR[format]
    assert hashlib.sha256(stored.tensor.numpy()).hexdigest()[:16] == digest


@pytest.mark.parametrize(
    ("format", "route"), [("int8", "int8"), ("int4", "int8"), ("int4", "int4")]
)
def test_a_forced_route_runs_and_keeps_its_contract(isa, format, route):
    draw = random.Random(format + route)
    for _ in range(16):
        m, n, k = draw.randint(1, 40), draw.randint(1, 200), int(2 ** draw.uniform(0, 12.3))
        stored, bias = Stored.of(torch.randn(n, k), format), torch.randn(n)
        x = laid_out(torch.randn(m, k).to(draw.choice(DTYPES)), draw.choice(LAYOUTS))
        with threads(draw.randint(1, 3)), on_route(route):
            got = stored.linear(x, bias)
        assert_contract(got, x, stored, bias)


@formats
def test_the_largest_sums_do_not_saturate(isa, format):
    """Rows that rotate to the extreme bytes throughout, in both operands."""
    extremes = torch.ones(16, 2048).double()
    extremes[:, 0], extremes[8:] = -1, -extremes[8:]
    rows = torch.from_numpy(rotated(extremes.numpy(), back=True)).float()
    stored = Stored(ops._encode(rows, format), format, *rows.shape)
    assert_contract(stored.linear(rows), rows, stored, deviations=torch.inf)


@pytest.mark.parametrize(
    ("format", "route"), [("int8", "int8"), ("int4", "int8"), ("int4", "int4")]
)
def test_no_pair_of_bytes_saturates(isa, format, route):
    """The rows rotate to whole numbers, which round to themselves, so one lost unit would show."""
    values = torch.randint(-127, 128, (23, 256)).double()
    values[:, :8] = torch.tensor([127.4, -127.4, 64, 65, -64, -65, 64, 64])
    x = torch.from_numpy(rotated(values.numpy(), back=True)).float()
    weight = torch.from_numpy(rotated(torch.randn(70, 256).sign().double().numpy(), back=True))
    stored = Stored(ops._encode(weight.float(), format), format, *weight.shape)
    with on_route(route):
        got = stored.linear(x)
    want = values.round() @ torch.from_numpy(rotated(stored.decoded().double().numpy())).T
    torch.testing.assert_close(got.double(), want, rtol=0, atol=4e-3)


@formats
def test_a_row_has_the_same_bits_in_any_batch_and_on_any_threads(isa, format):
    stored, x, bias = (
        Stored.of(torch.randn(150, 2500), format),
        torch.randn(70, 2500),
        torch.randn(150),
    )
    whole = stored.linear(x, bias)
    for rows, count in [(1, 1), (2, 3), (7, 2), (13, 5)]:
        with threads(count):
            assert torch.equal(stored.linear(x[5 : 5 + rows], bias), whole[5 : 5 + rows])


@formats
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_row_that_is_not_finite_spoils_only_itself(isa, format, value):
    stored, x = Stored.of(torch.randn(40, 600), format), torch.randn(9, 600)
    x[8], before = 0, stored.linear(x)
    x[3, 590] = value
    got = stored.linear(x)
    assert got[3].isnan().all() and (got[8] == 0).all()
    assert torch.equal(got[4:8], before[4:8])


@formats
@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_outliers_and_units_cost_no_accuracy(format, scale):
    weight, x = torch.randn(128, 1000) * 10 ** torch.randn(128, 1), torch.randn(30, 1000) * scale
    x[:, 7] *= 300
    stored = Stored.of(weight, format)
    moved = (stored.decoded() - weight).norm(dim=1) / weight.norm(dim=1)
    assert moved.max() < 1.25 * WEIGHT_ERROR[format]
    assert relative_error(stored.linear(x), x.double() @ stored.decoded().double().T) < 1e-2


@formats
def test_the_backward_product_rounds_nothing(isa, format):
    stored, gradient = Stored.of(torch.randn(90, 700), format), torch.randn(11, 90)
    x = torch.randn(11, 700, requires_grad=True)
    stored.linear(x).backward(gradient)
    assert_product(x.grad, gradient, stored.decoded())


@formats
def test_encoding_depends_on_the_values_alone(format):
    weight = torch.randn(33, 301).bfloat16()
    wanted = ops._encode(weight.float(), format)
    assert all(torch.equal(ops._encode(laid_out(weight, at), format), wanted) for at in LAYOUTS)


@pytest.mark.parametrize(("dtype", "bits"), [(torch.int8, 8.2), (torch.int4, 4.1)], ids=str)
@pytest.mark.parametrize("model_dtype", DTYPES, ids=str)
def test_size(dtype, bits, model_dtype):
    layer = torch_gemm.convert(nn.Linear(768, 768, dtype=model_dtype), weight_dtype=dtype)
    assert 8 * torch_gemm.summary(layer).rows[0].bytes_after < bits * 768 * 768


def test_summary_says_why_a_layer_keeps_a_wider_format():
    sizes = {"body": (256, 256), "small": (48, 48), "broken": (256, 256), "lm_head": (256, 256)}
    model = nn.ModuleDict({name: nn.Linear(*size) for name, size in sizes.items()})
    model["broken"].weight.data[3, 3] = torch.nan
    rows = torch_gemm.summary(torch_gemm.convert(model, weight_dtype=torch.int4)).rows
    assert [(row.format, row.reason.split(";")[0]) for row in rows] == [
        ("int4", ""),
        ("int8", "too small to gain from int4"),
        ("float32", "not finite, so the error of int4 is unknown"),
        ("int8", "an output head takes int8"),
    ]


def test_converting_again_does_not_round_again():
    model = nn.Sequential(nn.Linear(256, 48), nn.Linear(48, 48))
    before = torch_gemm.convert(model, weight_dtype=torch.int4).state_dict()
    before = {name: value.clone() for name, value in before.items()}
    torch_gemm.convert(model, weight_dtype=torch.int4)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
