"""Memory for weights and arenas."""

from __future__ import annotations

import contextlib
import mmap

import numpy as np

from cellfuse.base.memory_report import format_bytes
from cellfuse.codegen.cpu.machine import CACHE_LINE
from cellfuse.runtime.capacity import OutOfMemoryError

_HUGE_PAGE = 2 << 20
_WORTH_A_HUGE_PAGE = 256 << 10


def allocate(size: int) -> np.ndarray:
    """Gives aligned bytes. Large blocks go on huge pages, since scattered small ones collide in the cache."""
    huge = size >= _WORTH_A_HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE")
    alignment = _HUGE_PAGE if huge else CACHE_LINE
    padded = (-(-size // alignment) + 1) * alignment
    try:
        if huge:
            pages = mmap.mmap(-1, padded, flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(OSError):  # a kernel without huge pages
                pages.madvise(mmap.MADV_HUGEPAGE)
        memory = np.frombuffer(pages, np.uint8) if huge else np.empty(padded, np.uint8)
    except (MemoryError, OSError, OverflowError) as error:
        raise OutOfMemoryError(f"the system refused a block of {format_bytes(size)}") from error
    start = -memory.ctypes.data % alignment
    return memory[start : start + padded - alignment]
