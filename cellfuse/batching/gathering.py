"""The results of several calls, put together as those of one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cellfuse.batching.frames import Stack
from cellfuse.errors import InputError
from cellfuse.runtime.arrays import dtype_of


class Gathered:
    def __init__(self, stack: Stack, names: Sequence[str]) -> None:
        self.stack, self.names, self.device = stack, names, stack.call.device
        self.arrays: list[Any] | None = None

    def put(self, where: Any, parts: Sequence[Any]) -> None:
        """Stores one call's results at a slice or an array of positions. It may keep `parts` themselves."""
        if self.arrays is None and all(len(part) == self.stack.count for part in parts):
            self.arrays = list(parts)
            return
        if self.arrays is None:
            types = [((self.stack.count, *x.shape[1:]), dtype_of(x)) for x in parts]
            self.arrays = [self.device.empty(*type_) for type_ in types]
        for name, whole, part in zip(self.names, self.arrays, parts, strict=True):
            if whole.shape[1:] != part.shape[1:]:
                raise InputError(
                    f"output {name!r} has the shape {list(whole.shape[1:])} for one frame and "
                    f"{list(part.shape[1:])} for another, so they do not stack. "
                    "Fix: give each frame to a call of its own."
                )
            self.device.put(whole, where, part)

    def results(self) -> list[Any]:
        assert self.arrays is not None
        return self.stack.call.for_caller(self.arrays)
