"""A pool's open streams, and where the state of each one is.

A table has a row for each stream. The rows of those that step are staged, in their order, on two `Sides`.
They stay there, so the same streams can step again without a copy, until the company changes.
"""

from __future__ import annotations

import itertools
import operator
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from cellfuse.base.concurrency import Recent
from cellfuse.errors import InputError
from cellfuse.runtime.arrays import HOST, Device, dtype_of, to_numpy
from cellfuse.streaming.sides import BoundPair, Sides, State

Streams = tuple[int, ...]

MAX_BOUND_COUNTS = 512
MIN_SHRUNK_ROWS = 64  # a smaller table is not worth making again

# For all pools, so that one refuses the streams of another.
_numbers = itertools.count(1)


class Roster:
    _sides: Sides | None
    _staged: Streams
    _room: int  # the rows of each side
    bound: Recent[BoundPair]  # steps on the sides, by their count of streams

    def __init__(self, defaults_like: Callable[[State], State] = lambda like: {}) -> None:
        self.defaults_like = defaults_like  # gives the parts of a new stream's state that are not zeros
        self.rows: dict[int, int] = {}  # by stream
        self._free: list[int] = []
        self._table: State | None = None  # from when the shapes are known
        self._capacity, self._place, self._follow = 0, HOST, HOST.keeping_order(None)
        self._last: Streams = ()  # known to be open and distinct
        self._unstage()

    def checked(self, streams: Any) -> Streams:
        try:
            listed = tuple(streams.tolist() if isinstance(streams, np.ndarray) else streams)
            if listed == self._last:
                return self._last
            listed = tuple(map(operator.index, listed))
        except (TypeError, ValueError):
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

    def checked_one(self, stream: Any) -> int:
        if not isinstance(stream, int | np.integer):
            raise InputError(f"{stream!r:.60} is no stream. Fix: give one number that pool.open() gave.")
        return self.checked([stream])[0]

    def open(self, state: State | None) -> int:
        if state is not None:
            self.prepare(self._place, lambda: state)
            self.require_names(state)
            for name, example in self.example().items():
                if tuple(example.shape) != state[name].shape:
                    raise InputError(
                        f"the state {name!r} has the shape {list(state[name].shape)}, but this pool's "
                        f"streams have {list(example.shape)}. Fix: open it in another pool."
                    )
        if not self._free:
            self._resize(max(2 * self._capacity, 1))
        self._write(self._free[-1], state)
        stream = next(_numbers)
        self.rows[stream] = self._free.pop()
        return stream

    def require_names(self, names: Collection[str]) -> None:
        """Until a first frame has settled the pairs, streams may have been opened with other state."""
        if self._table is not None and self._table.keys() != set(names):
            raise InputError(
                f"this pool's streams were opened with the state {list(self._table)}, not {list(names)}. "
                "Fix: open each with the whole state, as pool.state or stream.state gives it."
            )

    def close(self, stream: int) -> None:
        self._flush()
        self._free.append(self.rows.pop(stream))
        self._last = self._staged = ()
        if self._capacity > max(4 * len(self.rows), MIN_SHRUNK_ROWS):
            self._resize(self._capacity // 2)

    def reset(self, stream: int) -> None:
        self._flush()
        self._write(self.rows[stream], None)
        self._staged = ()

    def read(self, stream: int) -> State | None:
        if self._table is None:
            return None
        self._flush()
        return {name: to_numpy(x[self.rows[stream], ...]).copy() for name, x in self._table.items()}

    def prepare(self, place: Device, example: Callable[[], State]) -> bool:
        """Has the table in `place`, for states like `example()` if it is new. Says whether it is."""
        is_new = self._table is None
        if self._table is None:
            if not self._capacity:
                self._resize(1)
            like = example()
            table = _zeros(place, self._capacity, like)
            for name, default in self.defaults_like(like).items() if self.rows else ():
                place.put(table[name], ..., default)
            self._table, self._follow = table, place.keeping_order(table)
        elif place != self._place:
            self._flush()
            self._table = {name: place.take(x) for name, x in self._table.items()}
            self._follow = place.keeping_order(self._table)
            self._unstage()
        self._place = place
        return is_new

    def forget_shapes(self) -> None:
        self._table, self._follow = None, HOST.keeping_order(None)
        self._unstage()

    def example(self) -> State:
        """Has the types of one stream's state."""
        assert self._table is not None
        return {name: x[0, ...] for name, x in self._table.items()}

    def stage(self, streams: Streams) -> Sides:
        """The first rows of the current side then hold the state of these streams."""
        assert self._table is not None
        if self._sides and streams == self._staged:
            return self._sides
        self._flush()
        if not self._sides or len(streams) > self._room:
            self._unstage()
            room = min(len(streams) * 3 // 2, self._capacity)
            self._sides, self._room = Sides(self._place, self.example(), [room]), room
        self._staged, self._staged_rows = (), np.fromiter(map(self.rows.get, streams), np.intp, len(streams))
        for name, staged in self._sides.current(slice(len(streams))).items():
            self._place.gather(self._table[name], self._staged_rows, staged)
        self._staged = streams
        return self._sides

    def advance(self) -> None:
        """After the staged streams' next state has been written."""
        assert self._sides
        self._table_is_behind = True
        self._sides.side ^= 1

    def _unstage(self) -> None:
        self._sides, self._staged, self._room, self._table_is_behind = None, (), 0, False
        self.bound = Recent(MAX_BOUND_COUNTS)

    def _flush(self) -> None:
        """Brings the table up to date, for work on the current CUDA stream."""
        self._follow()
        if self._table_is_behind:
            assert self._sides and self._table is not None
            for name, staged in self._sides.current(slice(len(self._staged))).items():
                self._place.put(self._table[name], self._staged_rows, staged)
            self._table_is_behind = False

    def _write(self, row: int, state: State | None) -> None:
        if self._table:
            self._follow()
            state = self.defaults_like(self.example()) if state is None else state
            for name, x in self._table.items():
                self._place.put(x, (row, ...), state.get(name, 0))

    def _resize(self, capacity: int) -> None:
        """The open streams get the first rows of a new table."""
        self._flush()
        if capacity < self._room:
            self._unstage()
        count, table, self._staged = len(self.rows), None, ()
        if self._table is not None:
            table = _zeros(self._place, capacity, self.example())
            for name, x in self._table.items() if count else ():
                self._place.gather(x, np.fromiter(self.rows.values(), np.intp), table[name][:count])
        rows, free = dict(zip(self.rows, range(count), strict=True)), list(reversed(range(count, capacity)))
        self._table, self.rows, self._free, self._capacity = table, rows, free, capacity
        self._follow = self._place.keeping_order(table)


def _zeros(place: Device, count: int, like: State) -> State:
    return {name: place.zeros((count, *x.shape), dtype_of(x)) for name, x in like.items()}
