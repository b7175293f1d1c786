"""How a call's arrays reach the GPU and come back: NumPy through pinned memory, CuPy and PyTorch in place."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime

from cellfuse.codegen.cuda.source import ALIGNMENT
from cellfuse.errors import BackendError, InputError
from cellfuse.runtime.capacity import OutOfMemoryError
from cellfuse.runtime.cuda.current import Owned, enter_gpu, identity_of, leave_gpu, torch_stream, wait_for
from cellfuse.runtime.cuda.device import Device, OutputType


def transfer_for(
    inputs: Sequence[Any], outputs: Sequence[OutputType], gpu: Callable[[int], Device]
) -> _Transfer:
    """The first array that is on a GPU decides the device, the stream and the kind of the results."""
    resident = next((array for array in inputs if not isinstance(array, np.ndarray)), None)
    if resident is None:
        return _NumpyTransfer(gpu, runtime.getDevice(), None, inputs, outputs)
    if _is_tensor(resident):
        ordinal = resident.get_device()
        return _TorchTransfer(gpu, ordinal, torch_stream(ordinal), inputs, outputs)
    ordinal = resident.device.id if isinstance(resident, cupy.ndarray) else resident.__dlpack_device__()[1]
    return _CupyTransfer(gpu, ordinal, None, inputs, outputs)


def _is_tensor(array: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


def _pinned(size: int) -> tuple[np.ndarray, int]:
    memory = cupy.cuda.alloc_pinned_memory(max(size, 1))
    return np.frombuffer(memory, np.uint8, size), memory.ptr


class _Transfer:
    staged_bytes = 0

    def __init__(
        self,
        gpu: Callable[[int], Device],
        ordinal: int,
        stream: Any,
        inputs: Sequence[Any],
        outputs: Sequence[OutputType],
    ) -> None:
        self.device, self.ordinal, self.given, self.output_types = gpu(ordinal), ordinal, inputs, outputs
        self.cupy_queue = cupy.cuda.get_current_stream(ordinal)
        self.queue = self.cupy_queue if stream is None or stream.ptr == self.cupy_queue.ptr else stream
        self.stream = identity_of(self.queue)
        self.lender: Any = None  # the current stream of the other library, if some input is its own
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
            if self.lender is not None and self.lender.ptr != self.queue.ptr:
                wait_for(self.queue, self.lender)  # before it writes to that input, or reuses its memory
        finally:
            leave_gpu(self.previous_gpu)
        if error is None or isinstance(error, BackendError):
            return
        if kind.__name__ == "OutOfMemoryError" or "cudaErrorMemoryAllocation" in str(error):
            raise OutOfMemoryError(f"the GPU has no room ({error})") from None
        if kind.__module__.startswith(("cupy", "cuda")) or isinstance(error, ImportError):
            raise BackendError(
                f"CUDA failed: {error}. Fix: check the driver, and that the `cuda` extra is installed."
            ) from error

    def prepare(self) -> None:
        raise NotImplementedError

    def stage(self, address: int) -> None:
        raise NotImplementedError

    def mark(self) -> Any:
        return Owned(self.ordinal, self.queue.record(cupy.cuda.Event(disable_timing=True)))

    def wait_until(self, mark: Any) -> None:
        self.queue.wait_event(mark.resource)

    def _on_this_gpu(self, ordinal: int) -> None:
        if ordinal != self.ordinal:
            raise InputError(
                f"The inputs are on GPUs {self.ordinal} and {ordinal}. Fix: move them to one GPU."
            )

    def results(self) -> list[Any]:
        return self.outputs


class _CupyTransfer(_Transfer):
    def prepare(self) -> None:
        for array in self.given:
            if not isinstance(array, cupy.ndarray):
                if _is_tensor(array):
                    self.lender = torch_stream(self.ordinal)
                array = cupy.asarray(array) if isinstance(array, np.ndarray) else cupy.from_dlpack(array)
            self._on_this_gpu(array.device.id)
            usable = array.flags.c_contiguous and array.data.ptr % array.itemsize == 0
            self.inputs.append(array if usable else array.copy("C"))
        self.outputs = [cupy.empty(*x) if type(x) is tuple else x for x in self.output_types]
        self.addresses = [array.data.ptr for array in self.inputs + self.outputs]


@cache
def _torch_dtype(dtype: np.dtype) -> Any:
    return getattr(sys.modules["torch"], dtype.name)


class _TorchTransfer(_Transfer):
    """Memory comes from PyTorch's allocator, which knows the stream that the work is on."""

    def prepare(self) -> None:
        torch = sys.modules["torch"]
        for array in self.given:
            if isinstance(array, np.ndarray):
                array = torch.tensor(array.copy(), device=self.ordinal)
            elif not isinstance(array, torch.Tensor):
                array, self.lender = torch.from_dlpack(array), self.cupy_queue
            self._on_this_gpu(array.get_device())
            self.inputs.append(array.contiguous())
        self.outputs = [
            torch.empty(x[0], dtype=_torch_dtype(x[1]), device=self.ordinal) if type(x) is tuple else x
            for x in self.output_types
        ]
        self.addresses = [array.data_ptr() for array in self.inputs + self.outputs]


class _NumpyTransfer(_Transfer):
    """All inputs go up in one copy, and all outputs come down in another."""

    def prepare(self) -> None:
        types = [*((array.shape, array.dtype) for array in self.given), *self.output_types]
        starts = [0]
        for shape, dtype in types:
            starts.append(starts[-1] + -(-math.prod(shape) * dtype.itemsize // ALIGNMENT) * ALIGNMENT)
        self.starts, self.split, self.size = starts[:-1], starts[len(self.given)], starts[-1]
        self.staged_bytes = max(self.size, ALIGNMENT)
        staging, self.host = _pinned(self.size)
        views = [
            np.ndarray(shape, dtype, staging, start)
            for (shape, dtype), start in zip(types, starts, strict=False)
        ]
        for view, array in zip(views, self.given, strict=False):
            view[...] = array
        self.inputs, self.outputs = [staging], views[len(self.given) :]

    def stage(self, address: int) -> None:
        runtime.memcpyAsync(address, self.host, self.split, runtime.memcpyHostToDevice, self.queue.ptr)
        self.base, self.addresses = address, [address + start for start in self.starts]

    def results(self) -> list[Any]:
        down = (self.host + self.split, self.base + self.split, self.size - self.split)
        runtime.memcpyAsync(*down, runtime.memcpyDeviceToHost, self.queue.ptr)
        self.queue.synchronize()
        return [view.copy() for view in self.outputs]
