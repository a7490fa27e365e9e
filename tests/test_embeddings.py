"""Embedding tables that no layer multiplies by."""

import copy

import pytest
import torch
from model_helpers import frozen_formats, is_compressed, relative_error
from torch import nn

import torch_gemm

TOKENS = torch.tensor([[199, 0, 7, 7], [64, 3, 198, 17]])


def twins(weight_dtype, kind=nn.Embedding, **options):
    ours = torch_gemm.convert(kind(200, 96, **options), weight_dtype=weight_dtype)
    return ours, torch_gemm.revert(copy.deepcopy(ours))


@frozen_formats
@pytest.mark.parametrize("grad", [False, True])
def test_rows_are_those_of_the_rounded_table(isa, weight_dtype, grad):
    ours, stock = twins(weight_dtype, padding_idx=0)
    with torch.set_grad_enabled(grad):
        for tokens in (TOKENS, TOKENS.t().int(), TOKENS[0, 0], TOKENS[:0], torch.randperm(200)):
            assert torch.equal(ours(tokens), stock(tokens))
            assert torch.equal(ours.weight[tokens - 200], stock.weight[tokens])
        assert torch.equal(ours.weight.index_select(0, TOKENS[1]), stock(TOKENS[1]))
        for outside in (-1, 200):
            with pytest.raises(IndexError):
                ours(torch.tensor([outside]))
    assert is_compressed(ours) and not ours(TOKENS)[0, 1].any()


def test_scattered_rows_of_a_table_with_several_chunks(isa):
    table = torch_gemm.convert(nn.Embedding(500, 2100), weight_dtype=torch.int8)
    tokens = torch.randint(500, (70,)).repeat(2)
    assert torch.equal(table(tokens), table.weight.clone()[tokens]) and is_compressed(table)


def test_int8_is_the_narrowest_and_fp16_is_row_major():
    table = nn.Embedding(256, 512)
    narrow = torch_gemm.convert(copy.deepcopy(table), weight_dtype=torch.int4)
    assert torch_gemm.summary(narrow).rows[0].format == "int8"
    assert relative_error(narrow.weight, table.weight) < 1e-2
    assert torch_gemm.convert(table).weight.stored.shape == (256, 512)


@frozen_formats
@pytest.mark.parametrize("sparse", [False, True])
def test_training_thaws_a_table(weight_dtype, sparse):
    tables = twins(weight_dtype, sparse=sparse)
    for table in tables:
        optimizer = torch.optim.SGD(table.parameters(), 0.1)
        table(TOKENS).square().sum().backward()
        optimizer.step()
    assert torch.equal(tables[0](TOKENS), tables[1](TOKENS)) and not is_compressed(tables[0])


class Scaled(nn.Embedding):
    def forward(self, tokens):
        return 3 * super().forward(tokens + 1)


@torch.no_grad()
def test_a_subclass_keeps_its_forward():
    ours, stock = twins(torch.float16, Scaled)
    assert is_compressed(ours) and type(stock) is Scaled
    assert torch.equal(ours(TOKENS // 2), 3 * stock.weight[TOKENS // 2 + 1])


def test_which_tables_stay_as_they_are():
    model = nn.ModuleDict(
        {
            "words": nn.Embedding(1000, 64),
            "types": nn.Embedding(2, 64),
            "bounded": nn.Embedding(100, 64, max_norm=1),
        }
    )
    reasons = [row.reason for row in torch_gemm.summary(torch_gemm.convert(model)).rows]
    assert reasons == ["", "a small table", "max_norm writes to it"]


def test_a_filter_on_linear_sizes_passes_over_tables():
    model = nn.Sequential(nn.Embedding(99, 64), nn.Linear(64, 64))
    torch_gemm.convert(model, filter=lambda name, layer: layer.in_features > 9)
    assert [row.served for row in torch_gemm.summary(model).rows] == [False, True]
    with pytest.raises(AttributeError, match="in_feetures"):
        torch_gemm.convert(model, filter=lambda name, layer: layer.in_feetures > 9)
