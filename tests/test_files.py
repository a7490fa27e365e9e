"""torch_gemm.save and torch_gemm.load."""

import copy
import random
import sys
from pathlib import Path

import pytest
import torch
from model_helpers import TiedModel, all_formats, converted_copy, is_compressed
from torch import nn

import torch_gemm
from torch_gemm.files import container

safetensors = pytest.importorskip("safetensors.torch")
TOKENS = torch.arange(6)


class Model(TiedModel):
    def __init__(self):
        super().__init__()
        self.odd = nn.Linear(65, 48)
        self.register_buffer("steps", torch.tensor(3))
        self.register_buffer("nothing", torch.zeros(0, 2))
        self.register_buffer("unlisted", torch.randn(125), persistent=False)

    def forward(self, tokens):
        y = super().forward(tokens) + self.unlisted
        return self.odd(y[:, :65]) * self.steps


@pytest.fixture
def file(tmp_path):
    torch_gemm.save(converted_copy(Model(), torch.int8), tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def assert_refused(model, file, message):
    before, kinds = copy.deepcopy(model.state_dict()), list(map(type, model.modules()))
    with pytest.raises(ValueError, match=message):
        torch_gemm.load(model, file)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert list(map(type, model.modules())) == kinds


@all_formats
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("start", ["meta", "cpu", "untied", "converted"])
def test_the_same_model_comes_back(weight_dtype, dtype, start, tmp_path):
    saved = torch_gemm.convert(Model().to(dtype), weight_dtype=weight_dtype, precision="high")
    torch_gemm.save(saved, str(tmp_path / "m"))
    with torch.device("meta" if start == "meta" else "cpu"):
        model = torch_gemm.convert(Model()) if start == "converted" else Model()
    if start == "untied":
        model.head.weight = nn.Parameter(torch.zeros(125, 64))
    weight = model.hidden.weight.requires_grad_(False)
    assert torch_gemm.load(model, tmp_path / "m") is model
    assert model.hidden.weight is weight and not weight.requires_grad
    assert model.head.weight is model.embedding.weight and model.head.weight.requires_grad
    assert torch_gemm.summary(model) == torch_gemm.summary(saved)
    assert torch.equal(model(TOKENS), saved(TOKENS))
    assert model.state_dict().keys() == saved.state_dict().keys()
    assert (tmp_path / "m").stat().st_size < torch_gemm.summary(saved).bytes_after + 4096


def test_a_language_model_generates_after_loading_on_meta(tmp_path):
    pytest.importorskip("transformers")
    from test_fusion import build, run

    saved = build("llama")
    torch_gemm.convert(saved, weight_dtype=torch.int8, calibrate=lambda m: m(TOKENS[None]))
    torch_gemm.save(saved, tmp_path / "m")
    with torch.device("meta"):
        model = type(saved)(saved.config).eval()
    assert torch.equal(run(torch_gemm.load(model, tmp_path / "m")), run(saved))
    assert torch_gemm.summary(model).fused


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_weights_are_the_files_pages(file):
    model = torch_gemm.load(Model(), file)
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if str(file) in line]
    ranges = [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines]
    for tensor in (model.head.weight.stored, model.odd.weight.stored, model.hidden.bias):
        assert any(tensor.data_ptr() in addresses for addresses in ranges)


def test_the_file_and_a_model_mapped_from_it_leave_each_other_alone(file):
    model, contents = torch_gemm.load(Model(), file), file.read_bytes()
    want = model(TOKENS)
    other = torch_gemm.load(Model(), file)
    for parameter in other.parameters():
        parameter.data.mul_(2)
    assert file.read_bytes() == contents
    torch_gemm.save(other, file)
    assert torch.equal(model(TOKENS), want)
    assert torch.equal(torch_gemm.load(model, file)(TOKENS), other(TOKENS))
    model.load_state_dict(Model().state_dict())
    assert is_compressed(model)


def test_a_failed_save_leaves_the_old_file(file, monkeypatch):
    def fill_the_disk(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError("no space")

    contents = file.read_bytes()
    monkeypatch.setattr(safetensors, "save_file", fill_the_disk)
    with pytest.raises(OSError, match="no space"):
        torch_gemm.save(Model(), file)
    assert file.read_bytes() == contents and list(file.parent.iterdir()) == [file]


def test_a_new_file_has_the_usual_permissions_and_an_old_one_keeps_its_own(file):
    (usual := file.with_name("usual")).touch()
    assert file.stat().st_mode == usual.stat().st_mode
    file.chmod(0o640)
    torch_gemm.save(Model(), file)
    assert file.stat().st_mode & 0o777 == 0o640


def test_any_changed_bit_or_lost_end_is_found(file):
    contents, draw, model = file.read_bytes(), random.Random(0), Model()
    header = 8 + int.from_bytes(contents[:8], "little")
    for turn in range(150):
        damaged, at = bytearray(contents), draw.randrange(header if turn % 2 else len(contents))
        damaged[at] ^= 1 << draw.randrange(8)
        (other := file.with_name(str(turn))).write_bytes(damaged if turn % 10 else contents[:at])
        assert_refused(model, other, "altered|truncated|newer|not written by")


def test_files_of_another_kind_or_version(file, monkeypatch):
    safetensors.save_file({"a": torch.ones(1)}, file)
    assert_refused(Model(), file, r"not written by torch_gemm\.save")
    with monkeypatch.context() as patch:
        patch.setattr(container, "VERSION", 2)
        torch_gemm.save(Model(), file)
    assert_refused(Model(), file, "version 2, which needs a newer")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.add_module("more", nn.Linear(2, 2)), "only the model has 'more.bias'"),
        (lambda m: delattr(m, "steps"), "only the file has 'steps'"),
        (lambda m: m.add_module("odd", nn.Linear(64, 48)), r"\[48, 64\] in the model and \[48, 65"),
        (lambda m: setattr(m, "steps", torch.tensor(1.0)), "float32 in the model"),
        (lambda m: setattr(m, "nothing", m.steps), "tied only in the model"),
        (lambda m: setattr(m.odd, "forward", abs), "'odd' cannot be converted: has its own"),
    ],
)
def test_another_model_is_refused(file, change, message):
    model = Model()
    change(model)
    assert_refused(model, file, message)


def test_what_a_file_cannot_hold_is_refused(tmp_path):
    overlapping = Model()
    overlapping.unlisted = overlapping.hidden.bias.data[:9]
    cases = [(overlapping, "overlaps"), (Model().to("meta"), "no values")]
    for model, message in [*cases, (nn.LazyLinear(3), "UninitializedParameter")]:
        with pytest.raises(ValueError, match=message):
            torch_gemm.save(model, tmp_path / "m")
    assert not any(tmp_path.iterdir())
