"""What every array library's adapter provides."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from cellfuse.base.tensor_info import dtype_of
from cellfuse.runtime import capacity


@dataclass
class Device:
    """Where arrays are, and whose they are: NumPy's on the host, or CuPy's or PyTorch's on one GPU.

    The methods here suit a GPU, and NumPy's adapter replaces them.
    """

    gpu: int  # its number, or -1 for the host
    is_host = False

    def zeros(self, shape: Sequence[int], dtype: np.dtype) -> Any:
        return self._new("zeros", tuple(shape), dtype)

    def empty(self, shape: Sequence[int], dtype: np.dtype) -> Any:
        return self._new("empty", tuple(shape), dtype)

    def _new(self, function: str, shape: tuple[int, ...], dtype: np.dtype) -> Any:
        with self.entered():
            return self.allocate(shape, dtype, function)

    def aligned_like(self, example: Any, leading: Sequence[int] = ()) -> Any:
        """An empty array like the example, with further axes in front, that starts at a cache line."""
        return self.empty((*leading, *example.shape), dtype_of(example))

    def put(self, destination: Any, where: Any, array: Any) -> None:
        """Assigns to a part of an array on this device. The source may be on any device, or be an integer."""
        with self.entered():
            destination[where] = array if isinstance(array, int) else self.take(array)

    def gather(self, table: Any, rows: np.ndarray, destination: Any) -> None:
        with self.entered():
            destination[...] = table[rows]

    def keeping_order(self, arrays: Any) -> Callable[[], None]:
        """Gives a function to call before each use of these arrays, to wait for the use before."""
        if self.gpu < 0:
            return lambda: None
        from cellfuse.runtime.arrays.current import StreamOrder

        return StreamOrder(self.gpu, arrays, self.current_stream).follow

    @contextmanager
    def entered(self) -> Iterator[None]:
        """The context for any work on this device's arrays, which reports a lack of memory as ours."""
        with capacity.reporting(None), self._context():
            yield

    def _context(self) -> AbstractContextManager[Any]:
        raise NotImplementedError

    def take(self, array: Any) -> Any:
        """Copies an array to this device, unless it is there already."""
        raise NotImplementedError

    # A compiled call on a GPU uses the rest, while that GPU is the current one.

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype, function: str = "empty") -> Any:
        raise NotImplementedError

    def current_stream(self) -> Any:
        """The library's current CUDA stream on this GPU, as one of CuPy's streams."""
        raise NotImplementedError

    def adopt(self, array: Any) -> Any:
        """Gives any array as one of this library's. It is copied only from the host."""
        raise NotImplementedError

    # Functions of one of this library's arrays.
    contiguous: ClassVar[Callable[..., Any]]  # the array itself, or a copy that kernels can read
    number_of: ClassVar[Callable[..., int]]  # of the GPU that holds it
    address_of: ClassVar[Callable[..., int]]
