"""The `cuda` and `cuda-emulated` targets: one executor, over a GPU or its emulator."""

from cellfuse.runtime.cuda.device import open_device
from cellfuse.runtime.cuda.executor import CudaExecutable, sources

__all__ = ["CudaExecutable", "open_device", "sources"]
