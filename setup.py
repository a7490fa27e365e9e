"""Builds the native libraries. The package's metadata is in pyproject.toml.

TORCH_GEMM_CUDA=0 skips the CUDA library and =1 demands it. Otherwise it is built if it can be.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch
from setuptools import Extension, setup
from setuptools.errors import CompileError
from torch.utils.cpp_extension import (
    BuildExtension,
    CppExtension,
    _get_cuda_arch_flags,
    get_cxx_compiler,
    include_paths,
    library_paths,
)

if torch.__version__ < "2.11":  # a TorchVersion, which compares as a version
    raise SystemExit(f"torch_gemm needs torch 2.11 or later, but found {torch.__version__}.")

CSRC = Path(__file__).resolve().parent / "csrc"
STABLE_ABI = "-DTORCH_TARGET_VERSION=0x020b000000000000"
# Without contraction a multiply-add is fused only where the source says so, which is what gives
# two kernels the same bits.
CXX_FLAGS = ["-std=c++20", "-O2", "-g0", "-ffp-contract=off", "-fvisibility=hidden", STABLE_ABI]
# gcc 12 warns about its own AVX-512 headers.
CXX_FLAGS += ["-Wno-uninitialized"]
if sys.platform == "darwin":  # the first whose C++ library has std::pmr
    CXX_FLAGS += ["-mmacosx-version-min=14.0"]
NVCC = f"{os.environ['CUDA_HOME']}/bin/nvcc" if "CUDA_HOME" in os.environ else "nvcc"
CUDA_WANTED = os.environ.get("TORCH_GEMM_CUDA") or "auto"
if CUDA_WANTED not in ("0", "1", "auto"):
    raise SystemExit(f"TORCH_GEMM_CUDA must be 0, 1 or auto, not '{CUDA_WANTED}'.")


def sources(*patterns: str) -> list[str]:
    found = (path for pattern in patterns for path in CSRC.glob(pattern))
    return sorted(str(path.relative_to(CSRC.parent)) for path in found)


def cuda_obstacle() -> str | None:
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is not a CUDA build"
    if not shutil.which(NVCC):
        return f"{NVCC} was not found"
    release = subprocess.run([NVCC, "--version"], capture_output=True, text=True).stdout
    if f"release {torch.version.cuda.split('.')[0]}." not in release:
        return f"{NVCC} is not of the major version of torch's CUDA {torch.version.cuda}"
    return None


def architecture_flags() -> list[str]:
    """TORCH_CUDA_ARCH_LIST as PyTorch reads it, or else what torch itself has, from Volta on."""
    if os.environ.get("TORCH_CUDA_ARCH_LIST"):
        return _get_cuda_arch_flags()
    # torch.cuda.get_arch_list is empty where no GPU is visible.
    codes = {code.rstrip("af") for code in torch._C._cuda_getArchFlags().split()}
    numbers = sorted(n for n in {int(code.partition("_")[2]) for code in codes} if n >= 70)
    targets = [(number, "sm") for number in numbers] + [(numbers[-1], "compute")]
    return [f"-gencode=arch=compute_{number},code={kind}_{number}" for number, kind in targets]


def nvcc_command(library: Extension, target: str) -> list[str]:
    """nvcc links its own runtime statically, so the library does not depend on torch's."""
    command = [NVCC, "-shared", "-std=c++20", "-O2", "--expt-relaxed-constexpr", "--threads=0"]
    command += ["-Xcompiler=-fPIC,-fvisibility=hidden", STABLE_ABI, "-DUSE_CUDA"]
    command += architecture_flags()
    command += [f"-I{folder}" for folder in (CSRC, *include_paths())]
    command += [f"-L{folder}" for folder in library_paths()]
    command += [*library.sources, "csrc/cuda/launch.cu"]
    return [*command, "-ltorch_cpu", "-ltorch_cuda", "-o", target]


class Build(BuildExtension):
    def build_extensions(self) -> None:
        if not shutil.which(get_cxx_compiler().split()[0]):
            raise SystemExit(
                f"torch_gemm needs a C++20 compiler, but '{get_cxx_compiler()}' was not found. "
                "Install g++ 11 or clang 14, or later, or name one in CXX."
            )
        super().build_extensions()

    def build_extension(self, ext: Extension) -> None:
        if ext.name != "torch_gemm._cuda":
            return super().build_extension(ext)
        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)
        if obstacle := cuda_obstacle():
            raise CompileError(f"The CUDA library cannot be built: {obstacle}.")
        if subprocess.run(nvcc_command(ext, str(target))).returncode:
            raise CompileError("nvcc failed to build the CUDA library.")


PRODUCT_OPS = ("torch/operand.cpp", "torch/*_ops.cpp")

cpu_library = CppExtension(
    "torch_gemm._cpu",
    sources("cpu/**/*.cpp", "python/*.cpp", "torch/schemas.cpp", "torch/cpu_*.cpp", *PRODUCT_OPS),
    depends=sources("**/*.h"),
    include_dirs=[str(CSRC)],
    extra_compile_args={"cxx": CXX_FLAGS},
    py_limited_api=True,
)

# The .cu file is not listed, or BuildExtension would fail the whole build over an unsuitable nvcc.
cuda_library = CppExtension(
    "torch_gemm._cuda",
    sources("cuda/*.cpp", "torch/cuda_device.cpp", *PRODUCT_OPS),
    py_limited_api=True,
    optional=CUDA_WANTED != "1",
)

builds_cuda = CUDA_WANTED == "1" or (CUDA_WANTED == "auto" and torch.version.cuda is not None)

setup(
    ext_modules=[cpu_library, cuda_library] if builds_cuda else [cpu_library],
    cmdclass={"build_ext": Build},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
