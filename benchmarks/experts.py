"""Mixtures of experts with random weights, beside stock PyTorch and llama.cpp."""

import argparse
import copy
import tempfile
from functools import partial
from pathlib import Path

import torch

import torch_gemm
from torch_gemm.cli.bench import progress
from torch_gemm.cli.timing import race

from .decoding import NEW_TOKENS, PROMPT, measure, our_decoding
from .gguf_models import MIXTURES, random_llama
from .report import Record, parse_options, write_report


def beside_stock(name: str) -> Record:
    """Tokens a second, ours and then stock PyTorch's."""
    stock = random_llama(name, torch.float32)
    models = {"ours": torch_gemm.convert(copy.deepcopy(stock)), "stock": stock}
    tokens = torch.randint(9, 9999, (1, PROMPT))
    decoding = {key: our_decoding(model, tokens[0, :16].tolist()) for key, model in models.items()}
    prompts = {key: partial(model, tokens, logits_to_keep=1) for key, model in models.items()}
    return {
        label: [count / seconds for seconds in race(calls, rounds=5, seconds=2).values()]
        for label, count, calls in (("decoding", NEW_TOKENS, decoding), ("prompt", PROMPT, prompts))
    }


@torch.inference_mode()
def main() -> None:
    options = parse_options(argparse.ArgumentParser(description=__doc__))
    records, rows = [], []
    for name in MIXTURES:
        with tempfile.TemporaryDirectory() as folder:
            races = {
                "fp16 / stock fp32": beside_stock(name),
                "int8 / llama.cpp's Q8_0": measure(name, "int8", [16], Path(folder)),
            }
        for rivals, rates in races.items():
            records.append({"model": name, "rivals": rivals, **rates})
            rows.append(
                [name, rivals, *(f"{a:.0f} / {b:.0f} = {a / b:.2f}x" for a, b in rates.values())]
            )
            progress(", ".join(rows[-1]))
    header = ["tokens a second", "ours / theirs", "decoding after 16", f"prompt of {PROMPT}"]
    write_report(options.output, "experts", records, (header, rows))


if __name__ == "__main__":
    main()
