"""A text encoder under torch.compile(backend="fastgemm"), beside Inductor and inference engines."""

import argparse
import copy
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from torch_gemm.cli.bench import STOCK, converted_copies, progress
from torch_gemm.cli.workloads import pretrained_workload

from .engines import installed_engines
from .race import Rival, checked_race
from .report import parse_options, spread, write_report

SIZES = [(1, 16), (1, 128), (8, 128)]


class HiddenStates(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor) -> Tensor:
        return self.model(ids)[0]


def rivals_for(
    model: nn.Module, converted: dict[str, nn.Module], ids: Tensor
) -> dict[str, Callable[[], object]]:
    """Every rival is built for this one input size."""
    torch.compiler.reset()
    compiled = partial(torch.compile, dynamic=False)
    models = {
        STOCK: model,
        "Inductor (highest)": compiled(model),
        "Inductor, freezing (highest)": compiled(copy.deepcopy(model), options={"freezing": True}),
        "fastgemm, unconverted (highest)": compiled(model, backend="fastgemm"),
    }
    for name, fast in converted.items():
        models[f"eager, {name}"] = fast
        models[f"fastgemm, {name}"] = compiled(fast, backend="fastgemm")
    calls = {name: partial(runner, ids) for name, runner in models.items()}
    with torch._inductor.config.patch(freezing=True):  # Dynamo reads this too, outside `options`
        calls["Inductor, freezing (highest)"]()
    if engines := installed_engines():
        exported = torch.onnx.export(model, (ids,), verbose=False).model_proto.SerializeToString()
        for name, load in engines.items():
            calls[name] = partial(load(exported, ids.shape), ids.numpy())
    return calls


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="google-bert/bert-base-uncased")
    options = parse_options(parser)
    model = HiddenStates(pretrained_workload(options.model, torch.float32).model).eval()
    converted = converted_copies(model, ["float16", "int16"])
    records = []
    for size in SIZES:
        progress(f"Compiling for {size[0]}x{size[1]} tokens")
        ids = torch.randint(1000, 10000, size)
        rivals = {
            name: Rival(call, "fp16") for name, call in rivals_for(model, converted, ids).items()
        }
        records.append({"size": size, **checked_race(rivals, model(ids).double(), 1, {})})

    timings = [record["seconds"] for record in records]
    fastest = [min(t[name] for name in installed_engines() or [STOCK]) for t in timings]
    rows = [
        [
            name,
            *(f"{t[name] * 1e3:.1f}" for t in timings),
            spread(best / t[name] for best, t in zip(fastest, timings, strict=True)),
        ]
        for name in timings[0]
    ]
    header = ["", *(f"{batch}x{length}, ms" for batch, length in SIZES), "over the faster engine"]
    write_report(options.output, "compiled", records, (header, rows))


if __name__ == "__main__":
    main()
