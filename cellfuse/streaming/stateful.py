"""What the streams and pools of one model have in common: its pairs, and the state that suits a frame."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import astuple
from operator import lt
from typing import Any, NamedTuple

import numpy as np

from cellfuse.base.concurrency import Recent, cached_property
from cellfuse.base.seeds import SEED_INPUT
from cellfuse.batching.forms import Pairs, changed_shape, shown_results
from cellfuse.batching.frames import FrameSignature, Stack, StackSignature
from cellfuse.batching.stacker import Stacker
from cellfuse.dispatch.call import Call, HostCopies
from cellfuse.dispatch.signature import unknown_name
from cellfuse.errors import InputError, UnsupportedError
from cellfuse.ir.scope import estimate
from cellfuse.runtime.arrays import HOST, Device, to_numpy
from cellfuse.runtime.cache import key_of
from cellfuse.runtime.frozen import freeze, thaw
from cellfuse.streaming import finding
from cellfuse.streaming.double_buffer import State

MAX_REMEMBERED_FRAMES = 64


class Recipient(NamedTuple):
    """The kind of array that a caller feeds, and so expects of a flush."""

    device: Device = HOST
    from_torch: bool = False


class Stateful:
    """A model with its state pairs. If the pairs depend on a call, `for_frame` gives the final ones."""

    def __init__(self, model: finding.Model, pairs: Pairs, is_final: bool = True) -> None:
        self.model, self.source, self.pairs, self.is_final = model, model.source, pairs, is_final
        self.signature = model.source.signature
        outputs = [info.name for info in model.source.outputs]
        feeding = {name: outputs.index(output) for output, name in pairs.items()}
        self.state = {name: feeding[name] for name in self.signature.accepted if name in feeding}
        self.shown = {outputs[n]: n for n in shown_results(len(outputs), feeding.values())}
        # If every output is state, callers get copies of it.
        self.shown_state = [pairs[output] for output in self.shown if output in pairs]
        self.along: dict[str, int] | None = None  # the axis of time in each input, if frames are blocks of it
        self.hop, self.delay = 1, dict.fromkeys(self.shown, 0)
        self.frame = FrameSignature(self.signature, self.state)
        self.frames, self.streams = (
            StackSignature(self.signature, self.state, x) for x in ("frames", "streams")
        )
        declared = [self.signature.accepted[name].shape for name in self.state]
        self.is_dynamic = not all(x is not None and all(type(size) is int for size in x) for x in declared)
        self.stacker = Stacker(model, f"streams with {self.state}")
        self._least_frame: list[int] = []  # the sizes of the last frame that `require_memory` looked into
        self._grows: bool | None = None  # until a frame has shown it
        self._facts: Recent[Any] = Recent(MAX_REMEMBERED_FRAMES)

    @classmethod
    def of(cls, model: finding.Model, state: Mapping[str, str] | None) -> Stateful:
        """There is one for each `state`, so that a model's streams share their code."""

        def make() -> Stateful:
            found = finding.find_state(model, state, None)
            return cls(model, found.stream_pairs() if state is None else found.pairs, found.is_final)

        return model.shared(
            None if state is None else frozenset(finding.given_pairs(model.source, state).items()), make
        )

    @cached_property
    def possible_state(self) -> list[str]:
        """The inputs that are state, or that a first frame may yet show to be."""
        if self.is_final:
            return list(self.state)
        outputs, first = self.source.outputs, next(iter(self.signature.inputs), None)
        inputs = [x for x in self.signature.accepted.values() if x.name != first and x != SEED_INPUT]
        return [x.name for x in inputs if any(finding.may_feed(y, x) for y in outputs)]

    def for_frame(self, feed: Any, axis: str | None = None, count: int | None = None) -> Stateful:
        """The model with the pairs for a frame, or for frames stacked over `axis`. They lack the state."""
        if self.is_final:
            return self
        whole, given = self.signature, feed if isinstance(feed, Mapping) else self.possible_state
        names = [x for x in self.possible_state if x not in given and (x in whole.inputs or x in self.state)]
        frame = (
            StackSignature(whole, names, axis).stack(feed, count, is_run=False).example()
            if axis
            else FrameSignature(whole, names).check(feed, is_run=False)
        )

        def find() -> tuple[Any, Collection[str]]:
            from cellfuse.streaming.sizing import fed_back

            everything = range(len(self.source.outputs))
            fed, imported = fed_back(self.source, HostCopies(frame), dict.fromkeys(names, everything))
            return astuple(finding.finding_at(self.source, fed)), imported.read_inputs

        pairs = finding.Finding(*self._remembered("pairs", frame, find)).stream_pairs()
        return Stateful.of(self.model, pairs)

    def _remembered(self, label: str, frame: Call, find: Callable[[], tuple[Any, Collection[str]]]) -> Any:
        """A fact for frames of these shapes. `find` gives it, with the inputs whose values it depends on."""

        def digests(names: Collection[str]) -> dict[str, str]:
            return {x: key_of(to_numpy(array).tobytes()) for x, array in frame.arrays.items() if x in names}

        def with_digests() -> tuple[Any, dict[str, str]]:
            fact, read = find()
            return fact, digests(read)

        label += repr([(name, tuple(x.shape)) for name, x in frame.arrays.items()])
        while True:
            known = self._facts.get(label)
            fact, read = known or self._facts.put(
                label, self.model.store.remembered(self.source.note_key(label), with_digests)
            )
            if (own := digests(read)) == read:
                return fact
            label += repr(own)

    def dtype(self, name: str) -> np.dtype:
        dtype = self.signature.accepted[name].dtype
        return np.dtype(float) if self.signature.float64 and dtype.kind not in "biu" else dtype

    @cached_property
    def _defaults(self) -> dict[str, np.ndarray]:
        """The file's values for the state inputs that have one. A saved model has them without onnx."""

        def default(name: str) -> np.ndarray:
            key = self.source.note_key(f"default {name}")
            return thaw(
                self.model.store.remembered(key, lambda: freeze(self.source.default(name)).decode()).encode()
            )

        return {name: default(name) for name in self.state if name in self.signature.optional}

    def shapes(self, frame: Call | None) -> dict[str, Sequence[int]]:
        """The shapes of the state for a frame. Without one, dynamic axes are 1, or as in the default."""
        if frame is None:
            return {name: self._least_shape(name) for name in self.state}

        def find() -> tuple[dict[str, Sequence[int]], Collection[str]]:
            from cellfuse.streaming.sizing import fed_back, require_memory

            feeding = {name: [position] for name, position in self.state.items()}
            feed, imported = fed_back(self.source, HostCopies(frame), feeding)
            if not self.state:
                require_memory(imported)
            return {name: feed[name].shape for name in self.state}, imported.read_inputs

        return dict(self._remembered(f"state {self.state}", frame, find))

    @property
    def may_grow(self) -> bool:
        return self._grows is not False and (self.is_dynamic or not self.is_final)

    def grows(self, frame: Call) -> bool:
        """Whether a part of the state is a cache that starts empty, and grows to a cap."""
        if self._grows is None and self.is_dynamic and all(all(x.shape) for x in frame.arrays.values()):
            self._grows = any(0 in shape for shape in self.shapes(frame).values())
        return bool(self._grows)

    def require_memory(self, frame: Call) -> None:
        """Refuses a frame in which a cell without state takes one step. Larger frames take no fewer."""
        if not self.state:
            sizes, least = [n for x in frame.arrays.values() for n in x.shape], self._least_frame
            if len(least) != len(sizes) or any(map(lt, sizes, least)) or self.model.variants.read_inputs:
                self.shapes(frame)
                self._least_frame = sizes if all(sizes) else least

    def _least_shape(self, name: str) -> list[int]:
        declared = self.signature.accepted[name].shape
        own = self._defaults[name].shape if name in self._defaults else ()
        declared = own if declared is None else declared
        own = own if len(own) == len(declared) else (1,) * len(declared)
        least = [n if isinstance(n, int) else size for n, size in zip(declared, own, strict=True)]
        return [0 if axis in self.growing_axes.get(name, ()) else n for axis, n in enumerate(least)]

    @cached_property
    def growing_axes(self) -> dict[str, list[int]]:
        """The axes on which each cache starts empty, as far as that shows in the smallest frame."""
        if not self.may_grow or not self.is_final:
            return {}
        labels = {name: x.labels() for name, x in self.frame.fed.items()}
        named = {x for axes in labels.values() for x in axes}
        if all(
            isinstance(x, int) or x in named
            for name in self.state
            for x in self.signature.accepted[name].labels()
        ):
            return {}
        feed = {
            x: np.zeros([n if isinstance(n, int) else 1 for n in axes], self.dtype(x))
            for x, axes in labels.items()
        }
        try:
            shapes = self.shapes(self.frame.check(feed, is_run=False))
        except (InputError, UnsupportedError):
            return {}
        return {
            x: [axis for axis, n in enumerate(shape) if not n] for x, shape in shapes.items() if 0 in shape
        }

    def initial(self, frame: Call | None, device: Device) -> State:
        """The state before the first frame: the file's default where it has one, and otherwise zeros."""
        state = {name: device.zeros(shape, self.dtype(name)) for name, shape in self.shapes(frame).items()}
        for name, default in self.defaults_like(state).items():
            device.put(state[name], ..., default)
        return state

    def defaults_like(self, state: State) -> State:
        """The defaults, on the host, at the shapes of this state."""
        return {
            name: np.array(finding.repeated(name, x, state[name].shape), self.dtype(name), order="C")
            for name, x in self._defaults.items()
        }

    def checked(self, state: Any) -> State | None:
        """Checks and copies state that the user gives. Gives None for that of a stream yet to start."""
        if not isinstance(state, Mapping):
            raise InputError(f"the state is a {type(state).__name__}. Fix: give a dict, by input name.")
        for name in state:
            if name not in self.possible_state:
                raise unknown_name(name, self.possible_state, "state input")
        if missing := [name for name in self.state if name not in state and name not in self._defaults]:
            raise InputError(
                f"the state lacks {missing[0]!r}. Fix: give all of {', '.join(map(repr, self.state))}."
            )
        initial, accepted = self.initial(None, HOST), self.signature.accepted
        given = {name: self.signature.convert(accepted[name], state[name]) for name in state}
        sizes = {
            axis: n for name, x in given.items() for axis, n in accepted[name].named_sizes(x.shape).items()
        }
        for name in initial.keys() - given.keys():
            axes = zip(accepted[name].labels(initial[name].ndim), initial[name].shape, strict=True)
            shape = [sizes.get(axis, n) if isinstance(axis, str) else n for axis, n in axes]
            given[name] = finding.repeated(name, initial[name], shape)
        copies = {
            x: np.array(to_numpy(given[x]), self.dtype(x), order="C")
            for x in self.possible_state
            if x in given
        }
        is_initial = all(name in initial and np.array_equal(x, initial[name]) for name, x in copies.items())
        return None if is_initial else copies

    def call(self, frame: Call, state: State) -> Call:
        """The whole call, with its arrays in the model's order."""
        given = frame.arrays | state
        return Call.of({name: given[name] for name in self.signature.accepted if name in given})

    def step(self, call: Call) -> tuple[list[Any], State]:
        """Runs one frame. Gives all results, and the next state among them."""
        results = self.model.dispatch(call)
        state = {name: results[position] for name, position in self.state.items()}
        self.require_shapes(call, state)
        return results, state

    def require_shapes(self, call: Call, following: State) -> None:
        """Refuses a call that changes the shape of the state, on any axis but those that start empty."""
        for name, after in following.items():
            old, new = tuple(call.arrays[name].shape), tuple(after.shape)
            if old != new:
                frame = Call.of({x: array for x, array in call.arrays.items() if x not in self.state})
                sizes = zip(old, new, self.shapes(frame)[name], strict=False)
                if len(old) != len(new) or any(a != b and first for a, b, first in sizes):
                    raise changed_shape(name, old)

    def flush(self, state: State | None, last: Any, recipient: Recipient) -> dict[str, Any]:
        """What a stream with this state, on the host, still holds back, and its outputs for `last`."""
        raise InputError(
            "only a stream along time holds outputs back. Fix: pass along= to stream or pool, or call reset."
        )

    def no_results(self, stack: Stack, state: State) -> list[Any]:
        """The empty results of a stack of no items."""
        graph = self.source.at(HostCopies(self.call(stack.example(), state))).graph
        device = stack.call.device
        types = [graph.results[position].type for position in self.shown.values()]
        return [device.zeros((0, *map(estimate, x.shape)), x.dtype) for x in types]
