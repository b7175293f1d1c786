"""A model traced with time as a symbol, and transformed to take blocks."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from cellfuse.base.seeds import SEED
from cellfuse.batching.forms import Pairs, changed_shape
from cellfuse.dispatch.conditions import Free, Pattern
from cellfuse.dispatch.source import ModelSource, Shapes, Translation
from cellfuse.errors import InputError, UnsupportedError
from cellfuse.frontend.probes import NeedsCallError
from cellfuse.ir import closure, ops
from cellfuse.ir.folding import mentions, sizes
from cellfuse.ir.graph import INT64, Graph, TensorType, Value
from cellfuse.ir.scope import Guard, at_least, equal, estimate, forced_sizes, same_shape
from cellfuse.ir.substitution import with_sizes
from cellfuse.ir.symbolic import Atom, Dim, Expr, Symbol, ceildiv, evaluate, leaves, substitute
from cellfuse.ir.transforms.along import NotStreamableError, streamed
from cellfuse.streaming.along.axes import Axes, block_length
from cellfuse.streaming.along.parts import ENDING, POSITION, SIZES, kept_name
from cellfuse.streaming.pairing import Pairing
from cellfuse.streaming.pairs import declared, may_feed

# If the model asks about its sizes, it is traced at the first of these lengths that it takes.
# They have many divisors, as a model may want a multiple of its hop.
_LENGTHS = (2**12 * 3**3 * 5**2, 2**8 * 15, 240, 16)
_OTHER_SIZE = 2


class Traced:
    """The transformed model. It serves any sizes of the dynamic axes, but for the inputs in `fixed`.

    `state` has the type of all that is fed back: the model's own ports, what the transform keeps, and
    what a flush needs to know of the last block.
    """

    def __init__(
        self,
        model: ModelSource,
        axes: Axes,
        label: str,
        pairs: Pairs | None,
        fixed: Shapes,
        shares_scales: bool,
    ) -> None:
        self.label, self._fixed, self._axes, self.is_general = label, fixed, axes, True
        outputs = [info.name for info in model.outputs]
        self.pairs = self._found_pairs(model) if pairs is None else pairs
        translation = self._translation(model.requiring(self.pairs.values()))
        graph, self._guards = translation.imported.graph, translation.imported.scope.guards
        self.inputs = dict(zip(translation.pattern, (x.type for x in graph.parameters), strict=True))
        self.time, self.axes = self._time(translation)
        names = list(self.inputs)
        ports = {names.index(x): outputs.index(y) for y, x in self.pairs.items()}
        for x, y in ports.items():
            given, made = graph.parameters[x], graph.results[y]
            if mentions((given.shape, made.shape), self.time) or not same_shape(given.shape, made.shape):
                raise self._refusal(f"the state {names[x]!r} is {given.type}, but comes back as {made.type}")
        try:
            self.block = streamed(
                graph, self.time, ports, [names.index(SEED)] if SEED in names else [], shares_scales
            )
        except NotStreamableError as error:
            raise self._refusal(error.args[1], error.args[0]) from None
        shown = [n for n in range(len(outputs)) if n not in ports.values()] or range(len(outputs))
        self.outputs = {outputs[n]: self.block.outputs[n] for n in shown}
        inner = self.block.graph
        added = [POSITION, ENDING, *(f"history {n}" for n in range(len(inner.parameters) - len(names) - 2))]
        self._given = dict(zip(names + added, inner.parameters, strict=True))
        self._for_flush = self._last_block(model)
        own = dict(zip(added, inner.results[len(outputs) :], strict=True)) | self._for_flush
        if not self.block.reads_ports:  # a copy shows if a caller has changed one, to no effect
            own |= {kept_name(names[x]): inner.results[y] for x, y in ports.items()}
        if clash := own.keys() & names:
            raise self._refusal(f"the input {min(clash)!r} has the name of a part of the stream's state")
        following = {names[x]: inner.results[y] for x, y in ports.items()} | own
        self.state = {name: x.type for name, x in following.items()}
        self._graph = Graph(inner.parameters, (*(inner.results[n] for n in shown), *following.values()))

    def _last_block(self, model: ModelSource) -> dict[str, Value]:
        """The state from which a flush makes up a block: the inputs without time, and the others' sizes."""
        untimed = (x for x in self.inputs if x not in (*self.axes, *self.pairs.values(), SEED))
        dynamic = [
            self.inputs[x].shape[n]
            for x, axis in self.axes.items()
            for n, label in enumerate(model.signature.inputs[x].labels())
            if isinstance(label, str) and n != axis
        ]
        return {kept_name(x): self._given[x] for x in untimed} | ({SIZES: sizes(dynamic)} if dynamic else {})

    def sizes(self, shapes: Shapes) -> dict[Atom, Dim] | None:
        """The value of each symbol but time, or None if the trace does not serve these shapes."""
        known: dict[Atom, Dim] = {}
        for name in filter(shapes.__contains__, self.inputs):
            for own, size in zip(self.inputs[name].shape, shapes[name], strict=True):
                if own != self.time.expr:
                    own = known.setdefault(min(leaves(own)), size) if isinstance(own, Expr) else own
                    if not equal(own, size, assume=True):
                        return None
        guards = (replace(x, value=substitute(x.value, known)) for x in self._guards)
        holds = all(
            _holds(x) for x in guards if all(s not in self.time.scope.symbols for s in leaves(x.value))
        )
        return known if holds and 0 not in known.values() else None

    def state_shapes(self, shapes: Shapes) -> dict[str, list[int]]:
        """The shapes of the state that go with those of some inputs. An axis that they leave open is 1."""
        known = dict.fromkeys(self.time.scope.symbols, 1) | (self.sizes(shapes) or {})
        return {name: [int(evaluate(n, known)) for n in x.shape] for name, x in self.state.items()}

    def block_shapes(self, state: Shapes) -> dict[str, list[int]]:
        """The shapes of an empty block that suits those of a state. An axis that they leave open is 1."""
        sizes = (pair for name, x in self.state.items() for pair in zip(x.shape, state[name], strict=True))
        symbols = self.time.scope.symbols
        forced = forced_sizes((Guard(own - size, "==") for own, size in sizes), symbols)
        known = dict.fromkeys(symbols, 1) | forced | {self.time: 0}
        return {name: [int(evaluate(n, known)) for n in self.inputs[name].shape] for name in self.axes}

    def graph(self, shapes: Shapes) -> Graph:
        """The graph for a block and a state of these shapes. It gives the outputs, then the next state."""
        hop, known = self.block.hop, self.sizes(shapes)
        assert known is not None
        hops = block_length(shapes, self.axes, hop) // hop
        graph = with_sizes(self._graph, known | {self.block.hops: 1 if hops == 0 else hops})
        types = dict(zip(self._given, (x.type for x in graph.parameters), strict=True))
        types |= dict(zip(self.state, (x.type for x in graph.results[len(self.outputs) :]), strict=True))
        for name in self.state:
            if not same_shape(types[name].shape, shapes[name]):
                raise changed_shape(name, list(map(estimate, shapes[name])))
        given = {x: ops.parameter(TensorType(types[x].dtype, tuple(shape)), x) for x, shape in shapes.items()}
        if hops == 0:
            return Graph(tuple(given.values()), tuple(self._idle(graph, given, types)))
        blocks = {x: ops.slice_axis(given[x], axis, 0, hops * hop) for x, axis in self.axes.items()}
        results = self._call(graph, given | blocks)
        return Graph(tuple(given.values()), tuple(results))

    def _call(self, graph: Graph, given: Mapping[str, Value]) -> list[Value]:
        """The graph may have a number where a call has a symbol that a guard ties to it."""
        pairs = zip(self._given, graph.parameters, strict=True)
        return closure.call(graph, [ops.reshape(given[name], x.shape) for name, x in pairs])

    def _idle(self, graph: Graph, given: Mapping[str, Value], types: Mapping[str, TensorType]) -> list[Value]:
        """The results of an empty block: no steps, and the other outputs as they were."""
        fed = {**given, **{x: ops.full(types[x].shape, 0, types[x].dtype) for x in self.axes}}
        fed[ENDING] = ops.scalar(1, INT64)  # with a length of 0, no step counts
        results = self._call(graph, fed)
        pairs = zip(results, self.outputs.values(), strict=False)
        shown = [ops.slice_axis(y, timing.axis, 0, 0) if timing else y for y, timing in pairs]
        state = zip(self.state, results[len(shown) :], strict=True)
        return [*shown, *(after if name in self._for_flush else given[name] for name, after in state)]

    def ending(self, shapes: Shapes, hops: int, length: int) -> tuple[int, dict[str, int]]:
        """The hops that a stream of this length needs after `hops`, and the steps left of each output."""
        known = {**(self.sizes(shapes) or {}), self.time: length}
        for guard in self.block.guards if length else ():
            if leaves(guard.value) <= known.keys() and not guard.holds(known):  # type: ignore[arg-type]
                raise InputError(
                    f"the stream cannot end after {length} steps: the model streams only for lengths with "
                    f"{guard.value} {guard.relation} 0. Fix: give more steps, or use model.run."
                )

        def end(length_: Dim, delay: int) -> int:
            return int(evaluate(length_, known)) + delay if length else 0

        needed = [ceildiv(end(x.length, x.delay), x.rate) for x in self.block.ends]
        most = max(map(estimate, [*needed, ceildiv(length, self.block.hop)]))
        left = {name: end(x.length, x.delay) - hops * x.rate for name, x in self.outputs.items() if x}
        return max(most - hops, 1), left

    def _refusal(self, why: str, origin: str = "the model") -> UnsupportedError:
        return UnsupportedError(
            f"{origin} cannot be streamed along {self.label!r}: {why}. "
            "Fix: give the whole sequence to model.run, or export only the part of the model that is causal."
        )

    def _found_pairs(self, model: ModelSource) -> Pairs:
        translation = self._translation(model)
        results = [
            declared(y)
            for y in translation.imported.graph.results
            if not mentions(y.shape, self._time(translation)[0])
        ]
        optional = [
            x for x, info in model.signature.optional.items() if any(may_feed(y, info) for y in results)
        ]
        translation = self._translation(model.requiring(optional)) if optional else translation
        names, defaults = [x.name for x in model.outputs], {x: model.default(x) for x in optional}
        pairing = Pairing(translation.imported, list(translation.pattern), names, defaults, is_whole=True)
        return pairing.along(self._time(translation)[1]).sure_pairs()

    def _time(self, translation: Translation) -> tuple[Symbol, Axes]:
        """Time's symbol, and its axes. Those include any that the model needs to be as long."""
        shapes = dict(
            zip(translation.pattern, (x.shape for x in translation.imported.graph.parameters), strict=True)
        )
        name, axis = next(iter(self._axes.items()))
        if not isinstance(time := min(leaves(length := shapes[name][axis]), default=None), Symbol):
            fixed = f"it was traced at the fixed length {length}, and takes no other"
            raise self._refusal(fixed if self.is_general else "its code differs from length to length")
        return time, {name: shape.index(length) for name, shape in shapes.items() if length in shape}

    def _translation(self, model: ModelSource) -> Translation:
        """Traces without sizes, and then at sample ones if the model asks for them or a guess was wrong."""
        errors, guessed = [], None
        for length in (None, *_LENGTHS):
            try:
                translation = model.translate_tightly(self._pattern(model, length))
            except InputError as error:
                if not length and not isinstance(error, NeedsCallError):
                    raise
                errors.append(error)
                continue
            if translation.imported.probes:
                raise self._refusal("it computes a size or a condition from the whole length")
            scope = translation.imported.scope
            long = {x: _LENGTHS[0] if x.name == self.label else _OTHER_SIZE for x in scope.symbols}
            if length or all(x.holds(long) for x in scope.guards if x.relation == "=="):
                self.is_general &= not length
                return translation
            guessed = translation
        if guessed is None:
            raise errors[-len(_LENGTHS)]
        return guessed

    def _pattern(self, model: ModelSource, length: int | None) -> Pattern:
        def axis(name: str, n: int, own: int | Free) -> int | Free:
            if n == self._axes.get(name):
                return Free(self.label, length)
            if name in self._fixed:
                return estimate(self._fixed[name][n])
            return own if isinstance(own, int) else Free(own.name, length and _OTHER_SIZE)

        shapes = model.declared_pattern().items()
        return {name: tuple(axis(name, *x) for x in enumerate(shape)) for name, shape in shapes}


def _holds(guard: Guard) -> bool:
    if guard.relation == ">=":
        return at_least(guard.value, 0, assume=True)
    return equal(guard.value, 0, assume=guard.relation == "==") == (guard.relation == "==")
