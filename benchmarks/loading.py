"""A random 7B Llama, from a sharded bf16 checkpoint to int4. It needs 18 GB of disk."""

import argparse
import json
import multiprocessing
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from transformers import LlamaForCausalLM

import torch_gemm
from torch_gemm.hf import FastGemmConfig

from .report import Record, parse_options, write_report

WORKERS = 4


def write_checkpoint(folder: Path) -> None:
    """A shard for each module, so that the model is never in memory."""
    config = transformers.LlamaConfig(dtype=torch.bfloat16)
    with torch.device("meta"):
        shapes = {name: t.shape for name, t in LlamaForCausalLM(config).state_dict().items()}
    noise = (torch.randn(1_000_003) * 0.02).bfloat16()
    shards = {name: "-".join(name.split(".")[:3]) + ".safetensors" for name in shapes}
    for shard in set(shards.values()):
        tensors = {
            name: noise.repeat(shape.numel() // len(noise) + 1)[: shape.numel()].view(shape)
            for name, shape in shapes.items()
            if shards[name] == shard
        }
        tensors |= {name: torch.ones_like(t) for name, t in tensors.items() if t.dim() == 1}
        save_file(tensors, folder / shard, {"format": "pt"})
    index = {"metadata": {}, "weight_map": shards}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    config.save_pretrained(folder)


def gigabytes(file: str, field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self", file).read_text())[0]) * 1024e-9


def load_and_generate(folder: Path, save_to: Path | None = None, together: Any = None) -> Record:
    """In a process of its own. Pss divides shared pages among the processes that map them."""
    options = {"quantization_config": FastGemmConfig(torch.int4)} if save_to else {}
    before, start = gigabytes("status", "VmRSS"), time.perf_counter()
    model = LlamaForCausalLM.from_pretrained(folder, **options)
    record = {"seconds to load": time.perf_counter() - start}
    model.generate(torch.tensor([[1, 450, 4996]]), max_new_tokens=4, do_sample=False)
    record["weights, GB"] = torch_gemm.summary(model).bytes_after / 1e9
    record["imports, GB"], record["peak, GB"] = before, gigabytes("status", "VmHWM")
    if together:  # all have loaded, and none has left, while each measures
        together.wait()
        record["own share, GB"] = gigabytes("smaps_rollup", "Pss")
        together.wait()
    if save_to:
        model.save_pretrained(save_to)
    return record


def in_processes(count: int, *arguments: Any) -> list[Record]:
    with ProcessPoolExecutor(count, multiprocessing.get_context("spawn")) as pool:
        jobs = [pool.submit(load_and_generate, *arguments) for _ in range(count)]
        return [job.result() for job in jobs]


def main() -> None:
    options = parse_options(argparse.ArgumentParser(description=__doc__))
    with tempfile.TemporaryDirectory() as name, multiprocessing.Manager() as manager:
        wide, narrow = Path(name), Path(name, "int4")
        write_checkpoint(wide)
        records = {
            "bf16 checkpoint to int4": in_processes(1, wide, narrow)[0],
            "the int4 folder": in_processes(1, narrow)[0],
        }
        workers = in_processes(WORKERS, narrow, None, manager.Barrier(WORKERS))
    rows = [[name, *(f"{x:.2f}" for x in record.values())] for name, record in records.items()]
    total = f"{sum(worker['own share, GB'] for worker in workers):.2f}"
    tables = (
        (["", *records["the int4 folder"]], rows),
        (["workers", "GB in all"], [[str(WORKERS), total]]),
    )
    write_report(options.output, "loading", [*records.values(), *workers], *tables)


if __name__ == "__main__":
    main()
