"""Memory from the operating system, and back to it."""

import contextlib
import ctypes
import fcntl
import mmap
import os
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator
from multiprocessing.reduction import DupFd
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage, nn

_libc = ctypes.CDLL(None) if sys.platform == "linux" else None
_FILE_PAGE = np.uint64(1 << 61)  # in an entry of /proc/self/pagemap


def _storage_on(buffer: memoryview) -> UntypedStorage:
    return torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage()


class Reservation:
    """Addresses that stay one weight's own, and cost memory only while a storage is using them.

    Libraries tell tied weights by their addresses, so no other weight may ever get the same.
    """

    def __init__(self, size: int, device: torch.device, lock: Any) -> None:
        self._size, self._device, self._lock, self._takers = size, device, lock, 0
        self._pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE) if device.type == "cpu" else None

    def take(self) -> UntypedStorage:
        """With the lock held, and once the last storage has gone."""
        if self._pages is None:
            return UntypedStorage(self._size, device=self._device)
        buffer = memoryview(self._pages)
        self._takers += 1
        weakref.finalize(buffer, self._release, self._pages, self._takers).atexit = False
        return _storage_on(buffer)

    def _release(self, pages: mmap.mmap, taker: int) -> None:
        with self._lock:
            if taker == self._takers:
                pages.madvise(mmap.MADV_DONTNEED)


class SharedFile:
    """Memory that several processes map. It costs nothing until one of them fills it."""

    def __init__(self, size: int, descriptor: Any = None) -> None:
        if descriptor is None:
            folder = "/dev/shm" if os.path.isdir("/dev/shm") else None
            with tempfile.TemporaryFile(dir=folder) as file:
                file.truncate(size + 1)
                self._descriptor = os.dup(file.fileno())
        else:
            self._descriptor = descriptor.detach()
        weakref.finalize(self, os.close, self._descriptor)
        self._size, self._bytes = size, memoryview(mmap.mmap(self._descriptor, size + 1))
        self.memory = _storage_on(self._bytes[:size])

    def __reduce__(self) -> Any:
        return SharedFile, (self._size, DupFd(self._descriptor))

    @property
    def filled(self) -> bool:
        return bool(self._bytes[self._size])

    @contextlib.contextmanager
    def filling(self, fill: Callable[[UntypedStorage], None]) -> Iterator[UntypedStorage]:
        """Keeps other processes out, and calls `fill` unless one of them has."""
        fcntl.lockf(self._descriptor, fcntl.LOCK_EX)
        try:
            if not self.filled:
                fill(self.memory)
            yield self.memory
            self._bytes[self._size] = 1
        finally:
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN)


def has_memory(t: Tensor) -> bool:
    ordinary = type(t) in (Tensor, nn.Parameter) and t.layout == torch.strided
    return ordinary and not t.is_meta and not t.is_nested and t.numel() > 0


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


class Heap:
    """glibc keeps freed blocks of up to 32 MiB unless it is asked to return them."""

    def __init__(self) -> None:
        self._untrimmed = 0

    def freed(self, size: int) -> None:
        self._untrimmed += size
        if self._untrimmed >= 1 << 22 and _libc and hasattr(_libc, "malloc_trim"):
            _libc.malloc_trim(0)  # which walks the whole heap
            self._untrimmed = 0
