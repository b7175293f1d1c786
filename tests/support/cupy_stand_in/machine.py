"""CUDA as the stand-in models it: GPUs, contexts, streams, events, graphs and memory.

Work is as late as CUDA allows. It stays in its stream until the host waits for it, or for something that
depends on it. So a wait that is missing always shows, as a result made of stale or poisoned memory.
"""

import ctypes
import itertools
import threading
from collections import Counter, deque
from dataclasses import dataclass, field
from functools import partial
from weakref import WeakSet, WeakValueDictionary

import numpy as np

from cellfuse.codegen.cuda.actions import H100, Limits
from cellfuse.runtime.cuda.emulator import POISON

LEGACY, PER_THREAD = 1, 2  # handles of the default streams. 0 is the legacy one too
ALIGNMENT = 512
STATUSES = {
    712: "cudaErrorHostMemoryAlreadyRegistered",
    1: "cudaErrorInvalidValue",
    2: "cudaErrorMemoryAllocation",
    400: "cudaErrorInvalidResourceHandle",
    900: "cudaErrorStreamCaptureUnsupported",
    901: "cudaErrorStreamCaptureInvalidated",
}


class CUDARuntimeError(RuntimeError):
    __module__ = "cupy_backends.cuda.api.runtime"

    def __init__(self, status):
        super().__init__(STATUSES[status])
        self.status = status


class CUDADriverError(RuntimeError):
    __module__ = "cupy_backends.cuda.api.driver"


@dataclass(frozen=True)
class Card:
    name: str
    major: int
    limits: Limits


CARDS = [Card("H100", 9, H100), Card("H100", 9, H100), Card("T4", 7, Limits(40, 64 << 10, major=7))]


class Queue:
    """One stream's work. A mark is a queue with a count, and is reached when that much of it has run."""

    def __init__(self, gpu, blocking):
        self.gpu, self.blocking = gpu, blocking
        self.pending, self.finished = deque(), 0
        self.captured, self.invalidated = None, False

    @property
    def mark(self):
        return self, self.finished + len(self.pending)


class _Thread(threading.local):
    def __init__(self):
        self.contexts = [None]  # a stack, of GPU numbers
        self.default_queues = {}


@dataclass
class Machine:
    contexts: set = field(default_factory=set)  # the GPUs that have one
    capacity: int = 1 << 32  # of all GPUs together
    allocated: int = 0
    counts: Counter = field(default_factory=Counter)  # of calls, by name
    before_launch: object = None  # called at each launch, for a test to interfere

    def __post_init__(self):
        self.lock, self.thread = threading.RLock(), _Thread()
        self.legacy = [Queue(gpu, blocking=True) for gpu in range(len(CARDS))]
        self.queues, self.busy = WeakSet(self.legacy), set()
        self.handles = WeakValueDictionary()  # of the streams that exist
        self.running, self.freed = False, []

    def current_gpu(self):
        return self.thread.contexts[-1] or 0

    def set_gpu(self, gpu):
        """Since CUDA 12 this creates the GPU's context at once."""
        self.thread.contexts[-1] = gpu
        self.contexts.add(gpu)

    def ensure_context(self):
        """What nearly every call of the runtime begins with."""
        self.set_gpu(gpu := self.current_gpu())
        return gpu

    def create_stream(self, blocking):
        """Takes the lowest free handle, since CUDA too hands out that of a destroyed stream again."""
        with self.lock:
            handle = next(n for n in itertools.count(16) if n not in self.handles)
            owner = self.handles[handle] = StreamOwner(handle, self._new_queue(blocking))
            return owner

    def _new_queue(self, blocking):
        self.queues.add(queue := Queue(self.ensure_context(), blocking))
        return queue

    def queue(self, handle):
        gpu = self.ensure_context()
        if handle in (0, LEGACY):
            return self.legacy[gpu]
        with self.lock:
            if handle == PER_THREAD:
                queues = self.thread.default_queues
                return queues.get(gpu) or queues.setdefault(gpu, self._new_queue(blocking=True))
            if handle not in self.handles:
                raise CUDARuntimeError(400)
            return self.handles[handle].queue

    def submit(self, handle, work=None, after=()):
        """Returns the mark of its end. The legacy stream takes turns with all blocking streams of its GPU."""
        with self.lock:
            queue = self.queue(handle)
            if queue.gpu != self.current_gpu():
                raise CUDARuntimeError(400)
            if queue.captured is not None:
                if queue.invalidated:
                    raise CUDADriverError("CUDA_ERROR_STREAM_CAPTURE_INVALIDATED")
                return queue.captured.append(work)
            legacy = self.legacy[queue.gpu]
            others = (
                [x for x in self.busy if x.gpu == queue.gpu and x.blocking] if queue is legacy else [legacy]
            )
            queue.pending.append((work, [*after, *(x.mark for x in others if queue.blocking)]))
            self.busy.add(queue)
            return queue.mark

    def reach(self, mark):
        """Runs the least work that gets there."""
        with self.lock:
            self.running, wanted = True, [mark]
            try:
                while wanted:
                    queue, count = wanted[-1]
                    if queue.finished >= count:
                        wanted.pop()
                    elif missing := [x for x in queue.pending[0][1] if x[0].finished < x[1]]:
                        wanted += missing
                    else:
                        work, _ = queue.pending.popleft()
                        queue.finished += 1
                        work and work()
            finally:
                self.running = False
                self.busy = {queue for queue in self.busy if queue.pending}

    def synchronize_stream(self, handle):
        self.counts["wait"] += 1
        if (queue := self.queue(handle)).captured is not None:
            queue.invalidated = True
            raise CUDARuntimeError(900)
        self.reach(self.submit(handle))

    def synchronize_gpu(self):
        """No capture survives this, on whichever thread it is."""
        gpu = self.ensure_context()
        with self.lock:
            capturing = [queue for queue in self.queues if queue.gpu == gpu and queue.captured is not None]
            for queue in capturing:
                queue.invalidated = True
            if capturing:
                raise CUDARuntimeError(900)
            self.drain(gpu)

    def drain(self, gpu):
        """The stream with the least work goes first, as it might on a GPU."""
        self.counts["wait"] += 1
        with self.lock:
            for queue in sorted(self.busy, key=lambda queue: len(queue.pending)):
                if queue.gpu == gpu:
                    self.reach(queue.mark)

    def malloc(self, size):
        self.ensure_context()
        with self.lock:
            if self.allocated + size > self.capacity:
                raise CUDARuntimeError(2)
            self.allocated += size
            self.counts["malloc"] += 1
        return poisoned(size)

    def free(self, block, gpu):
        """Waits for the GPU. The garbage collector may get here in the middle of some work."""
        self.ensure_context()
        with self.lock:
            self.allocated -= block.size
            if self.running:
                self.freed.append(block)
            else:
                self.drain(gpu)

    def copy(self, destination, source, size, handle):
        self.submit(handle, partial(ctypes.memmove, destination, source, size))


@dataclass
class StreamOwner:
    """The stream is destroyed when this goes, but its work still runs."""

    handle: int
    queue: Queue


def poisoned(size):
    memory = np.full((size + ALIGNMENT) // 4 + 1, POISON).view(np.uint8)
    return memory[-memory.ctypes.data % ALIGNMENT :][:size]


machine = Machine()
