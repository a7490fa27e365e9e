"""A layer's short route through autograd, beside nn.Linear in float64."""

import copy

import pytest
import torch
from reference import assert_product
from torch import nn
from torch.utils.checkpoint import checkpoint

from torch_gemm import FastLinear

FORMATS = [None, torch.float16, torch.bfloat16, torch.int16]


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
@pytest.mark.parametrize("leading", [(), (0,), (5,), (2, 3, 4)])
@pytest.mark.parametrize(
    "use", [plain, broadcast_seed, permuted, second_order, batched, recomputed]
)
def test_gradients(weight_dtype, leading, use):
    ours, stock = pair(weight_dtype)
    x = torch.randn(*leading, 200, requires_grad=True)
    tolerance = 2e-3 if weight_dtype == torch.int16 else 1e-5
    wanted = use(stock, x.detach().double().requires_grad_())
    for got, want in zip(use(ours, x), wanted, strict=True):
        allowed = tolerance * want.abs().max().item() if want.numel() else 0
        torch.testing.assert_close(got, want.float(), rtol=0, atol=allowed)


@pytest.mark.parametrize("input_dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("layer_dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_each_gradient_is_as_precise_as_its_own_type(input_dtype, layer_dtype):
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
        pair(torch.bfloat16)[0](x.clone().requires_grad_())
    assert [tensor.shape for tensor in saved] == [(4, 200), (128, 200)]


def test_a_write_to_a_frozen_weight_before_backward_is_caught():
    layer = pair(torch.float16)[0]
    result = layer(torch.randn(4, 200, requires_grad=True))
    layer.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_the_gradient_of_a_column_major_weight_is_column_major():
    layer, x, seed = FastLinear(40, 30), torch.randn(20, 40), torch.randn(20, 30)
    layer.weight = nn.Parameter(torch.randn(40, 30).T)
    (gradient,) = torch.autograd.grad(layer(x), [layer.weight], seed)
    assert gradient.stride() == (1, 30)
    assert_product(gradient, seed.T, x)
