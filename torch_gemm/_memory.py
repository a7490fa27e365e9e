"""Hands the memory of replaced weights back to the operating system."""

import contextlib
import ctypes
import mmap
import sys

import numpy as np
from torch import Tensor

_libc = ctypes.CDLL(None) if sys.platform == "linux" else None
WORTH_TRIMMING = 1 << 22  # freed bytes; a trim walks the whole heap
_FILE_PAGE = np.uint64(1 << 61)  # in an entry of /proc/self/pagemap


def release_if_mapped(weight: Tensor) -> None:
    """Drops a weight's pages if they are a checkpoint file's, which other tensors keep mapped.

    Nothing is lost: whatever still reads such a page gets it from the file again. A page that was
    written to is no longer the file's, and then the weight is left alone.
    """
    if _libc is None or not weight.is_cpu or weight.untyped_storage().resizable():
        return
    first = -(-weight.data_ptr() // mmap.PAGESIZE)
    count = (weight.data_ptr() + weight.nbytes) // mmap.PAGESIZE - first
    with contextlib.suppress(OSError), open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
        pagemap.seek(first * 8)
        entries = np.frombuffer(pagemap.read(max(count, 0) * 8), np.uint64)
        if (entries & _FILE_PAGE).all():
            start, size = first * mmap.PAGESIZE, len(entries) * mmap.PAGESIZE
            _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


def trim_heap() -> None:
    """glibc keeps freed blocks of up to 32 MiB unless it is asked to return them."""
    if _libc is not None and hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)
