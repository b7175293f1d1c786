"""A pool's open streams, and where the state of each one is.

The results of a step are kept as they are, so the same streams can be stepped again without a copy. They
are written to the table, which has a row for each stream, only when the company changes.
"""

from __future__ import annotations

import itertools
import operator
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from cellfuse.arrays import dtype_name, to_numpy
from cellfuse.errors import InputError
from cellfuse.streaming.places import HOST, Place
from cellfuse.tensor_info import dtype_named

Group = tuple[int, ...]  # of streams
State = dict[str, Any]

# For all pools, so that one refuses the streams of another.
_numbers = itertools.count(1)


class Roster:
    def __init__(self) -> None:
        self.rows: dict[int, int] = {}  # by stream
        self._free: list[int] = []
        self._table: State | None = None  # from when the shapes are known
        self._capacity, self._place = 0, HOST
        self._latest: dict[Group, State] = {}  # newer than the table
        self._last: Group = ()  # known to be open and distinct

    def checked(self, streams: Any) -> Group:
        try:
            listed = tuple(streams.tolist() if isinstance(streams, np.ndarray) else streams)
            if listed == self._last:
                return self._last
            listed = tuple(map(operator.index, listed))
        except TypeError:
            raise InputError(
                f"{streams!r:.60} is no list of streams. Fix: give what pool.open() gave."
            ) from None
        distinct = set(listed)
        if not self.rows.keys() >= distinct:
            raise InputError(
                f"stream {min(distinct - self.rows.keys())} is not open in this pool. "
                "Fix: give what its open() gave, and nothing that has been closed."
            )
        if len(distinct) < len(listed):
            ((twice, _),) = Counter(listed).most_common(1)
            raise InputError(f"stream {twice} is listed twice. Fix: give its second frame to another step.")
        self._last = listed
        return listed

    def open(self, state: State | None) -> int:
        if state is not None:
            self.prepare(self._place, lambda: state)
            for name, example in self.example().items():
                if tuple(example.shape) != state[name].shape:
                    raise InputError(
                        f"the state {name!r} has the shape {list(state[name].shape)}, but this pool's "
                        f"streams have {list(example.shape)}. Fix: open it in another pool."
                    )
        if not self._free:
            self._grow()
        self._write(self._free[-1], state)
        stream = next(_numbers)
        self.rows[stream] = self._free.pop()
        return stream

    def close(self, stream: int) -> None:
        self._flush()
        self._free.append(self.rows.pop(stream))
        self._last = ()

    def reset(self, stream: int) -> None:
        self._flush()
        self._write(self.rows[stream], None)

    def read(self, stream: int) -> State | None:
        if self._table is None:
            return None
        self._flush()
        return {name: to_numpy(x[self.rows[stream], ...]).copy() for name, x in self._table.items()}

    def prepare(self, place: Place, example: Callable[[], State]) -> bool:
        """Has the table in `place`, for states like `example()` if it is new. Says whether it is."""
        is_new = self._table is None
        if self._table is None:
            if not self._capacity:
                self._grow()
            self._table = _zeros(place, self._capacity, example())
        elif place.key != self._place.key:
            self._flush()
            self._table = {name: place.take(x) for name, x in self._table.items()}
        self._place = place
        return is_new

    def forget_shapes(self) -> None:
        self._table = None

    def example(self) -> State:
        """Has the types of one stream's state."""
        assert self._table is not None
        return {name: x[0, ...] for name, x in self._table.items()}

    def state_of(self, group: Group) -> State:
        """Stacked in the group's order, to be read only."""
        assert self._table is not None
        if (latest := self._latest.get(group)) is not None:
            return latest
        self._flush()
        rows = self._rows_of(group)
        return {name: x[rows] for name, x in self._table.items()}

    def commit(self, states: Mapping[Group, State]) -> None:
        """Any group that is not the same as before has been through `state_of`, and so caused a flush."""
        self._latest.update(states)

    def _flush(self) -> None:
        for group, state in self._latest.items():
            assert self._table is not None
            rows = self._rows_of(group)
            for name, x in self._table.items():
                x[rows] = state[name]
        self._latest.clear()

    def _rows_of(self, group: Group) -> np.ndarray:
        return np.fromiter(map(self.rows.__getitem__, group), np.intp, len(group))

    def _write(self, row: int, state: State | None) -> None:
        for name, x in (self._table or {}).items():
            x[row, ...] = 0 if state is None else self._place.take(state[name])

    def _grow(self) -> None:
        old, capacity = self._capacity, max(2 * self._capacity, 1)
        if self._table is not None:
            larger = _zeros(self._place, capacity, self.example())
            for name, x in self._table.items():
                larger[name][:old] = x
            self._table = larger
        self._capacity = capacity
        self._free += reversed(range(old, capacity))


def _zeros(place: Place, count: int, like: State) -> State:
    return {name: place.zeros((count, *x.shape), dtype_named(dtype_name(x))) for name, x in like.items()}
