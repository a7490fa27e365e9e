"""Writes what a user can store, in the formats named: python tests/stored/write.py int16 ...

The files are evidence of what a release wrote, so add new ones and never write an old one again.
Each holds its inputs and the outputs that it gave.
"""

import io
import sys
from pathlib import Path

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

import torch_gemm


def run(model, tokens):
    x = model["embedding"](tokens)
    x = model["attention"](x, x, x, need_weights=False)[0]
    return model["head"](model["down"](model["up"](x).relu()))


class Program(nn.ModuleDict):
    forward = run


def layers(width):
    """`up` is too narrow for fp16 panels, so it is stored row-major."""
    parts = {
        "embedding": nn.Embedding(64, width),
        "attention": nn.MultiheadAttention(width, 2),
        "up": nn.Linear(width, width + 16),
        "down": Conv1D(width, width + 16),
        "head": nn.Linear(width, 64, bias=False),
    }
    parts["head"].weight = parts["embedding"].weight
    parts["up"].weight.data[:, 3] /= 64  # calls for a balance
    parts["down"].weight.requires_grad_(False)
    return parts


def saved_program(program):
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # which names this machine's folders
    file = io.BytesIO()
    torch.export.save(program, file)
    return torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8)


def write(name):
    torch.manual_seed(0)
    width = 96 if name == "int4" else 64  # the least at which it gains
    model = torch_gemm.convert(
        nn.ModuleDict(layers(width)).eval(), weight_dtype=getattr(torch, name)
    )
    tokens = torch.arange(0, 64, 9)
    program = torch.export.export(Program(model).eval(), (tokens,))
    contents = {
        "model": model,
        "programs": [saved_program(program), saved_program(program.run_decompositions())],
        "weights": {key: value.double().sum(-1) for key, value in model.state_dict().items()},
        "formats": [row.format for row in torch_gemm.summary(model).rows],
        "tokens": tokens,
        "output": run(model, tokens).detach(),
    }
    stem = Path(__file__).with_name(f"{torch_gemm.__version__}-{name}")
    torch.save(contents, f"{stem}.pt")
    torch_gemm.save(model, f"{stem}.safetensors")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        write(name)
