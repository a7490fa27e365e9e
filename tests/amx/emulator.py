"""Runs the installed library as if the processor had AMX. Needs AVX-512 and no real AMX.

    python tests/amx/emulator.py [pytest arguments]

runs pytest that way. The library looks for AMX once, so all this needs a process of its own.
"""

import contextlib
import ctypes
import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).resolve().parent
SOUND_CPU = {
    "has_tile": True,
    "has_bf16": True,
    "has_tf32": True,
    "has_palette": True,
    "enabled_in_xcr0": True,
    "grants_permission": True,
    "miscalculates": False,
}
COUNTERS = ("loads", "bf16_products", "tf32_products", "int8_products", "configured_threads")


def build(folder):
    """Compiles the emulator and returns its path."""
    path = Path(folder) / "amx_emulator.so"
    flags = ["-std=c++20", "-O2", "-mavx512f", "-fcf-protection=none", "-shared", "-fPIC", "-w"]
    compiler = os.environ.get("CXX", "c++").split()
    sources = sorted(HERE.glob("*.cpp"))
    subprocess.run(
        [*compiler, *flags, f"-I{HERE.parents[1] / 'csrc'}", *sources, "-o", path], check=True
    )
    return path


def load_ops():
    """Loads the library without importing torch_gemm, which would choose a path at once."""
    package = importlib.util.find_spec("torch_gemm").submodule_search_locations[0]
    torch.ops.load_library(next(Path(package).glob("_cpu.*so")))
    return torch.ops.fastgemm


class Emulator:
    def __init__(self, path, **differences):
        self.library = ctypes.CDLL(str(path))
        self.library.tile_counter.restype = ctypes.c_int64
        cpu = (ctypes.c_bool * len(SOUND_CPU)).in_dll(self.library, "emulated_cpu")
        cpu[:] = list((SOUND_CPU | differences).values())

    @contextlib.contextmanager
    def detecting(self):
        """Shows the emulated processor to the code inside, which runs very slowly."""
        self.library.emulate_tiles()
        self.library.start_stepping()
        try:
            yield
        finally:
            self.library.stop_stepping()

    def permission_requests(self):
        return ctypes.c_int.in_dll(self.library, "permission_requests").value

    def counters(self):
        return {name: self.library.tile_counter(index) for index, name in enumerate(COUNTERS)}


def run_pytest(emulator, arguments):
    class Plugin:
        @pytest.fixture
        def emulator(self):
            return emulator

    choose_path = load_ops()._current_isa.default
    with emulator.detecting():
        choose_path()
    # faulthandler would replace the SIGILL handler.
    return pytest.main(["-p", "no:faulthandler", *arguments], plugins=[Plugin()])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        path = os.environ.get("AMX_EMULATOR") or build(folder)
        sys.exit(run_pytest(Emulator(path), sys.argv[1:]))
