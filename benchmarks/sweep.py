"""Every interface beside stock PyTorch on random shapes, to find where we lose."""

import argparse
import random
import statistics

import torch

from torch_gemm.cli.bench import progress
from torch_gemm.cli.timing import race

from .interfaces import INTERFACES, draw_size
from .race import check
from .report import parse_options, spread, write_report

# Below this, the cost of a call from Python decides the race.
SMALL_SECONDS = 20e-6
MOST_WORK = 2**32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", type=int, default=60, help="for each interface")
    parser.add_argument("--only", default="", help="the interfaces whose names contain this")
    options = parse_options(parser)
    records, rows = [], []
    for name in (name for name in INTERFACES if options.only in name):
        random.seed(f"{name} {options.seed}")
        mine = []
        while len(mine) < options.shapes:
            m, n, k = draw_size(13), draw_size(15), draw_size(15)
            if m * n * k > MOST_WORK or max(m * n, n * k, m * k) > 2**26:
                continue
            contest = INTERFACES[name](m, n, k)
            if contest.want.numel() < 8:  # its sums may all nearly cancel, so no norm can judge it
                continue
            error = check(f"{name} {m}x{n}x{k}", contest.ours(), contest.want, contest.precision)
            calls = {"ours": contest.ours, "stock": contest.stock}
            seconds = race(calls, rounds=5, seconds=1, settle=False)
            gain = seconds["stock"] / seconds["ours"]
            case = {"interface": name, "m": m, "n": n, "k": k}
            mine.append(case | {"gain": gain, "error": error, **seconds})
            if gain < 0.95 and seconds["stock"] > SMALL_SECONDS:
                progress(f"{name} {m}x{n}x{k}: {gain:.2f}x of {seconds['stock'] * 1e6:.0f} us")
        large = [r["gain"] for r in mine if r["stock"] > SMALL_SECONDS]
        small = [r["gain"] for r in mine if r["stock"] <= SMALL_SECONDS]
        losses = f"{sum(gain < 0.95 for gain in large)} of {len(large)}"
        usual = statistics.median(r["error"] for r in mine)
        rows.append([name, spread(large), losses, spread(small), f"{usual:.0e}"])
        records += mine
    header = ["over stock PyTorch", "above 20 us", "of those, under 0.95x", "up to 20 us", "error"]
    path = torch.ops.fastgemm._current_isa()
    write_report(options.output, f"sweep-{path}-{options.threads}", records, (header, rows))


if __name__ == "__main__":
    main()
