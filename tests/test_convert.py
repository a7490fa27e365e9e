"""convert, summary, revert and checkpoints, on models built from torch.nn."""
# ruff: noqa: E501  (the expected table)

import copy
import io
import pickle
import pickletools
import subprocess
import sys

import pytest
import torch
from expecttest import assert_expected_inline
from model_helpers import (
    TiedModel,
    all_formats,
    assert_near,
    converted_copy,
    frozen_formats,
)
from torch import nn
from torch.nn.utils import parametrizations, prune

import torch_gemm
from torch_gemm import FastLinear, FrozenWeight

TOKENS = torch.arange(6)


class Scaled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Square(nn.Linear):
    def __init__(self, width):
        super().__init__(width, width)

    def width(self):
        return self.in_features


def awkward_model():
    names = "plain filtered huge pruned parametrized patched first second custom"
    layers = {name: nn.Linear(64, 64) for name in names.split()}
    layers["huge"].weight.data[0, 0] = 1e5
    prune.l1_unstructured(layers["pruned"], "weight", 0.5)
    parametrizations.weight_norm(layers["parametrized"])
    layers["patched"].forward = torch.relu
    layers["second"].weight.data = layers["first"].weight.data
    layers["scaled"] = Scaled(64, 64)
    layers["custom"].weight = layers["scaled"].weight
    layers["square"], layers["again"] = Square(64), layers["plain"]
    others = {
        "wide": nn.Linear(8, 8, dtype=torch.float64),
        "lazy": nn.LazyLinear(8),
        "convolution": nn.Conv1d(8, 8, 3),
        "table": nn.Embedding(100, 8),
    }
    return nn.ModuleDict(layers | others), list(layers)


def test_summary_gives_every_reason():
    model, _ = awkward_model()
    torch_gemm.convert(model, filter=lambda name, layer: name != "filtered")
    assert_expected_inline(
        str(torch_gemm.summary(model)),
        """\
| weight                                         | shape | format  | precision | before  | after   | note                                           |
| ---------------------------------------------- | ----- | ------- | --------- | ------- | ------- | ---------------------------------------------- |
| plain.weight                                   | 64x64 | float16 | highest   | 16.4 kB | 8.2 kB  |                                                |
| filtered.weight                                | 64x64 | float32 | stock     | 16.4 kB | 16.4 kB | not converted                                  |
| huge.weight                                    | 64x64 | float32 | highest   | 16.4 kB | 16.4 kB | too large for float16                          |
| pruned.weight_orig                             | 64x64 | float32 | stock     | 16.4 kB | 16.4 kB | its weight is computed, as in pruning          |
| parametrized.parametrizations.weight.original0 | 64x1  | float32 | stock     | 256 B   | 256 B   | parametrized                                   |
| parametrized.parametrizations.weight.original1 | 64x64 | float32 | stock     | 16.4 kB | 16.4 kB | parametrized                                   |
| patched.weight                                 | 64x64 | float32 | stock     | 16.4 kB | 16.4 kB | has its own forward                            |
| first.weight                                   | 64x64 | float32 | highest   | 16.4 kB | 16.4 kB | shares memory with another tensor of the model |
| second.weight                                  | 64x64 | float32 | highest   | 16.4 kB | 16.4 kB | shares memory with another tensor of the model |
| custom.weight                                  | 64x64 | float32 | highest   | 16.4 kB | 16.4 kB | shared with a Scaled that is not converted     |
| square.weight                                  | 64x64 | float16 | highest   | 16.4 kB | 8.2 kB  |                                                |
| wide.weight                                    | 8x8   | float64 | stock     | 512 B   | 512 B   | its weight is float64                          |
| convolution.weight                             | 8x8x3 | float32 | stock     | 768 B   | 768 B   | not a Linear layer                             |
| table.weight                                   | 100x8 | float16 | highest   | 3.2 kB  | 1.6 kB  |                                                |
Serving 7 of 14 matrix weights, 60.3% of their elements. Model: 187.9 kB -> 169.9 kB.""",
    )


@all_formats
def test_awkward_layers_keep_their_results(weight_dtype):
    (model, names), x = awkward_model(), torch.randn(4, 64)
    before = {name: (type(model[name]), model[name](x)) for name in names}
    keys = list(model.state_dict())
    torch_gemm.convert(model, weight_dtype=weight_dtype)
    for name, (stock_type, want) in before.items():
        assert isinstance(model[name], stock_type)
        assert_near(model[name](x), want, weight_dtype)
    assert list(model.state_dict()) == keys
    assert model["again"] is model["plain"]
    assert model["square"].width() == 64
    assert model["custom"].weight is model["scaled"].weight
    assert model["first"].weight.data_ptr() == model["second"].weight.data_ptr()
    torch_gemm.revert(model)
    assert all(type(model[name]) is stock_type for name, (stock_type, _) in before.items())


@all_formats
def test_hooks_and_marks_survive(weight_dtype):
    layer, x = nn.Linear(64, 64), torch.randn(4, 64)
    handle = layer.register_forward_hook(lambda module, args, result: -result)
    layer.weight.no_decay = True
    want = layer(x)
    assert torch_gemm.convert(layer, weight_dtype=weight_dtype) is layer
    assert_near(layer(x), want, weight_dtype)
    handle.remove()
    assert_near(layer(x), -want, weight_dtype)
    assert layer.weight.no_decay


@all_formats
def test_pruning_and_parametrizing_after_converting(weight_dtype):
    x = torch.randn(4, 64)
    pruned, doubled = (converted_copy(nn.Linear(64, 64), weight_dtype) for _ in range(2))
    prune.custom_from_mask(pruned, "weight", torch.zeros(64, 64))
    assert torch.equal(pruned(x), pruned.bias.expand(4, 64))
    want = nn.functional.linear(x, doubled.weight.relu(), doubled.bias)
    nn.utils.parametrize.register_parametrization(doubled, "weight", nn.ReLU())
    assert_near(doubled(x), want, None)
    assert_near(torch_gemm.revert(doubled)(x), want, None)


@frozen_formats
def test_a_tied_head_is_stored_once(weight_dtype):
    stock = TiedModel()
    model = converted_copy(stock, weight_dtype)
    assert model.head.weight is model.embedding.weight
    assert model.head.weight.data.data_ptr() == model.embedding.weight.data_ptr()
    assert model.head.weight.data_ptr() != model.hidden.weight.data_ptr()
    assert_near(model(TOKENS), stock(TOKENS), weight_dtype)
    summary = torch_gemm.summary(model)
    assert [row.name for row in summary.rows] == ["head.weight", "hidden.weight"]
    assert summary.bytes_before == sum(p.nbytes for p in stock.parameters())
    assert summary.bytes_after < 0.56 * summary.bytes_before
    assert summary.served_share == 1
    with pytest.raises(IndexError):
        model(torch.tensor([125]))


def test_an_embedding_that_renormalizes_keeps_its_weight():
    model = TiedModel()
    model.embedding.max_norm = 1.0
    weight = model.head.weight
    assert torch_gemm.convert(model).head.weight is weight


def test_converting_again():
    stock = TiedModel()
    model = converted_copy(stock, torch.float16)
    weight = model.head.weight
    assert torch_gemm.convert(model, precision="high").head.weight is weight
    assert {row.precision for row in torch_gemm.summary(model).rows} == {"high"}
    for weight_dtype, name in [(torch.int16, "int16"), (None, "float32")]:
        torch_gemm.convert(model, weight_dtype=weight_dtype)
        assert {row.format for row in torch_gemm.summary(model).rows} == {name}
        assert model.head.weight is model.embedding.weight
        assert_near(model(TOKENS), stock(TOKENS), torch.float16)
    assert model.head.weight.requires_grad


def test_a_failing_filter_changes_nothing():
    model = TiedModel()
    with pytest.raises(KeyError):
        torch_gemm.convert(model, filter=lambda name, layer: {"hidden": True}[name])
    assert torch_gemm.summary(model).served_share == 0


@all_formats
def test_revert(weight_dtype):
    stock = TiedModel()
    stock.hidden.weight.requires_grad_(False)
    model = converted_copy(stock, weight_dtype)
    want = model(TOKENS)
    assert torch_gemm.revert(model) is model
    assert str(model) == str(stock)
    assert model.head.weight is model.embedding.weight
    for got, original in zip(model.parameters(), stock.parameters(), strict=True):
        assert (type(got), got.requires_grad) == (nn.Parameter, original.requires_grad)
    assert_near(model(TOKENS), want, weight_dtype)
    assert b"torch_gemm" not in pickle.dumps(model)


@frozen_formats
def test_revert_does_not_unfreeze_what_was_frozen_since(weight_dtype):
    model = converted_copy(TiedModel(), weight_dtype).requires_grad_(False)
    assert not any(p.requires_grad for p in torch_gemm.revert(model).parameters())


@all_formats
@pytest.mark.parametrize("assign", [False, True])
def test_checkpoints_load_into_stock_and_converted_models(weight_dtype, assign):
    model, file = converted_copy(TiedModel(), weight_dtype), io.BytesIO()
    want = model(TOKENS)
    torch.save(model.state_dict(), file)
    assert b"torch_gemm" not in file.getvalue()
    saved = torch.load(io.BytesIO(file.getvalue()))
    assert saved["head.weight"].data_ptr() == saved["embedding.weight"].data_ptr()
    for key, stock in TiedModel().state_dict().items():
        value = saved[key]
        assert (type(value), value.dtype, value.shape) == (torch.Tensor, stock.dtype, stock.shape)
    for state in (saved, model.state_dict(), copy.deepcopy(model.state_dict())):
        for target in (TiedModel(), converted_copy(TiedModel(), weight_dtype)):
            target.load_state_dict(state, assign=assign)
            assert_near(target(TOKENS), want, weight_dtype)
            assert type(target.hidden.weight) in (nn.Parameter, FrozenWeight)


@frozen_formats
def test_a_state_dict_is_never_older_than_its_call(weight_dtype):
    model = converted_copy(TiedModel(), weight_dtype)
    earlier = model.state_dict()
    model.head.weight.data.zero_()
    for state in (model.state_dict(), model.state_dict(destination=earlier)):
        assert not state["head.weight"].any()
        assert not state["embedding.weight"].any()


@all_formats
def test_safetensors(weight_dtype, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    model, stock = converted_copy(TiedModel(), weight_dtype), TiedModel()
    safetensors.save_model(model, tmp_path / "model.safetensors")
    safetensors.load_model(stock, tmp_path / "model.safetensors")
    assert torch.equal(stock.head.weight, model.head.weight)
    assert_near(stock(TOKENS), model(TOKENS), weight_dtype)


def test_a_pickle_names_only_the_top_level_package():
    layers = TiedModel(), nn.TransformerEncoderLayer(64, 4), FastLinear(3, 4)
    data = pickle.dumps(torch_gemm.convert(nn.ModuleList(layers), weight_dtype=torch.int16), 2)
    names = {name for op, name, _ in pickletools.genops(data) if op.name == "GLOBAL"}
    assert {name for name in names if "torch_gemm" in name} == {
        "torch_gemm FastLinear",
        "torch_gemm restore_layer",
        "torch_gemm restore_weight",
    }


@pytest.mark.parametrize("written", [False, True])
def test_a_mapped_checkpoint_keeps_its_values(written, tmp_path):
    layer = nn.Linear(256, 256)
    torch.save(layer.state_dict(), tmp_path / "layer.pt")
    state = torch.load(tmp_path / "layer.pt", mmap=True)
    if written:
        state["weight"][100] = 1
    want = state["weight"].clone()
    layer.load_state_dict(state, assign=True)
    torch_gemm.convert(layer)
    assert torch.equal(state["weight"], want)


MEASURE_MEMORY = """
import sys, torch, torch_gemm
from torch import nn

def kilobytes(field):
    return next(int(line.split()[1]) for line in open("/proc/self/status") if field in line)

def build():
    return nn.Sequential(*(nn.Linear(768, 768) for _ in range(48)))

weight_dtype, path = getattr(torch, sys.argv[1]), sys.argv[2]
torch_gemm.convert(nn.Linear(768, 768), weight_dtype=weight_dtype)  # loads the code
torch.empty(2**22)  # once this is freed, glibc takes smaller blocks from its heap
if path:
    with torch.device("meta"):
        model = build()
    model.load_state_dict(torch.load(path, mmap=True), assign=True)
    sum(parameter.detach().sum() for parameter in model.parameters())
else:
    model = build()
before = kilobytes("VmRSS")
summary = torch_gemm.summary(torch_gemm.convert(model, weight_dtype=weight_dtype))
reported = (summary.bytes_before - summary.bytes_after) / 1024
print((before - kilobytes("VmRSS")) / reported, (kilobytes("VmHWM") - before) / reported)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("weight_dtype", "mapped"), [("int16", False), ("float16", True)])
def test_resident_memory_falls_by_what_summary_reports(weight_dtype, mapped, tmp_path):
    path = tmp_path / "model.pt" if mapped else ""
    if mapped:
        torch.save(nn.Sequential(*(nn.Linear(768, 768) for _ in range(48))).state_dict(), path)
    command = [sys.executable, "-c", MEASURE_MEMORY, weight_dtype, path]
    fall, peak = map(float, subprocess.check_output(command).split())
    assert fall > 0.9
    assert peak < 0.25
