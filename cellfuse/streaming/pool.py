"""Many streams that come and go, stepped together."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from sys import modules
from typing import Any

import numpy as np

from cellfuse.base.concurrency import fork_safe_lock
from cellfuse.batching.forms import Form, Pairs, grouped
from cellfuse.batching.frames import Stack
from cellfuse.batching.gathering import Gathered
from cellfuse.errors import InputError
from cellfuse.runtime.arrays import HOST, Device, copy_of, dtype_of, to_numpy
from cellfuse.runtime.arrays.dynamo import DYNAMO, is_watched, unwatched
from cellfuse.streaming.along.axes import Along
from cellfuse.streaming.along.stateful import stateful_of
from cellfuse.streaming.double_buffer import State
from cellfuse.streaming.roster import Roster, Streams
from cellfuse.streaming.stateful import Recipient


class Pool:
    """Streams of one model. Those left out of a step keep their state, as all do if the step raises."""

    def __init__(
        self, model: Any, state: Mapping[str, str] | None = None, along: Along | None = None
    ) -> None:
        self._stateful, self._lock = stateful_of(model.dispatcher, state, along), fork_safe_lock()
        # The state of each stream that has begun, if a cache may grow. One table cannot hold such states.
        self._growing: dict[int, State] = {}
        self._roster, self._recipient = Roster(self._stateful.defaults_like), Recipient()

    @property
    def pairs(self) -> Pairs:
        """Each state output, with the input that it feeds."""
        return dict(self._stateful.pairs)

    @property
    def hop(self) -> int:
        """Along time, a block's length is any multiple of this."""
        return self._stateful.hop

    @property
    def delay(self) -> dict[str, int]:
        """By how many of its own steps each output is late."""
        return dict(self._stateful.delay)

    def __len__(self) -> int:
        return len(self._roster.rows)

    def open(self, state: Mapping[str, Any] | None = None) -> int:
        """Opens a stream, at the start or at a `state` read from another. No number is given out twice."""
        with self._lock:
            checked = None if state is None else self._stateful.checked(state)
            stream = self._roster.open(None if checked and self._stateful.growing_axes else checked)
            if checked and self._stateful.may_grow:
                self._growing[stream] = checked
            return stream

    def close(self, stream: int) -> None:
        with self._lock:
            self._roster.close(self._roster.checked_one(stream))
            self._growing.pop(stream, None)
            if not self._roster.rows and self._stateful.is_dynamic:
                self._roster.forget_shapes()

    def reset(self, stream: int) -> None:
        with self._lock:
            self._roster.reset(self._roster.checked_one(stream))
            self._growing.pop(stream, None)

    def state(self, stream: int) -> State:
        """A copy in NumPy, by input name."""
        with self._lock:
            state = self._roster.read(self._roster.checked_one(stream))
            if stream in self._growing:
                return {name: to_numpy(x).copy() for name, x in self._growing[stream].items()}
            return self._stateful.initial(None, HOST) if state is None else state

    def step(self, streams: Iterable[int], frames: Mapping[str, Any]) -> dict[str, Any]:
        """Runs one frame for each of `streams`. Frames and outputs are stacked on a new first axis."""
        if DYNAMO in modules and is_watched():
            return unwatched(self.step, streams, frames)
        with self._lock:
            listed = self._roster.checked(streams)
            if not listed and isinstance(frames, Mapping) and not frames:
                return {}
            results = self._roster.repeat(listed, frames) or self._step(listed, frames)
            return dict(zip(self._stateful.shown, results))  # noqa: B905 (a keyword is slow)

    def flush(self, stream: int, last: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """As `Stream.flush`, for one stream, which stays open. Neither `last` nor the outputs are stacked."""
        if DYNAMO in modules and is_watched():
            return unwatched(self.flush, stream, last)
        with self._lock:
            stream = self._roster.checked_one(stream)
            results = self._stateful.flush(self._roster.read(stream), last, self._recipient)
            self._roster.reset(stream)
        return results

    def __reduce__(self) -> Any:
        raise InputError(
            "a pool cannot be pickled. Fix: store pool.state(stream), and give it to pool.open()."
        )

    def _step(self, listed: Streams, frames: Any) -> list[Any]:
        """Runs any step that is not just like an earlier one."""
        stateful, roster = self._stateful.for_frame(frames, "streams", len(listed)), self._roster
        roster.require_names(stateful.state)
        self._stateful, roster.defaults_like = stateful, stateful.defaults_like
        stack = stateful.streams.stack(frames, len(listed))
        self._recipient = Recipient(stack.call.device, stack.call.from_torch)
        device = stack.call.state_device(stateful.model.target)
        if not listed:
            return stack.call.for_caller(
                stateful.no_results(stack, stateful.initial(stack.example(), device))
            )
        if results := roster.repeat(listed, stack.call.contiguous()):
            return stack.call.for_caller(results)
        stateful.require_memory(stack.item(0))
        if stateful.grows(stack.item(0)):
            return self._by_shape(listed, stack, device)
        self._growing.clear()
        is_new = roster.prepare(device, lambda: stateful.initial(stack.item(0), HOST))
        try:
            results = stateful.stacker.attempt(
                lambda: self._together(listed, stack),
                lambda: self._singly(listed, stack),
                stack.kind,
                stateful.state,
            )
        except BaseException:
            if is_new:  # a frame that was refused does not decide the state's shape
                roster.forget_shapes()
            raise
        roster.advance()
        return results

    def _together(self, listed: Streams, stack: Stack) -> list[Any]:
        stateful, roster, gathered = self._stateful, self._roster, Gathered(stack, list(self._stateful.shown))
        reads = stateful.stacker.reads.intersection(stack.call.arrays)
        if not stateful.state and stack.shared | reads >= stack.call.arrays.keys():
            return self._singly(listed, stack)
        run = stateful.stacker[Form(stack.shared | reads, tuple(stateful.state.items()))]
        most = run.most_items(stateful.call(stack.item(0), roster.example()), len(listed))
        groups, start = list(_groups(stack, reads, most)), 0
        if isinstance(groups[0], np.ndarray):
            listed = tuple(listed[position] for group in groups for position in group)
        buffer = roster.stage(listed)
        for group in groups:
            some = stack.select(group, reads)
            rows = slice(start, start := start + some.count)
            call, following = stateful.call(some.call, buffer.current(rows)), buffer.following(rows)
            results = run.fill(call, {n: following[name] for name, n in stateful.state.items()})
            shown = [results[n] for n in stateful.shown.values()]
            gathered.put(group, list(map(copy_of, shown)) if stateful.shown_state else shown)
        if len(groups) == 1 and reads <= stack.shared and stack.call.takes_results_from(buffer.device):
            buffer.bind(start, run.dispatcher, call, stateful.state, stateful.shown_state, rows)
        return gathered.results()

    def _by_shape(self, listed: Streams, stack: Stack, device: Device) -> list[Any]:
        """Steps streams whose caches grow. Those whose caches are equally long share a call."""
        stateful, gathered = self._stateful, Gathered(stack, list(self._stateful.shown))
        first, following = stateful.initial(stack.item(0), device), {}
        given = (self._growing.get(x, first) for x in listed)
        states = [{name: device.take(x) for name, x in state.items()} for state in given]

        def singly(rows: list[int]) -> None:
            for row in rows:
                results, following[row] = stateful.step(stateful.call(stack.item(row), states[row]))
                gathered.put(slice(row, row + 1), [results[n][None] for n in stateful.shown.values()])

        def together(rows: list[int]) -> None:
            some = stack.select(np.array(rows))
            if len(rows) == 1 or not stateful.stacker.reads <= stack.shared:
                return singly(rows)
            state = {
                x: device.empty((len(rows), *like.shape), dtype_of(like))
                for x, like in states[rows[0]].items()
            }
            for at, row in enumerate(rows):
                for name, x in state.items():
                    device.put(x, (at, ...), states[row][name])
            results = stateful.stacker[Form(stack.shared)](stateful.call(some.call, state))
            gathered.put(np.array(rows), [results[n] for n in stateful.shown.values()])
            for at, row in enumerate(rows):
                following[row] = {name: copy_of(results[n][at, ...]) for name, n in stateful.state.items()}
            stateful.require_shapes(stateful.call(stack.item(rows[0]), states[rows[0]]), following[rows[0]])

        for rows in grouped(range(len(listed)), lambda row: tuple(x.shape for x in states[row].values())):
            stateful.stacker.attempt(
                partial(together, rows), partial(singly, rows), stack.kind, stateful.state
            )
        self._growing |= {listed[row]: state for row, state in following.items()}
        return gathered.results()

    def _singly(self, listed: Streams, stack: Stack) -> list[Any]:
        stateful, buffer = self._stateful, self._roster.stage(listed)
        gathered = Gathered(stack, list(stateful.shown))
        for row in range(len(listed)):
            results, state = stateful.step(stateful.call(stack.item(row), buffer.current((row, ...))))
            buffer.write(state, row)
            gathered.put(slice(row, row + 1), [results[n][None] for n in stateful.shown.values()])
        return gathered.results()


def _groups(stack: Stack, reads: frozenset[str], most: int) -> Iterator[Any]:
    """The positions of up to `most` streams that agree in `reads`: slices if all do, and otherwise arrays."""
    if (values := stack.values_of(reads)) is None:
        yield from (slice(start, start + most) for start in range(0, stack.count, most))
        return
    for positions in grouped(range(stack.count), values.__getitem__):
        yield from (np.array(positions[start : start + most]) for start in range(0, len(positions), most))
