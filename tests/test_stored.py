"""What earlier releases stored still opens. tests/stored/write.py tells what the files hold."""

import io
from pathlib import Path

import pytest
import torch
from model_helpers import assert_near, is_compressed
from torch import nn

import torch_gemm
from torch_gemm.formats import FORMATS
from torch_gemm.weight.parameter import format_of

FOLDER = Path(__file__).with_name("stored")
FILES = sorted(set(FOLDER.glob("*.pt")) - {FOLDER / "0.1.0-mixed.pt"})


def assert_same_output(got, saved):
    """The last bits depend on the processor, and under int8 they decide how inputs round."""
    allowed = 2e-2 if {"int8", "int4"} & {*saved["formats"]} else 1e-3
    assert (got - saved["output"]).norm() <= allowed * saved["output"].norm()


def test_every_format_has_a_file():
    pytest.importorskip("transformers")
    models = [torch.load(file, weights_only=False)["model"] for file in FILES]
    weights = [p for model in models for p in model.parameters() if p.dim() == 2]
    found = {format_of(weight).name for weight in weights}
    assert found | {"original"} == set(FORMATS)


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_a_pickle_opens(file):
    pytest.importorskip("transformers")
    from stored.write import run

    saved = torch.load(file, weights_only=False)
    model = saved["model"]
    assert [row.format for row in torch_gemm.summary(model).rows] == saved["formats"]
    assert model["head"].weight is model["embedding"].weight
    assert model["up"].weight.requires_grad and not model["down"].weight.requires_grad
    sums = {key: value.double().sum(-1) for key, value in model.state_dict().items()}
    torch.testing.assert_close(sums, saved["weights"], rtol=1e-13, atol=1e-13)
    assert_same_output(run(model, saved["tokens"]), saved)

    model.load_state_dict({key: -value for key, value in model.state_dict().items()})
    assert is_compressed(model)
    assert set(vars(torch_gemm.revert(model)["up"])) == set(vars(nn.Linear(1, 1)))


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_an_exported_program_runs(file):
    pytest.importorskip("transformers")
    saved = torch.load(file, weights_only=False)
    for archive in saved["programs"]:
        program = torch.export.load(io.BytesIO(archive.numpy().tobytes()))
        for form in (program, program.run_decompositions()):
            assert_same_output(form.module()(saved["tokens"]), saved)


@pytest.mark.parametrize("file", sorted(FOLDER.glob("*.safetensors")), ids=lambda file: file.stem)
def test_a_saved_model_loads(file):
    pytest.importorskip("transformers")
    from stored.write import layers, run

    saved = torch.load(file.with_suffix(".pt"), weights_only=False)
    model = nn.ModuleDict(layers(saved["model"]["embedding"].embedding_dim)).eval()
    assert torch_gemm.summary(torch_gemm.load(model, file)) == torch_gemm.summary(saved["model"])
    assert torch.equal(run(model, saved["tokens"]), run(saved["model"], saved["tokens"]))


@pytest.mark.parametrize("folder", sorted(FOLDER.glob("*-mixture")), ids=lambda folder: folder.name)
def test_experts_and_embeddings_open_in_every_form(folder):
    transformers = pytest.importorskip("transformers")
    from torch_gemm.hf import FastGemmConfig

    saved = torch.load(folder / "pickled.pt", weights_only=False)
    pretrained = transformers.AutoModelForCausalLM.from_pretrained(folder / "pretrained")
    assert pretrained.config.quantization_config == FastGemmConfig(torch.int8)
    loaded = torch_gemm.load(type(pretrained)(pretrained.config), folder / "saved.safetensors")
    for model in (pretrained, loaded.eval()):
        assert [row.format for row in torch_gemm.summary(model).rows] == saved["formats"]
        sums = {key: value.double().sum(-1) for key, value in model.state_dict().items()}
        torch.testing.assert_close(sums, saved["weights"], rtol=1e-13, atol=1e-13)
        assert_same_output(model(saved["tokens"]).logits, saved)

    assert {format_of(w).name for w in (saved["stack"], saved["embedding"].weight)} == {"int8"}
    assert torch.equal(saved["stack"], loaded.model.layers[0].mlp.experts.down_proj)
    tokens = saved["tokens"]
    assert torch.equal(saved["embedding"](tokens), loaded.model.embed_tokens(tokens))


def test_a_pickle_of_the_first_release_opens():
    """The file holds {"model": a converted model, "x": an input, "y": the stock model's output}."""
    saved = torch.load(FOLDER / "0.1.0-mixed.pt", weights_only=False)
    assert {row.format for row in torch_gemm.summary(saved["model"]).rows} == {"int16", "float16"}
    assert_near(saved["model"](saved["x"]), saved["y"], torch.int16)
