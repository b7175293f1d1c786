"""Values that the import must know but that come from the inputs: an axis, `sr`, a size computed from data.

Each is taken from the call at hand, and leaves a probe that every later call is checked against.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from cellfuse import limits
from cellfuse.errors import InputError
from cellfuse.ir import ops
from cellfuse.ir.folding import as_array, as_sizes, varies
from cellfuse.ir.graph import INT64, Graph, Value, reachable
from cellfuse.ir.interpreter import interpret
from cellfuse.ir.primitives import Conv, Dot, Parameter, require
from cellfuse.ir.scope import Scope, VaryingError, specialise
from cellfuse.ir.symbolic import MAX_SIZE, Dim, Symbol, evaluate, leaves

MAX_SMALL_INPUT = 64  # elements in a float input that is cheap to read on the host
MAX_SMALL_PROBE = 64  # nodes
MAX_PROBED = 4096  # numbers in one probe

RunGraph: TypeAlias = Callable[[Graph, Mapping[Symbol, int]], np.ndarray]
"""Gives a probe graph's only result as a NumPy array, for the call's arguments and these sizes."""


class NeedsCallError(InputError):
    """A decision needs a size or an input's value, and there is no call to take it from."""


@dataclass(frozen=True, eq=False)
class Probe:
    """A graph over the model's parameters whose only result is a vector of int64."""

    graph: Graph
    expected: tuple[Dim, ...]  # a number that the element must equal, or the (negated) symbol that it binds
    reads: tuple[str, ...]  # the inputs whose values it uses
    small: bool  # it does little, to small inputs, so the host evaluates it
    guard_count: int  # how many of the scope's guards must hold before it may run

    def bind(self, sizes: dict[Symbol, int], arrays: Mapping[str, Any], run: RunGraph | None) -> bool:
        """Runs the probe, and adds the sizes that it computes. Says whether it gave what was expected."""
        values = _evaluate(self.graph, self.small, sizes, arrays, run)
        for value, expected in zip(values.tolist(), self.expected, strict=True):
            for symbol in leaves(expected):
                assert isinstance(symbol, Symbol)
                sizes[symbol] = min(max(abs(value), symbol.low), symbol.high)
            if evaluate(expected, sizes) != value:
                return False
        return True


@dataclass(frozen=True, eq=False)
class Imported:
    """A graph, and what must be true of a call for the graph to be right. Sizes are in `scope.symbols`."""

    graph: Graph
    scope: Scope
    probes: tuple[Probe, ...]

    @property
    def read_inputs(self) -> frozenset[str]:
        """The small inputs whose values are read on the host."""
        return frozenset(name for probe in self.probes if probe.small for name in probe.reads)

    @property
    def depends_on_data(self) -> bool:
        """Whether every call has to be probed. If not, its shapes and `read_inputs` decide."""
        return not all(probe.small for probe in self.probes)


def _sources(value: Value) -> list[Value]:
    return [node.outputs[0] for node in reachable([value]) if isinstance(node.op, Parameter)]


def _name(parameter: Value) -> str:
    assert isinstance(parameter.op, Parameter)
    return parameter.op.name


def _evaluate(
    graph: Graph, small: bool, sizes: Mapping[Symbol, int], arrays: Mapping[str, Any], run: RunGraph | None
) -> np.ndarray:
    if run is not None and not small:
        return run(graph, sizes)
    used = _sources(graph.results[0])
    return interpret(Graph(tuple(used), graph.results), [arrays[_name(x)] for x in used], sizes)[0]


def _is_small(value: Value) -> bool:
    nodes = reachable([value])
    light = not any(node.op.bodies or isinstance(node.op, Dot | Conv) for node in nodes)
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
        run: RunGraph | None,
    ) -> None:
        self.scope, self.parameters, self.arrays, self.run = scope, tuple(parameters.values()), arrays, run
        self.probes: list[Probe] = []
        self.probed: dict[Value, list[Dim]] = {}
        self.in_branch = False  # of an If on data, whose probes would run even when it is not taken
        self.counts_every_loop = False  # as a gradient needs, to keep each step's values

    def dims(self, value: Value) -> list[Dim]:
        """The elements of an integer tensor as sizes, which may differ from call to call."""
        return self._contents(value, symbolic=True)

    def ints(self, value: Value) -> list[int]:
        """The elements of an integer tensor. The variant is then valid for these values alone."""
        return [specialise(size) for size in self._contents(value, symbolic=False)]

    def count(self, mask: Value) -> Dim:
        """How many are true. Masks are data, so calls are never remembered by their contents."""
        return self._contents(ops.sum(ops.cast(mask, INT64)), symbolic=True, on_host=False)[0]

    def is_switch(self, value: Value) -> bool:
        """Whether the value follows cheaply from sizes and small integer inputs, as `sr == 16000` does."""
        integers = all(x.dtype.kind in "biu" for x in _sources(value))
        return integers and _is_small(value) and not self._varies(value)

    def checkpoint(self) -> Callable[[], None]:
        """A function that forgets every guard and probe made from now on, for an attempt that fails."""
        scope, probed = self.scope, dict(self.probed)
        guards, symbols, probes = len(scope.guards), len(scope.symbols), len(self.probes)

        def restore() -> None:
            for symbol in scope.symbols[symbols:]:
                del scope.hints[symbol]
            del scope.guards[guards:], scope.symbols[symbols:], self.probes[probes:]
            self.probed = dict(probed)

        return restore

    @property
    def costly_probes(self) -> int:
        return sum(not probe.small for probe in self.probes)

    def expect(self, more: int) -> None:
        """Refuses as soon as it is known that there would be too many probes to compile."""
        if self.costly_probes + more > limits.MAX_PROBES:
            fix = "export it with masks in place of sizes that depend on data"
            raise limits.exceeded("the number of sizes computed from data", limits.MAX_PROBES, fix)

    def can_probe(self, value: Value) -> bool:
        return not self._varies(value) and (not self.in_branch or _is_small(value))

    def _varies(self, value: Value) -> bool:
        from_loop = any(x not in self.parameters for x in _sources(value))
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
        if value not in self.probed:
            self.probed[value] = self._probe(value, symbolic, on_host)
        return self.probed[value]

    def _probe(self, value: Value, symbolic: bool, on_host: bool) -> list[Dim]:
        if not self.can_probe(value):
            raise VaryingError
        small = on_host and _is_small(value)
        self.expect(0 if small else 1)
        reads = tuple(map(_name, _sources(value)))
        unhinted = [symbol for symbol in self.scope.symbols if symbol not in self.scope.hints]
        if unhinted or any(name not in (self.arrays or {}) for name in reads):
            needed = [f"the value of {name!r}" for name in reads if name not in (self.arrays or {})]
            needed = needed or [f"the size of the axis {symbol.name!r}" for symbol in unhinted]
            raise NeedsCallError(
                f"its code depends on {' and '.join(needed)}. Fix: pin values with "
                "constants= (-i NAME=VALUE) and sizes with shapes= (--shape NAME=1,576)."
            )
        graph = Graph(self.parameters, (ops.reshape(ops.cast(value, INT64), (value.size,)),))
        numbers = _evaluate(graph, small, self.scope.hints, self.arrays or {}, self.run).tolist()
        expected = [self._generalise(number) if symbolic else number for number in numbers]
        self.probes.append(Probe(graph, tuple(expected), reads, small, len(self.scope.guards)))
        return expected

    def _generalise(self, number: int) -> Dim:
        """0, -1 and huge numbers have meanings of their own in shapes and slices, so they stay numbers."""
        if number in (0, -1) or abs(number) >= MAX_SIZE:
            return number
        symbol = self.scope.symbol(f"computed{len(self.scope.symbols)}", abs(number))
        return symbol.expr if number > 0 else -symbol.expr
