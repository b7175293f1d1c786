"""CuPy's arrays on a GPU. Those of other libraries than PyTorch become CuPy's through DLPack."""

from __future__ import annotations

from contextlib import AbstractContextManager
from operator import attrgetter
from typing import Any

import numpy as np

from cellfuse.runtime.arrays.current import cupy, on_gpu
from cellfuse.runtime.arrays.device import Device
from cellfuse.runtime.arrays.numpy import to_numpy


class CupyDevice(Device):
    address_of = attrgetter("data.ptr")

    @classmethod
    def current(cls) -> CupyDevice:
        return cls(cupy.cuda.runtime.getDevice())

    def _context(self) -> AbstractContextManager[Any]:
        return on_gpu(self.gpu)

    def take(self, array: Any) -> Any:
        if isinstance(array, cupy.ndarray) and array.device.id == self.gpu:
            return array
        with self.entered():
            return cupy.asarray(to_numpy(array))

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype, function: str = "empty") -> Any:
        return getattr(cupy, function)(shape, dtype)

    def current_stream(self) -> Any:
        return cupy.cuda.get_current_stream(self.gpu)

    def adopt(self, array: Any) -> Any:
        if isinstance(array, cupy.ndarray):
            return array
        return cupy.asarray(array) if isinstance(array, np.ndarray) else cupy.from_dlpack(array)

    def contiguous(self, array: Any) -> Any:
        return array if array.flags.c_contiguous and array.data.ptr % array.itemsize == 0 else array.copy("C")

    @staticmethod
    def number_of(array: Any) -> int:
        return array.device.id if isinstance(array, cupy.ndarray) else array.__dlpack_device__()[1]
