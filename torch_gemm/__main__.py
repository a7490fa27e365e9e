import argparse
import importlib.util

import torch

from .cli.bench import bench
from .cli.info import info
from .cli.workloads import builtin_workload, pretrained_workload
from .native import HAS_CUDA_LIBRARY, cuda_status


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m torch_gemm")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="show the processor, the kernels chosen and the versions")
    bench_parser = commands.add_parser("bench", help="compare a converted model with the stock one")
    bench_parser.add_argument(
        "model",
        nargs="?",
        metavar="MODEL",
        help="a Hugging Face name or folder (default: a BERT-sized torch.nn encoder)",
    )
    bench_parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        help="the type to load the model in (default: that of its checkpoint)",
    )
    bench_parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args(arguments)
    if options.command == "info":
        print(info())
        return

    if options.device == "cuda" and not (HAS_CUDA_LIBRARY and torch.cuda.is_available()):
        bench_parser.exit(1, f"Cannot run on a GPU. CUDA: {cuda_status()}\n")
    torch.manual_seed(0)
    dtype = getattr(torch, options.dtype) if options.dtype else None
    if options.model is None:
        workload = builtin_workload(dtype, options.device)
    elif importlib.util.find_spec("transformers") is None:
        bench_parser.error("a named model needs transformers: pip install transformers")
    else:
        try:
            workload = pretrained_workload(options.model, dtype, options.device)
        except (OSError, ValueError) as error:
            bench_parser.exit(1, f"Cannot run '{options.model}': {error}\n")
    print(bench(workload))


if __name__ == "__main__":
    main()
