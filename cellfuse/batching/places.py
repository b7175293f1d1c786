"""Where state and stacked results are kept: in NumPy on the host, or in the caller's library on a GPU."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np

from cellfuse.base.tensor_info import dtype_name, dtype_named, is_torch
from cellfuse.codegen.cpu.machine import CACHE_LINE
from cellfuse.dispatch.calling import place_of
from cellfuse.dispatch.signature import Call
from cellfuse.runtime import capacity
from cellfuse.runtime.arrays import to_numpy, to_torch

_HOST = np.zeros(0)
_NOTHING = nullcontext()


class Place:
    """The kind and device of one array, for making others like it."""

    def __init__(self, example: Any = _HOST) -> None:
        self.is_host, self.is_torch = isinstance(example, np.ndarray), is_torch(example)
        self.key = place_of(example)
        self.device: Any = getattr(example, "device", None)

    @classmethod
    def of_results(cls, call: Call) -> Place:
        if not call.on_gpu:
            return HOST
        first = call.arrays[call.on_gpu[0]]
        return cls(first if is_torch(first) else _to_cupy(first))

    @classmethod
    def of_state(cls, call: Call, target: str) -> Place:
        """With the target "cuda", state stays on the GPU even if frames come from the host."""
        return cls(_to_cupy(_HOST)) if target == "cuda" and not call.on_gpu else cls.of_results(call)

    def suits(self, call: Call) -> bool:
        """Whether results that are made here can go to the caller as they are."""
        return self.is_host != bool(call.on_gpu)

    def zeros(self, shape: Sequence[int], dtype: np.dtype) -> Any:
        return self._new("zeros", tuple(shape), dtype)

    def empty(self, shape: Sequence[int], dtype: np.dtype) -> Any:
        return self._new("empty", tuple(shape), dtype)

    def aligned_like(self, example: Any, leading: Sequence[int] = ()) -> Any:
        """Empty, with further axes in front. It starts at a cache line, so that no vector straddles two."""
        shape, dtype = (*leading, *example.shape), dtype_of(example)
        if not self.is_host:
            return self.empty(shape, dtype)
        memory = self.empty([math.prod(shape) * dtype.itemsize + CACHE_LINE], np.dtype(np.uint8))
        return np.ndarray(shape, dtype, memory, -memory.ctypes.data % CACHE_LINE)

    def _new(self, function: str, shape: tuple[int, ...], dtype: np.dtype) -> Any:
        if not self.is_host:
            with self.entered():
                if not self.is_torch:
                    return getattr(sys.modules["cupy"], function)(shape, dtype)
                torch = sys.modules["torch"]
                return getattr(torch, function)(shape, dtype=getattr(torch, dtype.name), device=self.device)
        if (size := math.prod(shape) * dtype.itemsize) < capacity.LARGE:
            return getattr(np, function)(shape, dtype)
        with capacity.room_for(size):
            return getattr(np, function)(shape, dtype)

    def take(self, array: Any) -> Any:
        """The array itself if it is here already."""
        if self.is_host:
            return to_numpy(array)
        if place_of(array) == self.key:
            return array
        with self.entered():
            if self.is_torch:
                return to_torch(np.array(to_numpy(array))).to(self.device)
            return _to_cupy(to_numpy(array))

    def put(self, destination: Any, where: Any, array: Any) -> None:
        """`array` may be anywhere, or a number."""
        with self.entered():
            destination[where] = array if isinstance(array, int) else self.take(array)

    def gather(self, table: Any, rows: np.ndarray, destination: Any) -> None:
        if self.is_host:
            np.take(table, rows, 0, destination, "clip")  # any other mode copies twice
        else:
            with self.entered():
                destination[...] = table[rows]

    def keeping_order(self, arrays: Any) -> Callable[[], None]:
        """For new arrays that outlive a call: what to call before each use, so that it waits for the last."""
        if self.is_host or (gpu := getattr(self.device, "index" if self.is_torch else "id", None)) is None:
            return lambda: None
        from cellfuse.runtime.cuda.current import StreamOrder

        return StreamOrder(gpu, arrays, self.is_torch).follow

    def entered(self) -> AbstractContextManager[Any]:
        """Around work on arrays that are here."""
        return _NOTHING if self.is_host else self._on_gpu()

    @contextmanager
    def _on_gpu(self) -> Iterator[None]:
        """CuPy works on the current GPU. What PyTorch makes in inference mode is read-only outside it."""
        try:
            with sys.modules["torch"].inference_mode(False) if self.is_torch else _current(self.device.id):
                yield
        except Exception as error:
            if type(error).__name__ != "OutOfMemoryError":
                raise
            raise capacity.explained(error, None) from None


HOST = Place()


def _to_cupy(array: Any) -> Any:
    from cellfuse.runtime.cuda.gpu import to_cupy

    return to_cupy(array)


def _current(gpu: int) -> AbstractContextManager[None]:
    from cellfuse.runtime.cuda.current import on_gpu

    return on_gpu(gpu)


def dtype_of(array: Any) -> np.dtype:
    return array.dtype if isinstance(array.dtype, np.dtype) else dtype_named(dtype_name(array))


def copy_of(array: Any) -> Any:
    if type(array) is np.ndarray:
        return array.copy()
    with Place(array).entered():
        return array.clone() if is_torch(array) else array.copy()


def packed(call: Call) -> dict[str, Any]:
    """The arrays as a bound call takes them."""
    return {
        name: x if name in call.on_gpu or (x.flags.c_contiguous and x.flags.aligned) else x.copy()
        for name, x in call.arrays.items()
    }


def for_caller(results: Sequence[Any], frame: Call) -> list[Any]:
    """As the kind of array that the frame came in."""
    if frame.on_gpu:
        return list(results)
    arrays = [x if type(x) is np.ndarray else to_numpy(x) for x in results]
    return list(map(to_torch, arrays)) if frame.from_torch else arrays
