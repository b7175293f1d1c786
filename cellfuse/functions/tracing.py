"""From a function and one call's arguments to a graph, and from the graph's results back to a nest."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from cellfuse.concurrency import cached_property
from cellfuse.errors import InputError
from cellfuse.frontend.probes import Imported, Prober, RunGraph
from cellfuse.frontend.python import trees
from cellfuse.frontend.python.array import TracedArray, is_numeric, value_of
from cellfuse.frontend.python.steps import TracedSteps
from cellfuse.frontend.python.trace import StartAgain, Trace, captured_name, checked_dtype, escaped
from cellfuse.functions.arguments import Arguments, Packed, Static, is_static, unpacked
from cellfuse.functions.snapshots import is_small
from cellfuse.ir import closure, ops
from cellfuse.ir.graph import Graph, ShapeError, TensorType, Value
from cellfuse.ir.primitives import Parameter
from cellfuse.ir.printer import format_graph
from cellfuse.ir.scope import Scope, VaryingError
from cellfuse.ir.symbolic import Dim
from cellfuse.ir.transforms.grad import influenced, vjp
from cellfuse.signature import Call
from cellfuse.variants import HostCopies

_ARRAY, _STEPS = object(), object()


@dataclass(frozen=True, eq=False)
class Backward:
    """The gradients of the arguments that need them. Its parameters are `saved`, then the cotangents.

    `saved` are positions in the forward graph's parameters followed by its results.
    """

    graph: Graph
    saved: tuple[int, ...]
    differentiable: tuple[int, ...]  # the results that have cotangents
    outputs: int  # the function's own results. The rest are kept for this graph alone


@dataclass(frozen=True, eq=False)
class Traced(Imported):
    structure: trees.Structure
    leaves: tuple[Any, ...]  # what the function returned, with marks for arrays
    exact: bool
    backward: Backward | None

    def nested(self, results: Sequence[Any]) -> Any:
        if not self._only_arrays:
            rest = iter(results)
            results = [
                next(rest) if x is _ARRAY else unpacked(next(rest), next(rest)) if x is _STEPS else x
                for x in self.leaves
            ]
        return trees.unflatten(self.structure, results)

    @cached_property
    def _only_arrays(self) -> bool:
        return all(leaf is _ARRAY for leaf in self.leaves)

    @cached_property
    def identity(self) -> Hashable:
        """Equal for traces that compute the same for the same sizes."""
        probes = [(format_graph(x.graph, origins=False), x.expected) for x in self.probes]
        others = [x if isinstance(x, str) else id(x) for x in self.leaves]
        return repr(
            (format_graph(self.graph, origins=False), self.scope.guards, probes, self.structure, others)
        )


@dataclass(frozen=True)
class Arrangement:
    """What earlier traces asked of a call."""

    packed: frozenset[trees.Path] = frozenset()
    seeded: bool = False
    rereading: bool = False


@dataclass
class Reading:
    """The arrays that a function closes over, and the identity of what it computes with them.

    A guess comes from a call with other shapes. It is wrong if the function makes arrays from its shapes.
    """

    identity: Hashable
    captures: list[Any]
    is_guess: bool = False
    is_refuted: bool = False


class Invocation(HostCopies):
    """A call's arrays, with all that is needed to trace the function on them."""

    def __init__(
        self, call: Call, arguments: Arguments, arrangement: Arrangement, reading: Reading | None
    ) -> None:
        super().__init__(call)
        self.call, self.arguments, self.arrangement, self.reading = call, arguments, arrangement, reading
        self.identity = reading and reading.identity
        self.run_probe: RunGraph | None = None  # on the call's target, once that is known

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(array.shape) for name, array in self.call.arrays.items()}

    def discover(self) -> tuple[Traced, list[Any]]:
        """For a call that still lacks the arrays that the function closes over. Also gives those."""
        return self._trace(Scope(), self.shapes, True, discovering=True)

    def trace(self, scope: Scope, shapes: Mapping[str, Sequence[Dim]], exact: bool) -> Traced:
        reading = self.reading
        if reading is None or not reading.is_guess:
            return self._trace(scope, shapes, exact)[0]
        with suppress(Exception):
            traced, captures = self._trace(scope, shapes, exact)
            if is_small(captures) and _contents(captures) == _contents(reading.captures):
                return traced
        reading.is_refuted = True
        raise StartAgain

    def _trace(
        self, scope: Scope, shapes: Mapping[str, Sequence[Dim]], exact: bool, discovering: bool = False
    ) -> tuple[Traced, list[Any]]:
        arguments, arrangement = self.arguments, self.arrangement
        parameters = {
            name: ops.parameter(TensorType(checked_dtype(array, name), tuple(shapes[name])), name)
            for name, array in self.call.arrays.items()
        }
        remaining = iter(parameters.values())
        given, keywords = _stand_ins(arguments, remaining)
        seed = next(remaining) if arrangement.seeded else None
        prober = Prober(scope, parameters, self, self.run_probe)
        state = Trace(
            prober,
            self.arrays,
            exact,
            arrangement.packed,
            seed,
            arrangement.rereading,
            prepared=None if discovering else list(remaining),
            branches_on_data=arguments.any_object,
        )
        with _as_input_errors(self.call.arrays), state.active():
            leaves, structure = trees.flatten(arguments.function(*given, **keywords))
            results = [value for leaf in leaves for value in _values(leaf)]
        captures = state.captures or []
        graph = Graph(
            (*parameters.values(), *(value for _, value in captures if discovering)), tuple(results)
        )
        if not {x.outputs[0] for x in graph.nodes if isinstance(x.op, Parameter)} <= set(graph.parameters):
            raise escaped()
        backward = None
        if arguments.needing_gradients and not discovering:
            graph, backward = _with_backward(graph, arguments.needing_gradients)
        marks = tuple(
            _STEPS if isinstance(x, TracedSteps) else _ARRAY if is_numeric(x) else x for x in leaves
        )
        traced = Traced(graph, scope, tuple(prober.probes), structure, marks, exact, backward)
        return traced, [array for array, _ in captures]


def parameter_names_of(arguments: Arguments, arrangement: Arrangement) -> list[str]:
    names = arguments.array_names() + ["the random seed"] * arrangement.seeded
    return names + [captured_name(n) for n in range(len(arguments.arrays) - len(names))]


def _contents(arrays: Sequence[np.ndarray]) -> list[Any]:
    return [(x.dtype, x.shape, x.tobytes()) for x in arrays]


def _stand_ins(arguments: Arguments, parameters: Iterator[Value]) -> Any:
    paths = trees.paths(arguments.structure)
    lengths = {path[:-1]: path[-1] + 1 for path in paths if type(path[-1]) is int and len(path) > 2}

    def stand_in(path: trees.Path, leaf: Any, role: Any) -> Any:
        if is_static(role):
            return leaf.value if isinstance(leaf, Static) else leaf
        if isinstance(leaf, Packed):
            return TracedSteps(next(parameters), next(parameters))
        return TracedArray(next(parameters), role is int or role is float, (path, lengths.get(path[:-1], 0)))

    return trees.unflatten(arguments.structure, map(stand_in, paths, arguments.leaves, arguments.roles))


@contextmanager
def _as_input_errors(arrays: Mapping[str, Any]) -> Iterator[None]:
    try:
        yield
    except ShapeError as error:
        raise InputError(
            f"{error}. Fix: give arrays that fit; the arguments are {_listed(arrays)}."
        ) from error
    except VaryingError as error:
        raise InputError(
            "a size or a Python condition depends on a scan's carry or step, which only a run can tell. "
            "Fix: choose with np.where, and index with x[start + np.arange(width)]."
        ) from error


def _values(leaf: Any) -> list[Value]:
    if isinstance(leaf, TracedSteps):
        return [leaf.rows, leaf.counts]
    if is_numeric(leaf):
        return [value_of(leaf)]
    if not isinstance(leaf, str | None):
        raise InputError(
            f"the function returns a {type(leaf).__name__}. Fix: return arrays, in lists, tuples and dicts."
        )
    return []


def _listed(arrays: Mapping[str, Any], most: int = 8) -> str:
    described = [f"{name} {checked_dtype(x, name)}{list(x.shape)}" for name, x in arrays.items() if x.ndim]
    return ", ".join(described[:most]) + ", ..." * (len(described) > most) or "scalars"


def _with_backward(graph: Graph, positions: Sequence[int]) -> tuple[Graph, Backward]:
    """The graph with further results: whatever the gradients need that no cotangent has a part in."""
    wrt = [graph.parameters[position] for position in positions]
    varying = influenced(graph.nodes, wrt)
    chosen = [n for n, y in enumerate(graph.results) if y in varying]
    cotangents = [ops.parameter(graph.results[n].type) for n in chosen]
    needed, body = closure.closed_over(cotangents, vjp([graph.results[n] for n in chosen], cotangents, wrt))
    results = (*graph.results, *(x for x in needed if x not in graph.parameters))
    places = {value: n for n, value in enumerate((*graph.parameters, *results))}
    places |= {value: n for n, value in enumerate(graph.parameters)}
    saved = tuple(places[x] for x in needed)
    return Graph(graph.parameters, results), Backward(body, saved, tuple(chosen), len(graph.results))
