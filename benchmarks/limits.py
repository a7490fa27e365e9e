"""This machine's limits, as calls that are timed in the same rounds as the libraries."""

import ctypes
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch.utils.cpp_extension import get_cxx_compiler

_CACHE_SIZES = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")  # as in "32768K"
# Data that is walked through in this amount comes from memory.
COLD_BYTES = min(4 * 1024 * max(int(size.read_text()[:-2]) for size in _CACHE_SIZES), 2**29)


def limit_probes(*kinds: str) -> dict[str, Callable[[], int]]:
    """For "memory" and these kinds of arithmetic. Each returns the bytes or operations it did."""
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder) / "limits.so"
        flags = ["-O2", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"]
        source = Path(__file__).with_suffix(".cpp")
        subprocess.run([get_cxx_compiler(), *flags, source, "-o", built], check=True)
        library = ctypes.CDLL(str(built))

    def probe(name: str, *arguments: object) -> Callable[[], int]:
        function = getattr(library, name)
        function.restype = ctypes.c_int64
        return partial(function, torch.get_num_threads(), *arguments)

    # NumPy asks for huge pages, which are the fastest to read.
    memory = np.ones(COLD_BYTES, np.uint8).ctypes.data_as(ctypes.c_void_p)
    probes = {f"{kind} limit": probe(f"{kind}_operations") for kind in kinds}
    return probes | {"memory limit": probe("read_bytes", memory, ctypes.c_int64(COLD_BYTES))}
