"""A pool's open streams, and where the state of each one is.

A table has a row for each stream. The rows of those that step are staged, in their order, in a double
buffer. They stay there until other streams step, so the same ones can step again without a copy.
"""

from __future__ import annotations

import itertools
import operator
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from cellfuse.errors import InputError
from cellfuse.runtime.arrays import HOST, Device, dtype_of, to_numpy
from cellfuse.streaming.double_buffer import DoubleBuffer, State

Streams = tuple[int, ...]

MIN_SHRUNK_ROWS = 64  # a smaller table is not worth making again

# For all pools, so that one refuses the streams of another.
_numbers = itertools.count(1)


class Roster:
    _buffer: DoubleBuffer | None
    _staged: Streams
    _room: int  # the rows of the double buffer

    def __init__(self, defaults_like: Callable[[State], State] = lambda like: {}) -> None:
        self.defaults_like = defaults_like  # gives the parts of a new stream's state that are not zeros
        self.rows: dict[int, int] = {}  # by stream
        self._free: list[int] = []
        self._table: State | None = None  # from when the shapes are known
        self._capacity, self._device, self._follow = 0, HOST, HOST.keeping_order(None)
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
            self.prepare(self._device, lambda: state)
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
        """Checks the names of the state. Before a first frame, streams may have been opened with others."""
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

    def prepare(self, device: Device, example: Callable[[], State]) -> bool:
        """Moves the table to `device`, or makes it for states like `example()`. Says whether it is new."""
        is_new = self._table is None
        if self._table is None:
            if not self._capacity:
                self._resize(1)
            like = example()
            table = _zeros(device, self._capacity, like)
            for name, default in self.defaults_like(like).items() if self.rows else ():
                device.put(table[name], ..., default)
            self._table, self._follow = table, device.keeping_order(table)
        elif device != self._device:
            self._flush()
            self._table = {name: device.take(x) for name, x in self._table.items()}
            self._follow = device.keeping_order(self._table)
            self._unstage()
        self._device = device
        return is_new

    def forget_shapes(self) -> None:
        self._table, self._follow = None, HOST.keeping_order(None)
        self._unstage()

    def example(self) -> State:
        """Arrays with the shapes and types of one stream's state."""
        assert self._table is not None
        return {name: x[0, ...] for name, x in self._table.items()}

    def stage(self, streams: Streams) -> DoubleBuffer:
        """Puts the state of these streams in the first rows of the double buffer."""
        assert self._table is not None
        if self._buffer and streams == self._staged:
            return self._buffer
        self._flush()
        if not self._buffer or len(streams) > self._room:
            self._unstage()
            room = min(len(streams) * 3 // 2, self._capacity)
            self._buffer, self._room = DoubleBuffer(self._device, self.example(), [room]), room
        self._staged, self._staged_rows = (), np.fromiter(map(self.rows.get, streams), np.intp, len(streams))
        for name, staged in self._buffer.current(slice(len(streams))).items():
            self._device.gather(self._table[name], self._staged_rows, staged)
        self._staged = streams
        return self._buffer

    def repeat(self, streams: Streams, frames: Any) -> list[Any] | None:
        """Steps the streams by the call that is bound for their count, if the frames suit it."""
        if not (self._buffer and self._buffer.bound.get(len(streams))):
            return None
        results = self.stage(streams).repeat(len(streams), frames)
        self._table_is_behind |= results is not None
        return results

    def advance(self) -> None:
        """Makes the state that was just written for the staged streams their current one."""
        assert self._buffer
        self._table_is_behind = True
        self._buffer.swap()

    def _unstage(self) -> None:
        self._buffer, self._staged, self._room, self._table_is_behind = None, (), 0, False

    def _flush(self) -> None:
        """Brings the table up to date, for work on the current CUDA stream."""
        self._follow()
        if self._table_is_behind:
            assert self._buffer and self._table is not None
            for name, staged in self._buffer.current(slice(len(self._staged))).items():
                self._device.put(self._table[name], self._staged_rows, staged)
            self._table_is_behind = False

    def _write(self, row: int, state: State | None) -> None:
        if self._table:
            self._follow()
            state = self.defaults_like(self.example()) if state is None else state
            for name, x in self._table.items():
                self._device.put(x, (row, ...), state.get(name, 0))

    def _resize(self, capacity: int) -> None:
        """Makes a new table, in which the open streams have the first rows."""
        self._flush()
        if capacity < self._room:
            self._unstage()
        count, table, self._staged = len(self.rows), None, ()
        if self._table is not None:
            table = _zeros(self._device, capacity, self.example())
            for name, x in self._table.items() if count else ():
                self._device.gather(x, np.fromiter(self.rows.values(), np.intp), table[name][:count])
        rows, free = dict(zip(self.rows, range(count), strict=True)), list(reversed(range(count, capacity)))
        self._table, self.rows, self._free, self._capacity = table, rows, free, capacity
        self._follow = self._device.keeping_order(table)


def _zeros(device: Device, count: int, like: State) -> State:
    return {name: device.zeros((count, *x.shape), dtype_of(x)) for name, x in like.items()}
