"""Host memory that large results are copied straight into, and that serves again once the caller drops them.

It is ordinary memory, and is pinned only when it is used a second time. So results that a caller
collects pin nothing, and a result stays valid whether or not its block is still kept here.
"""

from __future__ import annotations

import math
import mmap
import os
import weakref
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from cellfuse.base.concurrency import fork_safe_lock
from cellfuse.runtime.arrays.current import CUDA_ERRORS, Owned, runtime

LARGE = 256 << 10  # bytes from which a copy of its own costs less than a second pass over the result
KEPT_BYTES = 512 << 20
_FOR_EVERY_GPU = 1  # cudaHostRegisterPortable


class Block(Owned):
    """Whoever copies into it holds it until the copy has ended."""

    def __init__(self, ordinal: int, size: int) -> None:
        self.is_pinned = False
        super().__init__(ordinal, None)
        memory = np.empty(size + mmap.PAGESIZE, np.uint8)  # on a huge page, a small result would hold 2 MB
        self.size, self.resource = size, memory[-memory.ctypes.data % mmap.PAGESIZE :][:size]
        self.borrower: Callable[[], np.ndarray | None] = lambda: None

    def lend(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        loan = np.frombuffer(self.resource.data, np.uint8)  # the base of every view of the result
        self.borrower = weakref.ref(loan)
        return np.ndarray(shape, dtype, loan)

    def pin(self) -> None:
        if not self.is_pinned:
            with suppress(*CUDA_ERRORS):  # a copy to memory that is not pinned is only slower
                runtime.hostRegister(self.resource.ctypes.data, self.size, _FOR_EVERY_GPU)
                self.is_pinned = True

    def release(self) -> None:
        if self.is_pinned:
            runtime.hostUnregister(self.resource.ctypes.data)


_blocks: list[Block] = []  # the last to be used comes last
_lock = fork_safe_lock()


def forget() -> None:
    """Unpins and drops every block. A forked child may not see pinned pages, or may take them over."""
    with _lock:
        _blocks.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=forget)


def borrow(ordinal: int, shape: tuple[int, ...], dtype: np.dtype) -> tuple[np.ndarray, Block]:
    """An array for a result, and the block that it lies in. The GPU `ordinal` is current."""
    size = 1 << (math.prod(shape) * dtype.itemsize - 1).bit_length()
    with _lock:
        idle = (x for x in reversed(_blocks) if x.size == size and x.borrower() is None)
        if block := next(idle, None):
            _blocks.remove(block)
            block.pin()
        block = block or Block(ordinal, size)
        _blocks.append(block)
        while sum(x.size for x in _blocks) > KEPT_BYTES:
            del _blocks[0]
        return block.lend(shape, dtype), block
