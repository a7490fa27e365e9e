"""python -m torch_gemm, on small models."""

import re

import pytest
import torch
from reference import ops

from torch_gemm.__main__ import main
from torch_gemm.cli import timing, workloads

MOST_ERRORS = 1e-3, 1e-3, 2e-2, 0.1  # of float16, int16, int8 and int4


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(timing, "TURN_SECONDS", 0)
    monkeypatch.setattr(workloads, "NEW_TOKENS", 2)


def rows_of(capsys):
    cells = (line.split("|")[1:-1] for line in capsys.readouterr().out.splitlines())
    return {row[0].strip(): [cell.strip() for cell in row[1:]] for row in cells if row}


def test_info_names_the_kernels(capsys):
    main(["info"])
    assert re.search(f"CPU kernels +{ops._current_isa()}\n", capsys.readouterr().out)


def test_bench_reports_speed_memory_and_error(capsys, monkeypatch):
    encoder = torch.nn.TransformerEncoder
    monkeypatch.setattr(torch.nn, "TransformerEncoder", lambda layer, _: encoder(layer, 1))
    main(["bench"])
    rows = rows_of(capsys)
    assert rows["weights"] == ["28 MB", "14 MB", "14 MB", "7 MB", "4 MB"]
    errors = map(float, rows["error against stock"][1:])
    assert all(most / 1000 < e < most for e, most in zip(errors, MOST_ERRORS, strict=True))
    assert re.fullmatch(r"[\d.]+ ms, [\d.]+x", rows["1x128 tokens"][2])


SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
SPEECH = {"d_model": 36, "encoder_layers": 1, "decoder_layers": 1, "max_source_positions": 20}
MODELS = {
    "BertModel": (SMALL, "8x128 tokens"),
    "GPT2LMHeadModel": (SMALL | {"vocab_size": 100}, "decoding, batch 8"),
    "T5ForConditionalGeneration": (
        {
            "d_model": 32,
            "d_ff": 64,
            "num_layers": 1,
            "vocab_size": 100,
            "decoder_start_token_id": 0,
        },
        "prompt, 1x16 tokens",
    ),
    "ViTForImageClassification": (SMALL | {"image_size": 32}, "8 images"),
    "WhisperForConditionalGeneration": (SPEECH, "decoding, batch 1"),
}


@pytest.mark.parametrize("name", MODELS)
def test_bench_runs_a_folder_of_each_kind(name, tmp_path, capsys):
    transformers = pytest.importorskip("transformers")
    options, case = MODELS[name]
    model_type = getattr(transformers, name)
    model_type(model_type.config_class(**options)).save_pretrained(tmp_path)
    words = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", "the", "was", "and", ",", "."]
    transformers.BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained(tmp_path)
    main(["bench", str(tmp_path)])
    rows = rows_of(capsys)
    assert rows[case][1].endswith("x")
    errors = map(float, rows["error against stock"][1:])
    assert all(0 < e < 5 * most for e, most in zip(errors, MOST_ERRORS, strict=True))


def test_a_folder_without_a_model_is_a_plain_error(tmp_path, capsys):
    pytest.importorskip("transformers")
    with pytest.raises(SystemExit, match="1"):
        main(["bench", str(tmp_path)])
    assert f"Cannot run '{tmp_path}'" in capsys.readouterr().err


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_bench_says_why(capsys):
    with pytest.raises(SystemExit, match="1"):
        main(["bench", "--device", "cuda"])
    assert "Cannot run on a GPU. CUDA: " in capsys.readouterr().err
