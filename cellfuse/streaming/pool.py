"""Many streams that come and go, stepped together."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from cellfuse.streaming.forms import Form
from cellfuse.streaming.frames import Stack
from cellfuse.streaming.gathering import Gathered
from cellfuse.streaming.places import HOST, Place, for_caller
from cellfuse.streaming.roster import Group, Roster
from cellfuse.streaming.stateful import Pairs, State, Stateful

if TYPE_CHECKING:
    from cellfuse.model import Model

Stepped = tuple[dict[str, Any], dict[Group, State]]  # the outputs, and the next state of each group


class Pool:
    """Streams of one model. Those left out of a step keep their state, as all do if the step raises."""

    def __init__(self, model: Model, state: Mapping[str, str] | None = None) -> None:
        self._stateful, self._roster, self._lock = Stateful.of(model, state), Roster(), threading.Lock()

    @property
    def pairs(self) -> Pairs:
        """Each state output, with the input that it feeds."""
        return dict(self._stateful.pairs)

    def __len__(self) -> int:
        return len(self._roster.rows)

    def open(self, state: Mapping[str, Any] | None = None) -> int:
        """A new stream, at zeros or at a `state` read from another. No number is given out twice."""
        with self._lock:
            return self._roster.open(None if state is None else self._stateful.checked(state))

    def close(self, stream: int) -> None:
        with self._lock:
            self._roster.close(*self._roster.checked([stream]))

    def reset(self, stream: int) -> None:
        with self._lock:
            self._roster.reset(*self._roster.checked([stream]))

    def state(self, stream: int) -> State:
        """A copy in NumPy, by input name."""
        with self._lock:
            state = self._roster.read(*self._roster.checked([stream]))
            return self._stateful.zeros(None, HOST) if state is None else state

    def step(self, streams: Iterable[int], frames: Mapping[str, Any]) -> dict[str, Any]:
        """One frame for each of `streams`. Frames and outputs are stacked on a new first axis."""
        with self._lock:
            listed = self._roster.checked(streams)
            stateful = self._stateful = self._stateful.settled(frames, "streams", len(listed))
            stack = stateful.streams.stack(frames, len(listed))
            place = Place.of_state(stack.call, stateful.caller.target)
            if not listed:
                empty = stateful.no_results(stack, stateful.zeros(stack.example(), place))
                return dict(zip(stateful.shown, for_caller(empty, stack.call), strict=True))
            is_new = self._roster.prepare(place, lambda: stateful.zeros(stack.item(0), HOST))
            try:
                results, states = stateful.stacker.attempt(
                    lambda: self._together(listed, stack), lambda: self._singly(listed, stack), stateful.state
                )
            except BaseException:
                if is_new:  # a frame that was refused does not decide the state's shape
                    self._roster.forget_shapes()
                raise
            self._roster.commit(states)
            return results

    def _together(self, listed: Group, stack: Stack) -> Stepped:
        stateful, roster = self._stateful, self._roster
        gathered, states = Gathered(stack, list(stateful.shown)), {}
        reads = stateful.stacker.reads.intersection(stack.call.arrays)
        run = stateful.stacker[Form(stack.shared | reads, tuple(stateful.state.items()))]
        most = run.most_items(stateful.call(stack.item(0), roster.example()))
        for where, group in _groups(listed, stack.values_of(reads) if reads else None, most):
            results = run(stateful.call(stack.select(where, reads).call, roster.state_of(group)))
            states[group] = {name: results[n] for name, n in stateful.state.items()}
            gathered.put(where, stateful.shown_of(results))
        return gathered.by_name(), states

    def _singly(self, listed: Group, stack: Stack) -> Stepped:
        stateful = self._stateful
        gathered, states = Gathered(stack, list(stateful.shown)), dict[Group, State]()
        for number, stream in enumerate(listed):
            state = {name: x[0, ...] for name, x in self._roster.state_of((stream,)).items()}
            results, state = stateful.step(stack.item(number), state)
            states[stream,] = {name: x[None] for name, x in state.items()}
            gathered.put(slice(number, number + 1), [x[None] for x in stateful.shown_of(results)])
        return gathered.by_name(), states


def _groups(listed: Group, values: Sequence[Any] | None, most: int) -> Iterator[tuple[Any, Group]]:
    """Streams that can share a call, with their positions. They must agree in `values`."""
    if values is None:
        for start in range(0, len(listed), most):
            yield slice(start, start + most), listed[start : start + most]
        return
    alike = defaultdict(list)
    for position, value in enumerate(values):
        alike[value].append(position)
    for positions in alike.values():
        for start in range(0, len(positions), most):
            some = positions[start : start + most]
            yield np.array(some), tuple(listed[position] for position in some)
