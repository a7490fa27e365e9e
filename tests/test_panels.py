"""The fp16 weight in panels, which pickles and exported models store."""

import pytest
import torch
from reference import assert_product, ops, threads
from torch import nn

import torch_gemm
from torch_gemm import FastLinear


def test_panels_are_laid_out_as_the_docs_say():
    weight = torch.randn(130, 37).half()
    panels = ops._encode(weight, "panels")
    assert (panels.shape, panels.dtype) == ((3, 37, 64), torch.float16)
    for n in range(192):
        want = weight[n] if n < 130 else torch.zeros(37).half()
        assert torch.equal(panels[n // 64, :, n % 64], want)


@pytest.mark.parametrize(
    ("features", "panels"), [(10, False), (64, True), (96, False), (1001, True)]
)
def test_a_weight_is_padded_only_where_that_costs_little(features, panels):
    linear = nn.Linear(50, features)
    weight = FastLinear.from_linear(linear).weight
    assert (weight.stored.dim() == 3) == panels
    assert weight.stored.nbytes <= 1.0625 * 2 * 50 * features
    assert torch.equal(weight.clone(), linear.weight.half().float())


@pytest.mark.parametrize("shape", [(64, 7), (192, 300), (1001, 2500), (128, 17000)])
def test_a_row_has_the_same_bits_in_any_batch_and_on_any_threads(isa, shape):
    layer, x = FastLinear.from_linear(nn.Linear(*shape[::-1])), torch.randn(70, shape[1])
    with threads(1):
        whole = layer(x)
    assert_product(whole, x, layer.weight.clone().T, c=layer.bias.detach())
    for count in (1, 2, 3):
        with threads(count):
            for rows in (1, 2, 3, 4, 7, 13, 70):
                assert torch.equal(layer(x[-rows:]), whole[-rows:])


@pytest.mark.parametrize("index", [-1, 1001, 1023, 1024])
def test_a_tied_embedding_refuses_the_padding_and_what_lies_beyond(index):
    model = nn.Sequential(nn.Embedding(1001, 8), nn.Linear(8, 1001))
    model[1].weight = model[0].weight
    want = model[0].weight[[1000, 0, 64]].half().float()
    torch_gemm.convert(model)
    assert torch.equal(model[0](torch.tensor([1000, 0, 64])), want)
    with pytest.raises(IndexError, match="out of range"):
        model[0](torch.tensor([index]))


@pytest.mark.parametrize("width", [64, 128, 320 + 40])
def test_cross_attention_on_panels(width):
    stock = nn.MultiheadAttention(width, 4).requires_grad_(False)
    for weight in (stock.in_proj_weight, stock.out_proj.weight):
        weight.copy_(weight.half())
    q, k, v = torch.randn(3, 5, width)
    want = stock.double()(q.double(), k.double(), v.double())[0]
    torch_gemm.convert(stock.float())
    assert stock.in_proj_weight.stored.dim() == 3
    torch.testing.assert_close(stock(q, k, v)[0].double(), want, rtol=1e-5, atol=1e-5)
