"""_large_result: memory for a large result on the CPU, from one that is no longer in use.

glibc returns large blocks to the system as they are freed, so each new one costs a page fault for
every 4 KiB, which can be a third of a layer's time. The pool holds ordinary storages, so a result
is an ordinary tensor that can be resized or shared.
"""

import os
import threading

import torch
from torch import Tensor

from ..native import ops
from ..torch_private import holders
from .registry import Op, library, register

MOST_BYTES, MOST_BLOCKS = 256 << 20, 16


class _Block:
    def __init__(self, size: int, dtype: torch.dtype, inference: bool) -> None:
        self.kind, self.nbytes = (size, dtype, inference), size * dtype.itemsize
        self.tensor = torch.empty(size, dtype=dtype, device="cpu")
        self.memory = self.tensor.untyped_storage()
        self.alone = holders(self.memory)

    def is_free(self) -> bool:
        """And still as it was made: its last user may have resized it, or shared it."""
        if holders(self.memory) != self.alone or self.memory.nbytes() != self.nbytes:
            return False
        return self.memory.resizable() and not self.tensor.is_shared()


_blocks: list[_Block] = []  # the last used is last
_lock = threading.Lock()


def _large_result(size: int, dtype: torch.dtype) -> Tensor:
    """The caller makes a tensor of its own on this one's storage."""
    kind = size, dtype, torch.is_inference_mode_enabled()
    with _lock:
        for block in reversed(_blocks):
            if block.kind == kind and block.is_free():
                _blocks.remove(block)
                _blocks.append(block)
                return block.tensor.detach()  # which holds the storage until the caller does
        block = _Block(*kind)
        if block.nbytes <= MOST_BYTES:
            _blocks.append(block)
        while len(_blocks) > MOST_BLOCKS or sum(each.nbytes for each in _blocks) > MOST_BYTES:
            del _blocks[0]
        return block.tensor.detach()


os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)
library.impl("_large_result", _large_result, "CompositeExplicitAutograd")
register(Op(ops._large_result.default))
