"""The planner, at thread counts that this machine need not have."""

import math
import random
import re

import pytest
import torch
from reference import ops

assert_expected_inline = pytest.importorskip("expecttest").assert_expected_inline


def describe(m, n, k, threads, *, linear=False, transposed_b=True, precision="highest"):
    a = torch.empty(m, k)  # never touched, so it takes no memory
    b = torch.empty(n, k).T if transposed_b else torch.empty(k, n)
    return ops._plan(a, b, precision, linear, threads)


def fields(plan):
    found = {name: int(value) for name, value in re.findall(r"(\w+)=(\d+)\b", plan)}
    grid = re.search(r"grid=(\d+)x(\d+)x(\d+)", plan)
    return found | {"grid": [int(parts) for parts in grid.groups()]}


def efficiency(plan, m, n, k, threads):
    """The work of an even share over that of the busiest thread."""
    if "transposed" in plan:
        m, n = n, m
    found = fields(plan)
    assert math.prod(found["grid"]) == found["threads"] <= threads
    largest = (
        min(size, math.ceil(math.ceil(size / unit) / parts) * unit)
        for size, unit, parts in zip((m, n, k), (1, found["unit"], 256), found["grid"], strict=True)
    )
    return m * n * k / threads / math.prod(largest)


@pytest.mark.parametrize(
    ("shape", "linear"),
    [
        ((1, 14336, 4096), True),
        ((37, 4096, 4096), True),
        ((1024, 768, 3072), True),
        ((8457, 35, 4096), False),
        ((8, 512, 500_000), False),
        ((3, 3, 30_000_000), False),
    ],
)
def test_large_products_stay_balanced_from_1_to_128_threads(isa, shape, linear):
    for threads in range(1, 129):
        plan = describe(*shape, threads, linear=linear)
        assert efficiency(plan, *shape, threads) > 0.75, (threads, plan)


@pytest.mark.parametrize("shape", [(1, 14336, 4096), (37, 4096, 4096), (1024, 768, 3072)])
def test_products_on_stored_panels_stay_balanced(isa, shape):
    m, n, k = shape
    a, panels = torch.empty(m, k), torch.empty(k, n)
    for threads in range(1, 129):
        plan = ops._plan(a, panels, "highest", True, threads, "panels")
        assert efficiency(plan, *shape, threads) > 0.65, (threads, plan)


def test_small_products_stay_on_one_thread(isa):
    for shape in [(1, 1, 1), (1, 64, 64), (16, 16, 16), (4, 128, 32)]:
        assert fields(describe(*shape, 128))["threads"] == 1


def test_linear_never_splits_k_and_scratch_follows_the_blocking(isa):
    draw = random.Random(0)
    for _ in range(500):
        m, n, k = (round(2 ** draw.uniform(0, 14)) for _ in range(3))
        linear, threads = draw.random() < 0.5, draw.randint(1, 128)
        plan = describe(m, n, k, threads, linear=linear, transposed_b=draw.random() < 0.5)
        found = fields(plan)
        assert not linear or found["grid"][2] == 1
        assert found["mc"] * found["kc"] <= 2**21
        assert k <= found["kc"] * found["grid"][2] or found["mc"] * found["nc"] <= 2**20 + 2**16


@pytest.mark.parametrize("isa", ["portable"], indirect=True)
@pytest.mark.skipif(torch.cpu.get_capabilities()["architecture"] != "x86_64", reason="x86 tiles")
def test_typical_plans(isa):
    plans = [
        describe(1, 4096, 4096, 8, linear=True),
        describe(512, 3072, 768, 8, linear=True),
        describe(2, 4096, 4096, 8, transposed_b=False),
        describe(8000, 1, 2048, 8, transposed_b=False),
        describe(8, 16, 500_000, 8),
        describe(4, 40, 9000, 1, transposed_b=False),
        describe(4000, 1000, 16, 8, linear=True),
        ops._plan(torch.empty(1, 4096), torch.empty(4096, 4096), "highest", True, 8, "panels"),
    ]
    assert_expected_inline(
        "\n".join(plans),
        """\
dot mc=1 nc=512 kc=4096 grid=1x8x1 unit=4 threads=8
outer lane-order mc=512 nc=400 kc=768 grid=1x8x1 unit=4 threads=8
sweep mc=2 nc=1024 kc=64 grid=1x4x2 unit=4 threads=8
dot transposed mc=1 nc=1024 kc=2048 grid=1x8x1 unit=4 threads=8
dot mc=8 nc=32 kc=1280 grid=1x1x8 unit=4 threads=8
direct mc=6 nc=128 kc=448 grid=1x1x1 unit=4 threads=1
shallow mc=500 nc=1024 kc=64 grid=8x1x1 unit=4 threads=8
panels mc=1 nc=512 kc=1024 grid=1x8x1 unit=32 threads=8""",
    )
