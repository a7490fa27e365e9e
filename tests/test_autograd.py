"""Gradients, fake kernels, out=, autocast, and what else PyTorch expects of an op."""

import itertools
import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from model_helpers import FORMATS
from reference import DTYPES, Stored, assert_product, laid_out
from torch import nn
from torch.autograd import gradcheck, gradgradcheck
from torch.profiler import profile
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import torch_gemm
from torch_gemm.ops.activations import ACTIVATIONS

ops = torch.ops.fastgemm


def leaf(*shape, **options):
    return torch.randn(shape, **options).requires_grad_()


def with_residual(x, weight, bias, residual, activation=None):
    return torch_gemm.linear(x, weight, bias, activation=activation, residual=residual)


DERIVATIVES = {
    "mm": (torch_gemm.mm, [(2, 3), (3, 4)]),
    "mm of transposes": (lambda a, b: torch_gemm.mm(a.T, b.T), [(3, 2), (4, 3)]),
    "mm of itself": (lambda a: torch_gemm.mm(a, a), [(3, 3)]),
    "bmm": (torch_gemm.bmm, [(2, 2, 3), (2, 3, 2)]),
    "addmm": (partial(torch_gemm.addmm, beta=0.5, alpha=-2), [(2, 1), (2, 3), (3, 4)]),
    "addmm without c": (partial(torch_gemm.addmm, beta=0), [(4,), (2, 3), (3, 4)]),
    "linear of a vector": (torch_gemm.linear, [(3,), (4, 3), ()]),
    "linear of no rows": (torch_gemm.linear, [(2, 0, 3), (4, 3), (4,)]),
    **{
        f"linear with {name}": (
            partial(with_residual, activation=name),
            [(2, 2, 3), (2, 3), (2,), (2, 1, 2)],
        )
        for name in (None, *ACTIVATIONS)
    },
}


@pytest.mark.parametrize("name", DERIVATIVES)
def test_derivatives_match_finite_differences(name):
    function, shapes = DERIVATIVES[name]
    inputs = [leaf(*shape, dtype=torch.float64) for shape in shapes]
    assert gradcheck(function, inputs, check_forward_ad=True)
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True)


@pytest.mark.parametrize("precision", ["highest", "high"])
def test_gradients_keep_the_contract(device, precision):
    for a_type, b_type, layout in itertools.product(DTYPES, DTYPES, ("rows", "cols")):
        a = leaf(37, 70, dtype=a_type, device=device)
        b = laid_out(torch.randn(70, 45, dtype=b_type, device=device), layout).requires_grad_()
        for product in (torch_gemm.mm, lambda a, b, **kw: torch_gemm.linear(a, b.T, **kw)):
            result = product(a, b, precision=precision)
            grad = torch.randn_like(result)
            grad_a, grad_b = torch.autograd.grad(result, (a, b), grad)
            assert_product(grad_a, grad, b.T, precision=precision)
            assert_product(grad_b, a.T, grad, precision=precision)
            assert grad_b.stride() == b.stride()


def test_backward_runs_our_products_at_the_same_precision():
    result = torch_gemm.linear(leaf(4, 8), leaf(5, 8), leaf(5), precision="high")
    with Calls() as calls:
        result.sum().backward()
    products = [(op, kwargs.get("precision")) for op, kwargs in calls.seen if "mm" in op.__name__]
    assert products == [(ops.mm.default, "high")] * 2


class Calls(torch.utils._python_dispatch.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append((func, kwargs or {}))
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("weight_dtype", FORMATS[1:])
def test_backward_makes_no_wide_copy_of_a_frozen_weight(weight_dtype):
    layer = torch_gemm.FastLinear.from_linear(nn.Linear(512, 500), weight_dtype=weight_dtype)
    x, grad = leaf(3, 512), torch.randn(3, 500)
    result = layer.requires_grad_(False)(x)
    with profile(profile_memory=True) as profiled:
        result.backward(grad)
    assert 0 < max(event.self_cpu_memory_usage for event in profiled.events()) < 500 * 512 / 4
    precision = "high" if weight_dtype == torch.int16 else "highest"
    assert_product(x.grad, grad, layer.weight.clone(), precision=precision)


def test_a_frozen_layer_does_not_keep_its_input():
    saved, weight = [], torch.randn(5, 8)
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        torch_gemm.linear(leaf(4, 8), weight)
    assert [tensor.shape for tensor in saved] == [weight.shape]


@pytest.mark.parametrize("format", ["int16", "panels"])
def test_derivatives_through_a_stored_weight(isa, format):
    stored = Stored.of(torch.randn(40, 300).half(), format)
    weight = stored.decoded().double()
    inputs = leaf(2, 3, 300), leaf(40), leaf(3, 40)

    def derivatives(result):
        first = torch.autograd.grad(result.square().sum(), inputs, create_graph=True)
        return *first, *torch.autograd.grad(first[0].square().sum(), inputs)

    x, bias, residual = inputs
    ours = stored.linear(x, bias, activation="silu", residual=residual)
    exact = F.silu(x.double() @ weight.T + bias) + residual
    for got, want in zip(derivatives(ours), derivatives(exact), strict=True):
        assert (got - want).abs().max() < 2e-3 * want.abs().max()


def test_a_write_between_forward_and_backward_is_caught():
    weight = torch.randn(5, 8)
    result = torch_gemm.linear(leaf(4, 8), weight)
    torch_gemm.addmm(weight, torch.randn(5, 2), torch.randn(2, 8), out=weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_out_is_returned_and_may_be_c(device):
    a, b, c = (torch.randn(shape, device=device) for shape in ((5, 9), (9, 7), (5, 7)))
    out = laid_out(c.clone(), "padded_cols")
    assert torch_gemm.addmm(out, a, b, beta=2, alpha=3, out=out) is out
    assert_product(out, a, b, c=c, beta=2, alpha=3)


def test_out_refuses_what_it_cannot_record():
    a, out = torch.randn(3, 3), torch.zeros(3, 3)
    with pytest.raises(RuntimeError, match="does not support automatic differentiation"):
        torch_gemm.addmm(a, a, leaf(3, 3), out=out)
    with pytest.raises(RuntimeError, match="does not support automatic differentiation"):
        torch.func.jvp(lambda b: torch_gemm.addmm(a, a, b, out=out), (a,), (a,))
    with pytest.raises(RuntimeError, match=r"out_dtype is torch.float16, but out is"):
        torch_gemm.addmm(a, a, a, out_dtype=torch.float16, out=out)
    with torch.inference_mode():
        inference = torch.zeros(3, 3)
    with pytest.raises(RuntimeError, match="out is an inference tensor"):
        torch_gemm.addmm(a, a, a, out=inference)
    assert not out.any() and not inference.any()


def opcheck_cases():
    half = torch.randn(5, 8).half()
    int16, panels = Stored.of(torch.randn(6, 8), "int16"), Stored.of(half, "panels")
    plain = torch.randn
    epilogue = {"activation": "gelu", "residual": leaf(3, 6)}
    return {
        "mm": ((leaf(3, 8), leaf(5, 8).T.detach().requires_grad_()), {"precision": "high"}),
        "bmm": ((leaf(2, 3, 8), leaf(2, 8, 5)), {"out_dtype": torch.bfloat16}),
        "addmm": ((leaf(5), leaf(3, 8), leaf(8, 5)), {"beta": 2.0, "alpha": 0.5}),
        "addmm.out": ((plain(5), plain(3, 8), plain(8, 5)), {"out": plain(5, 3).T}),
        "_addmm_into": ((plain(3, 5), plain(5), plain(3, 8), plain(8, 5), 1.0, 2.0, "highest"), {}),
        "linear": ((leaf(2, 3, 8), leaf(6, 8), leaf(6)), epilogue),
        "linear_stored": ((leaf(2, 3, 8), *int16.arguments, leaf(6)), epilogue),
        "linear_stored.default": (
            (leaf(3, 4), *panels.arguments),
            {"backward": True, "window": [0, 4, 1, 7]},
        ),
        "linear_shared": (
            (
                leaf(3, 8),
                [half, int16.tensor],
                ["dense", "int16"],
                [5, 6],
                [leaf(5), None],
                ["relu", ""],
                "high",
            ),
            {},
        ),
        "_decode": ((*int16.arguments, torch.tensor([4, 1, 1]), torch.bfloat16), {}),
        "_unpack_int16": ((int16.tensor, torch.tensor([4, 1, 1]), 8), {}),
    }


@pytest.mark.parametrize("name", opcheck_cases())
def test_opcheck(name):
    packet, _, overload = name.partition(".")
    op = getattr(getattr(ops, packet), overload or "default")
    assert set(torch.library.opcheck(op, *opcheck_cases()[name]).values()) == {"SUCCESS"}


BAD_CALLS = [
    lambda new: ops.mm(new(2, 3), new(4, 5)),
    lambda new: ops.mm(new(3), new(3, 5)),
    lambda new: ops.mm(new(2, 3), new(3, 5).long()),
    lambda new: ops.mm(new(2, 3), new(3, 5), out_dtype=torch.int32),
    lambda new: ops.mm(new(2, 3), new(3, 5), precision="medium"),
    lambda new: ops.bmm(new(2, 2, 3), new(1, 3, 5)),
    lambda new: ops.addmm(new(3, 5), new(2, 3), new(3, 5)),
    lambda new: ops.addmm.out(new(5), new(2, 3), new(3, 5), out=new(5, 2).detach()),
    lambda new: ops.linear(new(()), new(5, 3)),
    lambda new: ops.linear(new(2, 3), new(5, 4)),
    lambda new: ops.linear(new(2, 3), new(5, 3), new(4)),
    lambda new: ops.linear(new(2, 3), new(5, 3), activation="tanh"),
    lambda new: ops.linear(new(2, 3), new(5, 3), residual=new(4, 2, 5)),
    lambda new: ops.linear_stored(new(2, 3), new(5, 3), "int3", 5, 3),
    lambda new: ops.linear_stored(new(2, 3), new(1, 4, 64).half(), "panels", 5, 4),
    lambda new: ops.linear_shared(new(2, 3), [new(5, 3)], ["dense"], [5], [], [""], "highest"),
]


@pytest.mark.parametrize("call", BAD_CALLS)
def test_fake_and_recorded_calls_raise_the_native_errors(call):
    def message(**options):
        with pytest.raises(RuntimeError, match=r"fastgemm\.") as raised:
            call(partial(torch.zeros, **options))
        return re.sub(r"(float64, not) .*", r"\1", str(raised.value))  # C++ spells dtypes its way

    assert message(device="meta") == message()
    recorded = message(requires_grad=True)
    assert recorded == message() or "out= does not support" in recorded


def test_fake_kernels_refuse_mixed_devices():
    with pytest.raises(RuntimeError, match="b and a must be on the same device"):
        ops.mm(torch.zeros(2, 2), torch.zeros(2, 2, device="meta"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_gives_pytorchs_types_and_values(device, dtype):
    a, b, c = (leaf(*shape, device=device) for shape in ((6, 20), (20, 7), (7,)))
    residual = torch.randn(6, 7, device=device)
    pairs = [
        (lambda: torch_gemm.mm(a, b), lambda: a @ b),
        (lambda: torch_gemm.mm(a.double(), b.double()), lambda: a.double() @ b.double()),
        (lambda: torch_gemm.bmm(a[None], b[None]), lambda: torch.bmm(a[None], b[None])),
        (lambda: torch_gemm.addmm(c, a, b), lambda: torch.addmm(c, a, b)),
        (lambda: torch_gemm.linear(a, b.T, c), lambda: F.linear(a, b.T, c)),
        (lambda: with_residual(a, b.T, c, residual), lambda: F.linear(a, b.T, c) + residual),
    ]
    for pair in pairs:
        outcomes = []
        for function in pair:
            with torch.autocast(device, dtype):
                result = function()
            outcomes.append((result, *torch.autograd.grad(result.sum(), (a, b))))
        torch.testing.assert_close(*outcomes, rtol=0, atol=16 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("weight_dtype", FORMATS[1:])
def test_autocast_does_not_cast_a_stored_weight(weight_dtype):
    layer = torch_gemm.FastLinear.from_linear(nn.Linear(128, 64), weight_dtype=weight_dtype)
    with torch.autocast("cpu"), profile(record_shapes=True) as profiled:
        assert layer(torch.randn(3, 128)).dtype == torch.bfloat16
    casts = [event for event in profiled.events() if event.name == "aten::_to_copy"]
    assert [event.input_shapes[0] for event in casts] == [[3, 128]]


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(128, 64), nn.GELU(), nn.Linear(64, 128))


@pytest.mark.parametrize("weight_dtype", FORMATS)
def test_flops_are_counted_as_for_linear(weight_dtype):
    def flops(model):
        with FlopCounterMode(display=False) as counter:
            model(leaf(2, 5, 128)).sum().backward()
            with torch.no_grad():
                model(torch.randn(3, 128))
        return counter.get_total_flops()

    stock = mlp()
    assert flops(torch_gemm.convert(mlp(), weight_dtype=weight_dtype)) == flops(stock) > 0


def test_flops_of_the_other_ops():
    a, b = torch.randn(3, 5), torch.randn(5, 7)
    with FlopCounterMode(display=False) as counter:
        c = torch_gemm.addmm(torch.randn(7), a, b)
        torch_gemm.addmm(c, a, b, out=c)
        torch_gemm.bmm(a.expand(2, 3, 5), b.expand(2, 5, 7))
        ops.linear_shared(a, [b.T, b.T], ["dense"] * 2, [7, 7], [None, None], ["", ""], "highest")
    assert counter.get_total_flops() == 6 * (2 * 3 * 5 * 7)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("weight_dtype", FORMATS)
def test_checkpointing_gives_the_same_gradients(weight_dtype, reentrant):
    def gradients(call):
        model, x = torch_gemm.convert(mlp(), weight_dtype=weight_dtype), leaf(5, 128)
        call(model, x).square().sum().backward()
        return [t.grad for t in (x, *model.parameters()) if t.requires_grad]

    saved = gradients(partial(checkpoint, use_reentrant=reentrant))
    torch.testing.assert_close(saved, gradients(nn.Module.__call__), rtol=0, atol=0)


@pytest.mark.parametrize(("precision", "tolerance"), [("highest", 1e-5), ("high", 1e-3)])
def test_loss_curve_agrees_with_stock(precision, tolerance):
    def losses(model):
        optimizer, x = torch.optim.Adam(model.parameters(), 3e-3), torch.randn(64, 128)
        for _ in range(40):
            optimizer.zero_grad()
            (loss := F.mse_loss(model(x), x.roll(1, 1))).backward()
            optimizer.step()
            yield loss.item()

    got = list(losses(torch_gemm.convert(mlp(), weight_dtype=None, precision=precision)))
    assert got == pytest.approx(list(losses(mlp())), rel=tolerance)
    assert got[-1] < got[0] / 2
