"""The CUDA sources on the CPU, through the emulator in tests/cuda/shim."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from torch.utils.cpp_extension import include_paths, library_paths

from torch_gemm.native import HAS_CUDA_LIBRARY

ROOT = Path(__file__).parents[1]
CSRC, HERE = ROOT / "csrc", ROOT / "tests/cuda"
KERNELS = [CSRC / "cuda/launch.cu", CSRC / "cuda/plan.cpp", HERE / "shim/emulator.cpp"]
TILED = {"fma", "f16", "bf16", "tf32_1x1", "tf32_2x1", "tf32_1x2", "tf32_2x2"}
# The suites of check_kernels.cpp, and the kernels that each must reach.
SUITES = {
    "layouts": TILED,
    "tails": TILED,
    "few_rows": {"stream", "stream/split"},
    "accuracy": {f"{kernel}/split" for kernel in TILED},
    "extreme_values": {"stream", "f16", "bf16", "fma/split", "tf32_2x1/split", "tf32_2x2/split"},
    "grids": {"stream", "fma", "fma/split"},
    "mixed": {"stream", "fma", "fma/split"},
}
pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")


def build(target, sources, flags, link_flags=()):
    # The fibers jump between stacks, which a shadow stack would forbid.
    command = ["g++", "-std=c++20", "-O1", "-fno-strict-aliasing", "-fcf-protection=none", *flags]

    def compile_one(source):
        built = target.parent / f"{source.stem}.o"
        includes = [f"-I{HERE / 'shim'}", f"-I{CSRC}"]
        subprocess.run([*command, *includes, "-xc++", "-c", source, "-o", built], check=True)
        return built

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_one, sources))
    subprocess.run([*command, *objects, *link_flags, "-o", target], check=True)
    return target


@pytest.fixture(scope="module")
def checker(tmp_path_factory):
    sanitizers = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    sanitizers += ["--param=asan-stack=0"]  # it cannot follow the fibers' stacks
    target = tmp_path_factory.mktemp("emulator") / "check_kernels"
    return build(target, [*KERNELS, HERE / "check_kernels.cpp"], sanitizers)


@pytest.mark.parametrize("suite", SUITES)
def test_cuda_kernels_against_float64_under_sanitizers(checker, suite):
    run = subprocess.run([checker, suite], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert set(run.stdout.split()) >= SUITES[suite]


@pytest.mark.skipif(HAS_CUDA_LIBRARY, reason="would define the ops of the real library again")
def test_cuda_ops_through_the_real_binding(tmp_path):
    binding = [
        HERE / "device_on_cpu.cpp",
        CSRC / "torch/operand.cpp",
        *CSRC.glob("torch/*_ops.cpp"),
    ]
    flags = ["-fPIC", "-fvisibility=hidden", "-DTORCH_TARGET_VERSION=0x020b000000000000"]
    library = build(
        tmp_path / "emulated.so",
        [*KERNELS, *binding],
        [*flags, *(f"-I{folder}" for folder in include_paths())],
        ["-shared", *(f"-L{folder}" for folder in library_paths()), "-ltorch_cpu"],
    )
    command = [sys.executable, HERE / "pytest_on_emulator.py", library, "tests/test_cuda_ops.py"]
    environment = os.environ | {"TORCH_GEMM_EMULATED": "1", "TORCH_GEMM_CASES": "60"}
    for code, chosen in [(None, "test"), ("0", "random or built"), ("75", "built")]:
        settings = environment | ({"EMULATED_CODE": code} if code else {})
        run = subprocess.run(
            [*command, "-k", chosen], cwd=ROOT, env=settings, capture_output=True, text=True
        )
        assert run.returncode == 0 and " passed" in run.stdout, run.stdout + run.stderr
