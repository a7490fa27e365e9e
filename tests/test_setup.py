"""What a user reads when the build or the import cannot work."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
OLD_TORCH = "import runpy, torch; torch.__version__ = type(torch.__version__)('2.9.1'); "


def last_line_of_failure(*arguments, **environment):
    command, env = [sys.executable, *arguments], os.environ | environment
    run = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert run.returncode != 0
    return run.stderr.splitlines()[-1]


@pytest.mark.parametrize("step", ["import torch_gemm", "runpy.run_path('setup.py')"])
def test_an_old_torch_is_named(step):
    message = last_line_of_failure("-c", OLD_TORCH + step)
    assert message.endswith("torch_gemm needs torch 2.11 or later, but found 2.9.1.")


def test_a_missing_compiler_is_named(tmp_path):
    build = ["setup.py", "build_ext", "--build-temp", tmp_path, "--build-lib", tmp_path]
    message = last_line_of_failure(*build, CXX="no-such-compiler")
    assert message.startswith("torch_gemm needs a C++20 compiler, but 'no-such-compiler' was not")
