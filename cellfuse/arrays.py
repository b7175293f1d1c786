"""The kinds of array that a caller may hold: NumPy, CuPy and PyTorch, on the host or on a GPU."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from cellfuse.errors import InputError
from cellfuse.tensor_info import dtype_named

# DLPack's device types.
_HOST_DEVICES = (1, 3)  # plain and pinned memory
_CUDA_DEVICES = (2, 13)  # plain and managed memory


def is_torch(array: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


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
    """Copies only what is on a GPU."""
    if is_torch(array):
        torch = sys.modules["torch"]
        if array.dtype is torch.bfloat16:
            return to_numpy(array.detach().view(torch.int16)).view(dtype_named("bfloat16"))
        return array.numpy(force=True)
    if gpu_of("", array) is None:
        return np.asarray(array)
    return np.asarray(array.get()) if hasattr(array, "get") else np.from_dlpack(array, device="cpu")


def to_torch(array: np.ndarray) -> Any:
    torch = sys.modules["torch"]
    if array.dtype.kind == "V":  # bfloat16, whose name is slow to ask for
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
