"""How a call's arrays reach the GPU and come back: NumPy through pinned memory, CuPy and PyTorch in place."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cellfuse.base.tensor_info import is_torch
from cellfuse.codegen.cuda.source import ALIGNMENT
from cellfuse.errors import BackendError, InputError
from cellfuse.runtime.arrays import Device
from cellfuse.runtime.arrays.cupy import CupyDevice
from cellfuse.runtime.arrays.current import Owned, cupy, enter_gpu, identity_of, leave_gpu, runtime, wait_for
from cellfuse.runtime.arrays.installing import what_to_install
from cellfuse.runtime.arrays.torch import TorchDevice
from cellfuse.runtime.capacity import OutOfMemoryError
from cellfuse.runtime.cuda import host_results
from cellfuse.runtime.cuda.device import CudaDevice, OutputType, Transfer


def transfer_for(
    inputs: Sequence[Any], outputs: Sequence[OutputType], gpu: Callable[[int], CudaDevice]
) -> _Transfer:
    """The first array that is on a GPU decides the device, the stream and the kind of the results."""
    resident = next((array for array in inputs if not isinstance(array, np.ndarray)), None)
    if resident is None:
        return _StagedTransfer(gpu, CupyDevice.current(), inputs, outputs)
    adapter = _adapter(resident)
    return _DirectTransfer(gpu, adapter(adapter.number_of(resident)), inputs, outputs)


def _adapter(array: Any) -> type[Device]:
    return TorchDevice if is_torch(array) else CupyDevice


def _pinned(size: int) -> tuple[np.ndarray, int]:
    memory = cupy.cuda.alloc_pinned_memory(max(size, 1))
    return np.frombuffer(memory, np.uint8, size), memory.ptr


class _Transfer(Transfer):
    def __init__(
        self,
        gpu: Callable[[int], CudaDevice],
        home: Device,
        inputs: Sequence[Any],
        outputs: Sequence[OutputType],
    ) -> None:
        self.device, self.home, self.ordinal = gpu(home.gpu), home, home.gpu
        self.given, self.output_types = inputs, outputs
        self.cupy_queue, stream = cupy.cuda.get_current_stream(home.gpu), home.current_stream()
        self.queue = self.cupy_queue if stream.ptr == self.cupy_queue.ptr else stream
        self.stream = identity_of(self.queue)
        self.lender: Any = None  # the other library's current stream, if that differs and it lent an input
        self.addresses: list[int] = []
        self.inputs: list[Any] = []  # kept alive until the work is queued
        self.outputs: list[Any] = []

    def __enter__(self) -> _Transfer:
        self.previous_gpu = enter_gpu(self.ordinal)
        try:
            self.prepare()  # first, since DLPack waits for the stream that is current in the lending library
            if self.queue is not self.cupy_queue:
                self.queue.use()  # the end of a `with` would undo the caller's own `use()`
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        try:
            if self.queue is not self.cupy_queue:
                self.cupy_queue.use()
            if self.lender is not None:
                wait_for(self.queue, self.lender)  # before it writes to that input, or reuses its memory
        finally:
            leave_gpu(self.previous_gpu)
        if error is None or isinstance(error, BackendError):
            return
        if kind.__name__ == "OutOfMemoryError" or "cudaErrorMemoryAllocation" in str(error):
            raise OutOfMemoryError(f"the GPU has no room ({error})") from None
        if kind.__module__.startswith(("cupy", "cuda")) or isinstance(error, ImportError):
            raise BackendError(
                f"CUDA failed: {error}. Fix: check the driver; if a library is missing, {what_to_install()}."
            ) from error

    def prepare(self) -> None:
        raise NotImplementedError

    def mark(self) -> Any:
        return Owned(self.ordinal, self.queue.record(cupy.cuda.Event(disable_timing=True)))

    def wait_until(self, mark: Any) -> None:
        self.queue.wait_event(mark.resource)

    def results(self) -> list[Any]:
        return self.outputs


class _DirectTransfer(_Transfer):
    """Kernels read the caller's arrays on the GPU, and write to new arrays of the same library."""

    def prepare(self) -> None:
        home = self.home
        for given in self.given:
            array = home.adopt(given)
            if array is not given and not isinstance(given, np.ndarray):
                stream = _adapter(given)(self.ordinal).current_stream()
                self.lender = self.lender if stream.ptr == self.queue.ptr else stream
            if (ordinal := home.number_of(array)) != self.ordinal:
                raise InputError(
                    f"The inputs are on GPUs {self.ordinal} and {ordinal}. Fix: move them to one GPU."
                )
            self.inputs.append(home.contiguous(array))
        self.outputs = [home.allocate(*x) if type(x) is tuple else x for x in self.output_types]
        self.addresses = list(map(home.address_of, self.inputs + self.outputs))


class _StagedTransfer(_Transfer):
    """All inputs go up in one copy, and small outputs come down in another. A large one has its own."""

    def prepare(self) -> None:
        self.types = [*((array.shape, array.dtype) for array in self.given), *self.output_types]
        sizes, count = [math.prod(shape) * dtype.itemsize for shape, dtype in self.types], len(self.given)
        self.large = [n for n in range(count, len(sizes)) if sizes[n] >= host_results.LARGE]
        self.starts, end = [0] * len(sizes), 0
        for n in sorted(range(len(sizes)), key=self.large.__contains__):
            self.starts[n], end = end, end + -(-sizes[n] // ALIGNMENT) * ALIGNMENT
        self.split = min(self.starts[count:], default=end)
        self.size = self.starts[self.large[0]] if self.large else end
        self.staged_bytes = max(end, ALIGNMENT)
        self.staging, self.host = _pinned(self.size)
        for n, array in enumerate(self.given):
            self._staged(n)[...] = array

    def _staged(self, n: int) -> np.ndarray:
        shape, dtype = self.types[n]
        return np.ndarray(shape, dtype, self.staging, self.starts[n])

    def stage(self, address: int) -> None:
        runtime.memcpyAsync(address, self.host, self.split, runtime.memcpyHostToDevice, self.queue.ptr)
        self.base, self.addresses = address, [address + start for start in self.starts]

    def _download(self, to: int, start: int, size: int) -> None:
        runtime.memcpyAsync(to, self.base + start, size, runtime.memcpyDeviceToHost, self.queue.ptr)

    def results(self) -> list[Any]:
        loans = {n: host_results.borrow(self.ordinal, *self.types[n]) for n in self.large}
        try:
            self._download(self.host + self.split, self.split, self.size - self.split)
            for n, (array, _) in loans.items():
                self._download(array.ctypes.data, self.starts[n], array.nbytes)
        finally:
            self.queue.synchronize()
        outputs = range(len(self.given), len(self.types))
        return [loans[n][0] if n in loans else self._staged(n).copy() for n in outputs]
