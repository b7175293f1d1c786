"""A call's checked arrays, and their values on the host."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cellfuse.runtime.arrays import HOST, Device, device_of, to_numpy
from cellfuse.runtime.arrays.torch import to_torch

MAX_KEPT_BYTES = 4096  # of an input whose values are remembered from call to call


@dataclass(frozen=True)
class Call:
    """A checked feed. Arrays on the host are NumPy's, and those on a GPU are the caller's own."""

    arrays: dict[str, Any]  # in the order of the graph's parameters
    on_gpu: tuple[str, ...] = ()
    from_torch: bool = False  # the caller gave PyTorch tensors on the host, and expects the same back

    @classmethod
    def of(cls, arrays: dict[str, Any]) -> Call:
        return cls(arrays, tuple(name for name, x in arrays.items() if type(x) is not np.ndarray))

    @property
    def device(self) -> Device:
        """Where the results go: to the first array that is on a GPU, or else to the host."""
        return device_of(self.arrays[self.on_gpu[0]]) if self.on_gpu else HOST

    def state_device(self, target: str) -> Device:
        """Where a stream keeps its state. With the target "cuda" that is a GPU, even for host frames."""
        if target != "cuda" or self.on_gpu:
            return self.device
        from cellfuse.runtime.arrays.cupy import CupyDevice

        return CupyDevice.current()

    def takes_results_from(self, device: Device) -> bool:
        """Whether results on that device can go to the caller as they are."""
        return device.is_host != bool(self.on_gpu)

    def contiguous(self) -> dict[str, Any]:
        """The arrays as a bound call takes them."""
        return {
            name: x if name in self.on_gpu or (x.flags.c_contiguous and x.flags.aligned) else x.copy()
            for name, x in self.arrays.items()
        }

    def for_caller(self, results: Sequence[Any]) -> list[Any]:
        """Gives results as the kind of array that the caller fed."""
        if self.on_gpu:
            return list(results)
        arrays = [x if type(x) is np.ndarray else to_numpy(x) for x in results]
        return list(map(to_torch, arrays)) if self.from_torch else arrays


class HostCopies(Mapping[str, np.ndarray]):
    """A call's arrays in NumPy. Those on a GPU are fetched only if they are read, and then once."""

    def __init__(self, call: Call) -> None:
        self.call, self.arrays = call, dict(call.arrays)

    def __getitem__(self, name: str) -> np.ndarray:
        array = self.arrays[name] = to_numpy(self.arrays[name])
        return array

    def __contains__(self, name: object) -> bool:
        return name in self.arrays

    def __iter__(self) -> Iterator[str]:
        return iter(self.arrays)

    def __len__(self) -> int:
        return len(self.arrays)


def are_short(values: Mapping[str, np.ndarray], names: Iterable[str]) -> bool:
    """Whether copies of these inputs, where the call has them, are small enough to keep."""
    return all(values[name].nbytes <= MAX_KEPT_BYTES for name in names if name in values)


def fingerprint(array: np.ndarray) -> bytes:
    """A few bytes that differ between arrays of one shape and type whenever their elements do."""
    data = array.tobytes()
    return data if len(data) <= MAX_KEPT_BYTES else hashlib.sha256(data).digest()
