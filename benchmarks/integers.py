"""FastLinear with int8 and int4 weights, beside the int8 kernels of every installed peer."""

import argparse
import random
import statistics
from collections.abc import Callable

import torch

from torch_gemm import FastLinear
from torch_gemm.cli.bench import progress

from .integer_peers import integer_peers
from .limits import COLD_BYTES, limit_probes
from .linear import BATCHES, LAYERS, RANGES, gain, make_layers
from .peers import each
from .race import Rival, checked_race
from .report import Record, parse_options, spread, write_report

OURS = {"int8": torch.int8, "int4": torch.int4, "int16": torch.int16}
TOLERANCES = {"int4": "int4", "int16": "high"}


def measure_layer(
    n: int,
    k: int,
    cold: bool,
    batches: list[int],
    probes: dict[str, Callable[[], int]],
    without: list[str],
) -> list[Record]:
    layers = make_layers(n, k, -(-2 * COLD_BYTES // (n * k)) if cold else 1, torch.float32)
    converted = {
        name: [FastLinear.from_linear(layer, weight_dtype=dtype) for layer in layers]
        for name, dtype in OURS.items()
    }
    records = []
    for m in batches:
        used = slice(-max(1, min(len(layers), int(4e10 / (m * n * k)))), None)
        x = torch.randn(m, k)
        calls = {
            name: each(lambda layer, x=x: layer(x), fast[used]) for name, fast in converted.items()
        }
        peers = integer_peers(x, layers[used], without)
        rivals = {
            name: Rival(call, TOLERANCES.get(name, "int8"))
            for name, call in (calls | peers).items()
        }
        want = x[:8].double() @ layers[-1].weight.double().T + layers[-1].bias
        timed = checked_race(rivals, want, len(layers[used]), probes)
        fastest = min(peers, key=timed["seconds"].get)
        records.append({"m": m, "n": n, "k": k, "cold": cold, "fastest_peer": fastest, **timed})
        gains = " ".join(f"{gain(records[-1], name):.2f}x" for name in OURS)
        progress(f"{m}x{n}x{k} {'cold' if cold else 'warm'}: {gains} {fastest}")
    return records


def limit_shares(records: list[Record], name: str, bits: int) -> list[str]:
    """At M = 1 from memory, for all layers and for those of 4M weights or more; and at large M."""
    single = [r for r in records if r["m"] == 1 and r["cold"]]

    def of_memory(r: Record) -> float:
        return r["n"] * r["k"] * bits / 8 / r["seconds"][name] / r["limits"]["memory limit"]

    arithmetic = [
        2 * r["m"] * r["n"] * r["k"] / r["seconds"][name] / r["limits"]["int8 limit"]
        for r in records
        if r["m"] >= 256 and r["limits"]["int8 limit"]
    ]
    large = [r for r in single if r["n"] * r["k"] >= 4e6]
    return [spread(map(of_memory, single)), spread(map(of_memory, large)), spread(arithmetic)]


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--without", nargs="*", default=[], metavar="PEER")
    parser.add_argument("--layers", type=int, default=len(LAYERS), help="draws only so many")
    options = parse_options(parser)
    draw, probes = random.Random(options.seed), limit_probes("int8")
    records = []
    for index, (n, k) in enumerate(sorted(draw.sample(LAYERS, options.layers))):
        batches = [draw.randint(*bounds) for bounds in BATCHES]
        # Layers under 1M weights belong to models that fit in the cache.
        warm = batches if n * k < 1e6 else batches[1 + index % 2 :: 2] if n * k < 1e7 else []
        for cold, sizes in [(False, warm), (True, [m for m in batches if m not in warm])]:
            records += measure_layer(n, k, cold, sizes, probes, options.without) if sizes else []

    def row(label: str, group: list[Record]) -> list[str]:
        pairs = [("int8", None), ("int8", "int16"), ("int4", None), ("int4", "int8")]
        return [label, *(spread(gain(r, *pair) for r in group) for pair in pairs)]

    gains = [
        row(label, [r for r in records if lo <= r["m"] <= hi]) for label, (lo, hi) in RANGES.items()
    ]
    gains.append(row("1, from memory", [r for r in records if r["m"] == 1 and r["cold"]]))
    header = ["M", "int8 over the fastest peer", "over int16", "int4 over that peer", "over int8"]
    shares = [
        [name, *limit_shares(records, name, bits)] for name, bits in (("int8", 8), ("int4", 4))
    ]
    rivals = [
        [
            name,
            f"{statistics.geometric_mean(r['errors'][name] for r in records):.1e}",
            spread(gain(r, "int8", name) for r in records),
        ]
        for name in records[0]["errors"]
    ]
    write_report(
        options.output,
        "integers",
        records,
        (header, gains),
        (["share of", "memory, M = 1", "the same, 4M weights up", "int8 limit, M >= 256"], shares),
        (["", "error on Gaussian data", "int8's speed over it"], rivals),
    )


if __name__ == "__main__":
    main()
