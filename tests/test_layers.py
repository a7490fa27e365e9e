"""FastLinear as a layer: results, gradients, modes, devices and copies."""

import copy
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from model_helpers import (
    ERROR,
    FROZEN,
    Products,
    TiedModel,
    all_formats,
    assert_near,
    converted_copy,
    fast_layer,
    frozen_formats,
    is_compressed,
    rounding_inputs,
)
from reference import Stored, assert_product
from rotated_model import assert_contract
from torch import nn

import torch_gemm
from torch_gemm import FastLinear
from torch_gemm.weight.store import Store


def assert_computes(layer, x):
    """The layer's output is within its contract, for the weight that it reports."""
    got = layer(x)
    assert got.shape == (*x.shape[:-1], layer.out_features)
    assert got.dtype == x.dtype
    row = torch_gemm.summary(layer).rows[0]
    if row.precision == "int8":
        stored = Stored(layer.weight.stored, row.format, *row.shape)
        rows = (t.detach().resolve_neg().reshape(-1, t.shape[-1]) for t in (got, x))
        assert_contract(*rows, stored, 0 if layer.bias is None else layer.bias.detach())
    else:
        assert_product(got, x, layer.weight.clone().t(), c=layer.bias, precision=row.precision)


@all_formats
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("features", [77, 125])  # row-major, and in panels
def test_results_meet_the_contract(isa, weight_dtype, bias, features):
    layer = fast_layer(weight_dtype, 300, features, bias=bias)
    for grad in (True, False):
        with torch.set_grad_enabled(grad):
            assert_computes(layer, torch.randn(19, 300))


@all_formats
def test_odd_inputs(weight_dtype):
    layer = fast_layer(weight_dtype)
    inputs = [
        torch.randn(0, 96),
        torch.randn(96),
        torch.randn(2, 3, 4, 96),
        torch.randn(1, 96).expand(5, 96),
        torch.randn(6, 5, 192)[::2, 1:, ::2],
        torch.randn(4 * 96 + 1)[1:].view(4, 96),
        torch.randn(4, 96, dtype=torch.complex64).conj().imag,
    ]
    for x in inputs:
        assert_computes(layer, x)
        with torch.no_grad():
            assert_computes(layer, x)


@all_formats
@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize("features", [(0, 5), (5, 0), (1, 1), (1, 40), (40, 1)])
def test_degenerate_layers(weight_dtype, features):
    layer = torch_gemm.convert(nn.Linear(*features), weight_dtype=weight_dtype)
    assert_computes(layer, torch.randn(3, features[0]))


@all_formats
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=str)
def test_nested_input(weight_dtype, layout):
    layer, parts = fast_layer(weight_dtype), [torch.randn(3, 96), torch.randn(7, 96)]
    x = torch.nested.nested_tensor(parts, layout=layout)
    for got, part in zip(layer(x).unbind(), parts, strict=True):
        assert_near(got, layer(part), weight_dtype)
    if layout == torch.jagged:
        assert layer(x).shape[1] == x.shape[1]  # so that a residual can be added


def test_a_new_layer_trains_like_linear():
    fast, stock = FastLinear(40, 24), nn.Linear(40, 24)
    stock.load_state_dict(fast.state_dict())
    x = torch.randn(16, 40)
    for layer in (fast, stock):
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.1, fused=True)
        for _ in range(3):
            optimizer.zero_grad()
            layer(x).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(fast(x), stock(x))


@all_formats
def test_from_linear_leaves_the_original(weight_dtype):
    stock = nn.Linear(96, 61).eval()
    stock.register_forward_hook(lambda module, args, result: -result)
    layer = FastLinear.from_linear(stock, weight_dtype=weight_dtype)
    assert type(stock) is nn.Linear
    assert type(stock.weight) is nn.Parameter
    assert (layer.weight is stock.weight) == (weight_dtype is None)
    assert not layer.training
    assert (layer.weight.shape, layer.weight.dtype) == ((61, 96), torch.float32)
    x = torch.randn(5, 96)
    assert_near(layer(x), stock(x), weight_dtype)


@frozen_formats
def test_a_compressed_layer_gives_every_gradient(weight_dtype):
    layer, x, grad = fast_layer(weight_dtype), torch.randn(9, 96), torch.randn(9, 61)
    layer(x.requires_grad_()).backward(grad)
    assert_product(x.grad, grad, layer.weight.clone(), precision="high")
    torch.testing.assert_close(layer.bias.grad, grad.sum(0))
    assert_product(layer.weight.grad, grad.T, x, precision="high")
    assert is_compressed(layer)


@frozen_formats
def test_an_alias_or_a_new_parameter_gets_a_gradient(weight_dtype):
    layer, x = fast_layer(weight_dtype), torch.randn(9, 96)
    trainable = nn.Parameter(layer.weight)
    assert trainable.requires_grad
    for weight in (trainable, layer.weight.detach().requires_grad_()):
        torch.func.functional_call(layer, {"weight": weight}, x).sum().backward()
        torch.testing.assert_close(weight.grad, x.sum(0).expand(61, 96))


@all_formats
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_gives_the_dtypes_of_linear(weight_dtype, dtype):
    stock = nn.Linear(96, 61)
    results = []
    for layer in (converted_copy(stock, weight_dtype), stock):
        x = torch.linspace(-1, 1, 192).view(2, 96).requires_grad_()
        with torch.autocast("cpu", dtype):
            y = layer(x)
        y.sum().backward()
        results.append((y, x.grad, layer.bias.grad))
    for got, want in zip(*results, strict=True):
        assert_near(got, want, max(weight_dtype, torch.bfloat16, key=ERROR.get))


@all_formats
@pytest.mark.parametrize("made_inside", [True, False])
@pytest.mark.parametrize("converted_inside", [True, False])
def test_inference_mode(weight_dtype, made_inside, converted_inside):
    with torch.inference_mode(made_inside):
        model = TiedModel()
    tokens = torch.arange(6)
    with torch.no_grad():
        want = model(tokens)
    with torch.inference_mode(converted_inside):
        torch_gemm.convert(model, weight_dtype=weight_dtype)
    for mode in (torch.inference_mode, torch.no_grad):
        with mode():
            assert_near(model(tokens), want, weight_dtype)
            weight = model.head.weight
            assert torch.equal(
                weight.t().reshape(-1)[:125], model.state_dict()["head.weight"][:, 0]
            )
    if not made_inside:
        model(tokens).sum().backward()
        assert model.hidden.bias.grad is not None


@all_formats
@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16], ids=str)
def test_a_cast_gives_ordinary_tied_weights(weight_dtype, dtype):
    model = converted_copy(TiedModel(), weight_dtype)
    values = model.head.weight.clone()
    model.to(dtype)
    assert model.head.weight is model.embedding.weight
    assert type(model.head.weight) is nn.Parameter
    assert torch.equal(model.head.weight, values.to(dtype))
    assert_computes(model.hidden, torch.randn(3, 64, dtype=dtype))
    assert torch_gemm.revert(model).head.weight.requires_grad


@frozen_formats
def test_moves_and_casts_after_compiling(weight_dtype):
    layer, x = fast_layer(weight_dtype), torch.randn(3, 96)
    compiled = torch.compile(layer, backend="eager", fullgraph=True)
    want, stored = compiled(x), layer.weight.stored
    assert layer.to("cpu").float().weight.stored is stored
    layer.double()
    assert_near(compiled(x.double()), want.double(), weight_dtype)


@all_formats
def test_the_meta_device(weight_dtype):
    stock, x = nn.Linear(96, 61), torch.randn(3, 96)
    moved = fast_layer(weight_dtype).to("meta")
    built = torch_gemm.convert(nn.Linear(96, 61, device="meta"), weight_dtype=weight_dtype)
    for layer in (moved, built):
        assert layer(x.to("meta")).shape == (3, 61)
    moved.to_empty(device="cpu").load_state_dict(stock.state_dict())
    built.load_state_dict(stock.state_dict(), assign=True)
    for layer in (moved, built):
        assert_near(layer(x), stock(x), weight_dtype)
        assert is_compressed(layer) == (weight_dtype is not None)


@all_formats
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_are_independent_and_keep_format_and_ties(weight_dtype, clone):
    model, tokens = converted_copy(TiedModel(), weight_dtype), torch.arange(6)
    want, twin = model(tokens), clone(model)
    assert torch_gemm.summary(twin) == torch_gemm.summary(model)
    assert twin.head.weight is twin.embedding.weight
    model.head.weight.data.zero_()
    assert torch.equal(twin(tokens), want)
    assert type(torch_gemm.revert(twin).embedding) is nn.Embedding


def double_the_weights(layers):
    torch.set_num_threads(1)
    for layer in layers:
        layer.weight.data.mul_(2)
        assert_computes(layer, torch.randn(3, 256))


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_share_memory(method):
    dtypes = (*FROZEN, None)
    layers = [fast_layer(dtype, 256, 64, bias=False).share_memory() for dtype in dtypes]
    assert all(layer.weight.is_shared() for layer in layers)
    x = torch.randn(3, 256)
    before = [layer(x) for layer in layers]
    context = torch.multiprocessing.get_context(method)
    worker = context.Process(target=double_the_weights, args=(layers,))
    worker.start()
    worker.join()
    assert worker.exitcode == 0
    for layer, result, dtype in zip(layers, before, dtypes, strict=True):
        assert_near(layer(x), 2 * result, rounding_inputs(dtype) or torch.int16)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_importing_starts_no_thread_and_needs_no_extra_package():
    script = """if True:
        import os, sys, torch
        before = os.listdir("/proc/self/task")
        import torch_gemm
        assert os.listdir("/proc/self/task") == before
        torch_gemm.convert(torch.nn.Linear(4, 4))
        assert "transformers" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", script], check=True)


@all_formats
def test_calls_from_several_threads(weight_dtype):
    layer, inputs = fast_layer(weight_dtype), torch.randn(32, 20, 96)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(layer, inputs))
    assert all(torch.equal(got, layer(x)) for got, x in zip(results, inputs, strict=True))


@frozen_formats
def test_a_product_with_the_weight_needs_no_decoded_copy(weight_dtype, monkeypatch):
    layer, x = fast_layer(weight_dtype), torch.randn(2, 5, 96)
    monkeypatch.delattr(Store, "_decode")
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert torch.equal(F.linear(x, layer.weight, layer.bias), layer(x))
            assert_near(x @ layer.weight.T + layer.bias, layer(x), None)


@frozen_formats
def test_a_view_can_be_a_layers_weight(weight_dtype):
    for view in (lambda w: w[:10], lambda w: w.t()):
        layer = fast_layer(weight_dtype, 64, 64, bias=False)
        layer.weight = nn.Parameter(view(layer.weight), requires_grad=False)
        x = torch.randn(3, 64)
        for each in (layer, copy.deepcopy(layer)):
            assert_near(each(x), x @ layer.weight.clone().t(), rounding_inputs(weight_dtype))


@all_formats
def test_symbolic_trace(weight_dtype):
    model, x = nn.Sequential(fast_layer(weight_dtype), nn.ReLU()), torch.randn(3, 96)
    traced = torch.fx.symbolic_trace(model)
    with Products() as products:
        assert torch.equal(traced(x), model(x))
    assert not products.aten


def test_repr():
    assert_expected_inline(
        f"{fast_layer(torch.int16)}\n{FastLinear(3, 4, False, precision='high')}",
        """\
FastLinear(in_features=96, out_features=61, bias=True, format=int16, precision=high)
FastLinear(in_features=3, out_features=4, bias=False, format=float32, precision=high)""",
    )


def test_bad_arguments():
    class Scaled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    calls = [
        lambda: FastLinear(3, 4, precision="medium"),
        lambda: FastLinear.from_linear(nn.Conv1d(3, 4, 1)),
        lambda: FastLinear.from_linear(Scaled(3, 4)),
        lambda: torch_gemm.convert(nn.Linear(3, 4), weight_dtype=torch.int32),
        lambda: torch_gemm.convert({}),
        lambda: fast_layer(torch.float16)(torch.randn(2, 5)),
    ]
    messages = []
    for call in calls:
        with pytest.raises((TypeError, ValueError, RuntimeError)) as error:
            call()
        messages.append(str(error.value))
    assert_expected_inline(
        "\n".join(messages),
        """\
precision must be 'highest' or 'high', not 'medium'
from_linear needs an nn.Linear, not Conv1d
This layer cannot become a FastLinear: has its own forward.
weight_dtype must be torch.float16, torch.bfloat16, torch.int16, torch.int8, torch.int4 or None, not torch.int32
convert needs a torch.nn.Module, not dict
fastgemm.linear: x of shape [2, 5] does not fit a weight of shape [61, 96]""",  # noqa: E501
    )


@frozen_formats
@pytest.mark.parametrize("converted_inside", [False, True])
def test_from_linear_takes_a_layer_made_in_inference_mode(weight_dtype, converted_inside):
    with torch.inference_mode():
        stock = nn.Linear(96, 61)
    with torch.inference_mode(converted_inside):
        layer = FastLinear.from_linear(stock, weight_dtype=weight_dtype)
    assert is_compressed(layer) and not is_compressed(stock)
    with torch.no_grad():
        assert_computes(layer, torch.randn(3, 96))
