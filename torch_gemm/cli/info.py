"""The processor, the kernels chosen and the versions."""

import platform

import torch

from ..native import cuda_status, ops
from ..version import __version__


def machine() -> dict[str, str]:
    return {
        "processor": f"{torch.cpu.get_capabilities()['cpu_name']} ({platform.machine()})",
        "threads": str(torch.get_num_threads()),
        "CPU kernels": ops._current_isa(),
        "available": ", ".join(ops._supported_isas()),
        "AMX": ops._amx_status(),
        "CUDA": cuda_status(),
        "torch_gemm": __version__,
        "torch": torch.__version__,
        "Python": platform.python_version(),
    }


def info() -> str:
    return "\n".join(f"{name:12} {value}" for name, value in machine().items())
