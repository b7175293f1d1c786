"""As much of CuPy's array as cellfuse and its tests use. NumPy does the work, in the current stream."""

import math
import operator
from functools import partial
from types import SimpleNamespace

import numpy as np

from tests.support.cupy_stand_in.machine import machine
from tests.support.cupy_stand_in.memory import pool
from tests.support.cupy_stand_in.streams import Device, Stream, get_current_stream


def _launch(work, *operands):
    """Queued work refers to the memory but does not own it, so the pool may hand that out again."""
    for x in operands:
        if isinstance(x, ndarray) and x.device.id != machine.current_gpu():
            raise ValueError(f"the array is on GPU {x.device.id}, which is not the current one")
    machine.submit(get_current_stream().ptr, partial(work, *map(_values, operands)))


def _values(x):
    """An index on the host is read at once."""
    if isinstance(x, tuple):
        return tuple(map(_values, x))
    return x.values if isinstance(x, ndarray) else x.copy() if isinstance(x, np.ndarray) else x


def _computed(function, *operands):
    with np.errstate(all="ignore"):
        like = np.asarray(
            function(*(np.zeros_like(x.values) if isinstance(x, ndarray) else x for x in operands))
        )
    result = empty(like.shape, like.dtype)
    _launch(lambda out, *values: np.copyto(out, function(*values)), result, *operands)
    return result


def _operator(function):
    return lambda *operands: _computed(function, *operands)


class ndarray:
    __module__ = "cupy"
    __hash__ = None

    def __init__(self, memory, values, gpu):
        self.memory, self.values, self.device = memory, values, Device(gpu)
        self.data = SimpleNamespace(ptr=values.ctypes.data)
        for name in ("shape", "dtype", "ndim", "size", "nbytes", "itemsize", "flags", "strides"):
            setattr(self, name, getattr(values, name))

    def _view(self, values):
        return ndarray(self.memory, values, self.device.id)

    def __array__(self, *arguments, **keywords):
        raise TypeError("a CuPy array is not converted implicitly. Use .get()")

    def __dlpack_device__(self):
        return 2, self.device.id

    def __dlpack__(self, stream=None):
        """The consumer's stream waits for the current one. The array itself stands for the capsule."""
        Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, stream or 0))).wait_event(
            get_current_stream().record()
        )
        return self

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        parts = index if isinstance(index, tuple) else (index,)
        if any(isinstance(x, list | np.ndarray | ndarray) for x in parts):
            return _computed(operator.getitem, self, index)
        return self._view(self.values[parts if ... in parts else (*parts, ...)])

    def __setitem__(self, index, value):
        if isinstance(value, np.ndarray) and value.ndim:
            raise ValueError("a NumPy array cannot be assigned to a CuPy array")
        _launch(operator.setitem, self, index, value)

    def get(self):
        with self.device:
            _launch(
                np.copyto, result := ndarray(None, np.empty(self.shape, self.dtype), self.device.id), self
            )
            get_current_stream().synchronize()
        return result.values

    def copy(self, order="C"):
        with self.device:
            result = empty(self.shape, self.dtype, order)
            result[...] = self
        return result

    def reshape(self, *shape):
        source = self if self.flags.c_contiguous else self.copy()
        return source._view(source.values.reshape(*shape))

    def transpose(self, *axes):
        return self._view(self.values.transpose(*axes))

    def astype(self, dtype):
        return _computed(lambda x: x.astype(dtype), self)

    __add__, __sub__, __mul__ = map(_operator, (operator.add, operator.sub, operator.mul))
    __radd__, __rmul__ = __add__, __mul__


def empty(shape, dtype=float, order="C"):
    shape = (shape,) if isinstance(shape, int) else tuple(shape)
    memory = pool.malloc(math.prod(shape) * np.dtype(dtype).itemsize)
    return ndarray(memory, np.ndarray(shape, dtype, memory.bytes, order=order), machine.current_gpu())


def full(shape, value, dtype=float):
    result = empty(shape, dtype)
    result[...] = value
    return result


def zeros(shape, dtype=float):
    return full(shape, 0, dtype)


def asarray(array):
    """Reads a host array at once, and does not wait for the copy."""
    if isinstance(array, ndarray):
        return array
    array = np.asarray(array)
    result = empty(array.shape, array.dtype, "F" if array.flags.fnc else "C")
    _launch(np.copyto, result, array)
    return result


def asfortranarray(array):
    return array.copy("F")


def from_dlpack(array):
    return array.__dlpack__(stream=get_current_stream().ptr)
