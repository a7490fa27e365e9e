"""The CUDA kernels beside cuBLAS, in CUDA graphs, on more weights than the L2 cache holds."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from torch_gemm.cli.bench import progress
from torch_gemm.native import HAS_CUDA_LIBRARY, cuda_status, ops

from .race import Rival, checked_race
from .report import Record, parse_options, spread, write_report


class Shape(NamedTuple):
    m: int
    n: int
    k: int
    layout: str = "NT"  # that of a Linear layer


BATCHES = (1, 4, 16, 32, 64, 128)
# (n, k) of the recurrent layers in Baidu's DeepBench, and of mixture-of-experts routers.
RECURRENT = [(1760, 1760), (4096, 4096), (7680, 2560), (3072, 1024)]
ROUTERS = [(128, 2880), (256, 7168), (768, 6144)]
SHAPES = [Shape(m, n, k) for n, k in RECURRENT + ROUTERS for m in BATCHES]
SHAPES += [Shape(m, n, k, "NN") for n, k in [(2560, 2560), (512, 512)] for m in BATCHES]
SHAPES += [Shape(1, 64, 1216, "NN"), Shape(1, 4224, 128, "NN"), Shape(8, 512, 500_000, "NN")]
SHAPES += [Shape(32, 1024, 512, "TN"), Shape(8457, 35, 2048, "NN"), Shape(8457, 35, 2048)]
SHAPES += [Shape(512, 4096, 4096), Shape(7000, 2048, 2048), Shape(7133, 1760, 1760, "TN")]

TYPES = {
    "fp32 x fp16": (torch.float32, torch.float16),
    "fp32 x fp32": (torch.float32, torch.float32),
    "bf16 x bf16": (torch.bfloat16, torch.bfloat16),
}
# The last one shows whether the hand-over to ATen happens at the right sizes.
OURS = {
    "default": {"tensor_cores": False, "hand_over": True},
    "tensor cores": {"tensor_cores": True, "hand_over": True},
    "never handed over": {"tensor_cores": True, "hand_over": False},
}
GROUPS: dict[str, Callable[[Record], bool]] = {
    "M <= 128": lambda r: r["m"] <= 128,
    "M <= 128, N <= 512": lambda r: r["m"] <= 128 and r["n"] <= 512,
    "M > 128": lambda r: r["m"] > 128,
}


def captured(product: Callable[[Tensor], Tensor], weights: list[Tensor]) -> Callable[[], Tensor]:
    product(weights[0])  # loads the kernel
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for weight in weights:
            result = product(weight)

    def replay() -> Tensor:
        graph.replay()
        torch.cuda.synchronize()
        return result

    return replay


def random_matrices(count: int, rows: int, cols: int, layout: str, dtype: torch.dtype) -> Tensor:
    if layout == "T":
        return random_matrices(count, cols, rows, "N", dtype).mT
    return torch.randn(count, rows, cols, dtype=dtype, device="cuda")


def measure(shape: Shape, types: str) -> Record:
    m, n, k, layout = shape
    a_dtype, b_dtype = TYPES[types]
    cold_bytes = 3 * torch.cuda.get_device_properties("cuda").L2_cache_size
    count = 1 + cold_bytes // (n * k * b_dtype.itemsize) if m <= 128 else 4
    a = random_matrices(1, m, k, layout[0], a_dtype)[0]
    stored = random_matrices(count, k, n, layout[1], b_dtype)
    # Enough products that starting the graph and waiting for it do not count.
    laps = max(1, min(128 // count, int(1e11 / (count * m * n * k))))
    weights, copies = list(stored) * laps, list(stored.to(a_dtype)) * laps

    precision = "highest" if a_dtype == torch.float32 else "bf16"
    rivals, plans = {"cuBLAS": Rival(captured(partial(torch.mm, a), copies), precision)}, {}
    for name, selection in OURS.items():
        ops._select_cuda(**selection)
        plans[name] = ops._cuda_plan(a, weights[0], "highest")
        rivals[name] = Rival(captured(partial(ops.mm, a), weights), precision)
    want = a[:128].double() @ weights[-1].double()
    timed = checked_race(rivals, want, len(weights), probes={})
    return {**shape._asdict(), "types": types, "plans": plans, **timed}


def gain(record: Record, name: str) -> float:
    return record["seconds"]["cuBLAS"] / record["seconds"][name]


def describe(record: Record) -> list[str]:
    size = "{m}x{n}x{k} {layout}".format(**record)
    gains = (f"{gain(record, name):.2f}x {record['plans'][name].split()[0]}" for name in OURS)
    return [record["types"], size, f"{record['seconds']['cuBLAS'] * 1e6:.1f}", *gains]


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--types", nargs="+", choices=TYPES, default=list(TYPES))
    parser.add_argument("--largest", type=float, default=torch.inf, help="in multiply-adds")
    options = parse_options(parser)
    if not (HAS_CUDA_LIBRARY and torch.cuda.is_available()):
        raise SystemExit(f"This benchmark needs a GPU. CUDA: {cuda_status()}")
    records = []
    for types in options.types:
        for shape in (s for s in SHAPES if s.m * s.n * s.k <= options.largest):
            records.append(measure(shape, types))
            progress("  ".join(describe(records[-1])))

    summary = []
    for types in options.types:
        for label, belongs in GROUPS.items():
            group = [r for r in records if r["types"] == types and belongs(r)]
            summary.append([types, label, *(spread(gain(r, o) for r in group) for o in OURS)])
    write_report(
        options.output,
        "gpu",
        records,
        (["types", "M x N x K", "cuBLAS, us", *OURS], [describe(r) for r in records]),
        (["types", "over cuBLAS", *OURS], summary),
    )


if __name__ == "__main__":
    main()
