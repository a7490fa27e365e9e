"""What this machine gains on a model: speed, memory and error beside stock PyTorch."""

import copy
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

import torch_gemm

from ..formats import dtype_name
from ..native import cuda_status, ops
from ..table import table
from .timing import race
from .workloads import Case, Workload

STOCK = "stock PyTorch"
FORMATS = "float16", "int16", "int8", "int4"


@dataclass
class Result:
    case: Case
    seconds: dict[str, float]
    errors: dict[str, float]  # in norm, against the stock model


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def relative_error(got: Tensor, want: Tensor) -> float:
    return float(torch.dist(got.float(), want.float()) / want.float().norm())


def converted_copies(model: nn.Module, formats: Sequence[str] = FORMATS) -> dict[str, nn.Module]:
    return {
        name: torch_gemm.convert(copy.deepcopy(model), weight_dtype=getattr(torch, name))
        for name in formats
    }


def _finished(case: Case, model: nn.Module) -> Tensor:
    result = case.run(model)
    if result.is_cuda:
        torch.cuda.synchronize()
    return result


@torch.inference_mode()
def measure(case: Case, models: Mapping[str, nn.Module], seconds: float = 5) -> Result:
    calls = {name: partial(_finished, case, model) for name, model in models.items()}
    errors = {}
    if case.comparable:
        want = calls[STOCK]()
        errors = {name: relative_error(calls[name](), want) for name in calls if name != STOCK}
    return Result(case, race(calls, seconds=seconds, settle=False), errors)


def _speed(result: Result, name: str) -> str:
    seconds, tokens = result.seconds[name], result.case.tokens
    speed = f"{tokens / seconds:.0f} tokens/s" if tokens else f"{seconds * 1e3:.1f} ms"
    return speed if name == STOCK else f"{speed}, {result.seconds[STOCK] / seconds:.2f}x"


def bench(workload: Workload) -> str:
    progress(f"Converting {workload.name}")
    on_cpu = workload.device == "cpu"
    converted = converted_copies(workload.model, FORMATS if on_cpu else ["float16"])
    models = {STOCK: workload.model, **converted}
    results = []
    for number, case in enumerate(workload.cases, 1):
        progress(f"[{number}/{len(workload.cases)}] Timing {case.name}")
        results.append(measure(case, models))

    rows = [[result.case.name, *(_speed(result, name) for name in models)] for result in results]
    summaries = [torch_gemm.summary(model) for model in converted.values()]
    sizes = [summaries[0].bytes_before, *(summary.bytes_after for summary in summaries)]
    rows.append(["weights", *(f"{size / 1e6:.0f} MB" for size in sizes)])
    errors = [max(result.errors.get(name, 0) for result in results) for name in converted]
    rows.append(["error against stock", "", *(f"{error:.1e}" for error in errors)])
    dtype = dtype_name(next(workload.model.parameters()).dtype)
    where = f"{ops._current_isa()}, {torch.get_num_threads()} threads" if on_cpu else cuda_status()
    return f"{workload.name}: {dtype}, {where}\n\n{table(['', *models], rows)}"
