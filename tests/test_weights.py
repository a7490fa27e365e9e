"""Compressed weights: the storage rule, reads, and writes."""
# ruff: noqa: E501  (the expected reasons)

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from expecttest import assert_expected_inline
from model_helpers import (
    FROZEN,
    all_formats,
    assert_near,
    fast_layer,
    frozen_formats,
    is_compressed,
)
from reference import Stored, ops
from torch import nn

import torch_gemm
from torch_gemm import FrozenWeight


def converted(values, weight_dtype):
    layer = nn.Linear(values.shape[1], values.shape[0], bias=False, dtype=values.dtype)
    layer.weight.data.copy_(values)
    return torch_gemm.convert(layer, weight_dtype=weight_dtype)


def with_entry(index, value):
    values = torch.randn(64, 128)
    values[index] = value
    return values


def test_the_rule_picks_a_format_and_says_why():
    cases = {
        "ordinary": torch.randn(64, 128),
        "zeros": torch.zeros(64, 128),
        "one 1e5": with_entry((3, 4), 1e5),
        "all 1e-7": torch.randn(64, 128) * 1e-7,
        "a row of 1e-7": with_entry(3, 1e-7),
        "a column of 1e-7": with_entry((..., 3), 1e-7),
        "all 1e25": torch.randn(64, 128) * 1e25,
        "all 1e-25": torch.randn(64, 128) * 1e-25,
        "all 1e-42": torch.randn(64, 128) * 1e-42,
        "infinity": with_entry((3, 4), torch.inf),
        "two rows": torch.randn(2, 128),
    }
    lines = []
    for name, values in cases.items():
        for weight_dtype in FROZEN[:-1]:  # these are too small for int4
            layer = converted(values, weight_dtype)
            row = torch_gemm.summary(layer).rows[0]
            assert row.served
            if row.format == "float32":
                assert torch.equal(layer.weight, values)
            lines.append(f"{name}, {weight_dtype}: {row.format} {row.reason}".strip())
    assert_expected_inline(
        "\n".join(lines),
        """\
ordinary, torch.float16: float16
ordinary, torch.bfloat16: bfloat16
ordinary, torch.int16: int16
ordinary, torch.int8: int8
zeros, torch.float16: float16
zeros, torch.bfloat16: bfloat16
zeros, torch.int16: int16
zeros, torch.int8: int8
one 1e5, torch.float16: float32 too large for float16
one 1e5, torch.bfloat16: bfloat16
one 1e5, torch.int16: float32 int16 would change a row or column by 8.6e-02 of its norm; too large for float16
one 1e5, torch.int8: float32 int8 would change a row or column by 6.6e-01 of its norm; int16 would change a row or column by 8.6e-02 of its norm; too large for float16
all 1e-7, torch.float16: float32 float16 would change a row or column by 2.3e-01 of its norm
all 1e-7, torch.bfloat16: bfloat16
all 1e-7, torch.int16: int16
all 1e-7, torch.int8: int8
a row of 1e-7, torch.float16: float32 float16 would change a row or column by 1.9e-01 of its norm
a row of 1e-7, torch.bfloat16: bfloat16
a row of 1e-7, torch.int16: int16
a row of 1e-7, torch.int8: int8
a column of 1e-7, torch.float16: float32 float16 would change a row or column by 1.9e-01 of its norm
a column of 1e-7, torch.bfloat16: bfloat16
a column of 1e-7, torch.int16: int16
a column of 1e-7, torch.int8: int8
all 1e25, torch.float16: float32 too large for float16
all 1e25, torch.bfloat16: bfloat16
all 1e25, torch.int16: int16
all 1e25, torch.int8: int8
all 1e-25, torch.float16: float32 float16 would change a row or column by 1.0e+00 of its norm
all 1e-25, torch.bfloat16: bfloat16
all 1e-25, torch.int16: int16
all 1e-25, torch.int8: int8
all 1e-42, torch.float16: float32 float16 would change a row or column by 1.0e+00 of its norm
all 1e-42, torch.bfloat16: float32 bfloat16 would change a row or column by 1.0e+00 of its norm
all 1e-42, torch.int16: float32 int16 would change a row or column by 1.0e+00 of its norm; float16 would change a row or column by 1.0e+00 of its norm
all 1e-42, torch.int8: int8
infinity, torch.float16: float32 not finite, so the error of float16 is unknown
infinity, torch.bfloat16: float32 not finite, so the error of bfloat16 is unknown
infinity, torch.int16: float32 not finite, so the error of int16 is unknown; not finite, so the error of float16 is unknown
infinity, torch.int8: float32 not finite, so the error of int8 is unknown; not finite, so the error of int16 is unknown; not finite, so the error of float16 is unknown
two rows, torch.float16: float16
two rows, torch.bfloat16: bfloat16
two rows, torch.int16: float16 too small to gain from int16
two rows, torch.int8: float16 too small to gain from int8; too small to gain from int16""",
    )


@pytest.mark.parametrize("weight_dtype", [torch.float16, torch.int16], ids=str)
def test_whatever_is_compressed_meets_the_rule(weight_dtype):
    compressed = 0
    for trial in range(40):
        rows, columns = (int(size) for size in torch.randint(32, 500, (2,)))
        spread = trial / 10
        values = torch.randn(rows, columns) * (spread * torch.randn(rows, 1)).exp()
        values *= (spread * torch.randn(columns)).exp() * (spread * torch.randn_like(values)).exp()
        weight = converted(values, weight_dtype).weight
        compressed += isinstance(weight, FrozenWeight)
        error = weight.double() - values.double()
        for dim in (0, 1):
            assert (error.norm(dim=dim) <= 1e-3 * values.double().norm(dim=dim)).all()
    assert 0 < compressed < 40


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_weights(dtype):
    layer, x = nn.Linear(96, 61, dtype=dtype), torch.randn(5, 96, dtype=dtype)
    weight, want = layer.weight, layer(x)
    for weight_dtype in (torch.float16, torch.bfloat16, None):
        assert torch_gemm.convert(layer, weight_dtype=weight_dtype).weight is weight
    torch_gemm.convert(layer, weight_dtype=torch.int16)
    assert (layer.weight.dtype, layer.weight.stored.dtype) == (dtype, torch.int16)
    assert_near(layer(x), want, torch.bfloat16)


READS = [
    lambda w: w[3],
    lambda w: w.t()[2:9:3, 1:],
    lambda w: w.flatten()[100:200],
    lambda w: w.view(61, 8, 12).permute(2, 0, 1).reshape(-1),
    lambda w: torch.cat(w.chunk(3)[::-1]),
    lambda w: w[torch.tensor([5, 1])],
    lambda w: w.unbind(1)[7].sum(),
    lambda w: w.double().norm(dim=1),
    lambda w: w @ w.t(),
    lambda w: torch.addmm(w[0, :61], w, w.t(), beta=2),
    lambda w: nn.functional.embedding(torch.tensor([[4, 0]], dtype=torch.int32), w),
    lambda w: nn.functional.embedding(torch.tensor([4, 90]), w.t()),
    lambda w: torch.tensor(w[:2].tolist()),
    lambda w: torch.tensor(np.asarray(w[1:])),
    lambda w: torch.tensor(w[2, 3].item()),
    lambda w: torch.zeros_like(w),
]


@frozen_formats
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_reads_match_an_ordinary_tensor(weight_dtype, mode):
    weight = fast_layer(weight_dtype).weight.requires_grad_(False)
    plain = weight.clone()
    assert type(plain) is torch.Tensor
    for read in READS:
        with mode():
            torch.testing.assert_close(read(weight).clone(), read(plain), rtol=1e-6, atol=1e-6)


def ramp():
    return torch.linspace(-1, 1, 61 * 96).view(61, 96)


def add_through_data(layer):
    layer.weight.data += ramp()


WRITES = {
    "mul_": lambda layer: layer.weight.mul_(3),
    "data.copy_": lambda layer: layer.weight.data.copy_(ramp()),
    "data +=": add_through_data,
    "data =": lambda layer: setattr(layer.weight, "data", ramp()),
    "data[0] =": lambda layer: layer.weight.data.__setitem__(0, 0),
    "index": lambda layer: layer.weight.__setitem__(torch.tensor([1, 5]), 1.0),
    "mask": lambda layer: layer.weight.__setitem__(ramp() > 0, 0.5),
    "t().mul_": lambda layer: layer.weight.t()[3:40].mul_(-2),
    "view": lambda layer: layer.weight.view(-1)[::7].zero_(),
    "chunk": lambda layer: layer.weight.chunk(2, 1)[1].fill_(0.25),
    "self": lambda layer: layer.weight[:8].copy_(layer.weight[8:16]),
    "out=": lambda layer: torch.add(ramp(), 1, out=layer.weight),
    "addmm_": lambda layer: layer.weight.addmm_(ramp()[:, :4], ramp()[:4]),
    "foreach": lambda layer: torch._foreach_mul_([layer.weight[:4], layer.weight[9:]], 2),
    "init": lambda layer: nn.init.constant_(layer.weight, 0.5),
    "load": lambda layer: layer.load_state_dict({"weight": ramp()}),
    "state": lambda layer: layer.state_dict()["weight"].mul_(3),
    "state.data": lambda layer: layer.state_dict()["weight"].data.copy_(ramp()),
    "state view": lambda layer: layer.state_dict()["weight"].t()[4:].zero_(),
    "state list": lambda layer: torch._foreach_add_(list(layer.state_dict().values()), 1),
}


@all_formats
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_is_seen(weight_dtype, mode, write):
    stock, x = nn.Linear(96, 61, bias=False), torch.randn(5, 96)
    layer = fast_layer(weight_dtype, bias=False)
    stock.load_state_dict(layer.state_dict())
    alias = layer.weight.detach()
    with mode():
        layer(x)
        WRITES[write](layer)
        WRITES[write](stock)
        assert_near(layer(x), stock(x), weight_dtype)
    assert torch.equal(layer.weight, stock.weight) or write == "load"
    assert torch.equal(alias, layer.weight) or write == "data ="
    assert is_compressed(layer) == (write == "load" and weight_dtype is not None)


@all_formats
def test_assigned_data_stays_an_alias(weight_dtype):
    layer, values = fast_layer(weight_dtype, bias=False), torch.randn(7, 96)
    layer.weight.data = values
    values.fill_(1e5)
    assert torch.equal(layer(torch.eye(96)), values.t())


@frozen_formats
def test_assigned_compressed_data_stays_an_alias(weight_dtype):
    layer, other = fast_layer(torch.float16, bias=False), fast_layer(weight_dtype, 96, 64)
    layer.weight.data = other.weight.data
    other.weight.data.zero_()
    assert isinstance(layer.weight, nn.Parameter)
    assert torch.equal(layer(torch.randn(96)), torch.zeros(64))


@frozen_formats
@pytest.mark.parametrize(
    "share",
    [
        lambda layer: layer.weight.detach().numpy(),
        lambda layer: np.asarray(layer.state_dict()["weight"]),
        lambda layer: np.from_dlpack(layer.weight.data),
        lambda layer: torch.empty(0).set_(layer.weight.untyped_storage()).view(61, 96),
        lambda layer: torch.empty(0).set_(layer.weight.data),
    ],
)
def test_memory_that_was_handed_out_is_the_weight(weight_dtype, share):
    layer = fast_layer(weight_dtype, bias=False)
    assert torch.equal(torch.as_tensor(share(layer)), layer.weight)
    assert is_compressed(layer)
    array = share(layer)
    layer(torch.randn(96))
    array[:] = 0
    assert not layer(torch.randn(96)).any()
    del array
    assert not layer.weight.any()


@frozen_formats
def test_its_address_can_be_read_and_is_its_own(weight_dtype):
    layer, other = fast_layer(weight_dtype), fast_layer(weight_dtype)
    address = layer.weight.data_ptr()
    assert ctypes.c_float.from_address(address + 4).value == layer.weight[0, 1].item()
    assert is_compressed(layer)
    assert other.weight.data_ptr() != address == layer.weight.data_ptr()


@frozen_formats
@pytest.mark.parametrize("value", [1e5, 1e-7, 1e35, 1e-42, torch.nan])
def test_a_write_is_exact_and_changes_nothing_else(weight_dtype, value):
    layer = fast_layer(weight_dtype, bias=False)
    want = layer.weight.detach().clone()
    want[3, 4] = layer.weight.data[3, 4] = value
    torch.testing.assert_close(layer.weight.detach().clone(), want, rtol=0, atol=0, equal_nan=True)
    assert torch_gemm.summary(layer).rows[0].reason == "thawed by a write or a cast"


@frozen_formats
def test_a_write_of_the_same_values_leaves_it_compressed(weight_dtype):
    layer = fast_layer(weight_dtype)
    stored = layer.weight.stored
    layer.weight.data.mul_(1)
    layer.weight.data[3] = layer.weight.data[3].clone()
    layer.load_state_dict(layer.state_dict())
    assert layer.weight.stored is stored


@frozen_formats
def test_writes_from_many_threads_all_arrive(weight_dtype):
    for _ in range(5):
        layer = fast_layer(weight_dtype)
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda row, w=layer.weight.data: w[row].fill_(row), range(61)))
        assert torch.equal(layer.weight, torch.arange(61.0)[:, None].expand(61, 96))


@frozen_formats
@pytest.mark.parametrize(
    "change",
    [
        lambda w: w.t_(),
        lambda w: w.unsqueeze_(0),
        lambda w: w.resize_(4),
        lambda w: w.resize_(62, 96)[61].zero_(),
        lambda w: w.set_(torch.ones(3)),
        lambda w: w.view(torch.int32)[2].bitwise_and_(-65536),
        lambda w: w.apply_(abs),
    ],
)
def test_changes_of_geometry_and_of_bits(weight_dtype, change):
    weight = fast_layer(weight_dtype).requires_grad_(False).weight
    plain = weight.clone()
    change(weight), change(plain)
    assert torch.equal(weight, plain)


@all_formats
def test_a_write_between_forward_and_backward_raises(weight_dtype):
    layer = fast_layer(weight_dtype)
    loss = layer(torch.randn(2, 96, requires_grad=True)).sum()
    with torch.no_grad():
        layer.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def receive_from_rank_zero(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    for weight_dtype in FROZEN:
        layer = converted(ramp() * (rank + 1), weight_dtype)
        torch.distributed.broadcast(layer.weight.data, src=0)
        assert torch.equal(layer.weight, converted(ramp(), weight_dtype).weight)
        layer = converted(ramp() * (rank + 1), weight_dtype)
        for entry in layer.state_dict().values():
            torch.distributed.broadcast(entry, src=0)
        assert torch.equal(layer.weight, converted(ramp(), weight_dtype).weight)
    torch.distributed.destroy_process_group()


def test_a_broadcast_is_seen(tmp_path):
    torch.multiprocessing.spawn(receive_from_rank_zero, (tmp_path / "store",), nprocs=2)


@pytest.mark.parametrize("format", ops._formats())
@pytest.mark.parametrize("shape", [(1, 1), (5, 37), (300, 129), (33, 2500)])
def test_the_measured_rounding_error_is_that_of_the_worst_row_or_column(isa, format, shape):
    given = torch.randn(shape) * 10 ** torch.randn(shape[0], 1) * 10 ** torch.randn(shape[1]) / 1e5
    stored = (
        Stored(given.bfloat16(), format, *shape) if format == "dense" else Stored.of(given, format)
    )
    kept = stored.decoded()
    errors = kept.double() - given.double()
    want = max((errors.norm(dim=dim) / given.double().norm(dim=dim)).max() for dim in (0, 1))
    for laid_out in (given, given.T.contiguous().T):
        error = ops._rounding_error(laid_out, stored.tensor, format)
        assert error == pytest.approx(want.item(), rel=1e-6)
