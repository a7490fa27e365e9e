"""transformers, PEFT and sentence-transformers, on small models built from configs."""

import copy
import pickle

import pytest
import torch
from model_helpers import Products, all_formats, assert_near, converted_copy, frozen_formats

import torch_gemm

transformers = pytest.importorskip("transformers")

TOKENS = torch.arange(3, 19).view(2, 8)
SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 125}
SPECIAL = {"bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}


def bert():
    config = transformers.BertConfig(**SIZES, intermediate_size=128)
    return transformers.BertForMaskedLM(config).eval()


def gpt2():
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES, **SPECIAL)).eval()


def llama():
    options = {"intermediate_size": 128, "tie_word_embeddings": True}
    config = transformers.LlamaConfig(**SIZES, **SPECIAL, **options)
    return transformers.LlamaForCausalLM(config).eval()


def t5():
    options = {"d_kv": 16, "d_ff": 128, "num_decoder_layers": 2, "decoder_start_token_id": 0}
    config = transformers.T5Config(**SIZES, **options)
    return transformers.T5ForConditionalGeneration(config).eval()


all_models = pytest.mark.parametrize("build", [bert, gpt2, llama, t5])


def logits(model):
    extra = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model(TOKENS, **extra).logits


@all_formats
@all_models
def test_every_product_is_ours_and_the_head_stays_tied(build, weight_dtype):
    stock = build()
    model = converted_copy(stock, weight_dtype)
    before = torch_gemm.summary(model)
    model.tie_weights()
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
    assert torch_gemm.summary(model) == before
    assert before.served_share == 1
    assert {row.reason for row in before.rows} <= {
        "",
        "an output head takes int8",
        "a table takes int8",
        "a small table",
    }
    with Products() as products:
        got = logits(model)
    layers = [m for m in stock.modules() if type(m).__name__ in ("Linear", "Conv1D")]
    assert (len(products.ours), products.aten) == (len(layers), [])
    assert_near(got, logits(stock), weight_dtype)
    assert torch.equal(logits(pickle.loads(pickle.dumps(model))), logits(model))
    assert str(torch_gemm.revert(model)) == str(stock)


@all_formats
@all_models
def test_save_pretrained(build, weight_dtype, tmp_path):
    stock = build()
    model = converted_copy(stock, weight_dtype)
    model.save_pretrained(tmp_path / "converted")
    stock.save_pretrained(tmp_path / "stock")
    sizes = {path.stat().st_size for path in tmp_path.glob("*/model.safetensors")}
    assert len(sizes) == 1
    loaded = type(stock).from_pretrained(tmp_path / "converted")
    for got, want in zip(loaded.parameters(), model.parameters(), strict=True):
        assert got.dtype == torch.float32
        assert torch.equal(got, want)
    assert loaded.get_output_embeddings().weight is loaded.get_input_embeddings().weight


@all_formats
def test_generate(weight_dtype):
    model = converted_copy(llama(), weight_dtype)
    stock = torch_gemm.revert(copy.deepcopy(model))
    options = {"max_new_tokens": 5, "do_sample": False, "num_beams": 2}
    assert torch.equal(model.generate(TOKENS, **options), stock.generate(TOKENS, **options))


@pytest.mark.parametrize(("build", "weight_dtype"), [(gpt2, torch.int16), (llama, torch.float16)])
def test_compile(build, weight_dtype):
    model = converted_copy(build(), weight_dtype)
    torch.compiler.reset()
    assert_near(
        logits(torch.compile(model, backend="aot_eager", fullgraph=True)),
        logits(model),
        weight_dtype,
    )


@frozen_formats
def test_resize_token_embeddings(weight_dtype):
    model = converted_copy(gpt2(), weight_dtype)
    want = logits(model)
    model.resize_token_embeddings(130, mean_resizing=False)
    assert model.lm_head.weight is model.transformer.wte.weight
    assert_near(logits(model)[..., :125], want, weight_dtype)


@all_formats
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("build", [gpt2, llama])
@pytest.mark.parametrize("variant", ["lora", "safe merge", "dora"])
def test_lora_trains_and_merges(build, weight_dtype, variant):
    peft = pytest.importorskip("peft")
    base = converted_copy(build(), weight_dtype)
    original, before = logits(base), torch_gemm.summary(base)
    config = peft.LoraConfig(r=4, target_modules="all-linear", use_dora=variant == "dora")
    model = peft.get_peft_model(base, config)
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=1e-2)
    losses = []
    for _ in range(4):
        loss = model(TOKENS, labels=TOKENS).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] - 0.1
    adapted = logits(model)
    assert (adapted - original).norm() > 0.1 * original.norm()
    merged = model.merge_and_unload(safe_merge=variant == "safe merge")
    assert_near(logits(merged), adapted, weight_dtype)
    assert torch_gemm.summary(torch_gemm.convert(merged, weight_dtype=weight_dtype)) == before
