"""The "high" bound holds on hostile numbers, and friendly ones keep the int16 kernel."""

import random
from contextlib import nullcontext

import pytest
import torch
from reference import Stored, assert_product, laid_out, on_route, ops


def gaussian(rows, k):
    return torch.randn(rows, k)


def sparse(rows, k):
    return torch.randn(rows, k) * (torch.rand(rows, k) < 10 ** random.uniform(-2.5, 0))


def outliers(rows, k):
    values = torch.randn(rows, k)
    values[:, torch.randint(k, (3,))] *= 10 ** random.uniform(1, 8)
    return values


def half_loud(rows, k):
    """Two of these often have large entries that never meet."""
    loud = (torch.arange(k) // random.choice([1, 256])) % 2 == random.randrange(2)
    return torch.randn(rows, k) * torch.where(loud, 1, random.choice([0, 1e-3, 1e-6, 1e-30]))


def half_steps(rows, k):
    """Positive values that all lose almost half a step, so that their errors add up."""
    values = torch.randint(2 ** random.randint(0, 10), (rows, k)) + 0.499
    values[:, torch.arange(k) % 256 < random.choice([1, 12])] = 6000  # 12 are too many to split off
    values[:, ::256] = 32760
    return values


def with_specials(rows, k):
    values = torch.randn(rows, k)
    for special in (torch.nan, torch.inf, -torch.inf):
        values[random.randrange(rows), random.randrange(k)] = special
    return values


KINDS = {
    "gaussian": gaussian,
    "sparse": sparse,
    "outliers": outliers,
    "half loud": half_loud,
    "half steps": half_steps,
    "specials": with_specials,
    "units": lambda rows, k: torch.randn(rows, k) * 10 ** (4 * torch.randn(k)).clamp(-6, 6),
    "identity": lambda rows, k: torch.eye(rows, k),
    "triangular": lambda rows, k: torch.rand(rows, k).tril(),
    "one-hot": lambda rows, k: torch.eye(k)[torch.randint(k, (rows,))] + 1e-7 * torch.rand(rows, k),
    "softmax": lambda rows, k: (torch.randn(rows, k) * random.choice([1, 5, 40])).softmax(1),
    "heavy tails": lambda rows, k: torch.empty(rows, k).cauchy_(),
    "all equal": lambda rows, k: torch.full((rows, k), random.uniform(-3, 3)),
    "zero at block starts": lambda rows, k: torch.rand(rows, k) * (torch.arange(k) % 256 > 11),
}


def int16_share(call):
    """Runs it, and gives the share of the guarded work that took the int16 kernel."""
    ops._take_guard_counts()
    result = call()
    fast, exact = ops._take_guard_counts()
    return result, fast / (fast + exact) if fast + exact else None


def check_both_routes(x, weight):
    stored, k = Stored.of(weight.nan_to_num(0, 0, 0), "int16"), weight.shape[1]
    with on_route("int16") if k >= 128 else nullcontext():
        got = ops.linear(x, laid_out(weight, random.choice(["rows", "cols"])), precision="high")
    assert_product(got, x, weight.T, precision="high")
    with on_route("stored_int16") if k >= 64 else nullcontext():
        got = stored.linear(x)
    assert_product(got, x, stored.decoded().T, precision="high")


@pytest.mark.parametrize("x_kind", KINDS)
def test_the_bound_holds_for_every_pairing_of_kinds(isa, x_kind):
    random.seed(x_kind)
    for make_weight in KINDS.values():
        k = random.choice([255, 256, 300, 513])
        check_both_routes(KINDS[x_kind](260, k), make_weight(200, k))


def test_the_bound_holds_on_random_mixtures(isa):
    random.seed(0)

    def mixture(rows, k):
        """Rows, and runs along K, of different kinds and scales."""
        kinds = [make(rows, k) for make in random.sample(list(KINDS.values()), 3)]
        by_row = torch.where(torch.rand(rows, 1) < random.random() ** 3, kinds[0], kinds[1])
        values = torch.where(torch.arange(k) < random.randrange(k), by_row, kinds[2])
        return values * 10 ** (random.choice([0, 1]) * torch.randn(rows, 1))

    for _ in range(15):
        k = random.choice([1, 2, 100, 257, 1025, 2049])
        check_both_routes(mixture(260, k), mixture(140, k))


@pytest.mark.parametrize("x_scale", [1e-38, 1e-25, 1e-18, 1, 1e17, 1e25])
def test_the_bound_holds_at_the_ends_of_the_range(isa, x_scale):
    for weight_scale in (1e-36, 1e-25, 1e-18, 1e9, 1e25):
        if 1e-30 < x_scale * weight_scale < 1e35:
            x = torch.randn(260, 300)
            x[::2] *= x_scale
            check_both_routes(x, torch.randn(140, 300) * weight_scale)


def test_the_guard_lets_go_just_where_the_bound_would_break():
    """Every value loses 0.499 of a step, which is 2^-9 of a value of 255.5 steps."""
    weight = torch.ones(512, 256)
    weight[:, :11] = 0
    stored = Stored.of(weight, "int16")
    for steps, wanted_share in [(250, 0), (350, 1)]:
        x = torch.full((2, 256), steps + 0.499)
        x[:, 0], x[:, 1:11] = 32760, 6000  # a step of 1, and too many outliers to split off
        got, share = int16_share(lambda x=x: stored.linear(x))
        assert share == wanted_share
        assert_product(got, x, stored.decoded().T, precision="high")


FRIENDLY = {
    "gaussian": lambda x: x,
    "gelu": torch.nn.functional.gelu,
    "relu": torch.relu,
    "massive activations": lambda x: x * torch.where(torch.arange(x.shape[1]) % 200 == 7, 3e3, 1),
    "outlier channels": lambda x: x * torch.where(torch.arange(x.shape[1]) % 400 == 7, 30, 1),
}


@pytest.mark.parametrize("shape", FRIENDLY.values(), ids=FRIENDLY)
def test_typical_activations_keep_the_int16_kernel(isa, shape):
    x, weight = shape(torch.randn(48, 1200)), torch.randn(512, 1200)
    stored = Stored.of(weight, "int16")
    with on_route("stored_int16"):
        got, share = int16_share(lambda: stored.linear(x))
    assert share > 0.95
    want = x.double() @ weight.double().T
    assert torch.dist(got.double(), want) < 4e-4 * want.norm()


@pytest.mark.parametrize("layouts", [("rows", "rows"), ("rows", "cols"), ("cols", "rows")])
def test_high_rounds_ordinary_operands_on_the_fly(isa, layouts):
    a, b = (laid_out(torch.randn(400, 400), layout) for layout in layouts)
    with on_route("int16"):
        got, share = int16_share(lambda: ops.mm(a, b, precision="high"))
    assert share == 1
    want = a.double() @ b.double()
    assert 1e-5 * want.norm() < torch.dist(got.double(), want) < 4e-4 * want.norm()


def test_int32_sums_do_not_overflow_on_parallel_blocks(isa):
    x = torch.randn(300, 512).sign()
    x[100:200, 2:] = 0
    x[200:] = torch.randn(100, 512)
    check_both_routes(x, x)
    check_both_routes(x, -x)
