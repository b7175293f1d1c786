"""Which axes of a function's arrays get symbolic sizes."""

from __future__ import annotations

from collections.abc import Sequence

from cellfuse.base.concurrency import Recent
from cellfuse.dispatch.conditions import Free
from cellfuse.frontend.python.trace import FirstNumbers
from cellfuse.functions.arguments import Arguments, JoinedList

_KEPT_LENGTHS = 256


class Axes:
    """An axis is a number until a call shows it with another size. Weights thus stay fixed.

    Code that is made for a size of 1 would be slow for others, so it serves no other.
    """

    def __init__(self, names: Sequence[str], arguments: Arguments) -> None:
        self._fixed: dict[tuple[str, int], list[int | None]] = {}
        self.first_numbers: FirstNumbers = {}  # whole numbers likewise stay constants until they change
        self._first_batches = Recent[tuple[bytes, ...]](_KEPT_LENGTHS)
        # The length of a joined list is free from the start: it nearly always changes.
        counts = {id(leaf.counts) for leaf in arguments.leaves if isinstance(leaf, JoinedList)}
        for position, array in enumerate(arguments.arrays):
            for n in (position - 1, position) if id(array) in counts else ():
                self._fixed[names[n], arguments.arrays[n].ndim] = [None, *arguments.arrays[n].shape[1:]]

    def pattern(self, name: str, shape: Sequence[int]) -> tuple[int | Free, ...]:
        known = self._fixed.get((name, len(shape)), shape)
        fixed = self._fixed[name, len(shape)] = [
            a if a == b else None for a, b in zip(known, shape, strict=True)
        ]
        return tuple(
            size if size in (0, 1, kept) else Free(f"{name}.shape[{axis}]", size)
            for axis, (size, kept) in enumerate(zip(shape, fixed, strict=True))
        )

    def has_fixed_batches(self, arguments: Arguments) -> bool:
        """Whether joined lists have the first batch sizes seen at their lengths. Those stay numbers."""
        lists = [leaf.counts for leaf in arguments.leaves if isinstance(leaf, JoinedList)]
        lengths, batches = tuple(map(len, lists)), tuple(x.tobytes() for x in lists)
        return (self._first_batches.get(lengths) or self._first_batches.put(lengths, batches)) == batches
