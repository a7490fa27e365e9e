"""FastGemmConfig: converting as a checkpoint is read, and folders that hold compressed weights."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from model_helpers import all_formats, relative_error

import torch_gemm

transformers = pytest.importorskip("transformers")

import test_experts  # noqa: E402
from test_fusion import FAMILIES, TOKENS, build, run  # noqa: E402

from torch_gemm.hf import FastGemmConfig  # noqa: E402
from torch_gemm.weight.parameter import format_of  # noqa: E402

LanguageModel = transformers.AutoModelForCausalLM


def checkpoint(family, folder, **options):
    """Writes a stock model, and returns the class that reads it."""
    model = build(family) if family in FAMILIES else test_experts.build(family)
    model.save_pretrained(folder, max_shard_size="100KB", **options)
    return type(model)


def quantized(family, folder, weight_dtype=torch.int8, **options):
    config = FastGemmConfig(weight_dtype=weight_dtype, **options)
    return checkpoint(family, folder).from_pretrained(folder, quantization_config=config)


def assert_same_model(got, want):
    assert torch.equal(run(got), run(want))
    summaries = [torch_gemm.summary(model) for model in (got, want)]
    assert summaries[0] == summaries[1] and summaries[0].fused == summaries[1].fused
    assert all(parameter.requires_grad for parameter in got.parameters())


@all_formats
@pytest.mark.parametrize("family", ["bert", "gpt2", "llama", "t5", "mixtral", "gpt_oss"])
def test_it_gives_what_convert_gives_and_comes_back_from_its_folder(family, weight_dtype, tmp_path):
    ours = quantized(family, tmp_path / "stock", weight_dtype)
    want = type(ours).from_pretrained(tmp_path / "stock")
    assert_same_model(ours, torch_gemm.convert(want, weight_dtype=weight_dtype))
    ours.save_pretrained(tmp_path / "small", max_shard_size="60KB")
    back, report = type(ours).from_pretrained(tmp_path / "small", output_loading_info=True)
    assert not any(report.values())
    assert_same_model(back, want)
    back.save_pretrained(tmp_path / "small", max_shard_size="60KB")  # over what it has mapped
    assert_same_model(back, type(ours).from_pretrained(tmp_path / "small"))


def test_weights_are_compressed_while_others_are_still_to_be_read(tmp_path, monkeypatch):
    from torch_gemm.hf.arrivals import Arrivals

    models, most = [], [0]
    stock = Arrivals.convert

    def watched(self, tensors, model, **options):
        models.append(model)
        wide = [p for p in model.parameters() if p.dim() == 2 and not p.is_meta]
        most[0] = max(most[0], sum(format_of(p).name == "original" for p in wide))
        return stock(self, tensors, **options)

    monkeypatch.setattr(Arrivals, "convert", watched)
    quantized("llama", tmp_path)
    assert len(models) == 16 and most[0] == 4  # one attention module's


def test_a_filter_and_a_tolerance_are_obeyed_and_outlive_saving(tmp_path):
    options = {"calibrate": lambda model: model(TOKENS).logits, "tolerance": 4e-3}
    ours = quantized("llama", tmp_path, filter=lambda name, _: "mlp" not in name, **options)
    report = torch_gemm.summary(ours)
    assert report.error <= 4e-3 and {"int8", "int16"} <= {row.format for row in report.rows}
    assert all(row.served != ("mlp" in row.name) for row in report.rows)
    ours.save_pretrained(tmp_path / "small")
    assert_same_model(LanguageModel.from_pretrained(tmp_path / "small"), ours)
    assert_same_model(pickle.loads(pickle.dumps(ours)), copy.deepcopy(ours))


def test_another_head_or_dtype(tmp_path):
    ours = quantized("gpt2", tmp_path / "stock")
    ours.save_pretrained(tmp_path / "small")
    base = transformers.AutoModel.from_pretrained(tmp_path / "small")
    assert torch.equal(run(base), run(ours.transformer))
    base.save_pretrained(tmp_path / "base")
    assert torch.equal(run(LanguageModel.from_pretrained(tmp_path / "base")), run(ours))
    narrow = LanguageModel.from_pretrained(tmp_path / "small", dtype=torch.bfloat16)
    assert {parameter.dtype for parameter in narrow.parameters()} == {torch.bfloat16}
    assert relative_error(narrow(TOKENS).logits, ours(TOKENS).logits) < 5e-2


def test_a_head_of_another_size_is_still_noticed(tmp_path):
    kind, config = transformers.BertForSequenceClassification, build("bert").config
    kind(config).save_pretrained(tmp_path)
    options = {"quantization_config": FastGemmConfig(), "num_labels": 5}
    with pytest.raises(RuntimeError, match="mismatch"):
        kind.from_pretrained(tmp_path, **options)
    model = kind.from_pretrained(tmp_path, ignore_mismatched_sizes=True, **options)
    assert model(TOKENS).logits.shape == (2, 5)


def test_the_folder_is_small_checked_and_refused_without_torch_gemm(tmp_path):
    ours = quantized("llama", tmp_path / "stock")
    ours.save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    assert file.stat().st_size < torch_gemm.summary(ours).bytes_after + 20_000
    script = "import sys, transformers; transformers.AutoModel.from_pretrained(sys.argv[1])"
    alone = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert alone.returncode and "fastgemm" in alone.stderr and "mismatch" in alone.stderr

    data = bytearray(file.read_bytes())
    data[-5000] ^= 1
    file.write_bytes(data)
    with pytest.raises(ValueError, match="fails its checksum"):
        LanguageModel.from_pretrained(tmp_path)


def test_dequantize_gives_a_stock_model_that_saves_plainly(tmp_path):
    ours = quantized("llama", tmp_path / "stock")
    ours.dequantize().save_pretrained(tmp_path / "plain")
    plain = LanguageModel.from_pretrained(tmp_path / "plain")
    assert not hasattr(plain.config, "quantization_config")
    assert torch.equal(run(plain), run(ours))


def test_adapters_train_and_are_saved_on_top(tmp_path):
    peft = pytest.importorskip("peft")
    quantized("llama", tmp_path / "stock").save_pretrained(tmp_path / "small")
    base = LanguageModel.from_pretrained(tmp_path / "small")
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj", "embed_tokens"]))
    before, optimizer = model(TOKENS, labels=TOKENS).loss, torch.optim.SGD(model.parameters(), 0.5)
    before.backward()
    optimizer.step()
    assert model(TOKENS, labels=TOKENS).loss < before
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    back = LanguageModel.from_pretrained(tmp_path / "adapter")
    assert torch.equal(run(back), run(base))


def test_bad_options_are_refused_at_once():
    with pytest.raises(ValueError, match="weight_dtype must be"):
        FastGemmConfig(weight_dtype="int3")
    with pytest.raises(ValueError, match="tolerance needs calibrate"):
        FastGemmConfig(tolerance=0.1)
