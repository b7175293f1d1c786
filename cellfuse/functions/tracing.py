"""From a function and one call's arguments to a graph, and from the graph's results back to a nest."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from cellfuse.base.concurrency import cached_property
from cellfuse.base.seeds import SEED
from cellfuse.base.tensor_info import is_torch
from cellfuse.dispatch.call import Call, HostCopies
from cellfuse.errors import InputError, UnsupportedError
from cellfuse.frontend.probes import Imported, Prober, RunSegment
from cellfuse.frontend.python import calls, trees
from cellfuse.frontend.python.array import PLACEHOLDER, TracedArray, is_numeric, is_weak, value_of
from cellfuse.frontend.python.number import TracedNumber
from cellfuse.frontend.python.steps import TracedSteps
from cellfuse.frontend.python.trace import (
    FirstNumbers,
    StartAgain,
    Trace,
    captured_name,
    checked_dtype,
    escaped,
)
from cellfuse.functions.aliases import check_unshared
from cellfuse.functions.arguments import DENORMAL, Arguments, JoinedList, Static, is_static, split_list
from cellfuse.functions.backward import Backward
from cellfuse.ir import ops
from cellfuse.ir.graph import Graph, ShapeError, TensorType, Value
from cellfuse.ir.primitives import Parameter
from cellfuse.ir.scope import Scope, VaryingError
from cellfuse.ir.symbolic import Dim

_ARRAY, _NUMBER, _STEPS = range(3)  # what a result is. Those that are no arrays are strings and None

ShapeOf = Callable[[str, Any], Sequence[Dim]]


@dataclass(frozen=True, eq=False)
class Traced(Imported):
    structure: trees.Structure
    leaves: tuple[int | str | None, ...]  # what the function returned, with marks for arrays
    updated: frozenset[int]  # the positions of the arguments' leaves that it updates in place
    backward: Backward | None = None

    def nested(self, results: Sequence[Any], arguments: Arguments) -> Any:
        if self.updated:
            check_unshared(arguments, self.updated)
        if not self._only_arrays:
            rest = iter(results)
            results = [_result(leaf, rest) for leaf in self.leaves]
        return trees.unflatten(self.structure, results)

    @cached_property
    def _only_arrays(self) -> bool:
        return all(leaf == _ARRAY for leaf in self.leaves)


def _result(leaf: int | str | None, results: Iterator[Any]) -> Any:
    if leaf == _STEPS:
        return split_list(next(results), next(results))
    return next(results) if leaf == _ARRAY else next(results).item() if leaf == _NUMBER else leaf


class Invocation(HostCopies):
    """A call's arrays, with all that is needed to trace the function on them."""

    def __init__(self, call: Call, arguments: Arguments, joined: frozenset[trees.Path]) -> None:
        super().__init__(call)
        self.arguments, self.joined = arguments, joined
        self.captured: dict[str, Any] = {}  # by the last trace, in the order of their parameters

    def trace(
        self,
        scope: Scope,
        shape_of: ShapeOf,
        exact: bool,
        run: RunSegment | None = None,
        capturing: bool = False,
        first_numbers: FirstNumbers | None = None,
    ) -> Traced:
        """Traces the function. With `capturing`, the arrays that it takes from outside become parameters."""
        arguments, self.captured = self.arguments, {}
        parameters: dict[str, Value] = {}
        prober = Prober(scope, {}, self, run)

        def parameter(name: str, array: Any) -> Value:
            type_ = TensorType(checked_dtype(array, name), tuple(shape_of(name, array)))
            parameters[name] = ops.parameter(type_, name)
            prober.parameters += (parameters[name],)
            return parameters[name]

        def capture(array: Any, name: str = "") -> Value:
            name = name or captured_name(len(self.captured))
            self.captured[name] = self.arrays[name] = array
            return parameter(name, array)

        def seed() -> Value:
            if SEED not in parameters and not capturing:
                raise StartAgain(seeded=True)
            return parameters.get(SEED) or capture(arguments.new_seed(self.captured.values()), SEED)

        given = [parameter(name, array) for name, array in self.call.arrays.items()]
        state = Trace(
            prober,
            exact,
            self.joined,
            seed,
            capture if capturing else None,
            branches_on_data=arguments.any_object,
            has_tensors=bool(arguments.tensors),
            has_number_arguments=arguments.has_numbers,
            first_numbers={} if first_numbers is None else first_numbers,
        )
        with _as_input_errors(self.call.arrays), state.active():
            positional, keywords = _stand_ins(arguments, iter(given))
            stand_ins = trees.flatten((positional, keywords))[0]
            result = calls.call(arguments.function, positional, keywords, (positional, keywords))
            leaves, structure = trees.flatten(result, keys := list[Any]())
            if TracedNumber in map(type, keys):  # so the function runs again, on real numbers
                raise UnsupportedError("a traced number is a key of the result. Fix: write int(n).")
            results = state.rerolled([value for leaf in leaves for value in _values(leaf)])
        graph = Graph(tuple(parameters.values()), tuple(results))
        if not {x.outputs[0] for x in graph.nodes if isinstance(x.op, Parameter)} <= set(graph.parameters):
            raise escaped()
        self._follow_late_tensors(prober)
        updated = (n for n, x in enumerate(stand_ins) if type(x) is TracedArray and x.extent.storage.written)
        marks, probes = tuple(map(_mark, leaves)), tuple(prober.probes)
        return Traced(graph, scope, probes, structure, marks, frozenset(updated), cutter=prober.cutter)

    def _follow_late_tensors(self, prober: Prober) -> None:
        """Draws the seed again, from PyTorch's generator, if the first tensor was met only after it."""
        firsts = [name for name, x in self.captured.items() if name == SEED or is_torch(x)]
        if not self.arguments.tensors and len(firsts) > 1 and firsts[0] == SEED:
            if any(SEED in probe.reads for probe in prober.probes):
                raise InputError(
                    "the function decides on dropout's result before it uses its first tensor, so the draw "
                    "cannot follow PyTorch's generator. Fix: pass a tensor as an argument."
                )
            self.captured[SEED] = self.arrays[SEED] = self.arguments.new_seed(self.captured.values())


def may_need_real_numbers(error: Exception) -> bool:
    """Whether a function that failed so might work on Python's own numbers. A compiler's fault would not."""
    if isinstance(error, InputError | UnsupportedError):
        return True
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return isinstance(error, TypeError) and not frame.f_globals.get("__name__", "").startswith("cellfuse.")


def _stand_ins(arguments: Arguments, parameters: Iterator[Value]) -> Any:
    paths = trees.paths(arguments.structure)
    lengths = {path[:-1]: path[-1] + 1 for path in paths if type(path[-1]) is int and len(path) > 2}

    def stand_in(path: trees.Path, leaf: Any, role: Any) -> Any:
        if is_static(role):
            return leaf.value if isinstance(leaf, Static) else leaf
        if isinstance(leaf, JoinedList):
            return TracedSteps(next(parameters), next(parameters))
        if role is int or role is float or role is DENORMAL:
            number = TracedNumber(next(parameters))
            number.is_denormal = role is DENORMAL
            return number
        array = TracedArray(next(parameters), is_tensor=is_torch(leaf))
        array.source = path, lengths.get(path[:-1], 0)
        array.is_0d_array = not isinstance(leaf, np.generic)
        return array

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


def _mark(leaf: Any) -> int | str | None:
    if isinstance(leaf, TracedSteps):
        return _STEPS
    return _NUMBER if is_weak(leaf) else _ARRAY if is_numeric(leaf) else leaf


def _values(leaf: Any) -> list[Value]:
    if isinstance(leaf, TracedSteps):
        return [leaf.rows, leaf.counts]
    if is_numeric(leaf):
        return [value_of(leaf)]
    if not isinstance(leaf, str | None):
        raise InputError(
            f"the function returns a {type(leaf).__name__}. Fix: return arrays, in lists, tuples and dicts."
        )
    if PLACEHOLDER in (leaf or ""):
        raise InputError(
            "the function returns the text of a traced array, which has no contents. "
            "Fix: return the array, and format it outside."
        )
    return []


def _listed(arrays: Mapping[str, Any], most: int = 8) -> str:
    described = [f"{name} {checked_dtype(x, name)}{list(x.shape)}" for name, x in arrays.items() if x.ndim]
    return ", ".join(described[:most]) + ", ..." * (len(described) > most) or "scalars"
