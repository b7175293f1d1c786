"""What the streams and pools of one model have in common: its pairs, and the state that suits a frame."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from cellfuse.arrays import to_numpy
from cellfuse.calling import Caller
from cellfuse.concurrency import Recent
from cellfuse.errors import InputError
from cellfuse.ir.scope import estimate
from cellfuse.signature import Call, Signature, unknown_name
from cellfuse.streaming.forms import Pairs, Stacker, changed_shape, shown_results
from cellfuse.streaming.frames import FrameSignature, Stack, StackSignature
from cellfuse.streaming.places import Place
from cellfuse.streaming.sides import State
from cellfuse.variants import HostCopies, Variants

if TYPE_CHECKING:
    from cellfuse.model import Model


MAX_REMEMBERED_FRAMES = 64


def find_pairs(
    model: Model, state: Mapping[str, str] | None = None, feed: Mapping[str, Any] | None = None
) -> Pairs:
    """Each state output, with the input that it feeds. A whole `feed` settles what the file leaves open."""
    variants = model._variants
    if state is not None:
        return _given_pairs(variants, state)
    pairs, is_final = _found_pairs(variants)
    if is_final or feed is None:
        return pairs
    from cellfuse.streaming.sizing import graph_at

    arrays = HostCopies(variants.signature.check(feed))
    return _pairs_in(variants, graph_at(variants, arrays), list(arrays))


def _given_pairs(variants: Variants, state: Any) -> Pairs:
    if not isinstance(state, Mapping):
        raise InputError(
            f"state= is a {type(state).__name__}. Fix: give a dict from output name to input name."
        )
    inputs, outputs = variants.signature.accepted, {info.name: info for info in variants.model.outputs}
    for output, name in state.items():
        if output not in outputs:
            raise unknown_name(output, outputs, "output", "state= maps outputs to inputs, and ")
        if not isinstance(name, str) or name not in inputs:
            raise unknown_name(name, inputs, "input", "state= maps outputs to inputs, and ")
        if list(state.values()).count(name) > 1:
            raise InputError(f"state= has two outputs for the input {name!r}. Fix: keep one.")
        if outputs[output].dtype != inputs[name].dtype:
            raise InputError(
                f"output {output!r} is {outputs[output].dtype}, so it cannot feed input {name!r}, which is "
                f"{inputs[name].dtype}. Fix: pair each state input with the output of its type."
            )
    return dict(state)


def _found_pairs(variants: Variants) -> tuple[Pairs, bool]:
    """And whether they are final. If shapes take a call to infer, they are a guess from the declarations."""

    def find() -> tuple[Pairs, bool]:
        from cellfuse.frontend import NeedsCallError
        from cellfuse.streaming.pairing import declared_pairs

        inputs = variants.signature.inputs
        try:
            graph = variants.declared().graph
        except NeedsCallError:
            return declared_pairs(list(inputs.values()), variants.model.outputs), False
        return _pairs_in(variants, graph, list(inputs)), True

    pairs, is_final = variants.remembered("pairs", find)
    return pairs, is_final


def _pairs_in(variants: Variants, graph: Any, inputs: Sequence[str]) -> Pairs:
    from cellfuse.streaming.pairing import inferred_pairs

    pairs = inferred_pairs(graph, inputs, [info.name for info in variants.model.outputs])
    return {output: name for output, name in pairs.items() if name in variants.signature.inputs}


def _require_state(pairs: Pairs) -> None:
    if not pairs:
        raise InputError(
            "the model has no state to feed back: no output is like an input other than the first. "
            "Fix: export it with its state as inputs and outputs, "
            "or pass state={'output': 'input'} (--state OUTPUT=INPUT), "
            "or state={} (--state none) if it has none."
        )


class Stateful:
    """A model with its pairs. While they are only a guess, `settled` gives the one with the real pairs."""

    def __init__(self, variants: Variants, caller: Caller, pairs: Pairs, is_final: bool = True) -> None:
        self.variants, self.caller, self.pairs, self.is_final = variants, caller, pairs, is_final
        self.signature: Signature = variants.signature
        outputs = [info.name for info in variants.model.outputs]
        feeding = {name: outputs.index(output) for output, name in pairs.items()}
        self.state = {name: feeding[name] for name in self.signature.accepted if name in feeding}
        self.shown = {outputs[n]: n for n in shown_results(len(outputs), feeding.values())}
        # If every output is state, callers get copies of it.
        self.shown_state = [pairs[output] for output in self.shown if output in pairs]
        self.frame = FrameSignature(self.signature, self.state)
        self.frames, self.streams = (
            StackSignature(self.signature, self.state, x) for x in ("frames", "streams")
        )
        declared = [self.signature.accepted[name].shape for name in self.state]
        self.is_dynamic = not all(x is not None and all(type(size) is int for size in x) for x in declared)
        self.stacker = Stacker(variants, caller.target)
        self._settled: Stateful | None = self if is_final else None
        self._shapes: Recent[dict[str, Sequence[int]]] = Recent(MAX_REMEMBERED_FRAMES)

    @classmethod
    def of(cls, model: Model, state: Mapping[str, str] | None) -> Stateful:
        """One for each `state`, so that a model's streams share their code."""
        variants = model._variants
        key = None if state is None else tuple(_given_pairs(variants, state).items())
        if key not in model._stateful:
            pairs, is_final = _found_pairs(variants) if key is None else (dict(key), True)
            if key is None and is_final:
                _require_state(pairs)
            model._stateful.setdefault(key, cls(variants, model._caller, pairs, is_final))
        known: Stateful = model._stateful[key]
        return known._settled or known

    def settled(self, feed: Any, axis: str | None = None, count: int | None = None) -> Stateful:
        """`feed` is a frame, or frames stacked over `axis`. What it lacks should be the state."""
        if self._settled is None:
            from cellfuse.streaming.pairing import may_feed

            whole, outputs = self.signature, self.variants.model.outputs
            lacking = [
                x for x in list(whole.inputs.values())[1:] if isinstance(feed, Mapping) and x.name not in feed
            ]
            names = [x.name for x in lacking if any(may_feed(y, x) for y in outputs)]
            frame = (
                StackSignature(whole, names, axis).stack(feed, count).example()
                if axis
                else FrameSignature(whole, names).check(feed)
            )

            def find() -> Pairs:
                from cellfuse.streaming.sizing import fed_back

                everything = range(len(self.variants.model.outputs))
                zeros, graph = fed_back(self.variants, HostCopies(frame), dict.fromkeys(names, everything))
                return _pairs_in(self.variants, graph, list(zeros))

            pairs = self.variants.remembered(f"pairs {_shapes_of(frame)}", find)
            _require_state(pairs)
            self._settled = Stateful(self.variants, self.caller, pairs)
        return self._settled

    def dtype(self, name: str) -> np.dtype:
        dtype = self.signature.accepted[name].dtype
        return np.dtype(float) if self.signature.float64 and dtype.kind not in "biu" else dtype

    def shapes(self, frame: Call | None) -> dict[str, Sequence[int]]:
        """Of the state that goes with a frame. Without one, dynamic axes are 1."""
        if frame is None:
            declared = {name: self.signature.accepted[name].shape or () for name in self.state}
            return {name: [n if isinstance(n, int) else 1 for n in shape] for name, shape in declared.items()}

        def find() -> dict[str, Sequence[int]]:
            from cellfuse.streaming.sizing import fed_back

            feed, _ = fed_back(self.variants, HostCopies(frame), {x: [n] for x, n in self.state.items()})
            return {name: feed[name].shape for name in self.state}

        key = _shapes_of(frame)
        if (shapes := self._shapes.get(key)) is None:
            shapes = self._shapes.put(key, self.variants.remembered(f"state {self.state} {key}", find))
        return shapes

    def zeros(self, frame: Call | None, place: Place) -> State:
        return {name: place.zeros(shape, self.dtype(name)) for name, shape in self.shapes(frame).items()}

    def checked(self, state: Any) -> State | None:
        """A copy on the host of state that the user gives. None for that of a stream yet to start."""
        if not isinstance(state, Mapping):
            raise InputError(f"the state is a {type(state).__name__}. Fix: give a dict, by input name.")
        for name in state:
            if name not in self.state:
                raise unknown_name(name, self.state, "state input")
        if missing := [name for name in self.state if name not in state]:
            raise InputError(
                f"the state lacks {missing[0]!r}. Fix: give all of {', '.join(map(repr, self.state))}."
            )
        arrays = {
            name: self.signature.convert(self.signature.accepted[name], state[name]) for name in self.state
        }
        copies = {name: np.array(to_numpy(x), self.dtype(name), order="C") for name, x in arrays.items()}
        least = self.shapes(None)
        return (
            None
            if all(list(x.shape) == least[name] and not x.any() for name, x in copies.items())
            else copies
        )

    def call(self, frame: Call, state: State) -> Call:
        """The whole call, with its arrays in the model's order."""
        given = frame.arrays | state
        arrays = {name: given[name] for name in self.signature.accepted if name in given}
        return Call(arrays, tuple(name for name, x in arrays.items() if type(x) is not np.ndarray), False)

    def step(self, call: Call) -> tuple[list[Any], State]:
        """All results, and the next state among them."""
        results = self.caller.dispatch(call)
        for name, position in self.state.items():
            if results[position].shape != call.arrays[name].shape:
                raise changed_shape(name, call.arrays[name].shape)
        return results, {name: results[position] for name, position in self.state.items()}

    def no_results(self, stack: Stack, state: State) -> list[Any]:
        """For a stack of no items."""
        from cellfuse.streaming.sizing import graph_at

        graph = graph_at(self.variants, HostCopies(self.call(stack.example(), state)))
        place = Place.of_results(stack.call)
        types = [graph.results[position].type for position in self.shown.values()]
        return [place.zeros((0, *map(estimate, x.shape)), x.dtype) for x in types]


def _shapes_of(frame: Call) -> str:
    return repr([(name, tuple(x.shape)) for name, x in frame.arrays.items()])
