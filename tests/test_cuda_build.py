"""Building and loading the CUDA library, none of which needs a GPU."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from reference import ops
from torch.utils.cpp_extension import include_paths

import torch_gemm
from torch_gemm.native import HAS_CUDA_LIBRARY

ROOT = Path(__file__).parents[1]
NVCC = ["nvcc", "-std=c++20", "--expt-relaxed-constexpr", "-Werror=all-warnings", f"-I{ROOT}/csrc"]
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc on PATH")


def run(*command, cwd=None, **environment):
    """The exit status, and everything printed."""
    done = subprocess.run(
        command, cwd=cwd, env={**os.environ, **environment}, capture_output=True, text=True
    )
    return done.returncode, done.stdout + done.stderr


@needs_nvcc
@pytest.mark.parametrize("architecture", ["sm_75", "sm_80", "sm_90"])
def test_cuda_kernels_compile_without_local_memory(tmp_path, architecture):
    options = [f"-arch={architecture}", "-cubin", "-Xptxas=-v", "-o", tmp_path / "kernels.cubin"]
    status, log = run(*NVCC, *options, ROOT / "csrc/cuda/launch.cu")
    assert status == 0, log
    sizes = re.findall(r"(\d+) bytes (?:stack frame|spill)", log)
    assert set(sizes) == {"0"}, log


@needs_nvcc
def test_cuda_binding_compiles(tmp_path):
    options = ["-DUSE_CUDA", "-DTORCH_TARGET_VERSION=0x020b000000000000", "-o", tmp_path / "out.o"]
    options += ["-Xcompiler=-fvisibility=hidden"]
    options += [f"-I{folder}" for folder in include_paths()]
    status, log = run(*NVCC, *options, "-c", ROOT / "csrc/torch/cuda_device.cpp")
    assert status == 0, log


@pytest.mark.skipif(HAS_CUDA_LIBRARY, reason="the library is built")
def test_without_the_library_a_cuda_call_says_how_to_build_it():
    cuda, a = torch.DispatchKeySet(torch.DispatchKey.CUDA), torch.ones(2, 2)
    for op, arguments in [(ops.mm, ()), (ops.linear, ()), (ops._forward, (None, 0))]:
        with pytest.raises(RuntimeError, match="TORCH_GEMM_CUDA=1 pip install"):
            op.default.redispatch(cuda, a, a, *arguments)


@pytest.mark.parametrize("torch_cuda", [None, "13.0"])
def test_a_broken_cuda_library_raises_unless_torch_has_no_cuda(tmp_path, torch_cuda):
    package = shutil.copytree(Path(torch_gemm.__file__).parent, tmp_path / "torch_gemm")
    (package / "_cuda.abi3.so").write_text("not a library")
    script = f"import torch; torch.version.cuda = {torch_cuda!r}; import torch_gemm"
    status, log = run(sys.executable, "-c", script, cwd=tmp_path)
    assert (status != 0) == ("_cuda.abi3.so" in log) == (torch_cuda is not None), log


def test_a_wrong_cuda_switch_is_an_error():
    status, log = run(sys.executable, "-c", "import torch_gemm", TORCH_GEMM_TENSOR_CORES="yes")
    assert status != 0 and "TORCH_GEMM_TENSOR_CORES must be 0 or 1, not 'yes'" in log


def build_with(folder, release, **environment):
    """setup.py on a CUDA build of torch, with an nvcc that prints its arguments and fails."""
    if release:
        nvcc = folder / "bin/nvcc"
        nvcc.parent.mkdir()
        nvcc.write_text(f'#!/bin/sh\necho "release {release}, V" "$@"\n[ "$1" = --version ]\n')
        nvcc.chmod(0o755)
    script = """if True:
        import runpy, torch, torch.utils.cpp_extension as extension
        torch.version.cuda = "13.0"
        torch._C._cuda_getArchFlags = lambda: "sm_60 sm_75 sm_90a sm_120 compute_120"
        extension.BuildExtension.build_extension = lambda *_: None  # skips the CPU library
        runpy.run_path("setup.py")"""
    command = [sys.executable, "-c", script, "build_ext", "-b", folder, "-t", folder]
    return run(*command, cwd=ROOT, CUDA_HOME=str(folder), **environment)


@pytest.mark.parametrize(
    ("wanted", "release", "message"),
    [
        ("auto", "11.8", "is not of the major version"),
        ("auto", "13.0", "nvcc failed"),
        ("1", None, "was not found"),
    ],
)
def test_an_unusable_nvcc_fails_only_a_build_that_demands_cuda(tmp_path, wanted, release, message):
    status, log = build_with(tmp_path, release, TORCH_GEMM_CUDA=wanted)
    assert message in log and (status != 0) == (wanted == "1"), log


@pytest.mark.parametrize(
    ("asked", "codes"),
    [
        ("", {"sm_75", "sm_90", "sm_120", "compute_120"}),
        ("Ampere", {"sm_80", "sm_86", "compute_86"}),
        ("7.5;9.0a", {"sm_75", "sm_90a"}),
        ("Amber", set()),
    ],
)
def test_the_architectures_that_are_built(tmp_path, asked, codes):
    _, log = build_with(tmp_path, "13.0", TORCH_CUDA_ARCH_LIST=asked)
    assert set(re.findall(r",code=(\w+)", log)) == codes
    assert ("Unknown CUDA arch (Amber)" in log) == (not codes)
