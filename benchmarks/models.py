"""Pretrained models in eager mode: speed beside stock PyTorch and quantize_dynamic, and error."""

import argparse
import copy
import warnings

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

import torch_gemm
from torch_gemm.cli.bench import FORMATS, STOCK, converted_copies, measure, progress, relative_error
from torch_gemm.cli.workloads import Workload, pretrained_workload

from .report import Record, parse_options, spread, write_report

MODELS = [
    "google-bert/bert-base-uncased",
    "sentence-transformers/all-MiniLM-L6-v2",
    "openai-community/gpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-135M-Instruct:bfloat16",
    "google/flan-t5-small",
    "google/vit-base-patch16-224",
    "openai/whisper-tiny",
]
QUANTIZED = "quantize_dynamic fp16"


def round_to_tf32(values: Tensor) -> Tensor:
    return ((values.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


def simulated_tf32(model: nn.Module) -> nn.Module:
    """Rounds both operands of every layer to the nearest TF32 value."""
    model = copy.deepcopy(model)
    for layer in model.modules():
        if isinstance(layer, nn.Linear | Conv1D):
            layer.weight = nn.Parameter(round_to_tf32(layer.weight.detach()))
            layer.register_forward_pre_hook(lambda _, inputs: round_to_tf32(inputs[0]))
    return model


def accuracy(workload: Workload, converted: dict[str, nn.Module]) -> Record:
    """Errors against fp32 on the largest input, and the guard's verdicts on the way."""
    case = [case for case in workload.cases if case.comparable][-1]
    rivals = {**converted, "simulated TF32": simulated_tf32(workload.model)}
    torch.ops.fastgemm._take_guard_counts()
    with torch.inference_mode():
        want = case.run(workload.model)
        errors = {name: relative_error(case.run(model), want) for name, model in rivals.items()}
        with torch.autocast("cpu", torch.bfloat16):
            errors["bf16 autocast"] = relative_error(case.run(workload.model), want)
    fast, exact = torch.ops.fastgemm._take_guard_counts()
    return {"errors": errors, "exact_share": exact / max(fast + exact, 1)}


def measure_model(spec: str) -> Record:
    name, _, dtype = spec.partition(":")
    workload = pretrained_workload(name, getattr(torch, dtype or "float32"))
    converted = converted_copies(workload.model)
    record: Record = {"model": spec.split("/")[-1], "cases": {}}
    models = {STOCK: workload.model, **converted}
    if not dtype:
        record |= accuracy(workload, converted)
        report = torch_gemm.summary(converted["float16"])
        record["memory"] = report.bytes_after / report.bytes_before
    # quantize_dynamic would skip GPT-2's layers, and race as stock PyTorch.
    if not dtype and not any(isinstance(layer, Conv1D) for layer in workload.model.modules()):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # it is deprecated
            quantize = torch.ao.quantization.quantize_dynamic
            models[QUANTIZED] = quantize(workload.model, dtype=torch.float16)
    for case in workload.cases:
        seconds = record["cases"][case.name] = measure(case, models, seconds=3).seconds
        gains = " ".join(f"{seconds[STOCK] / seconds[name]:.2f}x" for name in list(models)[1:])
        progress(f"{record['model']}, {case.name}: {seconds[STOCK] * 1e3:.1f} ms, {gains}")
    return record


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, metavar="NAME[:DTYPE]")
    options = parse_options(parser)
    records = [measure_model(spec) for spec in options.models]
    in_fp32 = [record for record in records if "errors" in record]

    groups = {record["model"]: list(record["cases"].values()) for record in records}
    groups["all"] = [seconds for cases in groups.values() for seconds in cases]
    groups["decoding in fp32"] = [
        seconds for r in in_fp32 for case, seconds in r["cases"].items() if "decoding" in case
    ]
    rivals = [*FORMATS, QUANTIZED]
    speeds = [
        [label, *(spread(s[STOCK] / s[name] for s in cases if name in s) for name in rivals)]
        for label, cases in groups.items()
    ]
    errors = [
        [
            r["model"],
            *(f"{e:.1e}" for e in r["errors"].values()),
            f"{r['exact_share']:.1%}",
            f"{r['memory']:.1%}",
        ]
        for r in in_fp32
    ]
    error_header = ["error against fp32", *FORMATS, "simulated TF32", "bf16 autocast"]
    write_report(
        options.output,
        "models",
        records,
        (["over stock PyTorch", *rivals], speeds),
        ([*error_header, "int16 work sent to fp32", "float16's memory"], errors),
    )


if __name__ == "__main__":
    main()
