"""The attention kernel of fused modules and the compile backend."""

import pytest
import torch
import torch.nn.functional as F
from reference import ops, threads


def heads(batch, count, length, features):
    return torch.randn(batch, length, count, features).transpose(1, 2)


def check(query, key, value, mask=None, causal=False):
    got = ops._attention(query, key, value, mask, causal, 0.3).transpose(1, 2)
    wide = [t.double() for t in (query, key, value)]
    wide.append(mask if mask is None or mask.dtype == torch.bool else mask.double())
    want = F.scaled_dot_product_attention(*wide, is_causal=causal, scale=0.3, enable_gqa=True)
    allowed = 1e-5 + torch.finfo(query.dtype).eps  # bf16 products round the softmax too
    torch.testing.assert_close(got.double(), want, rtol=allowed, atol=allowed, equal_nan=True)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (1, 77), (33, 33), (200, 130), (130, 700)])
def test_against_float64(isa, queries, keys, causal):
    check(heads(2, 6, queries, 24), heads(2, 2, keys, 24), heads(2, 2, keys, 17), causal=causal)


@pytest.mark.parametrize("shape", [(9, 20), (2, 1, 1, 20), (1, 3, 9, 20), (2, 3, 9, 1)])
def test_masks_broadcast(isa, shape):
    mask = torch.randn(shape).masked_fill(torch.rand(shape) < 0.3, -torch.inf)
    check(heads(2, 3, 9, 8), heads(2, 3, 20, 8), heads(2, 3, 20, 8), mask)


def test_nan_stays_in_its_row_and_a_hidden_row_is_zero(isa):
    query, mask = heads(1, 1, 4, 8), torch.zeros(4, 20)
    query[0, 0, 1, 3], mask[2] = torch.nan, -torch.inf
    check(query, heads(1, 1, 20, 8), heads(1, 1, 20, 8), mask)


def test_shapes_that_do_not_fit_are_refused():
    with pytest.raises(RuntimeError, match="do not fit"):
        ops._attention(heads(1, 2, 4, 8), heads(1, 2, 5, 8), heads(1, 2, 6, 8), None, False, 1.0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("queries", "keys"), [(1, 3000), (40, 600)])
def test_narrow_types_and_boolean_masks(isa, dtype, queries, keys):
    operands = [
        heads(1, count, length, 32).to(dtype)
        for count, length in [(4, queries), (1, keys), (1, keys)]
    ]
    with threads(3):
        check(*operands, torch.rand(1, 1, queries, keys) < 0.7)
