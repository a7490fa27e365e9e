"""Runs the examples. MiniLM is the one pretrained model that the tests download."""

import copy
import runpy
import sys
from pathlib import Path

import pytest
import torch

import torch_gemm

transformers = pytest.importorskip("transformers")

from torch_gemm.hf import FastGemmConfig  # noqa: E402

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def run(example, monkeypatch, *arguments):
    path = Path(__file__).parents[1] / "examples" / example
    monkeypatch.setattr(sys, "argv", [str(path), *arguments])
    return runpy.run_path(str(path))


def compile_in_place(model):
    """The manual's recipe, with a backend that only notes the graphs that it is given."""
    torch.compiler.reset()
    graphs = []
    model.compile(backend=lambda graph, _: graphs.append(graph) or graph, dynamic=True)
    return graphs


@pytest.fixture(scope="module")
def tokenizer():
    try:
        return transformers.AutoTokenizer.from_pretrained(MINILM)
    except OSError:
        pytest.skip(f"{MINILM} cannot be downloaded")


@pytest.fixture
def language_model(tokenizer, tmp_path):
    """The folder of a small GPT-2 with random weights."""
    config = transformers.GPT2Config(
        vocab_size=len(tokenizer), n_embd=64, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    return str(tmp_path)


def test_embeddings(tokenizer, monkeypatch):
    pytest.importorskip("sentence_transformers")
    result = run("embeddings.py", monkeypatch)
    rows = [r for r in torch_gemm.summary(result["model"]).rows if r.reason != "a small table"]
    assert {(row.served, row.format) for row in rows} == {(True, "int16")}
    change = torch.from_numpy(result["after"] - result["before"])
    assert 0 < change.norm(dim=1).max() < 1e-3  # the embeddings have norm 1


def test_generate(language_model, monkeypatch):
    result = run("generate.py", monkeypatch, language_model)
    generator = copy.deepcopy(result["generator"])
    assert torch_gemm.summary(generator.model).served_share == 1
    torch_gemm.revert(generator.model)
    want = generator("The capital of France is", max_new_tokens=12, do_sample=False)
    assert result["text"] == want


def test_a_pipeline_over_a_compressed_folder_and_compiled(language_model, tokenizer, tmp_path):
    options = {"quantization_config": FastGemmConfig(torch.int8)}
    first = transformers.pipeline("text-generation", language_model, model_kwargs=options)
    first.model.save_pretrained(tmp_path / "small")
    second = transformers.pipeline("text-generation", str(tmp_path / "small"), tokenizer=tokenizer)
    graphs = compile_in_place(second.model)
    assert {row.format for row in torch_gemm.summary(second.model).rows} == {"int8"}
    assert len({str(p("Hello", max_new_tokens=5, do_sample=False)) for p in (first, second)}) == 1
    assert graphs


def test_sentence_transformers_over_a_compressed_folder_and_compiled(tokenizer, tmp_path):
    load = pytest.importorskip("sentence_transformers").SentenceTransformer
    sentences = ["The cat sleeps on the sofa.", "Rates rose."]
    first = load(MINILM, model_kwargs={"quantization_config": FastGemmConfig(torch.int8)})
    want = first.encode(sentences, convert_to_tensor=True)
    assert 0 < torch.dist(want, load(MINILM).encode(sentences, convert_to_tensor=True)) < 0.05
    first.save_pretrained(str(tmp_path))
    assert (tmp_path / "model.safetensors").stat().st_size < 25e6
    second = load(str(tmp_path))
    assert torch.equal(second.encode(sentences, convert_to_tensor=True), want)

    graphs = compile_in_place(second)
    assert torch.dist(second.encode(sentences, convert_to_tensor=True), want) < 0.05
    assert graphs


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_lora(language_model, monkeypatch):
    pytest.importorskip("peft")
    result = run("lora.py", monkeypatch, language_model)
    assert result["merged_loss"] < result["losses"][0] - 0.1
    assert {row.format for row in torch_gemm.summary(result["merged"]).rows} == {"float16"}
