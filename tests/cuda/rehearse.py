"""Runs the whole of .ci/gpu without a GPU: python tests/cuda/rehearse.py

It works in a copy of the tree, with stand-ins for nvcc and compute-sanitizer. The first builds the
sources that it is given for the emulator, so the times that the benchmarks print mean nothing.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
NVCC = """#!/bin/bash
[ "$1" = --version ] && exec echo "release 13.0, V"
for word; do
  case $word in
    */cuda_device.cpp) kept+=(tests/cuda/device_on_cpu.cpp tests/cuda/shim/emulator.cpp) ;;
    -Xcompiler=*|--*|-gencode*|-ltorch_cuda|-DUSE_CUDA|-O2) ;;
    *) kept+=("$word") ;;
  esac
done
exec g++ -O1 -fPIC -fvisibility=hidden -fno-strict-aliasing -fcf-protection=none \\
  -Itests/cuda/shim -xc++ "${kept[@]}"
"""
SANITIZER = """#!/bin/bash
while [[ $1 = --* ]]; do shift 2; done
exec "$@"
"""


def main(work):
    tree, tools, out = work / "tree", work / "bin", work / "out"
    left_out = shutil.ignore_patterns(".venv", ".git", "build", "*.so", "*.egg-info", ".*_cache")
    shutil.copytree(ROOT, tree, ignore=left_out)
    tools.mkdir()
    for name in ("pretend/sitecustomize.py", "gpu_only_ops.py"):
        shutil.copy(tree / "tests/cuda" / name, tree)
    for name, text in {"nvcc": NVCC, "compute-sanitizer": SANITIZER}.items():
        (tools / name).write_text(text)
        (tools / name).chmod(0o755)
    path = os.pathsep.join([str(tools), str(Path(sys.executable).parent), os.environ["PATH"]])
    settings = {"PATH": path, "CUDA_HOME": str(work), "OUT": str(out), "OMP_NUM_THREADS": "1"}
    settings |= {"TORCH_GEMM_EMULATED": "1", "TORCH_GEMM_CASES": "60"}
    subprocess.run([tree / ".ci/gpu", "--largest", "3e5"], env=os.environ | settings, check=True)
    assert json.loads((out / "gpu.json").read_text())["records"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
