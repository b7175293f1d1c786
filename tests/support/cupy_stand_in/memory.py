"""CuPy's memory: from the driver, from its pool, and pinned."""

import threading
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from tests.support.cupy_stand_in.machine import ALIGNMENT, PER_THREAD, CUDARuntimeError, machine, poisoned
from tests.support.cupy_stand_in.streams import get_current_stream


class OutOfMemoryError(MemoryError):
    __module__ = "cupy.cuda.memory"


class Memory:
    bytes = None

    def __init__(self, size):
        self.size, self.device_id, self.ptr = size, machine.current_gpu(), 0
        if size:
            self.bytes = machine.malloc(size)
            self.ptr = self.bytes.ctypes.data

    def __del__(self):
        if self.bytes is not None:
            machine.free(self.bytes, self.device_id)


@dataclass(eq=False)
class _Chunk:
    memory: Memory
    start: int
    size: int


class PooledMemory:
    """Goes back to its stream's free list at once, whatever work is still to use it."""

    def __init__(self, pool, key, chunk):
        self.returned, self.key, self.chunk = pool.returned, key, chunk
        self.ptr, self.bytes = chunk.memory.ptr + chunk.start, chunk.memory.bytes[chunk.start :][: chunk.size]

    def __del__(self):
        self.returned.append((self.key, self.chunk))


class MemoryPool:
    """Rounds sizes up to 512 bytes, and splits the smallest free chunk of the current stream that fits."""

    def __init__(self):
        self.free, self.returned, self.total, self.limit = defaultdict(list), [], 0, 0

    def _free_lists(self):
        while self.returned:
            key, chunk = self.returned.pop()
            for other in [x for x in self.free[key] if x.memory is chunk.memory]:
                if other.start + other.size == chunk.start or chunk.start + chunk.size == other.start:
                    self.free[key].remove(other)
                    chunk = _Chunk(chunk.memory, min(chunk.start, other.start), chunk.size + other.size)
            self.free[key].append(chunk)
        return self.free

    def malloc(self, size):
        size, handle = -(-max(size, 1) // ALIGNMENT) * ALIGNMENT, get_current_stream().ptr
        key = machine.current_gpu(), handle, handle == PER_THREAD and threading.get_ident()
        with machine.lock:
            free = self._free_lists()[key]
            chunk = min((x for x in free if x.size >= size), key=lambda x: x.size, default=None)
            if chunk is None:
                return PooledMemory(self, key, _Chunk(self._grow(size), 0, size))
            free.remove(chunk)
            if chunk.size > size:
                free.append(_Chunk(chunk.memory, chunk.start + size, chunk.size - size))
            return PooledMemory(self, key, _Chunk(chunk.memory, chunk.start, size))

    def _grow(self, size):
        for _ in range(2):
            if not 0 < self.limit < self.total + size:
                try:
                    memory = Memory(size)
                    self.total += size
                    return memory
                except CUDARuntimeError:
                    pass
            self.free_all_blocks()
        raise OutOfMemoryError(f"Out of memory allocating {size:,} bytes")

    def free_all_blocks(self):
        """A block stays while any part of it is in use."""
        with machine.lock:
            for free in self._free_lists().values():
                self.total -= sum(x.size for x in free if x.size == x.memory.size)
                free[:] = [x for x in free if x.size < x.memory.size]

    def total_bytes(self):
        return self.total

    def used_bytes(self):
        with machine.lock:
            return self.total - sum(x.size for free in self._free_lists().values() for x in free)

    def get_limit(self):
        return self.limit

    def set_limit(self, size):
        self.limit = size


class PinnedMemory(np.ndarray):
    """A buffer with a `ptr`. Its pool keeps a free list for each power of two, and knows no streams."""

    free, total = defaultdict(list), 0
    block = None

    @classmethod
    def allocate(cls, size):
        size = max(1 << (size - 1).bit_length(), ALIGNMENT)
        with machine.lock:
            if not cls.free[size]:
                machine.ensure_context()
                cls.free[size].append(poisoned(size))
                cls.total += size
            block = cls.free[size].pop()
        memory = block.view(cls)
        memory.block, memory.ptr = block, block.ctypes.data
        return memory

    def __del__(self):
        if self.block is not None:
            self.free[self.block.size].append(self.block)


def register(address, size, flags):
    machine.ensure_context()
    if any(address < start + length and start < address + size for start, length in registered.items()):
        raise CUDARuntimeError(712)
    registered[address] = size


registered = {}  # the host's own memory that is pinned
pool = MemoryPool()
