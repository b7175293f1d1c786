"""How a call's arrays reach the GPU and come back: NumPy through pinned memory, CuPy and PyTorch in place."""

from __future__ import annotations

import math
import sys
import threading
from collections.abc import Callable, Hashable, Sequence
from functools import cache, lru_cache
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime

from cellfuse.codegen.cuda.source import ALIGNMENT
from cellfuse.errors import BackendError, InputError
from cellfuse.runtime.capacity import OutOfMemoryError
from cellfuse.runtime.cuda.device import Device, OutputType


def transfer_for(
    inputs: Sequence[Any], outputs: Sequence[OutputType], gpu: Callable[[int], Device]
) -> _Transfer:
    """The first array that is on a GPU decides the device, the stream and the kind of the results."""
    resident = next((array for array in inputs if not isinstance(array, np.ndarray)), None)
    torch = sys.modules.get("torch")
    if resident is None:
        return _NumpyTransfer(gpu, runtime.getDevice(), None, inputs, outputs)
    if torch and isinstance(resident, torch.Tensor):
        ordinal = resident.get_device()
        # What PyTorch's own compiler calls; `torch.cuda.current_stream` takes microseconds.
        stream = _borrowed_stream(ordinal, torch._C._cuda_getCurrentRawStream(ordinal))
        return _TorchTransfer(gpu, ordinal, stream, inputs, outputs)
    ordinal = resident.device.id if isinstance(resident, cupy.ndarray) else resident.__dlpack_device__()[1]
    return _CupyTransfer(gpu, ordinal, None, inputs, outputs)


class _StreamHandle:
    def __init__(self, pointer: int) -> None:
        self.pointer = pointer

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.pointer


@lru_cache(256)
def _borrowed_stream(ordinal: int, pointer: int) -> Any:
    with cupy.cuda.Device(ordinal):
        return cupy.cuda.Stream.from_external(_StreamHandle(pointer)) if pointer else cupy.cuda.Stream.null


def _pinned(size: int) -> tuple[np.ndarray, int]:
    memory = cupy.cuda.alloc_pinned_memory(max(size, 1))
    return np.frombuffer(memory, np.uint8, size), memory.ptr


class _Transfer:
    def __init__(
        self,
        gpu: Callable[[int], Device],
        ordinal: int,
        stream: Any,
        inputs: Sequence[Any],
        outputs: Sequence[OutputType],
    ) -> None:
        self.device, self.ordinal, self.given, self.output_types = gpu(ordinal), ordinal, inputs, outputs
        self.queue = stream or cupy.cuda.get_current_stream(ordinal)
        per_thread = self.queue.ptr == runtime.streamPerThread
        self.stream: Hashable = (self.queue.ptr, threading.get_ident() if per_thread else 0)
        self.addresses: list[int] = []
        self.inputs: list[Any] = []  # kept alive until the work is queued
        self.outputs: list[Any] = []

    def __enter__(self) -> _Transfer:
        self.previous_ordinal = runtime.getDevice()
        if self.previous_ordinal != self.ordinal:
            runtime.setDevice(self.ordinal)
        self.queue.__enter__()
        try:
            self.prepare()
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self.queue.__exit__(None, None, None)
        if self.previous_ordinal != self.ordinal:
            runtime.setDevice(self.previous_ordinal)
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
                array = torch.from_dlpack(array)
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
        self.split, self.size = starts[len(self.given)], starts[-1]
        staging, self.host = _pinned(self.size)
        memory, self.base = self.device.allocate(self.size)
        views = [
            np.ndarray(shape, dtype, staging, start)
            for (shape, dtype), start in zip(types, starts, strict=False)
        ]
        for view, array in zip(views, self.given, strict=False):
            view[...] = array
        runtime.memcpyAsync(self.base, self.host, self.split, runtime.memcpyHostToDevice, self.queue.ptr)
        self.inputs, self.outputs = [staging, memory], views[len(self.given) :]
        self.addresses = [self.base + start for start in starts[:-1]]

    def results(self) -> list[Any]:
        down = (self.host + self.split, self.base + self.split, self.size - self.split)
        runtime.memcpyAsync(*down, runtime.memcpyDeviceToHost, self.queue.ptr)
        self.queue.synchronize()
        return [view.copy() for view in self.outputs]
