"""accelerate and PEFT, before `convert` and after it."""

import copy

import pytest
import torch
from model_helpers import assert_near, is_compressed
from torch import nn

import torch_gemm
from torch_gemm import FastLinear, convert

accelerate = pytest.importorskip("accelerate")
peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")

X, TOKENS = torch.linspace(-1, 1, 3 * 128).view(3, 128), torch.arange(1, 25).view(2, 12)
SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 128}


def mlp():
    """Its weights are exact in fp16."""
    return nn.Sequential(nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 128)).half().float()


def bert():
    config = transformers.BertConfig(num_attention_heads=2, **SIZES)
    return transformers.BertForSequenceClassification(config).half().float().eval()


def llama():
    config = transformers.LlamaConfig(num_attention_heads=2, **SIZES)
    return transformers.LlamaForCausalLM(config).half().float()


def to_meta_and_back(model, folder):
    move = accelerate.utils.set_module_tensor_to_device
    values = model.state_dict()["0.weight"]
    move(model, "0.weight", "meta")
    move(model, "0.weight", "cpu", values)
    move(model, "2.weight", "cpu")


OFFLOADS = {
    "cpu": lambda model, folder: accelerate.cpu_offload(model, "cpu"),
    "disk": lambda model, folder: accelerate.disk_offload(model, folder, "cpu"),
    "one layer": lambda model, folder: accelerate.dispatch_model(
        model, {"0": "cpu", "1": "cpu", "2": "disk"}, offload_dir=folder
    ),
    "by hand": to_meta_and_back,
}


@pytest.mark.parametrize("offload", OFFLOADS)
@pytest.mark.parametrize("converts_first", [True, False])
def test_offloading(offload, converts_first, tmp_path):
    model = mlp()
    want = model(X)
    steps = [convert, lambda model: OFFLOADS[offload](model, tmp_path)]
    for step in steps if converts_first else reversed(steps):
        step(model)
    assert isinstance(model[0], FastLinear) and isinstance(model[2], FastLinear)
    if offload == "one layer" and not converts_first:
        assert is_compressed(model[0])
    for _ in range(2):
        assert_near(model(X), want, None)
    assert_near(torch_gemm.revert(model)(X), want, None)


def test_a_layer_whose_hooks_were_removed_is_converted():
    model = mlp()
    accelerate.hooks.add_hook_to_module(model[0], accelerate.hooks.ModelHook())
    accelerate.hooks.remove_hook_from_submodules(model)
    assert "FastLinear" in convert(model)[0](X).grad_fn.name()
    assert "Addmm" in torch_gemm.revert(model)[0](X).grad_fn.name()


def test_a_result_too_large_for_memory_is_recognized():
    layer = convert(nn.Linear(1, 2**20))
    with pytest.raises(RuntimeError) as raised:
        layer(torch.ones(1, 1).expand(2**30, 1))
    assert accelerate.utils.memory.should_reduce_batch_size(raised.value)


def in_both_orders(build, **options):
    """A stock PEFT model, one converted before PEFT, and one converted after it."""
    base = build()
    for order in ((), (0,), (1,)):
        model = copy.deepcopy(base)
        torch.manual_seed(1)
        model = peft.get_peft_model(
            convert(model) if 0 in order else model, peft.LoraConfig(**options)
        )
        yield convert(model) if 1 in order else model


@pytest.mark.parametrize(
    "options",
    [
        {"task_type": "SEQ_CLS"},
        {"modules_to_save": ["pooler"]},
        {"init_lora_weights": "olora"},
        {"init_lora_weights": "pissa"},
        {"init_lora_weights": False, "use_dora": True},
    ],
    ids=str,
)
def test_adapters_give_the_logits_of_stock(options):
    outcomes = []
    for model in in_both_orders(bert, **options):
        trained = [name for name, p in model.named_parameters() if p.requires_grad]
        with torch.no_grad(), model.eval().disable_adapter():
            without = model(TOKENS).logits
        model.set_adapter("default")
        outcomes.append((trained, torch.cat([without, model(TOKENS).logits])))
    for trained, logits in outcomes[1:]:
        assert trained == outcomes[0][0]
        assert_near(logits, outcomes[0][1], torch.float16)


@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_the_trainer_trains_adapters_under_gradient_checkpointing(tmp_path):
    learned = []
    for model in in_both_orders(llama, target_modules="all-linear"):
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=2, learning_rate=1e-2, gradient_checkpointing=True, optim="sgd",
            report_to=[], save_strategy="no", disable_tqdm=True, use_cpu=True,
        )  # fmt: skip
        data = [{"input_ids": row, "labels": row} for row in TOKENS]
        transformers.Trainer(model, arguments, train_dataset=data).train()
        learned.append(torch.cat([p.flatten() for n, p in model.named_parameters() if "_B" in n]))
    assert learned[0].any()
    for got in learned[1:]:
        assert_near(got, learned[0], torch.float16)
