"""All that the executor asks of a GPU. CuPy and the emulator each provide it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np

from cellfuse.codegen.cuda.actions import Limits
from cellfuse.codegen.cuda.source import Launch, Module

OutputType: TypeAlias = Any  # a tuple of the shape and dtype to allocate, or an array on the device to fill
Launcher: TypeAlias = Callable[[int, np.ndarray], None]  # takes the number of blocks, and the packed argument


class UnfitError(Exception):
    """The device cannot hold this kernel, or its compiler rejects it."""


@dataclass(frozen=True)
class StridedMatrix:
    """A matrix in device memory. Its strides count elements."""

    address: int
    batch_stride: int
    row_stride: int
    column_stride: int
    dtype: np.dtype


class Transfer:
    """One call's arrays. While it is entered, their device and stream are the current ones.

    The defaults suit a device that does its work as soon as it is queued.
    """

    device: CudaDevice
    stream: Hashable = 0  # equal for the calls that the device runs in order
    queue: Any = None  # that stream itself
    addresses: list[int]  # on the device: the inputs, then the outputs
    staged_bytes = 0  # the device memory that host arrays pass through. If any, `stage` sets the addresses

    def stage(self, address: int) -> None:
        """Copies the inputs to the device memory that starts there."""

    def mark(self) -> Any:
        """Marks the end of the work that is queued so far."""
        return True

    def wait_until(self, mark: Any) -> None:
        """Makes this call's work wait for a mark on another stream."""

    def results(self) -> list[Any]:
        """The outputs, as the caller's kind of array. Only host arrays are waited for."""
        raise NotImplementedError


class CudaDevice(Protocol):
    name: str
    tunes: bool  # whether its times mean anything

    @property
    def refusals(self) -> tuple[type[Exception], ...]:
        """What a launch or a call of cuBLAS raises if the device does not take it."""

    @property
    def limits(self) -> Limits:
        """What the GPU can hold. Asking may create a context there, so only a call that runs on it asks."""

    def accepts(self, array: Any) -> bool: ...

    def transfer(
        self, inputs: Sequence[Any], outputs: Sequence[OutputType]
    ) -> AbstractContextManager[Transfer]: ...

    def allocate(self, size: int) -> tuple[Any, int]:
        """Gives new memory as its owner and its address. Dropping the owner waits for all streams."""

    def upload(self, data: np.ndarray) -> tuple[Any, int]:
        """Like `allocate`, for memory that holds this data when the call returns."""

    def read(self, address: int, size: int) -> bytes:
        """Copies bytes to the host, once the current stream has done its work."""

    def spills(self, module: Module) -> bool:
        """Whether some kernel keeps values in local memory."""

    def load(self, module: Module) -> dict[Launch, Launcher]:
        """Compiles the module. May be called from any thread. Raises `UnfitError`."""

    def capture(self, launches: Callable[[], None]) -> Callable[[], None] | None:
        """Records the launches with their arguments, without running them, to be replayed as one.

        Gives None if the recording broke, as it does when another thread waits for the whole device.
        """

    def gemm(
        self,
        matrices: Sequence[StridedMatrix],
        batch: int,
        rows: int,
        columns: int,
        inner: int,
        factor: float,
        adds: bool,
    ) -> None:
        """Writes the product of the first two matrices, times `factor`, to the third. Or it `adds` it."""

    def finish(self) -> None:
        """Waits for the current stream."""

    def seconds(self, work: Callable[[], None]) -> float: ...


def open_device(target: str) -> CudaDevice:
    """The emulator, or the current GPU. Creates no context. Raises `BackendError` if it cannot run here."""
    if target == "cuda-emulated":
        from cellfuse.runtime.cuda.emulator import emulator

        return emulator()
    from cellfuse.runtime.cuda.gpu import current_gpu

    return current_gpu()
