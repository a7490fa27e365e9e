"""Fused Hugging Face modules give what their own code gives, whatever is done to them."""

import copy
import pickle

import pytest
import torch
from model_helpers import FROZEN, relative_error
from torch import nn

import torch_gemm

transformers = pytest.importorskip("transformers")

SMALL = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 128, "pad_token_id": 0}
SMALL |= {"num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = SMALL | {"num_key_value_heads": 2, "head_dim": 16}
T5 = {"d_model": 64, "d_ff": 128, "d_kv": 16, "num_layers": 2, "num_heads": 4, "vocab_size": 128}
SPEECH = {"d_model": 36, "encoder_layers": 2, "decoder_layers": 2, "max_source_positions": 20}
FAMILIES = {
    "bert": ("AutoModel", SMALL),
    "vit": ("AutoModel", SMALL | {"image_size": 32, "patch_size": 8}),
    "gpt2": ("AutoModelForCausalLM", SMALL),
    "llama": ("AutoModelForCausalLM", GROUPED),
    "qwen2": ("AutoModelForCausalLM", GROUPED),
    "qwen3": ("AutoModelForCausalLM", GROUPED),
    "mistral": ("AutoModelForCausalLM", GROUPED | {"sliding_window": 8}),
    "gemma": ("AutoModelForCausalLM", GROUPED),
    "gemma2": ("AutoModelForCausalLM", GROUPED),
    "gemma3_text": ("AutoModelForCausalLM", GROUPED | {"sliding_window": 8}),
    "t5": ("AutoModelForSeq2SeqLM", T5 | {"decoder_start_token_id": 0}),
    "whisper": ("AutoModelForSpeechSeq2Seq", SPEECH | {"num_mel_bins": 8}),
}
TOKENS = torch.arange(24).view(2, 12) * 5 + 3
PADDING = (torch.arange(12) >= torch.tensor([[3], [0]])).long()


def build(family):
    auto, options = FAMILIES[family]
    config = transformers.AutoConfig.for_model(family, **options)
    model = getattr(transformers, auto).from_config(config).eval()
    for vector in (p for p in model.parameters() if p.dim() == 1):
        vector.data += 0.1 * torch.randn_like(vector)
    return model


def twins(family, weight_dtype=None, dtype=torch.float32):
    """A converted model, and a stock one with the same values."""
    ours = torch_gemm.convert(build(family).to(dtype), weight_dtype=weight_dtype)
    return ours, torch_gemm.revert(copy.deepcopy(ours))


def inputs(family):
    if family == "vit":
        return [{"pixel_values": torch.randn(2, 3, 32, 32)}]
    if family == "whisper":
        return [{"input_features": torch.randn(2, 8, 40)}]
    return [{"input_ids": TOKENS}, {"input_ids": TOKENS, "attention_mask": PADDING}]


@torch.no_grad()
def run(model, **options):
    options = options or {"input_ids": TOKENS}
    if not model.can_generate():
        return model(**options)[0]
    options |= {"max_new_tokens": 6, "min_new_tokens": 6, "output_logits": True}
    output = transformers.GenerationMixin.generate(model, return_dict_in_generate=True, **options)
    return torch.stack(output.logits)


@torch.no_grad()
def logits(model, tokens=TOKENS, **options):
    return model(tokens, **options).logits


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_is_fused_and_agrees_with_float64(family):
    ours, stock = twins(family)
    for each in inputs(family):
        # Padding in float64 gives NaN in Gemma 2's own code.
        dtype = torch.float32 if "attention_mask" in each else torch.float64
        wide = {name: t.to(dtype) if t.is_floating_point() else t for name, t in each.items()}
        got, want = run(ours, **each), run(stock.to(dtype), **wide)
        torch.testing.assert_close(got.double(), want.double(), rtol=1e-4, atol=2e-5)
    assert "Fused: " in str(torch_gemm.summary(ours))


@pytest.mark.parametrize("weight_dtype", FROZEN, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_each_format_and_type(isa, weight_dtype, dtype):
    ours, stock = twins("llama", weight_dtype, dtype)
    allowed = {torch.int8: 3e-2, torch.int4: 3e-2, torch.int16: 1e-3}.get(weight_dtype, 1e-5)
    assert (
        relative_error(logits(ours), logits(stock.double())) < allowed + 2 * torch.finfo(dtype).eps
    )
    assert "model.layers.1" in torch_gemm.summary(ours).fused


class Doubled(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return 2 * self.inner(x)


def rarely_different(x):
    return nn.functional.silu(x) * (1 + 9 * (x > 0.4))


CHANGES = {
    "hook": lambda layer, _: layer.mlp.up_proj.register_forward_hook(lambda m, x, y: 3 * y),
    "pre-hook": lambda layer, _: layer.mlp.register_forward_pre_hook(lambda m, x: 3 * x[0]),
    "hook on itself": lambda layer, _: layer.register_forward_hook(lambda m, x, y: -y),
    "adapter": lambda layer, _: setattr(layer.self_attn, "o_proj", Doubled(layer.self_attn.o_proj)),
    "activation": lambda layer, _: setattr(layer.mlp, "act_fn", nn.Tanh()),
    "own forward": lambda layer, _: setattr(layer.mlp.act_fn, "forward", rarely_different),
    "setting": lambda layer, _: setattr(layer.self_attn, "scaling", 40.0),
    "epsilon": lambda layer, _: setattr(layer.input_layernorm, "variance_epsilon", 0.1),
    "write": lambda layer, _: layer.mlp.down_proj.weight.data.mul_(4),
    "write to a norm": lambda layer, _: layer.input_layernorm.weight.data.mul_(4),
    "new data": lambda layer, _: setattr(
        layer.input_layernorm.weight, "data", torch.full((64,), 3.0)
    ),
    "new bias": lambda layer, _: setattr(layer.mlp.up_proj, "bias", nn.Parameter(torch.ones(128))),
    "function": lambda _, patch: patch(
        "transformers.models.llama.modeling_llama.rotate_half", lambda x: 30 * x
    ),
    "method": lambda _, patch: patch(
        "transformers.models.llama.modeling_llama.LlamaMLP.forward", lambda self, x: x
    ),
    "torch function": lambda _, patch: patch("torch.nn.functional.silu", lambda x, **_: x.cos()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_fusion_is_obeyed(change, monkeypatch):
    ours, stock = twins("llama", torch.float16)
    before = logits(ours)
    assert "model.layers.1" in torch_gemm.summary(ours).fused
    for model in (ours, stock):
        CHANGES[change](model.model.layers[1], monkeypatch.setattr)
    torch.testing.assert_close(logits(ours), logits(stock), rtol=1e-4, atol=1e-5)
    assert relative_error(logits(ours), before) > 1e-3


def test_summary_says_why_a_module_is_not_fused():
    ours, _ = twins("llama")
    CHANGES["hook"](ours.model.layers[1], None)
    logits(ours)
    assert dict(torch_gemm.summary(ours).unfused)["model.layers.1"] == "one of its parts has a hook"


def test_training_runs_the_modules_own_code():
    outcomes = []
    for model in twins("bert"):
        run(model)
        torch.manual_seed(1)
        dropped = run(model.train())
        model.eval()(TOKENS)[0].pow(3).sum().backward()
        outcomes.append((dropped, model.encoder.layer[0].attention.self.query.weight.grad))
    torch.testing.assert_close(*outcomes, rtol=1e-3, atol=1e-4)


@torch.no_grad()
def test_attentions_and_hidden_states_are_collected():
    outcomes = []
    for model in twins("llama"):
        logits(model)
        states = model(TOKENS, output_hidden_states=True).hidden_states
        model.set_attn_implementation("eager")
        outcomes.append((states, model(TOKENS, output_attentions=True).attentions, logits(model)))
    assert len(outcomes[0][1]) == 2
    torch.testing.assert_close(*outcomes, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("family", ["llama", "mistral", "t5"])
@pytest.mark.parametrize(
    "options",
    [{"num_beams": 3}, {"use_cache": False}, {"cache_implementation": "static"}],
    ids=lambda options: next(iter(options)),
)
def test_other_ways_to_generate(family, options):
    got, want = (run(model, input_ids=TOKENS, **options) for model in twins(family))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=2e-5)


def test_a_static_cache_is_written_in_place_and_can_be_reused():
    outcomes = []
    for model in twins("llama"):
        cache = transformers.StaticCache(config=model.config, max_cache_len=16)
        seen = [logits(model, cache=cache), logits(model, TOKENS[:, :1], cache=cache)]
        cache.reset()
        seen += [logits(model, TOKENS[:, :5], cache=cache), cache.layers[1].keys.clone()]
        with pytest.raises(IndexError):
            logits(model, cache=cache)
        outcomes.append((seen, torch_gemm.summary(model).fused))
    torch.testing.assert_close(outcomes[0][0], outcomes[1][0], rtol=1e-4, atol=1e-5)
    assert "model.layers.1" in outcomes[0][1]


@pytest.mark.parametrize("fullgraph", [False, True])
def test_compiling_leaves_blocks_fused_unless_one_graph_is_asked_for(fullgraph):
    torch.compiler.reset()
    ours, stock = twins("bert", torch.float16)
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=fullgraph)
    torch.testing.assert_close(run(compiled), run(stock), rtol=1e-4, atol=1e-5)
    assert ("encoder.layer.1" in torch_gemm.summary(ours).fused) != fullgraph
    for model in (ours, stock):
        model.encoder.layer[1].output.dense.register_forward_hook(lambda m, x, y: 3 * y)
    if not fullgraph:  # Dynamo itself does not look for new hooks
        torch.testing.assert_close(run(compiled), run(stock), rtol=1e-4, atol=1e-5)
    torch.compiler.reset()


def test_a_cache_that_is_copied_or_cropped_leaves_earlier_tensors_alone():
    outcomes = []
    for model in twins("llama"):
        cache = transformers.DynamicCache()
        logits(model, cache=cache)
        seen, fork = [cache.layers[0].keys], copy.deepcopy(cache)
        twig = copy.copy(cache)
        twig.layers = [copy.copy(layer) for layer in cache.layers]
        for column, each in enumerate((cache, fork, twig, cache)):
            seen.append(logits(model, TOKENS[:, column : column + 2], cache=each))
        seen.append(cache.layers[0].keys)
        cache.crop(-7)
        seen.append(logits(model, TOKENS[:, :5], cache=cache))
        outcomes.append((seen, cache.layers[1].values, twig.layers[1].values))
    torch.testing.assert_close(*outcomes, rtol=1e-4, atol=1e-5)


def test_copies_pickles_and_revert():
    ours, stock = twins("gpt2", torch.float16)
    want = logits(ours)
    for other in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert torch.equal(logits(other), want) and torch_gemm.summary(other).fused
    kinds = {type(module).__module__ for module in torch_gemm.revert(ours).modules()}
    assert not any(kind.startswith("torch_gemm") for kind in kinds)
    assert torch.equal(logits(ours), logits(stock))
