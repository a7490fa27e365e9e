"""Checks each rival's answer against float64, then times them all beside the machine's limits."""

import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_gemm.cli.timing import timed_rounds

from .report import Record

# The error in norm above which a result is wrong, not merely rounded.
TOLERANCE = {"highest": 2e-5, "high": 1e-3, "fp16": 2e-3, "bf16": 1e-2, "int8": 0.03, "int4": 0.1}


@dataclass
class Rival:
    call: Callable[[], Any]  # runs every product of the case, and returns the last result
    precision: str = "highest"  # a key of TOLERANCE


def check(name: str, got: Any, want: Tensor, precision: str) -> float:
    """`want` may be just the first rows of the result."""
    first_rows = torch.as_tensor(got).detach()[: len(want)].double()
    error = float(torch.dist(first_rows, want.detach()) / want.detach().norm())
    if not error <= TOLERANCE[precision]:
        raise SystemExit(f"{name} is wrong: its error is {error:.1e} at precision '{precision}'")
    return error


def checked_race(
    rivals: Mapping[str, Rival],
    want: Tensor,
    products: int,
    probes: Mapping[str, Callable[[], int]],
) -> Record:
    """Median seconds for each one of a call's `products`, errors, and limits in work a second.

    A limit is a probe's best round, so that a busy moment of the machine cannot lower it.
    """
    errors = {name: check(name, r.call(), want, r.precision) for name, r in rivals.items()}
    calls = {**{name: rival.call for name, rival in rivals.items()}, **probes}
    rounds = timed_rounds(calls, rounds=5, seconds=3)
    return {
        "seconds": {name: statistics.median(rounds[name]) / products for name in rivals},
        "errors": errors,
        "limits": {name: probe() / min(rounds[name]) for name, probe in probes.items()},
    }
