"""Values that the import must know but that come from the inputs: an axis, `sr`, a size computed from data.

Each is taken from the call at hand, and leaves a probe that every later call is checked against.
The host evaluates a small probe. Any other ends a segment of the graph.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from cellfuse import limits
from cellfuse.errors import InputError
from cellfuse.frontend.segments import Cutter, Segment, is_heavy
from cellfuse.ir import ops
from cellfuse.ir.folding import as_array, as_sizes, varies
from cellfuse.ir.graph import INT64, Graph, Value, behind, reachable
from cellfuse.ir.interpreter import interpret
from cellfuse.ir.primitives import Elementwise, Parameter, Reshape, Transpose, require
from cellfuse.ir.scope import Scope, VaryingError, at_least, specialise
from cellfuse.ir.symbolic import MAX_SIZE, Dim, Symbol, evaluate, leaves

MAX_SMALL_INPUT = 64  # elements in a float input that is cheap to read on the host
MAX_SMALL_PROBE = 64  # nodes
MAX_PROBED = 4096  # numbers in one probe

RunSegment: TypeAlias = Callable[[Segment, Scope, Mapping[Symbol, int]], np.ndarray]
"""Runs the next segment of a call, given the sizes that are known so far. Gives those that it computes."""


class NeedsCallError(InputError):
    """A decision needs a size or an input's value, and there is no call to take it from."""

    ends_segment = False


@dataclass(frozen=True, eq=False)
class Probe:
    """A graph over the model's parameters whose only result is a vector of int64."""

    graph: Graph
    expected: tuple[Dim, ...]  # a number that the element must equal, or the (negated) symbol that it binds
    reads: tuple[str, ...]  # the inputs whose values it uses
    segment: Segment | None  # that computes it, unless it does so little that the host evaluates it
    guard_count: int  # how many of the scope's guards must hold before it may run

    def bind(
        self, sizes: dict[Symbol, int], arrays: Mapping[str, Any], run: Callable[..., np.ndarray]
    ) -> bool:
        """Runs the probe, and adds the sizes that it computes. Says whether it gave what was expected."""
        values = run(self.segment, sizes) if self.segment else _on_host(self.graph, sizes, arrays)
        for value, expected in zip(values.tolist(), self.expected, strict=True):
            for symbol in leaves(expected):
                assert isinstance(symbol, Symbol)
                sizes[symbol] = min(max(abs(value), symbol.low), symbol.high)
            if evaluate(expected, sizes) != value:
                return False
        return True


@dataclass(frozen=True, eq=False)
class Imported:
    """A graph, and what must be true of a call for the graph to be right. Sizes are in `scope.symbols`.

    `graph` is whole. Once the probes' segments have run, only `last_segment` remains to be computed.
    """

    graph: Graph
    scope: Scope
    probes: tuple[Probe, ...]
    cutter: Cutter | None = field(default=None, kw_only=True)

    def last_segment(self) -> Segment | None:
        return self.cutter.last(self.graph) if self.cutter and self.depends_on_data else None

    @property
    def read_inputs(self) -> frozenset[str]:
        """The small inputs whose values are read on the host."""
        return frozenset(name for probe in self.probes if not probe.segment for name in probe.reads)

    @property
    def depends_on_data(self) -> bool:
        """Whether every call has to be probed. If not, its shapes and `read_inputs` decide."""
        return any(probe.segment for probe in self.probes)


def _sources(value: Value) -> list[Value]:
    return [node.outputs[0] for node in reachable([value]) if isinstance(node.op, Parameter)]


def _name(parameter: Value) -> str:
    assert isinstance(parameter.op, Parameter)
    return parameter.op.name


def _on_host(graph: Graph, sizes: Mapping[Symbol, int], arrays: Mapping[str, Any]) -> np.ndarray:
    used = _sources(graph.results[0])
    return interpret(Graph(tuple(used), graph.results), [arrays[_name(x)] for x in used], sizes)[0]


def _is_small(value: Value) -> bool:
    nodes = reachable([value])
    light = not any(map(is_heavy, nodes))
    small_inputs = all(
        x.rank <= 1 and (x.dtype.kind in "biu" or (isinstance(x.size, int) and x.size <= MAX_SMALL_INPUT))
        for x in _sources(value)
    )
    return light and small_inputs and len(nodes) <= MAX_SMALL_PROBE


class Prober:
    """Gives the contents of values during one import."""

    def __init__(
        self,
        scope: Scope,
        parameters: Mapping[str, Value],
        arrays: Mapping[str, Any] | None,
        run: RunSegment | None,
    ) -> None:
        self.scope, self.parameters, self.arrays, self.run = scope, tuple(parameters.values()), arrays, run
        self.probes: list[Probe] = []
        self.probed: dict[Value, list[Dim]] = {}
        self.in_branch = False  # of an If on data, whose probes would run even when it is not taken
        self.counts_every_loop = False  # as a gradient needs, to keep each step's values
        self.cutter = Cutter(scope)
        self._actual: Callable[[Value], Value] = lambda value: value
        self._counts: dict[Value, tuple[bool, Dim]] = {}  # of each mask's true elements, or of its false ones
        self._holders: list[Callable[[], Iterable[Any]]] = []
        self._interpreted: dict[int, np.ndarray] = {}  # the values handed on, where there is no `run`

    @contextmanager
    def holding(self, values: Callable[[], Iterable[Any]]) -> Iterator[None]:
        """Names the values and sequences that the trace may still need, should a segment end inside."""
        self._holders.append(values)
        try:
            yield
        finally:
            self._holders.pop()

    @contextmanager
    def importing(self, actual: Callable[[Value], Value], counts_every_loop: bool) -> Iterator[None]:
        """Serves a model inside a function. `actual` gives a value without the function's stand-ins."""
        outer = self._actual, self.counts_every_loop
        self._actual, self.counts_every_loop = actual, counts_every_loop
        try:
            yield
        finally:
            self._actual, self.counts_every_loop = outer

    def dims(self, value: Value) -> list[Dim]:
        """The elements of an integer tensor as sizes, which may differ from call to call."""
        return self._contents(value, symbolic=True)

    def ints(self, value: Value) -> list[int]:
        """The elements of an integer tensor. The variant is then valid for these values alone."""
        return [specialise(size) for size in self._contents(value, symbolic=False)]

    def count(self, mask: Value, on_host: bool = False) -> Dim:
        """How many are true. Unless `on_host`, calls are never remembered by the contents of a small mask.

        A mask, its rearrangements and its opposite share one probe.
        """
        base, is_opposite = behind(mask, Reshape, Transpose), False
        while base.op == Elementwise("not"):
            base, is_opposite = behind(base.inputs[0], Reshape, Transpose), not is_opposite
        if base not in self._counts:
            with self.holding(lambda: [mask]):
                (count,) = self._contents(ops.sum(ops.cast(mask, INT64)), symbolic=True, on_host=on_host)
            self._counts[base] = is_opposite, count
        was_opposite, count = self._counts[base]
        if was_opposite == is_opposite:
            return count
        return mask.size - count if at_least(mask.size - count, 1) else 0

    def is_switch(self, value: Value) -> bool:
        """Whether the value follows cheaply from sizes and small integer inputs, as `sr == 16000` does."""
        integers = all(x.dtype.kind in "biu" for x in _sources(value))
        return integers and _is_small(value) and not self._varies(value)

    def checkpoint(self) -> Callable[[], None]:
        """A function that forgets every guard and probe made from now on, for an attempt that fails."""
        scope, probed, counts, cutter = self.scope, dict(self.probed), dict(self._counts), self.cutter
        guards, symbols, probes = len(scope.guards), len(scope.symbols), len(self.probes)

        def restore() -> None:
            for symbol in scope.symbols[symbols:]:
                del scope.hints[symbol]
            del scope.guards[guards:], scope.symbols[symbols:], self.probes[probes:]
            self.probed, self._counts, self.cutter = dict(probed), dict(counts), cutter

        return restore

    @property
    def costly_probes(self) -> int:
        return self.cutter.position

    def expect(self, more: int) -> None:
        """Refuses as soon as it is known that there would be too many probes to compile."""
        if self.costly_probes + more > limits.MAX_PROBES:
            fix = "export it with masks in place of sizes that depend on data"
            raise limits.exceeded("the number of sizes computed from data", limits.MAX_PROBES, fix)

    def can_probe(self, value: Value) -> bool:
        return not self._varies(value) and (not self.in_branch or _is_small(value))

    def _varies(self, value: Value) -> bool:
        from_loop = any(x not in self.parameters for x in _sources(self._actual(value)))
        return from_loop or any(varies(node.op) for node in reachable([value]))

    def _contents(self, value: Value, symbolic: bool, on_host: bool = True) -> list[Dim]:
        count = specialise(value.size)
        require(count <= MAX_PROBED, f"{count} numbers are too many for a shape, a list of axes or a count")
        known = as_array(value) if count else np.zeros(0)
        if known is None:
            known = as_sizes(value)
        if known is not None:
            require(known.dtype.kind in "biuO" or bool(np.isfinite(known).all()), f"{known} is no count")
            return [int(x) if isinstance(x, np.generic | bool) else x for x in known.flat]
        if (value := self._actual(value)) not in self.probed:
            if not self.can_probe(value):
                raise VaryingError
            (merged,) = self.cutter.merged([value])
            self.probed[value] = self.probed.get(merged) or self._probe(value, symbolic, on_host)
            self.probed[merged] = self.probed[value]
        return self.probed[value]

    def _probe(self, value: Value, symbolic: bool, on_host: bool) -> list[Dim]:
        small = on_host and _is_small(value)
        self.expect(0 if small else 1)
        reads = tuple(map(_name, _sources(value)))
        unhinted = [symbol for symbol in self.scope.symbols if symbol not in self.scope.hints]
        if unhinted or any(name not in (self.arrays or {}) for name in reads):
            needed = [f"the value of {name!r}" for name in reads if name not in (self.arrays or {})]
            needed = needed or [f"the size of the axis {symbol.name!r}" for symbol in unhinted]
            fix = "pin values with constants= (-i NAME=VALUE) and sizes with shapes= (--shape NAME=1,576)"
            if not small:
                fix += ". If they are data, the model cannot be exported, but model.save works after a call"
            error = NeedsCallError(f"its code depends on {' and '.join(needed)}. Fix: {fix}.")
            error.ends_segment = not small
            raise error
        graph = Graph(self.parameters, (ops.reshape(ops.cast(value, INT64), (value.size,)),))
        segment = None if small else self._cut(graph.results[0])
        if segment:
            sizes = {symbol: self.scope.hints[symbol] for symbol in self.scope.symbols}
            try:
                numbers = (self.run or self._interpret)(segment, self.scope, sizes).tolist()
            except InputError as failure:  # it names its own node, which is not the one being traced
                failure.origin = ""  # type: ignore[attr-defined]
                raise
        else:
            numbers = _on_host(graph, self.scope.hints, self.arrays or {}).tolist()
        expected = [self._generalise(number) if symbolic else number for number in numbers]
        self.probes.append(Probe(graph, tuple(expected), reads, segment, len(self.scope.guards)))
        return expected

    def _cut(self, numbers: Value) -> Segment:
        items = (item for values in self._holders for item in values() if item is not None)
        live = [x for item in items for x in ([item] if isinstance(item, Value) else item.pieces)]
        segment, self.cutter = self.cutter.cut(self.parameters, numbers, live)
        return segment

    def _interpret(self, segment: Segment, scope: Scope, sizes: Mapping[Symbol, int]) -> np.ndarray:
        known: Mapping[Any, Any] = ChainMap(self._interpreted, self.arrays or {})  # type: ignore[arg-type]
        graph, sources = segment.graph, {node.outputs[0] for node in segment.graph.nodes if not node.inputs}
        used = {x: name for x, name in zip(graph.parameters, segment.takes, strict=True) if x in sources}
        arrays = [known[name] for name in used.values()]
        numbers, *made = interpret(Graph(tuple(used), graph.results), arrays, sizes)
        self._interpreted.update(zip(segment.makes, made, strict=True))
        return numbers

    def _generalise(self, number: int) -> Dim:
        """0, -1 and huge numbers have meanings of their own in shapes and slices, so they stay numbers."""
        if number in (0, -1) or abs(number) >= MAX_SIZE:
            return number
        symbol = self.scope.symbol(f"computed{len(self.scope.symbols)}", abs(number))
        return symbol.expr if number > 0 else -symbol.expr
