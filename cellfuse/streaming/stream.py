"""One stream of frames, with its state."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from itertools import groupby
from sys import modules
from typing import Any

from cellfuse.base.concurrency import fork_safe_lock
from cellfuse.batching.forms import Form, Pairs
from cellfuse.batching.frames import Stack
from cellfuse.batching.gathering import Gathered
from cellfuse.dispatch.call import Call
from cellfuse.runtime.arrays import HOST, Device
from cellfuse.runtime.arrays.dynamo import DYNAMO, is_watched, unwatched
from cellfuse.streaming.along.axes import Along
from cellfuse.streaming.along.stateful import stateful_of
from cellfuse.streaming.double_buffer import DoubleBuffer, State
from cellfuse.streaming.stateful import Recipient, Stateful

# The most that one call takes, whatever the target could. So a recording of hours needs no more memory.
MAX_FRAMES, MAX_FRAME_BYTES = 1024, 2 << 20

_STEP = "step"  # the key of a bound step. That of a bound run is the shape of one of its inputs


class Stream:
    """Feeds a model's state back from frame to frame. A call that raises leaves the state as it was."""

    def __init__(
        self, model: Any, state: Mapping[str, str] | None = None, along: Along | None = None
    ) -> None:
        self._model, self.stateful = model, stateful_of(model.dispatcher, state, along)
        self._lock, self._recipient = fork_safe_lock(), Recipient()
        self._forget()

    @property
    def pairs(self) -> Pairs:
        """Each state output, with the input that it feeds."""
        return dict(self.stateful.pairs)

    @property
    def hop(self) -> int:
        """Along time, a block's length is any multiple of this."""
        return self.stateful.hop

    @property
    def delay(self) -> dict[str, int]:
        """By how many of its own steps each output is late. Its first steps, as many as that, are zeros."""
        return dict(self.stateful.delay)

    @property
    def state(self) -> State:
        """A copy of the state in NumPy, by input name. Assign such a dict to restore it."""
        with self._lock:
            return {name: x.copy() for name, x in self._current(None, HOST).items()}

    @state.setter
    def state(self, state: Mapping[str, Any]) -> None:
        with self._lock:
            if (checked := self.stateful.checked(state)) is None:
                self._forget()
            else:
                self._keep(checked, HOST if self._buffer is None else self._buffer.device)

    def reset(self) -> None:
        """Goes back to the first state, whose dynamic axes follow the next frame."""
        with self._lock:
            self._forget()

    def step(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """Runs one frame. Gives the outputs that are not state, or all of them if every one is."""
        if DYNAMO in modules and is_watched():
            return unwatched(self.step, feed)
        with self._lock:
            buffer = self._buffer  # what follows is `buffer.repeat`, whose call would cost a twentieth more
            if buffer and (calls := buffer.bound.get(_STEP)) and (results := calls[buffer.front](feed)):
                buffer.front ^= 1
            else:
                results = self._step(feed)
        # `zip` takes a third of a small model's step, and its keyword as much again.
        return {self._names[0]: results[0]} if len(results) == 1 else dict(zip(self._names, results))  # noqa: B905

    def run(self, frames: Mapping[str, Any]) -> dict[str, Any]:
        """Runs many frames in turn. They and the outputs are stacked on a new first axis, but for scalars."""
        if DYNAMO in modules and is_watched():
            return unwatched(self.run, frames)
        with self._lock:
            results = self._buffer.repeat(self._run_key(frames), frames) if self._buffer else None
            results = results or self._run(frames)
        return dict(zip(self._names, results, strict=True))

    def flush(self, last: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Ends a stream along time, after a `last` block of any length. Gives all that has not come yet."""
        if DYNAMO in modules and is_watched():
            return unwatched(self.flush, last)
        with self._lock:
            state = self._current(None, HOST) if self._buffer else None
            results = self.stateful.flush(state, last, self._recipient)
            self._forget()
        return results

    def __reduce__(self) -> tuple[Any, ...]:
        pairs = self.pairs if self.stateful.is_final else None
        arguments = self._model, pairs, self.stateful.along
        return Stream, arguments, None if self._buffer is None else (None, {"state": self.state})

    def _forget(self) -> None:
        self._buffer: DoubleBuffer | None = None
        self._names = list(self.stateful.shown)
        self._last_frame: Any = None  # its shapes, and the values that decide the code
        self._counted = ""  # an input of `run` whose first axis counts the frames

    def _run_key(self, frames: Any) -> Hashable:
        return getattr(frames.get(self._counted), "shape", None) if type(frames) is dict else None

    def _keep(self, state: State, device: Device) -> None:
        buffer = self._buffer
        if not buffer or buffer.device != device or _shapes(buffer.current()) != _shapes(state):
            buffer = DoubleBuffer(device, state)
            self._forget()
        buffer.write(state)
        buffer.swap()
        self._buffer = buffer

    def _current(self, frame: Call | None, device: Device) -> State:
        if frame is not None:
            self.stateful.require_memory(frame)
        if self._buffer is None:
            return self.stateful.initial(frame, device)
        return {name: device.take(x) for name, x in self._buffer.current().items()}

    def _find_pairs(self, feed: Any, axis: str | None = None) -> Stateful:
        if not self.stateful.is_final:
            stateful = self.stateful.for_frame(feed, axis)
            assigned = self._buffer and stateful.checked(self._buffer.current())
            self.stateful = stateful
            self._forget()
            if assigned:
                self._keep(assigned, HOST)
        return self.stateful

    def _repeat(self, key: Hashable, frame: Call) -> list[Any] | None:
        """Serves a frame that had to be converted, but is then just like an earlier one."""
        results = self._buffer.repeat(key, frame.contiguous()) if self._buffer else None
        return results and frame.for_caller(results)

    def _step(self, feed: Any) -> list[Any]:
        stateful = self._find_pairs(feed)
        frame = stateful.frame.check(feed)
        self._recipient = Recipient(frame.device, frame.from_torch)
        if results := self._repeat(_STEP, frame):
            return results
        device = frame.state_device(stateful.model.target)
        call = stateful.call(frame, self._current(frame, device))
        results, state = stateful.step(call)
        shown = frame.for_caller([results[n] for n in stateful.shown.values()])
        self._keep(state, device)
        read = stateful.model.variants.read_inputs.difference(frame.on_gpu)
        values = [x.tobytes() for name, x in frame.arrays.items() if name in read]
        last, self._last_frame = self._last_frame, (_shapes(frame.arrays), values)
        if self._buffer and last == self._last_frame and frame.takes_results_from(device):
            self._buffer.bind(_STEP, stateful.model, call, stateful.state, stateful.shown_state)
        return shown

    def _run(self, frames: Any) -> list[Any]:
        stateful = self._find_pairs(frames, "frames")
        stack = stateful.frames.stack(frames)
        self._recipient = Recipient(stack.call.device, stack.call.from_torch)
        if results := self._repeat(self._run_key(stack.call.arrays), stack.call):
            return results
        device = stack.call.state_device(stateful.model.target)
        state = self._current(stack.example(), device)
        if not stack.count:
            return stack.call.for_caller(stateful.no_results(stack, state))
        return stateful.stacker.attempt(
            lambda: self._scanned(stack, state, device),
            lambda: self._stepped(stack, state, device),
            stack.kind,
            state,
        )

    def _scanned(self, stack: Stack, state: State, device: Device) -> list[Any]:
        stateful, gathered = self.stateful, Gathered(stack, self._names)
        reads, item = stateful.stacker.reads.intersection(stack.call.arrays), stack.item(0)
        if stack.shared | reads >= stack.call.arrays.keys():
            return self._stepped(stack, state, device)
        # A loop's state keeps its shape, so frames go one by one while a cache still grows.
        done, is_growing = 0, stateful.grows(item)
        while is_growing and done < stack.count:
            before, state = state, self._one_of(stack, done, state, gathered)
            done, is_growing = done + 1, _shapes(before) != _shapes(state)
        run = stateful.stacker[Form(stack.shared | reads, tuple(stateful.state.items()), in_turn=True)]
        size = sum(x.nbytes for x in item.arrays.values()) + 1
        most = run.most_items(stateful.call(item, state)) if done < stack.count else 1
        most = min(most, MAX_FRAMES, max(MAX_FRAME_BYTES // size, 1))
        for piece in _pieces(stack, done, most, reads):
            call = stateful.call(stack.select(piece, reads).call, state)
            results = run(call)
            gathered.put(piece, results[len(state) :])
            state = dict(zip(state, results, strict=False))
        shown, is_first = gathered.results(), self._buffer is None
        self._keep(state, device)
        is_one_call = not done and stack.count <= most and reads <= stack.shared
        if self._buffer and not is_first and is_one_call and stack.call.takes_results_from(device):
            self._counted = next(name for name in stack.call.arrays if name not in stack.shared)
            positions = {name: n for n, name in enumerate(state)}
            self._buffer.bind(self._run_key(call.arrays), run.dispatcher, call, positions)
        return shown

    def _stepped(self, stack: Stack, state: State, device: Device) -> list[Any]:
        gathered = Gathered(stack, self._names)
        for number in range(stack.count):
            state = self._one_of(stack, number, state, gathered)
        shown = gathered.results()
        self._keep(state, device)
        return shown

    def _one_of(self, stack: Stack, number: int, state: State, gathered: Gathered) -> State:
        results, state = self.stateful.step(self.stateful.call(stack.item(number), state))
        gathered.put(slice(number, number + 1), [results[n][None] for n in self.stateful.shown.values()])
        return state


def _shapes(arrays: Mapping[str, Any]) -> list[tuple[int, ...]]:
    return [tuple(x.shape) for x in arrays.values()]


def _pieces(stack: Stack, first: int, most: int, reads: frozenset[str]) -> Iterator[slice]:
    """Cuts the frames from `first` on into pieces of at most `most`, which agree in the inputs `reads`."""
    for start in range(first, stack.count, most):
        piece = slice(start, min(start + most, stack.count))
        values = stack.select(piece).values_of(reads) if reads else None
        for count in [piece.stop - start] if values is None else [len(list(x)) for _, x in groupby(values)]:
            yield slice(start, start := start + count)
