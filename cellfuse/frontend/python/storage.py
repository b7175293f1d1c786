"""Which traced arrays share their elements, so that `x += y` changes what it changes in NumPy.

The array that is updated takes the new value, under all its names. Any other view of the same elements
is refused from then on, since whether NumPy would have shared them can depend on an array's layout.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from cellfuse.errors import InputError
from cellfuse.ir import scope
from cellfuse.ir.graph import Value, watermark
from cellfuse.ir.primitives import Slice, View
from cellfuse.ir.symbolic import Dim


@dataclass(eq=False)
class Storage:
    """The elements of one array and of all its views."""

    born: int = field(default_factory=watermark)
    written: list[Value] = field(default_factory=list)  # the region of each update
    updates: list[Value] = field(default_factory=list)  # and what it was given


@dataclass(eq=False)
class Extent:
    """The part of a storage that one traced array covers."""

    storage: Storage = field(default_factory=Storage)
    region: Value | None = None  # that part before the array's first update. Until then it is its value
    seen: int = 0  # how many of the storage's updates are known not to outdate the array

    def for_view(self) -> Extent:
        return Extent(self.storage, self.region, self.seen)

    def check_current(self, value: Value) -> None:
        written = self.storage.written
        if not all(_are_disjoint(self.region or value, other) for other in written[self.seen :]):
            raise InputError(
                "a traced array is used after a view of the same elements was updated in place. "
                "Fix: write a = a + b for a += b, or x = x.at[index].add(b) to change a part of x."
            )
        self.seen = len(written)

    def record_update(self, old: Value, new: Value) -> None:
        self.region = self.region or old
        self.storage.written.append(self.region)
        self.storage.updates.append(new)
        self.seen = len(self.storage.written)


def _slices_behind(value: Value) -> Iterator[tuple[Value, Slice]]:
    while isinstance(value.op, View):
        if isinstance(value.op, Slice):
            yield value.inputs[0], value.op
        (value,) = value.inputs


def _spans(op: Slice) -> Iterator[tuple[Dim, Dim]]:
    """The lowest and the highest position on each axis."""
    for start, step, size in zip(op.starts, op.steps, op.shape, strict=True):
        last = start + step * (size - 1)
        yield (start, last) if step > 0 else (last, start)


def _are_disjoint(a: Value, b: Value) -> bool:
    theirs = dict(_slices_behind(b))
    return any(
        scope.at_least(low, other_high + 1) or scope.at_least(other_low, high + 1)
        for whole, op in _slices_behind(a)
        if whole in theirs
        for (low, high), (other_low, other_high) in zip(_spans(op), _spans(theirs[whole]), strict=True)
    )
