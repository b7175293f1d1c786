"""NumPy's arrays on the host, and the way to them from any other library's."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from cellfuse.base.tensor_info import dtype_named, dtype_of, is_torch
from cellfuse.codegen.cpu.machine import CACHE_LINE
from cellfuse.errors import InputError
from cellfuse.runtime import capacity
from cellfuse.runtime.arrays.device import Device

# DLPack's device types.
_HOST_DEVICES = (1, 3)  # plain and pinned memory
_CUDA_DEVICES = (2, 13)  # plain and managed memory
_NOTHING = nullcontext()


class Host(Device):
    is_host = True

    def _new(self, function: str, shape: tuple[int, ...], dtype: np.dtype) -> Any:
        if (size := math.prod(shape) * dtype.itemsize) < capacity.LARGE:
            return getattr(np, function)(shape, dtype)
        with capacity.room_for(size):
            return getattr(np, function)(shape, dtype)

    def aligned_like(self, example: Any, leading: Sequence[int] = ()) -> Any:
        shape, dtype = (*leading, *example.shape), dtype_of(example)
        memory = self.empty([math.prod(shape) * dtype.itemsize + CACHE_LINE], np.dtype(np.uint8))
        return np.ndarray(shape, dtype, memory, -memory.ctypes.data % CACHE_LINE)

    def gather(self, table: Any, rows: np.ndarray, destination: Any) -> None:
        np.take(table, rows, 0, destination, "clip")  # any other mode copies twice

    def entered(self) -> Any:
        return _NOTHING

    def take(self, array: Any) -> Any:
        return to_numpy(array)


HOST: Device = Host(-1)


def gpu_of(name: str, array: Any) -> int | None:
    """The number of the GPU that holds the array, or None for anything on the host."""
    if isinstance(array, np.ndarray) or not hasattr(array, "__dlpack_device__"):
        return None
    kind, number = array.__dlpack_device__()
    if kind not in _HOST_DEVICES + _CUDA_DEVICES:
        raise InputError(
            f"input {name!r} is on a device that is neither the host nor a CUDA GPU. "
            "Fix: copy it to the host."
        )
    return int(number) if kind in _CUDA_DEVICES else None


def to_numpy(array: Any) -> np.ndarray:
    """Gives any array as NumPy's. It is copied only from a GPU."""
    if is_torch(array):
        torch = sys.modules["torch"]
        if array.dtype is torch.bfloat16:
            return to_numpy(array.detach().view(torch.int16)).view(dtype_named("bfloat16"))
        return array.numpy(force=True)
    if (gpu := gpu_of("", array)) is None:
        return np.asarray(array)
    if not hasattr(array, "get"):
        return np.from_dlpack(array, device="cpu")
    from cellfuse.runtime.arrays.current import on_gpu

    with on_gpu(gpu):  # or CuPy, on its way back, makes a context on the thread's default GPU
        return np.asarray(array.get())
