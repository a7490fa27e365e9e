"""Loads the compiled libraries, which define torch.ops.fastgemm."""

import importlib.util
import os

import torch

if torch.__version__ < "2.11":  # a TorchVersion, which compares as a version
    raise ImportError(f"torch_gemm needs torch 2.11 or later, but found {torch.__version__}.")


def _load(name: str) -> str | None:
    """Returns its path, if it has been built."""
    spec = importlib.util.find_spec(f"{__package__}.{name}")
    if spec:
        torch.ops.load_library(spec.origin)
    return spec.origin if spec else None


if not (CPU_LIBRARY := _load("_cpu")):
    raise ImportError(
        "torch_gemm's kernels are not built in this folder. Run `pip install -e .` in it, "
        "or import an installed copy from another folder."
    )

ops = torch.ops.fastgemm
# A wrong TORCH_GEMM_ISA should fail here, not in the middle of a model.
ops._current_isa()

# In the order of the native library's numbers.
FORMAT_NAMES: list[str] = ops._formats()
PRECISIONS = ("highest", "high", "int8")  # the last is only for weights that ask for it
FLOATING = (torch.float32, torch.float16, torch.bfloat16)  # in the order of the kernels' Dtype

# On a CPU build of torch the library could not load, and no tensor could need it.
HAS_CUDA_LIBRARY = torch.version.cuda is not None and bool(_load("_cuda"))
HOW_TO_BUILD = (
    "With a CUDA build of torch installed and its version of nvcc on PATH, run "
    "`TORCH_GEMM_CUDA=1 pip install --no-build-isolation .` in torch_gemm's source folder."
)


def _tensor_cores_requested() -> bool:
    value = os.environ.get("TORCH_GEMM_TENSOR_CORES") or "0"
    if value not in ("0", "1"):
        raise ImportError(f"TORCH_GEMM_TENSOR_CORES must be 0 or 1, not '{value}'.")
    return value == "1"


TENSOR_CORES = _tensor_cores_requested()
if HAS_CUDA_LIBRARY:
    ops._select_cuda(tensor_cores=TENSOR_CORES, hand_over=True)


def cuda_status() -> str:
    """One line on whether CUDA tensors will work, and if not, why."""
    if torch.version.cuda is None:
        return "not available: this build of torch has no CUDA"
    if not HAS_CUDA_LIBRARY:
        return f"not built. {HOW_TO_BUILD}"
    if not torch.cuda.is_available():
        return "built, but no GPU is visible"
    return f"{torch.cuda.get_device_name()}, tensor-core kernels {'on' if TENSOR_CORES else 'off'}"
