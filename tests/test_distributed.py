"""Two gloo processes on loopback must agree with one process."""

import copy
import datetime
import os
import socket
import traceback

import pytest
import torch
import torch.distributed as dist
from model_helpers import FROZEN, assert_near, is_compressed
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import torch_gemm
from torch_gemm import FastLinear, FrozenWeight, convert

WORLD = 2
SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def mlp(layer=FastLinear):
    torch.manual_seed(0)
    return nn.Sequential(layer(128, 256), nn.GELU(), layer(256, 64))


def split_by_columns_then_rows(model, mesh):
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_trains_as_stock(model, own_rows):
    """Three steps, each process on `own_rows` of the batch, against nn.Linear in float64."""
    stock = mlp(nn.Linear).double()
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.5) for m in (model, stock)]
    for x in torch.randn(3, 8, 128):
        model(own_rows(x)).square().mean().backward()
        stock(x.double()).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    for got, want in zip(model.parameters(), stock.parameters(), strict=True):
        torch.testing.assert_close(whole(got).double(), want, rtol=0, atol=1e-6)


@scenario
def a_frozen_model_is_sharded_over_one_process(_):
    mesh = init_device_mesh("cpu", (WORLD, 1), mesh_dim_names=("data", "tensor"))["tensor"]
    for weight_dtype in FROZEN:
        model, x = convert(mlp(nn.Linear), weight_dtype=weight_dtype), torch.randn(3, 128)
        want = torch_gemm.revert(copy.deepcopy(model)).double()(x.double())
        got = split_by_columns_then_rows(model, mesh)(x)
        torch.testing.assert_close(got.double(), want, rtol=0, atol=1e-5)


@scenario
def scattering_a_frozen_weight_itself_is_an_error(_):
    own = init_device_mesh("cpu", (WORLD, 1)).get_group(1)
    weight = convert(nn.Linear(8, 64)).weight
    with pytest.raises(RuntimeError, match="Cannot access data pointer"):
        dist.scatter(torch.empty(64, 8), [weight], src=dist.get_rank(), group=own)


def half_of(x):
    return x.chunk(WORLD)[dist.get_rank()]


TOLERANCES = {torch.bfloat16: 1e-2, torch.int8: 2e-2, torch.int4: 0.2}


def assert_runs_as_stock(model, weight_dtype):
    tolerance = TOLERANCES.get(weight_dtype, 1e-3)
    stock, x = mlp(nn.Linear).double(), torch.randn(2, 3, 128, requires_grad=True)
    want = stock(x.double())
    with torch.no_grad():
        torch.testing.assert_close(model(x).double(), want, rtol=0, atol=tolerance)
    want_grad = torch.autograd.grad(want.sum(), x)[0]
    model(x).sum().backward()
    torch.testing.assert_close(x.grad, want_grad, rtol=0, atol=tolerance)


@scenario
def ddp_trains(mesh):
    assert_trains_as_stock(DistributedDataParallel(mlp()), half_of)


@scenario
def fsdp_trains(mesh):
    assert_trains_as_stock(fully_shard(mlp(), mesh=mesh), half_of)


@scenario
def tensor_parallel_trains(mesh):
    assert_trains_as_stock(split_by_columns_then_rows(mlp(), mesh), lambda x: x)


@scenario
def tensor_parallel_compiles(mesh):
    model = split_by_columns_then_rows(mlp(), mesh)
    assert_trains_as_stock(torch.compile(model, backend="aot_eager", fullgraph=True), lambda x: x)


@scenario
def linear_takes_any_placements(mesh):
    torch.manual_seed(0)
    tensors = torch.randn(3, 5, 7), torch.randn(9, 7), torch.randn(9), torch.randn(3, 5, 9)
    x, weight, bias, residual = exact = [t.double().requires_grad_() for t in tensors]
    want = nn.functional.silu(x @ weight.T + bias) + residual
    want_grads = torch.autograd.grad(want.square().sum(), exact)
    for x_at in (Replicate(), Shard(0), Shard(2)):
        for weight_at in (Replicate(), Shard(0), Shard(1)):  # the shards are of unequal sizes
            x, weight, bias, residual = sharded = [
                distribute_tensor(tensor, mesh, [at]).requires_grad_()
                for tensor, at in zip(tensors, (x_at, weight_at, Replicate(), x_at), strict=True)
            ]
            got = whole(torch_gemm.linear(x, weight, bias, activation="silu", residual=residual))
            grads = [whole(grad) for grad in torch.autograd.grad(got.square().sum(), sharded)]
            torch.testing.assert_close(
                [got, *grads], [want, *want_grads], rtol=0, atol=1e-4, check_dtype=False
            )
    with pytest.raises(RuntimeError, match="so x and bias must be too"):
        torch_gemm.linear(tensors[0], weight)


@scenario
def frozen_weights_are_sharded(mesh):
    for weight_dtype in FROZEN:
        for shard in (split_by_columns_then_rows, lambda m, mesh: fully_shard(m, mesh=mesh)):
            model = shard(convert(mlp(nn.Linear), weight_dtype=weight_dtype), mesh)
            assert model[0].weight.to_local().shape == (128, 128)
            assert_runs_as_stock(model, weight_dtype)


@scenario
def converting_after_tensor_parallelism_compresses_each_shard(mesh):
    for weight_dtype in FROZEN:
        model = split_by_columns_then_rows(mlp(nn.Linear), mesh)
        convert(model, weight_dtype=weight_dtype)
        for layer in (model[0], model[2]):
            assert isinstance(layer.weight.to_local(), FrozenWeight)
        assert_runs_as_stock(model, weight_dtype)
        summary = torch_gemm.summary(model)
        assert getattr(torch, summary.rows[0].format) == weight_dtype
        assert summary.bytes_after < 0.6 * summary.bytes_before
        saved = whole(model.state_dict()["0.weight"])
        assert_near(saved, mlp(nn.Linear)[0].weight, weight_dtype)
        torch_gemm.revert(model)
        assert type(model[0].weight.to_local()) is torch.Tensor
        assert model[0].weight.requires_grad


@scenario
def converting_after_fsdp_keeps_the_weights_trainable(mesh):
    model = convert(fully_shard(mlp(nn.Linear), mesh=mesh))
    assert isinstance(model[0], FastLinear)
    assert_trains_as_stock(model, half_of)


@scenario
def ddp_leaves_weights_compressed_until_they_train(mesh):
    model = convert(mlp(nn.Linear))
    single, x = copy.deepcopy(model), torch.randn(8, 128)
    parallel = DistributedDataParallel(model)
    assert is_compressed(model)
    for module, rows in ((parallel, half_of(x)), (single, x)):
        optimizer = torch.optim.SGD(module.parameters(), lr=0.5)
        for _ in range(3):
            optimizer.zero_grad()
            module(rows).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(model.state_dict(), single.state_dict(), rtol=0, atol=1e-6)


@scenario
def converting_under_ddp_keeps_the_processes_in_step(mesh):
    parallel = DistributedDataParallel(mlp(nn.Linear))
    convert(parallel.module)
    assert torch_gemm.summary(parallel).rows[0].reason == "held by DistributedDataParallel"
    assert_trains_as_stock(parallel, half_of)


@scenario
def compressed_shards_train(mesh):
    whole_model = convert(mlp(nn.Linear))
    model, x = convert(split_by_columns_then_rows(mlp(nn.Linear), mesh)), torch.randn(8, 128)
    assert is_compressed(model)
    for each in (model, whole_model):
        each(x).square().mean().backward()
        torch.optim.SGD(each.parameters(), lr=0.5).step()
    for got, want in zip(model.parameters(), whole_model.parameters(), strict=True):
        torch.testing.assert_close(whole(got), want, rtol=0, atol=1e-6)


def run_scenarios(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)  # loopback
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo",
        init_method=(folder / "store").as_uri(),
        rank=rank,
        world_size=WORLD,
        timeout=datetime.timedelta(seconds=120),
    )
    mesh = init_device_mesh("cpu", (WORLD,))
    for name, run in SCENARIOS.items():
        try:
            run(mesh)
            outcome = "passed"
        except (Exception, pytest.fail.Exception):
            outcome = traceback.format_exc()
        (folder / f"{name}.{rank}").write_text(outcome)
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """Starting the processes takes longer than all the scenarios, so they start once."""
    folder = tmp_path_factory.mktemp("distributed")
    torch.multiprocessing.spawn(run_scenarios, (folder,), nprocs=WORLD)
    return folder


@pytest.mark.parametrize("name", SCENARIOS)
def test_two_processes(outcomes, name):
    for rank in range(WORLD):
        outcome = (outcomes / f"{name}.{rank}").read_text()
        assert outcome == "passed", outcome
