"""Text encoders in eager mode, beside OpenVINO and ONNX Runtime in fp32, bf16 and int8."""

import argparse
import copy
import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from torch_gemm.cli.bench import converted_copies, progress, relative_error
from torch_gemm.cli.timing import race
from torch_gemm.cli.workloads import pretrained_workload

from .compiled import HiddenStates
from .engines import onnx_runtime_engine, openvino_engine
from .report import Record, parse_options, write_report
from .samples import tokens

MODELS = ["google-bert/bert-base-uncased", "sentence-transformers/all-MiniLM-L6-v2"]
SIZES = [(1, 16), (1, 128), (32, 128)]


def dynamically_quantized(exported: bytes) -> bytes:
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    model = onnx.load_from_string(exported)
    model.graph.ClearField("value_info")  # the exporter's shapes contradict the quantizer's
    # Without VNNI its sums saturate, unless the weights have 7 bits.
    has = torch.cpu.get_capabilities().get
    saturates = has("avx2", False) and not (has("avx_vnni") or has("avx512_vnni"))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "int8.onnx")
        quantize_dynamic(model, path, ["MatMul"], per_channel=True, reduce_range=saturates)
        return path.read_bytes()


def engines(model: nn.Module, ids: Tensor, seen: Tensor) -> dict[str, Callable[[], object]]:
    """Each is built for this one input size. NNCF calibrates on `seen`."""
    os.environ["NNCF_CI"] = "1"  # no telemetry
    import nncf
    import openvino

    exported = torch.onnx.export(model, (ids,), verbose=False).model_proto.SerializeToString()
    data = nncf.Dataset([batch.numpy() for batch in seen.split(len(ids))])
    quantize = partial(
        nncf.quantize, calibration_dataset=data, model_type=nncf.ModelType.TRANSFORMER
    )
    loaded = {
        "OpenVINO, fp32": openvino_engine(exported, ids.shape),
        "OpenVINO, static int8": openvino_engine(exported, ids.shape, False, quantize),
        "ONNX Runtime, int8": onnx_runtime_engine(dynamically_quantized(exported), ids.shape),
    }
    usual = openvino.Core().get_property("CPU", "INFERENCE_PRECISION_HINT")
    if usual != openvino.Type.f32:
        name = f"OpenVINO, {usual.get_type_name()} as it comes"
        loaded[name] = openvino_engine(exported, ids.shape, fp32=False)
    return {name: partial(engine, ids.numpy()) for name, engine in loaded.items()}


def measure(name: str) -> list[Record]:
    model = HiddenStates(pretrained_workload(name, torch.float32).model).eval()
    converted, records = converted_copies(model), []
    exact = copy.deepcopy(model).double()
    for size in SIZES:
        progress(f"{name}, {size[0]}x{size[1]} tokens")
        ids, seen = tokens(name, "test", *size), tokens(name, "calibration", 32, size[1])
        calls = {f"ours, {format}": partial(fast, ids) for format, fast in converted.items()}
        calls |= engines(model, ids, seen) | {"PyTorch, fp32": partial(model, ids)}
        want = exact(ids)
        errors = {key: relative_error(torch.as_tensor(call()), want) for key, call in calls.items()}
        seconds = race(calls, rounds=5, seconds=3)
        records.append({"model": name, "size": size, "seconds": seconds, "errors": errors})
    return records


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    options = parse_options(parser)
    results, tables = {name: measure(name) for name in options.models}, []
    for name, records in results.items():
        header = [
            name.split("/")[-1],
            *(f"{batch}x{length}, ms" for batch, length in SIZES),
            "error",
        ]
        rows = [
            [rival, *(f"{r['seconds'][rival] * 1e3:.1f}" for r in records), f"{error:.1e}"]
            for rival, error in records[-1]["errors"].items()
        ]
        tables.append((header, rows))
    write_report(
        options.output, "encoders", [r for each in results.values() for r in each], *tables
    )


if __name__ == "__main__":
    main()
