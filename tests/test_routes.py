"""Each route, forced, on every path."""

import random

import pytest
import torch
from reference import DTYPES, Stored, assert_product, laid_out, on_route, ops, threads

F32 = (torch.float32,)
# What each route asks of a product: ranges of N and K, B's layout or format, and so on.
CASES = {
    "dot": {"k": (121, 1500)},
    "outer": {},
    "panels": {"format": "panels"},
    "sweep": {"layout": "rows"},
    "direct": {"n": (1, 128), "layout": "rows", "dtypes": F32},
    "shallow": {"k": (1, 8)},
    "int16": {"k": (128, 1500), "precision": "high"},
    "stored_int16": {"k": (64, 2500), "format": "int16", "precision": "high"},
}
INTEGER_ROUTES = {"int8", "int4"}  # test_integer_products.py forces these
TILE_ROUTES = {"amx", "amx_int8"}  # and tests/amx/products.py these


def test_every_route_has_a_case():
    assert {*CASES, *INTEGER_ROUTES, *TILE_ROUTES} == set(ops._routes())


def check(
    route, draw, n=(1, 300), k=(1, 700), layout="cols", format=None, dtypes=DTYPES, **options
):
    m, n, k = draw.randint(1, 70), draw.randint(*n), draw.randint(*k)
    x, bias = torch.randn(m, k).to(draw.choice(dtypes)), torch.randn(n)
    b = laid_out(torch.randn(k, n).to(draw.choice(dtypes)), layout)
    with threads(draw.randint(1, 3)), on_route(route):
        if format is None:
            got = ops.linear(x, b.T, bias, **options)
        else:
            stored = Stored.of(b.T, format)
            got, b = stored.linear(x, bias, **options), stored.decoded().T
    assert_product(got, x, b, c=bias, **options)


@pytest.mark.parametrize("route", CASES)
def test_a_forced_route_runs_and_keeps_its_contract(isa, route):
    draw = random.Random(route)
    for _ in range(12):
        check(route, draw, **CASES[route])


@pytest.mark.parametrize("format", ops._formats()[1:])
def test_decoding_alone_serves_any_format(isa, format):
    for seed in range(6):
        check("outer", random.Random(seed), format=format, precision="highest")


def test_a_route_that_does_not_apply_gives_way():
    with pytest.raises(AssertionError), on_route("panels"):
        ops.mm(torch.ones(3, 3), torch.ones(3, 3))
    with pytest.raises(ValueError, match="no route called 'fastest'"):
        ops._force_route("fastest")
