"""The pool that large results come from."""

import torch
from reference import ops

from torch_gemm.ops import large_result

X, WEIGHT = torch.ones(512, 4), torch.ones(1024, 4)


def test_memory_is_reused_only_when_nothing_holds_it():
    address = ops.linear(X, WEIGHT).data_ptr()
    assert ops.linear(X, WEIGHT).data_ptr() == address
    holders = [lambda y: y, lambda y: y[3:5], torch.Tensor.numpy, torch.Tensor.untyped_storage]
    for hold in holders:
        held = hold(ops.linear(X, WEIGHT))
        ops.linear(-X, WEIGHT)
        values = torch.empty(0).set_(held) if isinstance(held, torch.UntypedStorage) else held
        assert (values == 4).all()


def test_a_result_is_an_ordinary_tensor():
    for change in (lambda y: y.resize_(2048, 1024), torch.Tensor.share_memory_):
        result = ops.linear(X, WEIGHT)
        assert result._base is None and result.untyped_storage().nbytes() == result.nbytes
        change(result)
        del result
        result = ops.linear(X, WEIGHT)
        assert not result.is_shared() and result.untyped_storage().nbytes() == result.nbytes
    with torch.inference_mode():
        assert ops.linear(X, WEIGHT).is_inference()
    assert not ops.linear(X, WEIGHT).is_inference()


def test_the_pool_is_bounded(monkeypatch):
    monkeypatch.setattr(large_result, "MOST_BYTES", 10 << 20)
    for rows in range(300, 512, 7):
        ops.linear(X[:rows], WEIGHT)
    assert 0 < sum(block.nbytes for block in large_result._blocks) <= 10 << 20
