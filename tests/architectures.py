"""Converts a tiny model of each architecture in transformers, and compares it with stock.

    python tests/architectures.py [MODEL_TYPE ...]

One that does not run on a shrunken config before it is converted is skipped. It takes minutes, so
the quick tests leave it out.
"""

import copy
import inspect
import multiprocessing
import os
import re
import resource
import signal
import sys
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool

os.environ["HF_HUB_OFFLINE"] = "1"

import torch
import transformers
from transformers.models.auto import modeling_auto

import torch_gemm

DEPTH = {r"(num_|n_)?(\w+_)?(hidden_)?layers|n_layer|depth": 2}
SIZES = DEPTH | {
    r"(\w+_)?(hidden_size|d_model|n_embd|embed_dim|hidden_dim|model_dim)|dim|emb_dim": 64,
    r"(\w+_)?(intermediate_size|ffn_dim|d_ff|d_inner|ffn_hidden_size)": 128,
    r"(num_|n_)?(\w+_)?(attention_heads|key_value_heads)|(num|n)_heads?": 4,
    r"head_dim|d_kv|d_head|(kv|q)_lora_rank": 16,
    r"(num|n)_(local_|routed_)?experts": 8,
    r"num_experts_per_tok": 2,
    r"sliding_window": 8,
}
MOST_PARAMETERS = 150e6
TOKENS = torch.arange(24).view(2, 12) * 3 + 5


def shrink(config, sizes):
    for name, value in list(vars(config).items()):
        if isinstance(value, transformers.PreTrainedConfig):
            shrink(value, sizes)
        for pattern, size in sizes.items():
            if type(value) is int and value > size and re.fullmatch(pattern, name):
                vars(config)[name] = size
    for name in ("layer_types", "mlp_layer_types"):
        if isinstance(kinds := vars(config).get(name), list):
            vars(config)[name] = [kinds[0], kinds[-1]]


def build(model_type, shrunken):
    config = transformers.AutoConfig.for_model(model_type)
    shrink(config, shrunken)
    is_causal = model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    auto = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel
    with torch.device("meta"):
        if auto.from_config(copy.deepcopy(config)).num_parameters() > MOST_PARAMETERS:
            raise ValueError("too large")
    model = auto.from_config(config).float().eval()
    for vector in (p for p in model.parameters() if p.dim() == 1):
        vector.data += 0.05 * torch.randn_like(vector)
    return model


def inputs_for(model):
    takes = inspect.signature(model.forward).parameters
    config = getattr(model.config, "vision_config", model.config)
    size = getattr(config, "image_size", 64)
    sides = (size, size) if isinstance(size, int) else size or (64, 64)
    known = {
        "input_ids": {"input_ids": TOKENS, "attention_mask": (TOKENS > 9).long()},
        "pixel_values": {"pixel_values": torch.randn(1, 3, *sides)},
        "input_values": {"input_values": torch.randn(1, 4000)},
        "input_features": {
            "input_features": torch.randn(1, getattr(config, "num_mel_bins", 80), 3000)
        },
    }
    inputs = known[model.main_input_name]
    if hasattr(model, "logit_scale"):  # of the CLIP kind
        inputs = known["input_ids"] | known["pixel_values"]
    return inputs | ({"decoder_input_ids": TOKENS[:, :4]} if "decoder_input_ids" in takes else {})


def outputs(model, inputs, generates):
    torch.manual_seed(0)
    found = [t for t in model(**inputs).values() if torch.is_tensor(t) and t.is_floating_point()]
    if generates:
        options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
        result = model.generate(TOKENS, output_logits=True, return_dict_in_generate=True, **options)
        found += result.logits
    return found


def distance(got, want):
    pairs = [(a.nan_to_num(0, 0, 0), b.nan_to_num(0, 0, 0)) for a, b in zip(got, want, strict=True)]
    return max(float((a - b).double().norm() / (b.double().norm() + 1e-30)) for a, b in pairs)


@torch.no_grad()
def check(model_type):
    signal.alarm(60)
    resource.setrlimit(resource.RLIMIT_DATA, (6 << 30, 6 << 30))
    torch.set_num_threads(1)
    torch.manual_seed(0)
    for sizes in (SIZES, DEPTH):
        try:
            model = build(model_type, sizes)
            inputs = inputs_for(model)
            assert outputs(model, inputs, False)
            break
        except Exception as error:
            reason = repr(error)[:100]
    else:
        return "skipped", reason
    try:
        generates = bool(outputs(model, inputs, True))
    except Exception:
        generates = False
    try:
        ours = torch_gemm.convert(model)
        stock = torch_gemm.revert(copy.deepcopy(ours))
        error = distance(outputs(ours, inputs, generates), outputs(stock, inputs, generates))
    except Exception as error:
        return "FAILED", repr(error)
    fused = "fused" if torch_gemm.summary(ours).fused else "not fused"
    return fused if error < 1e-4 else "FAILED", f"{error:.0e}"


def check_in_a_new_process(model_type):
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as process:
        try:
            verdict, detail = process.submit(check, model_type).result()
        except BrokenProcessPool:
            verdict, detail = "FAILED", "it crashed, or took too long"
    print(f"{model_type}: {verdict} {detail}", flush=True)
    return verdict


warnings.simplefilter("ignore")
transformers.logging.set_verbosity(transformers.logging.CRITICAL)

if __name__ == "__main__":
    multiprocessing.set_forkserver_preload(
        ["torch_gemm.hf.library", "transformers.generation.utils"]
    )
    every = modeling_auto.MODEL_MAPPING_NAMES | modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        verdicts = Counter(threads.map(check_in_a_new_process, sys.argv[1:] or every))
    print(dict(verdicts))
    sys.exit(verdicts["FAILED"] > 0)
