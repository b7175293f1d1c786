"""One stream of frames, with its state."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import groupby
from sys import modules
from typing import Any

from cellfuse.base.concurrency import Recent, fork_safe_lock
from cellfuse.base.dynamo import DYNAMO, is_watched, unwatched
from cellfuse.batching.forms import Form, Pairs
from cellfuse.batching.frames import Stack
from cellfuse.batching.gathering import Gathered
from cellfuse.dispatch.call import Call
from cellfuse.runtime.arrays import HOST, Device
from cellfuse.streaming.sides import UNBOUND, BoundPair, Sides, State
from cellfuse.streaming.stateful import Stateful

# Of one call, whatever the target could take: seconds of a recording, so memory does not grow with hours.
MAX_FRAMES, MAX_FRAME_BYTES = 1024, 2 << 20
MAX_BOUND_RUNS = 32


class Stream:
    """Feeds a model's state back from frame to frame. A call that raises leaves the state as it was."""

    def __init__(self, model: Any, state: Mapping[str, str] | None = None) -> None:
        self._model, self.stateful = model, Stateful.of(model.dispatcher, state)
        self._lock = fork_safe_lock()
        self._forget()

    @property
    def pairs(self) -> Pairs:
        """Each state output, with the input that it feeds."""
        return dict(self.stateful.pairs)

    @property
    def state(self) -> State:
        """A copy in NumPy, by input name. Assign such a dict to restore it."""
        with self._lock:
            return {name: x.copy() for name, x in self._current(None, HOST).items()}

    @state.setter
    def state(self, state: Mapping[str, Any]) -> None:
        with self._lock:
            if (checked := self.stateful.checked(state)) is None:
                self._forget()
            else:
                self._keep(checked, HOST if self._sides is None else self._sides.place)

    def reset(self) -> None:
        """Back to the first state, whose dynamic axes follow the next frame."""
        with self._lock:
            self._forget()

    def step(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """One frame. Gives the outputs that are not state, or all if every one is."""
        if DYNAMO in modules and is_watched():
            return unwatched(self.step, feed)
        with self._lock:
            sides = self._sides
            if sides and (results := self._steps[sides.side](feed)) is not None:
                sides.side ^= 1
            else:
                results = self._step(feed)
        return dict(zip(self._names, results))  # noqa: B905 (a keyword would double this line's time)

    def run(self, frames: Mapping[str, Any]) -> dict[str, Any]:
        """Many frames in turn. They and the outputs are stacked on a new first axis. Scalars are shared."""
        if DYNAMO in modules and is_watched():
            return unwatched(self.run, frames)
        with self._lock:
            sides, bound = self._sides, self._bound_run(frames)
            if sides and (results := bound[sides.side](frames)) is not None:
                sides.side ^= 1
            else:
                results = self._run(frames)
        return dict(zip(self._names, results, strict=True))

    def __reduce__(self) -> tuple[Any, ...]:
        pairs = self.pairs if self.stateful.is_final else None
        return Stream, (self._model, pairs), None if self._sides is None else (None, {"state": self.state})

    def _forget(self) -> None:
        self._sides: Sides | None = None
        self._names, self._steps = list(self.stateful.shown), UNBOUND
        self._last_frame: Any = None  # its shapes, and the values that decide the code
        self._runs: Recent[BoundPair] = Recent(MAX_BOUND_RUNS)  # by the shape of the input `_counted`
        self._counted = ""

    def _bound_run(self, frames: Any) -> BoundPair:
        first = frames.get(self._counted) if type(frames) is dict else None
        return self._runs.get(getattr(first, "shape", None)) or UNBOUND

    def _keep(self, state: State, place: Device) -> None:
        sides = self._sides
        if not sides or sides.place != place or _shapes(sides.current()) != _shapes(state):
            sides = Sides(place, state)
            self._forget()
        sides.write(state)
        sides.side ^= 1
        self._sides = sides

    def _current(self, frame: Call | None, place: Device) -> State:
        if frame is not None:
            self.stateful.require_memory(frame)
        if self._sides is None:
            return self.stateful.initial(frame, place)
        return {name: place.take(x) for name, x in self._sides.current().items()}

    def _settle(self, feed: Any, axis: str | None = None) -> Stateful:
        if not self.stateful.is_final:
            stateful = self.stateful.settled(feed, axis)
            assigned = self._sides and stateful.checked(self._sides.current())
            self.stateful = stateful
            self._forget()
            if assigned:
                self._keep(assigned, HOST)
        return self.stateful

    def _again(self, bound: BoundPair, frame: Call) -> list[Any] | None:
        """For a frame that had to be converted, but is then just like the last."""
        if not self._sides or (results := bound[self._sides.side](frame.contiguous())) is None:
            return None
        self._sides.side ^= 1
        return frame.for_caller(results)

    def _step(self, feed: Any) -> list[Any]:
        stateful = self._settle(feed)
        frame = stateful.frame.check(feed)
        if (results := self._again(self._steps, frame)) is not None:
            return results
        place = frame.state_device(stateful.model.target)
        call = stateful.call(frame, self._current(frame, place))
        results, state = stateful.step(call)
        shown = frame.for_caller([results[n] for n in stateful.shown.values()])
        self._keep(state, place)
        read = stateful.model.variants.read_inputs.difference(frame.on_gpu)
        values = [x.tobytes() for name, x in frame.arrays.items() if name in read]
        last, self._last_frame = self._last_frame, (_shapes(frame.arrays), values)
        if self._sides and last == self._last_frame and frame.takes_results_from(place):
            self._steps = self._sides.bind(stateful.model, call, stateful.state, stateful.shown_state)
        return shown

    def _run(self, frames: Any) -> list[Any]:
        stateful = self._settle(frames, "frames")
        stack = stateful.frames.stack(frames)
        if (results := self._again(self._bound_run(stack.call.arrays), stack.call)) is not None:
            return results
        place = stack.call.state_device(stateful.model.target)
        state = self._current(stack.example(), place)
        if not stack.count:
            return stack.call.for_caller(stateful.no_results(stack, state))
        return stateful.stacker.attempt(
            lambda: self._scanned(stack, state, place),
            lambda: self._stepped(stack, state, place),
            stack.kind,
            state,
        )

    def _scanned(self, stack: Stack, state: State, place: Device) -> list[Any]:
        stateful, gathered = self.stateful, Gathered(stack, self._names)
        reads, item = stateful.stacker.reads.intersection(stack.call.arrays), stack.item(0)
        if stack.shared | reads >= stack.call.arrays.keys():
            return self._stepped(stack, state, place)
        run = stateful.stacker[Form(stack.shared | reads, tuple(stateful.state.items()), in_turn=True)]
        size = sum(x.nbytes for x in item.arrays.values()) + 1
        most = min(run.most_items(stateful.call(item, state)), MAX_FRAMES, max(MAX_FRAME_BYTES // size, 1))
        for piece in _pieces(stack, most, reads):
            call = stateful.call(stack.select(piece, reads).call, state)
            results = run(call)
            gathered.put(piece, results[len(state) :])
            state = dict(zip(state, results, strict=False))
        shown, is_first = gathered.results(), self._sides is None
        self._keep(state, place)
        is_one_call = stack.count <= most and reads <= stack.shared
        if self._sides and not is_first and is_one_call and stack.call.takes_results_from(place):
            self._counted = next(name for name in stack.call.arrays if name not in stack.shared)
            bound = self._sides.bind(run.dispatcher, call, {name: n for n, name in enumerate(state)})
            self._runs.put(call.arrays[self._counted].shape, bound)
        return shown

    def _stepped(self, stack: Stack, state: State, place: Device) -> list[Any]:
        stateful, gathered = self.stateful, Gathered(stack, self._names)
        for number in range(stack.count):
            results, state = stateful.step(stateful.call(stack.item(number), state))
            gathered.put(slice(number, number + 1), [results[n][None] for n in stateful.shown.values()])
        shown = gathered.results()
        self._keep(state, place)
        return shown


def _shapes(arrays: Mapping[str, Any]) -> list[tuple[int, ...]]:
    return [tuple(x.shape) for x in arrays.values()]


def _pieces(stack: Stack, most: int, reads: frozenset[str]) -> Iterator[slice]:
    """Of at most `most` frames each, which agree in the inputs that the code depends on."""
    for start in range(0, stack.count, most):
        piece = slice(start, min(start + most, stack.count))
        values = stack.select(piece).values_of(reads) if reads else None
        for count in [piece.stop - start] if values is None else [len(list(x)) for _, x in groupby(values)]:
            yield slice(start, start := start + count)
