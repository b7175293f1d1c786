"""One stream of frames, with its state."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np

from cellfuse.arrays import to_numpy
from cellfuse.calling import never
from cellfuse.runtime.executable import BoundCall
from cellfuse.signature import Call
from cellfuse.streaming.forms import Form
from cellfuse.streaming.frames import Stack
from cellfuse.streaming.gathering import Gathered
from cellfuse.streaming.places import HOST, Place, copy_of, for_caller
from cellfuse.streaming.stateful import Pairs, State, Stateful

if TYPE_CHECKING:
    from cellfuse.model import Model

# Of one call, whatever the target could take: seconds of a recording, so memory does not grow with hours.
MAX_FRAMES, MAX_FRAME_BYTES = 1024, 2 << 20


class Stream:
    """Feeds a model's state back from frame to frame. A call that raises leaves the state as it was."""

    def __init__(self, model: Model, state: Mapping[str, str] | None = None) -> None:
        self._model, self._stateful = model, Stateful.of(model, state)
        self._lock = threading.Lock()
        self._last_shapes: list[Any] | None = None
        self._keep(None)

    @property
    def pairs(self) -> Pairs:
        """Each state output, with the input that it feeds."""
        return dict(self._stateful.pairs)

    @property
    def state(self) -> State:
        """A copy in NumPy, by input name. Assign such a dict to restore it."""
        with self._lock:
            return {name: to_numpy(x).copy() for name, x in self._current(None, HOST).items()}

    @state.setter
    def state(self, state: Mapping[str, Any]) -> None:
        with self._lock:
            self._keep(self._stateful.checked(state))

    def reset(self) -> None:
        """Back to zeros, whose dynamic axes follow the next frame."""
        with self._lock:
            self._keep(None)

    def step(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """One frame. Gives the outputs that are not state, or all if every one is."""
        with self._lock:
            results = self._bound[self._side](feed)
            if results is None:
                results = self._step(feed)
            else:
                self._side ^= 1
        return dict(zip(self._names, results))  # noqa: B905 (`strict` would double this line's time)

    def run(self, frames: Mapping[str, Any]) -> dict[str, Any]:
        """Many frames in turn. They and the outputs are stacked on a new first axis. Scalars are shared."""
        with self._lock:
            stateful = self._settle(frames, "frames")
            stack = stateful.frames.stack(frames)
            state = self._current(stack.example(), Place.of_state(stack.call, stateful.caller.target))
            if not stack.count:
                return dict(
                    zip(self._names, for_caller(stateful.no_results(stack, state), stack.call), strict=True)
                )
            results, state = stateful.stacker.attempt(
                lambda: self._scanned(stack, state), lambda: self._stepped(stack, state), stateful.state
            )
            self._keep(state)
            return results

    def __reduce__(self) -> tuple[Any, ...]:
        pairs = self.pairs if self._stateful.is_final else None
        return Stream, (self._model, pairs), None if self._sides is None else (None, {"state": self.state})

    def _keep(self, state: State | None) -> None:
        """Steps alternate between two sides: each reads the state from one and writes it to the other."""
        self._sides: tuple[list[Any], list[Any]] | None = (
            None if state is None else (list(state.values()), [])
        )
        self._bound: tuple[BoundCall, BoundCall] = never, never
        self._side, self._names = 0, list(self._stateful.shown)

    def _current(self, frame: Call | None, place: Place) -> State:
        if self._sides is None:
            return self._stateful.zeros(frame, place)
        return dict(zip(self._stateful.state, map(place.take, self._sides[self._side]), strict=True))

    def _settle(self, feed: Any, axis: str | None = None) -> Stateful:
        if not self._stateful.is_final:
            assigned = None if self._sides is None else self._current(None, HOST)
            stateful = self._stateful.settled(feed, axis)
            self._stateful, assigned = stateful, assigned and stateful.checked(assigned)
            self._keep(assigned)
        return self._stateful

    def _step(self, feed: Any) -> list[Any]:
        """Any frame that is not just like the last one."""
        stateful = self._settle(feed)
        frame = stateful.frame.check(feed)
        packed = {
            name: x if name in frame.on_gpu else np.require(x, None, ("C", "A"))
            for name, x in frame.arrays.items()
        }
        if (results := self._bound[self._side](packed)) is not None:
            self._side ^= 1
            return for_caller(results, frame)
        place, shapes = Place.of_state(frame, stateful.caller.target), [x.shape for x in packed.values()]
        results, state = stateful.step(frame, self._current(frame, place))
        shown, recurs = for_caller(stateful.shown_of(results), frame), shapes == self._last_shapes
        self._keep(state)
        self._last_shapes = shapes
        if recurs and place.is_host != bool(frame.on_gpu):  # results need not be fetched
            self._bind(frame, place)
        return shown

    def _bind(self, frame: Call, place: Place) -> None:
        stateful, state = self._stateful, self._current(frame, place)
        first, second = ([place.aligned_copy(x) for x in state.values()] for _ in range(2))
        call = stateful.call(frame, state)
        forth, back = (
            stateful.caller.bind_carrying(call, stateful.state, source, destination)
            for source, destination in ((first, second), (second, first))
        )
        if not set(stateful.shown.values()).isdisjoint(stateful.state.values()):
            order = [list(stateful.state.values()).index(n) for n in stateful.shown.values()]
            forth, back = _showing_state(forth, second, order), _showing_state(back, first, order)
        self._sides, self._bound = (first, second), (forth, back)

    def _scanned(self, stack: Stack, state: State) -> tuple[dict[str, Any], State]:
        stateful, gathered = self._stateful, Gathered(stack, self._names)
        reads = stateful.stacker.reads.intersection(stack.call.arrays)
        run = stateful.stacker[Form(stack.shared | reads, tuple(stateful.state.items()), in_turn=True)]
        item = stack.item(0)
        size = sum(x.nbytes for x in item.arrays.values()) + 1
        most = min(run.most_items(stateful.call(item, state)), MAX_FRAMES, max(MAX_FRAME_BYTES // size, 1))
        for piece in _pieces(stack, most, reads):
            results = run(stateful.call(stack.select(piece, reads).call, state))
            gathered.put(piece, results[len(state) :])
            state = dict(zip(state, results, strict=False))
        return gathered.by_name(), state

    def _stepped(self, stack: Stack, state: State) -> tuple[dict[str, Any], State]:
        gathered = Gathered(stack, self._names)
        for number in range(stack.count):
            results, state = self._stateful.step(stack.item(number), state)
            gathered.put(slice(number, number + 1), [x[None] for x in self._stateful.shown_of(results)])
        return gathered.by_name(), state


def _pieces(stack: Stack, most: int, reads: frozenset[str]) -> Iterator[slice]:
    """Of at most `most` frames each, which agree in the inputs that the code depends on."""
    for start in range(0, stack.count, most):
        piece = slice(start, min(start + most, stack.count))
        values = stack.select(piece).values_of(reads) if reads else None
        for count in [piece.stop - start] if values is None else [len(list(x)) for _, x in groupby(values)]:
            yield slice(start, start := start + count)


def _showing_state(bound: BoundCall, state: list[Any], order: list[int]) -> BoundCall:
    return lambda feed: None if bound(feed) is None else [copy_of(state[n]) for n in order]
