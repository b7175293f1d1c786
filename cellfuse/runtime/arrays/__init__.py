"""The arrays that a caller may hold, with one adapter for each library: NumPy, CuPy and PyTorch.

Only the adapters use a library's private names. CuPy's is imported on first use, as it imports CuPy.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from cellfuse.base.tensor_info import dtype_of as dtype_of
from cellfuse.base.tensor_info import is_torch
from cellfuse.runtime.arrays.device import Device
from cellfuse.runtime.arrays.numpy import HOST
from cellfuse.runtime.arrays.numpy import gpu_of as gpu_of
from cellfuse.runtime.arrays.numpy import to_numpy as to_numpy
from cellfuse.runtime.arrays.torch import TorchDevice


def device_of(array: Any) -> Device:
    """The device that makes more arrays like this one. CuPy does so for a library that has no adapter."""
    if isinstance(array, np.ndarray):
        return HOST
    if is_torch(array):
        return TorchDevice(array.get_device())
    from cellfuse.runtime.arrays.cupy import CupyDevice

    return CupyDevice(CupyDevice.number_of(array))


def device_key(array: Any) -> tuple[type, Any]:
    """A key that is equal for arrays of one type on one device. It is quick, and takes any object."""
    device = getattr(array, "device", None)
    return type(array), getattr(device, "id", device)  # CuPy's devices are not hashable


def copy_of(array: Any) -> Any:
    if type(array) is np.ndarray:
        return array.copy()
    with device_of(array).entered():
        return array.clone() if is_torch(array) else array.copy()


def concatenated(arrays: Sequence[Any]) -> Any:
    """Joins arrays along their first axis. Gives None unless they share a type, a dtype and a device."""
    if len(set(map(type, arrays))) != 1:
        return None
    library: Any = sys.modules.get(type(arrays[0]).__module__.partition(".")[0])
    checks_devices = library is np or is_torch(arrays[0])  # PyTorch refuses mixed devices itself
    try:
        if len({x.dtype for x in arrays}) == 1 and (checks_devices or len(set(map(device_key, arrays))) == 1):
            return library.concatenate(arrays)
    except (AttributeError, RuntimeError, ValueError):
        pass
    return None
