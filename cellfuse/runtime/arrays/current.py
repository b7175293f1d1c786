"""A thread's current GPU and CUDA stream: changing the GPU without a trace, and ordering two streams.

This is the one module that imports CuPy, and says what to install if that fails.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from cellfuse.base.concurrency import once
from cellfuse.errors import BackendError
from cellfuse.runtime.arrays.installing import what_to_install

try:
    import cupy
    from cuda.bindings import driver
    from cupy.cuda import runtime
except ImportError as error:
    raise BackendError(
        f"The cuda target needs CuPy ({error}). Fix: {what_to_install()}; or use the cpu target."
    ) from error

CUDA_ERRORS = (runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError)

# The handles that mean another stream in each thread. With this variable, CuPy reads the null one so too.
_PER_THREAD = {runtime.streamPerThread}
if int(os.environ.get("CUPY_CUDA_PER_THREAD_DEFAULT_STREAM", "0")):
    _PER_THREAD.add(0)


def _checked(result: tuple[Any, ...]) -> Any:
    if int(result[0]):
        raise BackendError(f"CUDA failed: {result[0]!r}. Fix: check the driver, and that the GPU is free.")
    return result[-1]


@once
def _primary_context(ordinal: int) -> Any:
    return _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(ordinal))))


def enter_gpu(ordinal: int) -> int | None:
    """Makes a GPU current, and returns what `leave_gpu` needs.

    Going back with `cudaSetDevice`, as `cupy.cuda.Device` does, would create a context on a GPU that is
    current only by default, which takes hundreds of megabytes there. The driver's stack of contexts does not.
    """
    if (previous := runtime.getDevice()) == ordinal:
        return None
    _checked(driver.cuCtxPushCurrent(_primary_context(ordinal)))
    return int(previous)


def leave_gpu(previous: int | None) -> None:
    if previous is not None:
        _checked(driver.cuCtxPopCurrent())
        if runtime.getDevice() != previous:  # the runtime may recall a `cudaSetDevice` that CuPy made since
            runtime.setDevice(previous)


@contextmanager
def on_gpu(ordinal: int) -> Iterator[None]:
    previous = enter_gpu(ordinal)
    try:
        yield
    finally:
        leave_gpu(previous)


class Owned:
    """Keeps CuPy's memory, graph or event, and frees it with its own GPU current, on whichever thread."""

    def __init__(self, ordinal: int, resource: Any) -> None:
        self.ordinal, self.resource = ordinal, resource

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        if not is_finalizing():
            with suppress(*CUDA_ERRORS), on_gpu(self.ordinal):  # a forked child can make no CUDA call
                self.release()

    def release(self) -> None:
        self.resource = None


class _StreamHandle:
    def __init__(self, pointer: int) -> None:
        self.pointer = pointer

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.pointer


def borrowed_stream(pointer: int) -> Any:
    """Another library's CUDA stream, as one of CuPy's."""
    return cupy.cuda.Stream.from_external(_StreamHandle(pointer)) if pointer else cupy.cuda.Stream.null


def identity_of(stream: Any) -> Hashable:
    """Equal for the same queue of work. Keep the stream with it, or CUDA may give its handle to another."""
    return stream.ptr, threading.get_ident() if stream.ptr in _PER_THREAD else 0


def wait_for(earlier: Any, later: Any) -> None:
    """Makes the stream `later` wait for what `earlier` holds now. The host does not wait."""
    # Another thread's default stream has no handle here, but it takes turns with the null stream.
    earlier, later = (cupy.cuda.Stream.null if x.ptr in _PER_THREAD else x for x in (earlier, later))
    later.wait_event(earlier.record(cupy.cuda.Event(disable_timing=True)))


class StreamOrder(Owned):
    """Keeps the work on some long-lived arrays in order, when the caller changes the current CUDA stream.

    Make it on the stream where the arrays were allocated. Both CuPy and PyTorch hand freed memory straight
    back to that stream, so it waits for the last one that used the arrays before they go.
    """

    def __init__(self, ordinal: int, arrays: Any, current_stream: Callable[[], Any]) -> None:
        super().__init__(ordinal, arrays)
        self._current = current_stream
        self._first = self._last = current_stream()
        self._first_identity = self._last_identity = identity_of(self._first)

    def follow(self) -> None:
        """Call this before each use of the arrays, from one thread at a time."""
        stream = self._current()
        if (identity := identity_of(stream)) != self._last_identity:
            with on_gpu(self.ordinal):
                wait_for(self._last, stream)
            self._last, self._last_identity = stream, identity

    def release(self) -> None:
        if self._last_identity != self._first_identity:
            wait_for(self._last, self._first)
        self.resource = self._first = self._last = None
