"""The checks of a frame, which is a feed without its state, and of frames stacked on a first axis."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cellfuse.base.seeds import SEED, Seeds
from cellfuse.base.tensor_info import TensorInfo, is_torch
from cellfuse.dispatch.call import Call, HostCopies
from cellfuse.dispatch.signature import Signature, describe
from cellfuse.errors import InputError
from cellfuse.runtime.arrays import to_numpy


class FrameSignature(Signature):
    unfeedable: Collection[str] = ()  # the model's inputs with a default that a stream along time keeps to

    def __init__(self, whole: Signature, state: Collection[str]) -> None:
        self.float64, self.constants, self.state = whole.float64, whole.constants, state
        self.seeds, self.is_random = whole.seeds, whole.is_random
        self.inputs, self.optional = (
            {name: info for name, info in group.items() if name not in state}
            for group in (whole.inputs, whole.optional)
        )
        self.accepted = self.inputs | self.optional

    def _check_names(self, feed: Mapping[str, Any]) -> None:
        for name in feed:
            if name in self.state:
                raise InputError(
                    f"input {name!r} is state, which is fed back for you. Fix: leave it out, and assign "
                    "the state to set it. If it is not state, pass state= with only the pairs that are."
                )
            if name in self.unfeedable:
                raise InputError(
                    f"input {name!r} has a default, so it cannot be fed with a block. "
                    "Fix: give its value to compile, with constants=."
                )
        super()._check_names(feed)


@dataclass(frozen=True)
class Stack:
    """Checked frames, stacked on a first axis. The inputs in `shared` lack that axis."""

    call: Call
    count: int
    shared: frozenset[str]

    def item(self, number: int) -> Call:
        return self.select(number).call

    def select(self, which: Any, shared: Collection[str] = ()) -> Stack:
        """The items at a slice or an array of positions. They must agree in the inputs newly `shared`."""
        arrays = {name: x if name in self.shared else x[which, ...] for name, x in self.call.arrays.items()}
        arrays |= {x: to_numpy(arrays[x] if x in self.shared else arrays[x][0]) for x in shared}
        count = len(range(self.count)[which]) if isinstance(which, slice) else np.size(which)
        on_gpu = tuple(name for name in self.call.on_gpu if type(arrays[name]) is not np.ndarray)
        return Stack(Call(arrays, on_gpu, self.call.from_torch), count, self.shared.union(shared))

    def example(self) -> Call:
        """The first item, or zeros like one."""
        if self.count:
            return self.item(0)
        arrays = dict(HostCopies(self.call))
        arrays |= {
            name: np.zeros(x.shape[1:], x.dtype) for name, x in arrays.items() if name not in self.shared
        }
        return Call(arrays, (), False)

    def values_of(self, names: Collection[str]) -> list[tuple[bytes, ...]] | None:
        """Each item's values for these inputs, or None if all items have the same."""
        columns = [to_numpy(self.call.arrays[name]) for name in names if name not in self.shared]
        if all((column == column[:1]).all() for column in columns):
            return None
        return [tuple(column[n, ...].tobytes() for column in columns) for n in range(self.count)]

    def kind(self, reads: Collection[str]) -> Hashable:
        """What decides whether these items can share a call, as `Stacker.attempt` takes it."""
        item = self.example()
        values = self.values_of(item.arrays.keys() & reads)
        return kind_of(item, reads), frozenset(values or ())


def kind_of(item: Call, reads: Collection[str]) -> Hashable:
    """Tells items apart by the values that decide their code, and by which axes are empty, 1 or longer."""
    return tuple(
        (name, *(min(size, 2) for size in x.shape), name in reads and to_numpy(x).tobytes())
        for name, x in item.arrays.items()
    )


class StackSignature(FrameSignature):
    """Checks stacked frames. `axis` says what their first axis runs over: "frames" or "streams"."""

    def __init__(self, whole: Signature, state: Collection[str], axis: str) -> None:
        super().__init__(whole, state)
        self.axis = axis
        self.inputs = self.fed  # `stack` adds the seeds, once it knows how many are needed
        self.stacked = {
            name: info if info.shape is None else replace(info, shape=(axis, *info.shape))
            for name, info in self.accepted.items()
        }

    def convert(self, info: TensorInfo, value: Any) -> Any:
        stacked = self.stacked[info.name]
        if type(value) is not np.ndarray or value.dtype != info.dtype:
            value = super().convert(replace(info, shape=None), value)
        if info.shape in ((), None) and value.ndim == 0:
            return value
        if stacked.shape is not None and value.ndim != len(stacked.shape):
            raise InputError(
                f"input {info.name!r} has the shape {list(value.shape)}, but must be {describe(stacked)}: "
                f"the model's shape, with an axis over {self.axis} in front. "
                f"Fix: stack the {self.axis} on a new first axis, as np.stack does."
            )
        return super().convert(stacked, value)

    def stack(self, frames: Any, count: int | None = None, is_run: bool = True) -> Stack:
        """Checks stacked frames. With `count`, there must be that many."""
        call = self._checked(frames)
        counts = {name: array.shape[0] for name, array in call.arrays.items() if array.ndim}
        if count is None and not counts:
            raise InputError("no input has an axis over frames. Fix: give one, or call step for each frame.")
        expected = next(iter(counts.values())) if count is None else count
        for name, given in counts.items():
            if given != expected:
                reason = (
                    f"{expected} are listed"
                    if count is not None
                    else f"{next(iter(counts))!r} has {expected}"
                )
                raise InputError(
                    f"input {name!r} has {given} {self.axis} on its first axis, but {reason}. "
                    f"Fix: give it the shape {[expected, *call.arrays[name].shape[1:]]}."
                )
        shared = frozenset(call.arrays.keys() - counts.keys())
        if self.is_random:
            from_torch = is_run and any(map(is_torch, frames.values()))
            seeds = (self.seeds if is_run else Seeds(0)).take(from_torch, expected)
            call = replace(call, arrays=call.arrays | {SEED: seeds})
        return Stack(call, expected, shared)
