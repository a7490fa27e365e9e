"""A layer's short route through autograd, beside nn.Linear in float64."""

import copy
import weakref

import pytest
import torch
from model_helpers import FORMATS
from reference import assert_product, ops
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import torch_gemm
from torch_gemm import FastLinear


def pair(weight_dtype):
    ours = FastLinear.from_linear(nn.Linear(200, 128), weight_dtype=weight_dtype)
    stock = nn.Linear(200, 128)
    stock.load_state_dict(ours.state_dict())
    stock.weight.requires_grad_(ours.weight.requires_grad)
    return ours, stock.double()


def leaves(layer, x):
    return [t for t in (x, *layer.parameters()) if t.requires_grad]


def plain(layer, x):
    result = layer(x)
    assert not isinstance(layer, FastLinear) or "FastLinear" in result.grad_fn.name()
    return torch.autograd.grad(result, leaves(layer, x), result.detach().cos())


def broadcast_seed(layer, x):
    return torch.autograd.grad(layer(x).sum(), leaves(layer, x))


def permuted(layer, x):
    return torch.autograd.grad(layer(x).transpose(0, -1).contiguous().sin().sum(), leaves(layer, x))


def second_order(layer, x):
    first = torch.autograd.grad(layer(x).sin().sum(), leaves(layer, x), create_graph=True)
    return torch.autograd.grad(sum(g.square().sum() for g in first), leaves(layer, x))


def batched(layer, x):
    result = layer(x)
    seeds = torch.stack([result.sin(), result.cos()]).detach()
    return torch.autograd.grad(result, leaves(layer, x), seeds, is_grads_batched=True)


def recomputed(layer, x):
    result = checkpoint(layer, x, use_reentrant=False)
    return torch.autograd.grad(result.relu_().square().sum(), leaves(layer, x))


@pytest.mark.parametrize("weight_dtype", FORMATS)
@pytest.mark.parametrize("leading", [(), (0,), (5,), (2, 3, 4), (600,)])
@pytest.mark.parametrize(
    "use", [plain, broadcast_seed, permuted, second_order, batched, recomputed]
)
def test_gradients(weight_dtype, leading, use):
    ours, stock = pair(weight_dtype)
    x = torch.randn(*leading, 200, requires_grad=True)
    tolerance = {torch.int16: 2e-3, torch.int8: 4e-2, torch.int4: 4e-2}.get(weight_dtype, 1e-5)
    wanted = use(stock, x.detach().double().requires_grad_())
    for got, want in zip(use(ours, x), wanted, strict=True):
        allowed = tolerance * want.abs().max().item() if want.numel() else 0
        torch.testing.assert_close(got, want.float(), rtol=0, atol=allowed)


@pytest.mark.parametrize("input_dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("layer_dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_both_products_are_as_precise_as_their_own_types(input_dtype, layer_dtype):
    ours, x = FastLinear(40, 30, dtype=layer_dtype), torch.randn(20, 40).to(input_dtype)
    exact, seed = copy.deepcopy(ours).double(), torch.randn(20, 30).to(input_dtype)
    wide = x.double().detach().requires_grad_()
    got = torch.autograd.grad(ours(x.requires_grad_()), [x, ours.weight], seed)
    want = torch.autograd.grad(wide @ exact.weight.T, [wide, exact.weight], seed.double())
    for gradient, reference in zip(got, want, strict=True):
        torch.testing.assert_close(gradient, reference.to(gradient.dtype))


def test_only_what_the_gradients_need_is_kept():
    saved, x = [], torch.randn(4, 200)
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        pair(None)[0](x)
        pair(torch.bfloat16)[0].requires_grad_(False)(x.clone().requires_grad_())
    assert [tensor.shape for tensor in saved] == [(4, 200), (128, 200)]


def test_the_gradient_of_a_column_major_weight_is_column_major():
    layer, x, seed = FastLinear(40, 30), torch.randn(20, 40), torch.randn(20, 30)
    layer.weight = nn.Parameter(torch.randn(40, 30).T)
    (gradient,) = torch.autograd.grad(layer(x), [layer.weight], seed)
    assert gradient.stride() == (1, 30)
    assert_product(gradient, seed.T, x)


def test_high_reaches_both_backward_products():
    layer, x = FastLinear(400, 400, precision="high"), torch.randn(400, 400, requires_grad=True)
    result, seed = layer(x), torch.randn(400, 400)
    of_x, of_weight = torch.autograd.grad(result, [x, layer.weight], seed)
    assert torch.equal(of_x, ops.mm(seed, layer.weight, precision="high"))
    assert torch.equal(of_weight, ops.mm(seed.T, x, precision="high"))


def test_an_unused_result_leaves_the_gradients_undefined():
    layer, used = FastLinear(8, 64), torch.randn(2, 64, requires_grad=True)
    unused = layer(torch.full((2, 8), torch.inf))
    checkpoint(lambda first, _: first * 2, used, unused, use_reentrant=True).sum().backward()
    assert layer.weight.grad is None and layer.bias.grad is None


def test_the_graph_does_not_keep_a_computed_weight_that_it_has_no_use_for():
    layer = FastLinear(8, 8)
    weight = layer.weight * 2
    result = torch.func.functional_call(layer, {"weight": weight}, torch.randn(2, 8))
    watcher = weakref.ref(weight)
    del weight
    assert result.requires_grad and watcher() is None


def test_a_graph_traced_before_dispatch_has_gradients():
    layer, x = FastLinear(8, 8), torch.randn(2, 8, requires_grad=True)
    make_fx(lambda x: layer(x) + x, pre_dispatch=True)(x)(x).sum().backward()
    assert_product(layer.weight.grad, torch.ones(8, 2), x)


@pytest.mark.parametrize("weight_dtype", FORMATS)
def test_compiled_autograd_takes_a_graph_from_eager_mode(weight_dtype):
    (ours, stock), x = pair(weight_dtype), torch.randn(3, 200, requires_grad=True)
    loss = ours(x).sum() + torch_gemm.mm(x, torch.ones(200, 2)).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    want = stock.weight.sum(0).float().expand(3, 200) + 2
    torch.testing.assert_close(x.grad, want, rtol=0, atol=1e-3)


@pytest.mark.parametrize("weight_dtype", FORMATS)
def test_a_float64_input_is_multiplied_in_float64(weight_dtype):
    (ours, stock), x = pair(weight_dtype), torch.randn(3, 200, dtype=torch.float64)
    got, want = (layer(x.requires_grad_()) for layer in (ours, stock))
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(*(torch.autograd.grad(y.sin().sum(), x) for y in (got, want)))
