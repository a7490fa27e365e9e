"""torch.func on the wrappers, the raw ops and FastLinear, against PyTorch's ops in float64."""

import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from reference import Stored
from torch import nn
from torch.autograd import forward_ad
from torch.func import functional_call, grad, hessian, jacfwd, jacrev, jvp, stack_module_state, vmap

import torch_gemm

# PyTorch warns when it has to loop over the batch for want of a rule.
pytestmark = pytest.mark.filterwarnings("error:There is a performance drop")

ops = torch.ops.fastgemm
STORED = Stored.of(torch.linspace(-1, 2, 12).view(4, 3), "int16")
UNPACKED = STORED.decoded().double()


def exact_layer(x, weight, bias, residual):
    return F.silu(x @ weight.T + bias) + residual


def shared(x, first, second):
    results = ops.linear_shared(
        x, [first, second], ["dense"] * 2, [4, 4], [None] * 2, ["silu", ""], "highest"
    )
    return results[0] * results[1]


# ours, PyTorch's, the shapes of the arguments
CASES = {
    "mm": (torch_gemm.mm, torch.mm, [(2, 3), (3, 4)]),
    "raw mm": (ops.mm, torch.mm, [(2, 3), (3, 4)]),
    "bmm": (torch_gemm.bmm, torch.bmm, [(2, 2, 3), (2, 3, 4)]),
    "addmm": (
        partial(torch_gemm.addmm, beta=2, alpha=0.5),
        partial(torch.addmm, beta=2, alpha=0.5),
        [(4,), (2, 3), (3, 4)],
    ),
    "linear": (
        lambda x, w, b, r: torch_gemm.linear(x, w, b, activation="silu", residual=r),
        exact_layer,
        [(2, 2, 3), (4, 3), (4,), (2, 4)],
    ),
    "raw linear of a vector": (ops.linear, F.linear, [(3,), (4, 3), (4,)]),
    "linear_stored": (
        lambda x, b, r: STORED.linear(x, b, activation="silu", residual=r),
        lambda x, b, r: exact_layer(x, UNPACKED, b, r),
        [(2, 3), (4,), (2, 4)],
    ),
    "linear_shared": (
        shared,
        lambda x, v, w: F.silu(x @ v.T) * (x @ w.T),
        [(2, 3), (4, 3), (4, 3)],
    ),
}

# Each takes a scalar function and the positions of all its arguments.
TRANSFORMS = {
    "grad": grad,
    "jacfwd": jacfwd,
    "hessian": hessian,
    "forward over forward": lambda f, at: jacfwd(jacfwd(f, at), at),
    "reverse over reverse": lambda f, at: jacrev(jacrev(f, at), at),
    "reverse over forward": lambda f, at: jacrev(jacfwd(f, at), at),
}


def assert_agree(name, transform, inputs):
    ours, exact, _ = CASES[name]
    want = transform(exact)(*(tensor.double() for tensor in inputs))
    tolerance = 5e-3 if "int16" in name else 1e-4
    torch.testing.assert_close(
        transform(ours)(*inputs), want, rtol=tolerance, atol=tolerance, check_dtype=False
    )


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", CASES)
def test_derivatives(name, transform):
    inputs = [torch.randn(shape) for shape in CASES[name][2]]

    def of_a_scalar(function):
        return TRANSFORMS[transform](lambda *x: function(*x).sin().sum(), tuple(range(len(inputs))))

    assert_agree(name, of_a_scalar, inputs)


@pytest.mark.parametrize("name", CASES)
def test_vmap_over_any_arguments(name):
    shapes = CASES[name][2]
    for dims in itertools.product((None, 0, -1), repeat=len(shapes)):
        if set(dims) != {None}:
            inputs = [
                torch.randn(shape) if dim is None else torch.randn(5, *shape).movedim(0, dim)
                for shape, dim in zip(shapes, dims, strict=True)
            ]
            assert_agree(name, partial(vmap, in_dims=dims), inputs)


@pytest.mark.parametrize("name", CASES)
def test_nested_vmap(name):
    first, second, *rest = CASES[name][2]
    inputs = torch.randn(5, *first), torch.randn(6, *second), *map(torch.randn, rest)
    others = (None,) * len(rest)
    assert_agree(name, lambda f: vmap(vmap(f, (0, None, *others)), (None, 0, *others)), inputs)


def tangent_of(function):
    def tangent(x, *others):
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(x, x.cos())
            return forward_ad.unpack_dual(function(dual, *others)).tangent

    return tangent


@pytest.mark.parametrize("name", CASES)
def test_dual_tensors_keep_their_tangent_under_no_grad(name):
    with torch.no_grad():
        assert_agree(name, tangent_of, [torch.randn(shape) for shape in CASES[name][2]])


@pytest.mark.parametrize("name", ["mm", "linear"])
def test_tangents_survive_compilation(name):
    def compiled(transform):
        return lambda f: torch.compile(transform(f), backend="aot_eager", fullgraph=True)

    def with_jvp(f):
        return lambda x, *others: jvp(lambda x: f(x, *others), (x,), (x.cos(),))[1]

    inputs = [torch.randn(shape) for shape in CASES[name][2]]
    for transform in (tangent_of, with_jvp):
        torch.compiler.reset()
        assert_agree(name, compiled(transform), inputs)


@pytest.mark.parametrize("weight_dtype", [None, torch.float16, torch.bfloat16, torch.int16])
def test_fast_linear(weight_dtype):
    layer = torch_gemm.FastLinear.from_linear(nn.Linear(128, 64), weight_dtype=weight_dtype)
    exact = partial(F.linear, weight=layer.weight.double(), bias=layer.bias.double())
    x = torch.randn(3, 128)
    for transform in (
        lambda f: vmap(grad(lambda row: f(row).sin().sum())),
        lambda f: lambda x: jvp(f, (x,), (x.cos(),)),
        lambda f: lambda x: hessian(lambda row: f(row).sin().sum())(x[0]),
    ):
        tolerance = 1e-3 if weight_dtype == torch.int16 else 1e-5
        got, want = transform(layer)(x), transform(exact)(x.double())
        torch.testing.assert_close(got, want, rtol=0, atol=tolerance, check_dtype=False)


def test_per_sample_gradients_of_an_ensemble():
    parameters, _ = stack_module_state([nn.Linear(6, 4) for _ in range(3)])
    x = torch.randn(5, 6)

    def gradients(layer):
        loss = grad(lambda own, row: functional_call(layer, own, row).sin().sum())
        return vmap(vmap(loss, (None, 0)), (0, None))(parameters, x)

    torch.testing.assert_close(gradients(torch_gemm.FastLinear(6, 4)), gradients(nn.Linear(6, 4)))


def test_vmap_refuses_a_batch_of_stored_weights():
    with pytest.raises(RuntimeError, match="cannot map over a compressed weight"):
        vmap(lambda stored: ops.linear_stored(torch.ones(3), stored, "int16", 4, 3))(
            STORED.tensor.expand(2, -1)
        )
