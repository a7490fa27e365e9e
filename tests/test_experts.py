"""Stacked expert weights, and the grouped product."""

import copy
import pickle
import random

import pytest
import torch
from model_helpers import all_formats, frozen_formats, relative_error, rounding_inputs
from reference import ops

import torch_gemm
from torch_gemm.ops.layer_call import how

transformers = pytest.importorskip("transformers")

SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 128}
SIZES |= {"num_key_value_heads": 2, "num_experts_per_tok": 2, "pad_token_id": 0, "eos_token_id": 1}
FAMILIES = {
    "mixtral": {"intermediate_size": 128, "num_local_experts": 4},
    "qwen3_moe": {"moe_intermediate_size": 72, "num_experts": 6, "head_dim": 16},
    "olmoe": {"intermediate_size": 64, "num_experts": 8},
    "gpt_oss": {"intermediate_size": 88, "num_local_experts": 4, "head_dim": 16},
}
TOKENS = torch.arange(24).view(2, 12) * 5 + 3
all_families = pytest.mark.parametrize("family", FAMILIES)
both_layouts = pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])


def build(family):
    config = transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES[family])
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("_bias"):
            parameter.data.normal_(0, 0.1)
    return model


def twins(family, weight_dtype, dtype=torch.float32):
    """A converted module of experts, and its own code on the same values in float64."""
    ours = build(family).to(dtype).model.layers[0].mlp.experts
    stock = torch_gemm.revert(copy.deepcopy(torch_gemm.convert(ours, weight_dtype=weight_dtype)))
    stock.config._experts_implementation = "eager"
    return ours, stock.double()


def routed(experts, tokens, dtype=torch.float32):
    shares, choices = torch.rand(tokens, experts.num_experts).topk(2)
    return torch.randn(tokens, 64).to(dtype), choices, shares.to(dtype)


def assert_same_mixture(ours, stock, operands, weight_dtype):
    x, choices, shares = operands
    got, want = ours(*operands), stock(x.double(), choices, shares.double())
    share = 5e-2 if rounding_inputs(weight_dtype) else 1e-3 if weight_dtype == torch.int16 else 1e-5
    allowed = (share + 4 * torch.finfo(x.dtype).eps) * want.abs().max().item()
    assert got.dtype == x.dtype
    torch.testing.assert_close(got.double(), want, rtol=0, atol=allowed)
    return got, want


@pytest.mark.parametrize("seed", range(12))
def test_each_row_meets_its_own_matrix(isa, seed):
    draw = random.Random(seed)
    stack, n, k = (draw.randint(1, top) for top in (9, 300, 300))
    tokens, picks = draw.choice([1, 3, 700]), draw.randint(1, 3)
    weights = torch.randn(stack, n, k) if seed % 2 else torch.randn(stack, k, n).half().mT
    bias, choices = torch.randn(stack, n), torch.randint(stack, (tokens, picks)) // (seed % 3 + 1)
    x = torch.randn(tokens * picks if seed % 4 < 2 else tokens, k)
    got = ops._grouped_linear(x, weights, bias, how("highest"), stack, choices)
    rows = x.double().repeat_interleave(len(got) // len(x), 0)
    every = rows @ weights.double().mT + bias[:, None]
    want = every[choices.flatten(), torch.arange(len(got))]
    torch.testing.assert_close(got.double(), want, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("choice", [-1, 3])
def test_a_choice_outside_the_stack_is_refused(choice):
    operands = torch.ones(1, 4), torch.ones(3, 2, 4), None, how("highest"), 3
    with pytest.raises(RuntimeError, match="not among the 3 weights"):
        ops._grouped_linear(*operands, torch.tensor([[choice]]))


@all_families
@all_formats
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@torch.no_grad()
def test_experts_agree_with_their_own_code(family, weight_dtype, dtype):
    ours, stock = twins(family, weight_dtype, dtype)
    for tokens in (1, 5, 150):
        with torch.profiler.profile() as profile:
            assert_same_mixture(ours, stock, routed(ours, tokens, dtype), weight_dtype)
        assert [event.name for event in profile.events()].count("fastgemm::_grouped_linear") == 2


@both_layouts
@frozen_formats
@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm", "eager"])
def test_gradients_pass_and_leave_the_weights_compressed(family, weight_dtype, implementation):
    ours, stock = twins(family, weight_dtype)
    ours.config._experts_implementation = implementation
    operands, before = routed(ours, 9), torch_gemm.summary(ours)
    x = operands[0].requires_grad_()
    got, want = assert_same_mixture(ours, stock, operands, weight_dtype)
    got, want = (
        torch.autograd.grad(y.square().sum(), (x, m.gate_up_proj))
        for y, m in ((got, ours), (want, stock))
    )
    assert max(map(relative_error, got, want)) < (5e-2 if rounding_inputs(weight_dtype) else 2e-3)
    assert torch_gemm.summary(ours) == before and before.bytes_after < 0.6 * before.bytes_before


@both_layouts
@frozen_formats
@torch.no_grad()
def test_a_stack_is_only_storage(family, weight_dtype, tmp_path):
    ours, stock = twins(family, weight_dtype)
    weight, values = ours.down_proj, stock.down_proj.float()
    for view in (lambda w: w[2], lambda w: w[1:, 3], lambda w: w[torch.tensor([[-1, 0]])]):
        assert torch.equal(view(weight), view(values))
    x = torch.randn(3, 20)
    assert relative_error(x @ weight[1, 4:24, 7:], x @ values[1, 4:24, 7:]) < 3e-2
    torch_gemm.save(ours, tmp_path / "file")
    loaded = torch_gemm.load(build(family).model.layers[0].mlp.experts, tmp_path / "file")
    for other in (pickle.loads(pickle.dumps(ours)), loaded):
        assert torch.equal(other.state_dict()["down_proj"], values)
        assert torch_gemm.summary(other) == torch_gemm.summary(ours)
    for module in (ours, stock):
        module.down_proj[1, 2] += 1
    assert torch.equal(weight, stock.down_proj.float())
    assert_same_mixture(ours, stock, routed(ours, 20), weight_dtype)


@all_families
@torch.no_grad()
def test_a_model_is_served_and_generates_as_stock_does(family):
    ours = torch_gemm.convert(build(family))
    stock = torch_gemm.revert(copy.deepcopy(ours))
    assert torch_gemm.summary(ours).served_share > 0.99
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    got, want = (model.generate(TOKENS, **options).logits for model in (ours, stock))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=2e-5)


def test_a_tolerance_covers_experts():
    model = build("mixtral")
    options = {"calibrate": lambda model: model(TOKENS).logits, "tolerance": 2e-3}
    report = torch_gemm.summary(torch_gemm.convert(model, weight_dtype=torch.int8, **options))
    assert report.error <= 2e-3 and report.bytes_after < 0.55 * report.bytes_before


@pytest.mark.parametrize("fullgraph", [False, True])
@torch.no_grad()
def test_experts_compile(fullgraph):
    torch.compiler.reset()
    ours, stock = twins("gpt_oss", torch.float16)
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=fullgraph)
    assert_same_mixture(compiled, stock, routed(ours, 7), torch.float16)
