"""As much of PyTorch on a GPU as the CUDA runtime uses: tensors, and a current stream that is not CuPy's."""

from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np

from tests.support.cupy_stand_in import arrays
from tests.support.cupy_stand_in.machine import machine
from tests.support.cupy_stand_in.streams import Stream, current


class Torch:
    """Takes the place of the module. Assign to `stream` to change its current stream."""

    float32, int32, int64 = np.float32, np.int32, np.int64

    def __init__(torch):
        torch.stream = Stream.null
        torch._C = SimpleNamespace(_cuda_getCurrentRawStream=lambda gpu: torch.stream.ptr)

        class Tensor:
            def __init__(self, array):
                self.array, self.shape, self.dtype = array, array.shape, array.dtype

            def get_device(self):
                return self.array.device.id

            def data_ptr(self):
                return self.array.data.ptr

            def contiguous(self):
                with torch.working():
                    return self if self.array.flags.c_contiguous else Tensor(self.array.copy())

            def __dlpack__(self, stream):
                with torch.working():
                    return self.array.__dlpack__(stream)

            def to_host(self):
                with torch.working():
                    return self.array.get()

        torch.Tensor = Tensor

    @contextmanager
    def working(self):
        gpu = machine.current_gpu()
        previous, current.streams[gpu] = current.streams[gpu], self.stream
        try:
            yield
        finally:
            current.streams[gpu] = previous

    def tensor(self, array, device):
        assert device == machine.current_gpu()
        with self.working():
            return self.Tensor(arrays.asarray(array))

    def empty(self, shape, dtype, device):
        assert device == machine.current_gpu()
        with self.working():
            return self.Tensor(arrays.empty(shape, dtype))

    def from_dlpack(self, array):
        return self.Tensor(array.__dlpack__(stream=self.stream.ptr))
