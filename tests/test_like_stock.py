"""Programs in which a converted model could differ from the stock one, and must not."""

import copy
import io
import pickle
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from model_helpers import TiedModel, assert_near, frozen_formats, is_compressed, relative_error
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import torch_gemm
from torch_gemm import convert
from torch_gemm.weight.store import Store

X = torch.linspace(-1, 1, 3 * 128).view(3, 128).sin()


def pair(weight_dtype=torch.float16, build=lambda: nn.Linear(128, 128)):
    """A converted model, and a stock one with its values."""
    stock = build()
    ours = convert(copy.deepcopy(stock), weight_dtype=weight_dtype)
    stock.load_state_dict(ours.state_dict())
    return ours, stock


def python(script, *arguments):
    command = [sys.executable, "-c", f"import torch, torch_gemm\nif True:{script}", *arguments]
    return subprocess.run(
        command, check=True, timeout=120, stdout=subprocess.PIPE, text=True
    ).stdout


# What trains


@frozen_formats
@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}], ids=str)
def test_an_optimizer_made_before_convert_trains_the_weight(weight_dtype, options):
    layer, stock = nn.Linear(128, 128), nn.Linear(128, 128)
    optimizers = [torch.optim.AdamW(m.parameters(), **options) for m in (layer, stock)]
    stock.load_state_dict(convert(layer, weight_dtype=weight_dtype).state_dict())
    for model, optimizer in zip((layer, stock), optimizers, strict=True):
        for _ in range(2):
            optimizer.zero_grad()
            model(X).sum().backward()
            optimizer.step()
    torch.testing.assert_close(layer.weight.detach().clone(), stock.weight)


def test_a_parameter_keeps_its_gradient_hooks_and_earlier_graphs():
    layer, seen = nn.Linear(128, 128), []
    weight = layer.weight
    layer(X).sum().backward()
    earlier = layer(X).sum()
    convert(layer)
    earlier.backward()
    torch.testing.assert_close(weight.grad, 2 * X.sum(0).expand(128, 128))

    weight.grad = None
    weight.register_hook(lambda grad: -grad)
    handle = weight.register_post_accumulate_grad_hook(seen.append)
    for change in (torch_gemm.revert, convert):
        change(layer)(X).sum().backward()
    handle.remove()
    layer(X).sum().backward()
    assert layer.weight is weight and len(seen) == 2
    torch.testing.assert_close(weight.grad, -3 * X.sum(0).expand(128, 128))


@frozen_formats
def test_a_tie_outside_the_converted_module_holds(weight_dtype):
    model = TiedModel()
    convert(model.head, weight_dtype=weight_dtype)
    assert model.head.weight is model.embedding.weight and is_compressed(model.head)
    stock = TiedModel()
    stock.load_state_dict(model.state_dict())
    for each in (model, stock):
        each(torch.arange(6)).square().sum().backward()
    assert_near(model.head.weight.grad, stock.head.weight.grad, weight_dtype)
    assert model.float().double().head.weight is model.embedding.weight


# Writes


def test_a_slow_average_moves():
    ours, stock = pair()
    target = nn.Linear(128, 128)
    averages = [AveragedModel(m, multi_avg_fn=get_ema_multi_avg_fn(0.9999)) for m in (ours, stock)]
    for average, model in zip(averages, (ours, stock), strict=True):
        for source in (model, *[target] * 50):
            average.update_parameters(source)
    assert torch.equal(averages[0].module.weight, averages[1].module.weight)
    assert not torch.equal(averages[0].module.weight, stock.weight)


@frozen_formats
def test_an_old_state_dict_follows_a_load_and_writes_one_row(weight_dtype):
    layer = pair(weight_dtype)[0]
    state = layer.state_dict()
    layer.load_state_dict(nn.Linear(128, 128).state_dict())
    want = layer.weight.detach().clone()
    assert is_compressed(layer) and torch.equal(state["weight"], want)
    state["weight"][0] = want[0] = 0
    assert torch.equal(layer.weight, want)


@pytest.mark.parametrize("assign", [False, True])
def test_a_load_compresses_with_the_fallbacks_of_convert(assign):
    layer, awkward = pair()[0], nn.Linear(128, 128)
    awkward.weight.data[5] *= 1e-4
    layer.load_state_dict(awkward.state_dict(), assign=assign)
    assert torch.equal(layer.weight, awkward.weight)
    assert torch_gemm.summary(layer) == torch_gemm.summary(convert(awkward))
    layer.load_state_dict(nn.Linear(128, 128).state_dict(), assign=assign)
    assert is_compressed(layer)


@frozen_formats
def test_data_can_be_put_back_and_handed_on(weight_dtype):
    layer, other = pair(weight_dtype)[0], nn.Linear(128, 128)
    want, old = layer(X), layer.weight.data
    layer.weight.data = torch.ones(128, 128)
    layer.weight.data = old
    assert torch.equal(layer(X), want) and is_compressed(layer)

    other.bias.data = layer.weight.data[0]
    assert other.bias.tolist() == layer.weight[0].tolist()
    other.bias.data.fill_(2)
    assert layer.weight[0].eq(2).all()


@pytest.mark.parametrize("keep", [lambda view: view, lambda view: {"views": [view]}])
def test_an_alias_that_the_model_keeps_is_not_cut(keep):
    model = nn.Sequential(nn.Linear(128, 128))
    view = model[0].weight.data.t()
    model.back = keep(view)
    convert(model).load_state_dict(nn.Sequential(nn.Linear(128, 128)).state_dict())
    assert torch.equal(view.t(), model[0].weight)


def test_the_users_own_attributes_are_theirs():
    layer = nn.Linear(128, 128)
    own = {
        "transposed": True,
        "precision": 3,
        "stock_type": 1,
        "storage_notes": 2,
        "weight_names": 4,
    }
    vars(layer).update(own)
    want = layer(X)
    assert_near(pickle.loads(pickle.dumps(convert(layer)))(X), want, torch.float16)
    assert own.items() <= vars(torch_gemm.revert(layer)).items()


# Other libraries


@pytest.mark.filterwarnings("ignore:.*single process")
def test_distributed_checkpoints(tmp_path):
    import torch.distributed.checkpoint as dcp

    (ours, stock), loaded = pair(), pair()[0]
    dcp.async_save(ours.state_dict(), checkpoint_id=tmp_path).result()
    dcp.load(loaded.state_dict(), checkpoint_id=tmp_path)
    assert torch.equal(loaded.weight, stock.weight) and is_compressed(ours)


@pytest.mark.parametrize("tensors", [nn.Module.state_dict, lambda m: dict(m.named_parameters())])
def test_safetensors_after_a_parametrization(tensors):
    safetensors = pytest.importorskip("safetensors.torch")
    saved = [safetensors.save(tensors(nn.utils.parametrizations.weight_norm(m))) for m in pair()]
    assert saved[0] == saved[1]


@pytest.mark.parametrize("backend", ["aot_eager", "fastgemm"])
def test_entries_and_writes_under_the_compiler(backend):
    torch.compiler.reset()

    def edit(layer, x):
        layer.weight.data[3] = 1
        return layer(x)

    outcomes = []
    for layer in pair():
        scale = torch.compile(lambda t: 2 * t + t[1], backend=backend, fullgraph=True)
        before = scale(layer.state_dict()["weight"])
        edited = torch.compile(edit, backend=backend)(layer, X)
        torch.compile(lambda t: t.mul_(3), backend=backend)(layer.state_dict()["weight"])
        after = scale(layer.state_dict()["weight"])
        outcomes.append((before, edited, after, layer.weight.detach().clone()))
    torch.testing.assert_close(*outcomes)


def test_a_compiled_model_trains():
    torch.compiler.reset()
    weights = []
    for layer in pair():
        compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            compiled(X).square().mean().backward()
            optimizer.step()
        weights.append(layer.weight.detach().clone())
    torch.testing.assert_close(*weights)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript_and_onnx_work_or_name_revert():
    layer = pair()[0]
    exports = [torch.jit.script, lambda m: torch.jit.trace(m, X)]
    exports.append(lambda m: torch.onnx.export(m, (X,), io.BytesIO(), dynamo=False))
    for export in exports:
        with pytest.raises(RuntimeError, match=r"Call torch_gemm\.revert"):
            export(nn.Sequential(layer))
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(convert(layer, weight_dtype=None), X), file)
    torch.testing.assert_close(torch.jit.load(io.BytesIO(file.getvalue()))(X), layer(X))


def test_a_forked_worker_answers():
    python("""
        import os, signal
        layers = [torch.nn.utils.skip_init(torch.nn.Linear, 1024, 1024) for _ in range(3)]
        for layer, name in zip(layers, ("float16", "bfloat16", "int16")):
            layer.weight.detach().numpy()[:] = 0.5
            torch_gemm.convert(layer, weight_dtype=getattr(torch, name))
        if os.fork() == 0:
            signal.alarm(30)
            [layer(torch.ones(64, 1024)) for layer in layers]
            os._exit(0)
        assert os.wait()[1] == 0
    """)


def test_a_forked_worker_answers_with_a_fused_model_or_a_loaded_one(tmp_path):
    pytest.importorskip("transformers")
    script = """
        import os, signal, sys, transformers
        sizes = {"hidden_size": 96, "intermediate_size": 96, "num_hidden_layers": 1}
        config = transformers.BertConfig(**sizes, vocab_size=99, max_position_embeddings=128)
        model = torch_gemm.convert(transformers.BertModel(config).eval(), weight_dtype=torch.int8)
        torch_gemm.save(model, sys.argv[1])
        torch_gemm.load(model, sys.argv[1])
        if os.fork() == 0:
            signal.alarm(30)
            with torch.no_grad():
                model(torch.ones(8, 128, dtype=torch.long))
            os._exit(0)
        assert os.wait()[1] == 0
    """
    python(script, str(tmp_path / "model"))


# Inputs


@frozen_formats
@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("sparse", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr])
def test_sparse_input(weight_dtype, sparse):
    ours, stock = pair(weight_dtype)
    with torch.no_grad():
        torch.testing.assert_close(ours(sparse(X.relu())), stock(sparse(X.relu())))


def test_a_causal_hint_without_a_mask_in_inference():
    ours, stock = pair(
        build=lambda: nn.TransformerEncoderLayer(128, 4, 64, batch_first=True).eval()
    )
    with torch.no_grad():
        torch.testing.assert_close(ours(X[None], is_causal=True), stock(X[None], is_causal=True))


# Code that multiplies by `.weight`

PRODUCTS = {
    "chunks": lambda w, x: torch.cat([F.linear(x, part) for part in w.chunk(4)], -1),
    "odd rows": lambda w, x: F.linear(x, w[5:77], x[0, 0, :72]),
    "columns": lambda w, x: F.linear(x[..., 30:100], w[:, 30:100]),
    "a corner, backwards": lambda w, x: x[..., :60] @ w[70:130, 3:],
    "vector": lambda w, x: w @ x[0, 0],
    "vector first": lambda w, x: x[0, 0, :192] @ w,
    "transposed input": lambda w, x: F.linear(x.transpose(0, 1), w),
    "weight first": lambda w, x: w @ x.mT,
    "matrix": lambda w, x: w.T @ x[0, :, :192].T,
    "addmm": lambda w, x: torch.addmm(x[0, 0, :192], x[0], w.T, beta=2, alpha=3),
    "addmv": lambda w, x: torch.addmv(x[0, 0, :192], w, x[0, 1], alpha=2),
    "einsum": lambda w, x: torch.einsum("btk,nk->btn", x, w),
    "ours": lambda w, x: torch_gemm.linear(x, w.data[3:], activation="relu"),
}


@frozen_formats
@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("product", PRODUCTS)
def test_a_product_with_part_of_the_weight_decodes_nothing(
    weight_dtype, trains, product, monkeypatch
):
    ours, stock = pair(weight_dtype, lambda: nn.Linear(300, 192).requires_grad_(trains))
    monkeypatch.delattr(Store, "_decode")
    x, outcomes = torch.randn(2, 5, 300, requires_grad=True), []
    for layer in (ours, stock):
        with torch.inference_mode():
            inferred = PRODUCTS[product](layer.weight, x)
        result = PRODUCTS[product](layer.weight, x)
        leaves = [x, *[layer.weight] * (trains and product != "ours")]
        outcomes.append((inferred, result, *torch.autograd.grad(result.square().sum(), leaves)))
    for got, want in zip(*outcomes, strict=True):
        assert_near(got, want, weight_dtype)


# Memory and damage

PEAKS = """
    def kilobytes(field):
        return next(int(line.split()[1]) for line in open("/proc/self/status") if field in line)

    def growth(work):
        open("/proc/self/clear_refs", "w").write("5")
        before, result = kilobytes("VmRSS"), work()
        print((kilobytes("VmHWM") - before) / 1024, (kilobytes("VmRSS") - before) / 1024)
        return result

    import sys
    weight_dtype = getattr(torch, sys.argv[1])
    torch_gemm.convert(torch.nn.Linear(512, 512), weight_dtype=weight_dtype).state_dict()
    layer = torch.nn.Linear(4096, 16384)  # 256 MiB
    growth(lambda: torch_gemm.convert(layer, weight_dtype=weight_dtype))
    growth(layer.state_dict)
    growth(lambda: layer.state_dict() and None)
    keys = torch.ones(1, 1, 500_000, 8)
    growth(lambda: torch.ops.fastgemm._attention(keys[:, :, :200], keys, keys, None, False, 1.0))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("weight_dtype", ["float16", "bfloat16", "int16"])
def test_peak_memory_is_the_result_and_a_block(weight_dtype):
    lines = python(PEAKS, weight_dtype).splitlines()
    converting, saving, dropped, attending = ([*map(float, line.split())] for line in lines)
    assert converting[0] < 128 + 24
    assert saving[0] < 256 + 24
    assert dropped[1] < 24
    assert attending[0] < 24


@frozen_formats
def test_a_damaged_pickle_is_refused(weight_dtype):
    function, (stored, *rest) = pair(weight_dtype)[0].weight.__reduce_ex__(2)
    for damaged in (stored[: len(stored) // 2], stored.float(), stored[None]):
        with pytest.raises(RuntimeError, match=r"is not a weight of shape \[128, 128\]"):
            function(damaged, *rest)


def test_convert_says_when_it_serves_nothing():
    with pytest.warns(UserWarning, match="no Linear, Conv1D, MultiheadAttention or Embedding"):
        convert(nn.Conv1d(3, 3, 3))
    model = nn.Sequential(nn.Linear(3, 3).double(), nn.Linear(3, 3))
    with pytest.warns(UserWarning, match=r"float64 \(1\); refused by the filter \(1\)"):
        convert(model, filter=lambda *_: False)


def test_summary_groups_repeated_layers():
    model = convert(nn.Sequential(*(nn.Linear(64, 64) for _ in range(30))))
    model[7].weight.data[0] = 1
    summary = torch_gemm.summary(model)
    assert len(summary.rows) == 30
    names = [line.split("|")[1].strip() for line in str(summary).splitlines()[2:-1]]
    assert names == ["*.weight (x29)", "7.weight"]
    assert relative_error(model[7].weight[0], torch.ones(64)) == 0
