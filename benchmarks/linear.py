"""FastLinear beside every installed peer, on real layer shapes, with weights in cache and not."""

import argparse
import random
from collections.abc import Callable

import torch
from torch import nn

from torch_gemm import FastLinear
from torch_gemm.cli.bench import progress

from .limits import COLD_BYTES, limit_probes
from .peers import each, linear_peers
from .race import Rival, checked_race
from .report import Record, parse_options, spread, write_report

# (out_features, in_features) from MiniLM, SmolLM2, BERT, Whisper, Qwen2 and Llama 3, and odd ones.
LAYERS = [(384, 384), (1536, 384), (576, 1536), (768, 768), (3072, 768), (768, 3072), (1280, 1280)]
LAYERS += [(4864, 896), (4096, 4096), (14336, 4096), (1024, 14336), (1001, 777), (2311, 1543)]
# Each layer gets one batch size from each range.
BATCHES = [(1, 1), (2, 7), (8, 15), (16, 40), (41, 100), (101, 1024)]
# Name: weight_dtype, precision.
OURS = {
    "float32": {
        "fp16 weights, highest": (torch.float16, "highest"),
        "fp32 weights, highest": (None, "highest"),
        "int16 weights, high": (torch.int16, "high"),
        "fp16 weights, high": (torch.float16, "high"),
    },
    "bfloat16": {"bf16 weights, highest": (None, "highest")},
    "float16": {"fp16 weights, highest": (None, "highest")},
}
RANGES = {"all": (1, 1024), "1": (1, 1), "2-15": (2, 15), "16-1024": (16, 1024)}


def make_layers(n: int, k: int, count: int, dtype: torch.dtype) -> list[nn.Linear]:
    """Weights are exact in fp16, so that every rival multiplies the same numbers."""
    layers = [nn.Linear(k, n) for _ in range(count)]
    for layer in layers:
        layer.weight.copy_((torch.randn(n, k) * 0.02).half())
    return [layer.to(dtype) for layer in layers]


def measure_layer(
    n: int, k: int, cold: bool, batches: list[int], dtype: str, probes: dict[str, Callable[[], int]]
) -> list[Record]:
    layers = make_layers(n, k, -(-COLD_BYTES // (2 * n * k)) if cold else 1, getattr(torch, dtype))
    converted = {
        name: [FastLinear.from_linear(layer, weight_dtype=w, precision=p) for layer in layers]
        for name, (w, p) in OURS[dtype].items()
    }
    rounding = {"float16": "fp16", "bfloat16": "bf16"}.get(dtype)
    records = []
    for m in batches:
        # With many rows the weights' journey no longer matters, and a few layers will do.
        used = slice(-max(1, min(len(layers), int(2e10 / (m * n * k)))), None)
        x = torch.randn(m, k).to(layers[0].weight.dtype)
        rivals = {
            name: Rival(
                each(lambda layer, x=x: layer(x), fast[used]), rounding or OURS[dtype][name][1]
            )
            for name, fast in converted.items()
        }
        for name, call in linear_peers(x, layers[used]).items():
            rivals[name] = Rival(call, rounding or "highest")
        want = x[:8].double() @ layers[-1].weight.double().T + layers[-1].bias
        timed = checked_race(rivals, want, len(layers[used]), probes)
        peers = [name for name in rivals if name not in converted]
        fastest = min(peers, key=timed["seconds"].get)
        records.append({"m": m, "n": n, "k": k, "cold": cold, "fastest_peer": fastest, **timed})
        gains = (f"{gain(records[-1], name):.2f}x" for name in converted)
        progress(f"{m}x{n}x{k} {'cold' if cold else 'warm'}: {' '.join(gains)} {fastest}")
    return records


def gain(record: Record, name: str, over: str | None = None) -> float:
    return record["seconds"][over or record["fastest_peer"]] / record["seconds"][name]


def limit_shares(records: list[Record], name: str) -> list[str]:
    """At M = 1 from memory, and at M of 256 or more."""
    weight_bytes = 4 if name.startswith("fp32") else 2
    limit = "int16" if name.endswith(" high") else "bf16" if name.startswith("bf16") else "fma"
    limit += " limit"
    memory = [
        r["n"] * r["k"] * weight_bytes / r["seconds"][name] / r["limits"]["memory limit"]
        for r in records
        if r["m"] == 1 and r["cold"]
    ]
    arithmetic = [
        2 * r["m"] * r["n"] * r["k"] / r["seconds"][name] / r["limits"][limit]
        for r in records
        if r["m"] >= 256 and r["limits"][limit]
    ]
    return [spread(memory), spread(arithmetic)]


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=OURS, default="float32", help="of the activations")
    options = parse_options(parser)
    draw, probes = random.Random(options.seed), limit_probes("fma", "int16", "bf16")
    records = []
    for index, (n, k) in enumerate(LAYERS):
        batches = [draw.randint(*bounds) for bounds in BATCHES]
        # A layer that fits in cache is met there at every other batch size.
        warm = batches[index % 2 :: 2] if 2 * n * k < COLD_BYTES // 4 else []
        for cold, sizes in [(False, warm), (True, [m for m in batches if m not in warm])]:
            records += measure_layer(n, k, cold, sizes, options.dtype, probes) if sizes else []

    names = OURS[options.dtype]
    within = {
        label: [r for r in records if lo <= r["m"] <= hi] for label, (lo, hi) in RANGES.items()
    }
    gains = [
        [name, label, *(spread(gain(r, name, over) for r in group) for over in (None, "nn.Linear"))]
        for name in names
        for label, group in within.items()
    ]
    write_report(
        options.output,
        f"linear-{options.dtype}",
        records,
        (["FastLinear", "M", "over the fastest peer", "over nn.Linear"], gains),
        (
            ["FastLinear", "share of memory limit, M = 1", "share of arithmetic limit, M >= 256"],
            [[name, *limit_shares(records, name)] for name in names],
        ),
    )


if __name__ == "__main__":
    main()
