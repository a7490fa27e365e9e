"""What every benchmark shares: its options, ratios, and the table and JSON that it writes."""

import argparse
import json
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from torch_gemm.cli.info import machine
from torch_gemm.table import table

Record = dict[str, Any]


def parse_options(parser: argparse.ArgumentParser) -> argparse.Namespace:
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--seed", type=int, default=0, help="draws other shapes and data")
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks"))
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.manual_seed(options.seed)
    return options


def spread(ratios: Iterable[float]) -> str:
    """The geometric mean, then the worst and the best."""
    values = list(ratios)
    if not values:
        return ""
    return f"{statistics.geometric_mean(values):.2f}x ({min(values):.2f} to {max(values):.2f})"


def write_report(
    folder: Path, name: str, records: list[Record], *tables: tuple[Sequence[str], list[list[Any]]]
) -> None:
    """Prints the tables, each a header and rows, and saves them beside the raw records."""
    text = "\n\n".join(table(header, rows) for header, rows in tables)
    print(text)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.md").write_text(text + "\n")
    (folder / f"{name}.json").write_text(json.dumps({"machine": machine(), "records": records}))
