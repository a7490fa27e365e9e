"""Writes stacked experts and an untied embedding, in each way that a user can store them.

As with write.py, the files are evidence of what a release wrote, and are never written again.
"""

import tempfile
from pathlib import Path

import torch
from transformers import MixtralConfig, MixtralForCausalLM

import torch_gemm
from torch_gemm.hf import FastGemmConfig

SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 64}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "num_local_experts": 3}

if __name__ == "__main__":
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as stock:
        MixtralForCausalLM(MixtralConfig(**SIZES)).save_pretrained(stock)
        config = FastGemmConfig(torch.int8)
        model = MixtralForCausalLM.from_pretrained(stock, quantization_config=config)
    folder = Path(__file__).with_name(f"{torch_gemm.__version__}-mixture")
    model.save_pretrained(folder / "pretrained")
    torch_gemm.save(model, folder / "saved.safetensors")
    tokens = torch.arange(0, 64, 9)[None]
    contents = {
        "embedding": model.model.embed_tokens,
        "stack": model.model.layers[0].mlp.experts.down_proj,
        "weights": {key: value.double().sum(-1) for key, value in model.state_dict().items()},
        "formats": [row.format for row in torch_gemm.summary(model).rows],
        "tokens": tokens,
        "output": model(tokens).logits.detach(),
    }
    torch.save(contents, folder / "pickled.pt")
