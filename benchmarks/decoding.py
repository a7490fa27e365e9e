"""Language models through `generate`, beside llama.cpp at the same width. Weights are random."""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import DynamicCache

import torch_gemm
from torch_gemm.cli.bench import progress
from torch_gemm.cli.timing import race

from .gguf_models import SHAPES, LlamaCpp, random_llama, write_gguf
from .report import Record, parse_options, write_report

WIDTHS = {"bf16": (None, "BF16"), "int8": (torch.int8, "Q8_0"), "int4": (torch.int4, "Q4_0")}
NEW_TOKENS, PROMPT = 48, 256


def our_decoding(model: Any, prompt: list[int]) -> Callable[[], object]:
    cache, tokens = DynamicCache(config=model.config), torch.tensor([prompt])
    model(tokens[:, :-1], cache=cache, logits_to_keep=1)

    # Neither side suppresses the end token. Ours still looks for one, which never comes.
    options = {"max_new_tokens": NEW_TOKENS, "eos_token_id": model.config.vocab_size}

    def decode() -> None:
        model.generate(tokens, cache=cache, do_sample=False, pad_token_id=0, **options)
        cache.crop(-NEW_TOKENS)

    return decode


def their_decoding(model: LlamaCpp, prompt: list[int]) -> Callable[[], object]:
    model.keep(0)
    model.feed(prompt[:-1])

    def decode() -> None:
        token = prompt[-1]
        for _ in range(NEW_TOKENS):
            token = model.feed([token])
        model.keep(len(prompt) - 1)

    return decode


def measure(name: str, width: str, contexts: list[int], folder: Path) -> Record:
    """Tokens a second, ours and then theirs."""
    weight_dtype, kind = WIDTHS[width]
    ours = torch_gemm.convert(random_llama(name, torch.bfloat16), weight_dtype=weight_dtype)
    write_gguf(name, kind, folder / "model.gguf")
    theirs = LlamaCpp(folder / "model.gguf")
    tokens = torch.randint(9, 9999, (max(*contexts, PROMPT),)).tolist()

    def rates(
        count: int, our_call: Callable[[], object], their_call: Callable[[], object]
    ) -> list[float]:
        seconds = race({"ours": our_call, "theirs": their_call}, rounds=5, seconds=2)
        return [count / each for each in seconds.values()]

    record = {
        f"decoding after {length}": rates(
            NEW_TOKENS, our_decoding(ours, tokens[:length]), their_decoding(theirs, tokens[:length])
        )
        for length in contexts
    }
    record[f"prompt of {PROMPT}"] = rates(
        PROMPT,
        lambda: ours(torch.tensor([tokens[:PROMPT]]), logits_to_keep=1),
        lambda: (theirs.keep(0), theirs.feed(tokens[:PROMPT])),
    )
    theirs.close()
    return record


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--widths", nargs="+", choices=WIDTHS, default=list(WIDTHS))
    parser.add_argument("--contexts", nargs="+", type=int, default=[16, 2000])
    options = parse_options(parser)
    records, rows = [], []
    for name in options.models:
        for width in options.widths:
            with tempfile.TemporaryDirectory() as folder:
                rates = measure(name, width, options.contexts, Path(folder))
            records.append({"model": name, "width": width, **rates})
            cells = [f"{a:.0f} / {b:.0f} = {a / b:.2f}x" for a, b in rates.values()]
            rows.append([name, f"{width} / {WIDTHS[width][1]}", *cells])
            progress(", ".join(rows[-1]))
    write_report(
        options.output, "decoding", records, (["tokens a second", "ours / llama.cpp", *rates], rows)
    )


if __name__ == "__main__":
    main()
