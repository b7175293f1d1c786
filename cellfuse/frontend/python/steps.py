"""A list of arrays over time, held as one array, so that its length is a size like any other."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from cellfuse.base.concurrency import cached_property
from cellfuse.frontend.python.array import TracedArray, value_of
from cellfuse.frontend.python.trace import StartAgain, current
from cellfuse.ir import ops, scope
from cellfuse.ir.folding import sizes
from cellfuse.ir.graph import INT64, Value
from cellfuse.ir.primitives import require
from cellfuse.ir.symbolic import Dim


class TracedSteps(Sequence[Any]):
    """Stands for a list of arrays over time.

    `rows` is the arrays joined along their first axis, and `counts` says how many rows each has.
    Python's `len`, indexing and iteration work, and fix the number of steps for the compiled code.
    """

    def __init__(self, rows: Value, counts: Value) -> None:
        self.whole, self.counts = TracedArray(rows), counts
        self.forget_iteration: Callable[[], None] = lambda: None

    @property
    def rows(self) -> Value:
        return self.whole.value

    def __repr__(self) -> str:
        return f"TracedSteps({self.counts.shape[0]} steps, {self.whole.last_value.type} in all)"

    def __len__(self) -> int:
        return scope.specialise(self.counts.shape[0])

    def __iter__(self) -> Iterator[TracedArray]:
        # NumPy goes through a list to find who handles it. np.concatenate then undoes what that fixed.
        self.forget_iteration = current().prober.checkpoint()
        return (_Step(self, time) for time in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        chosen = range(len(self))[index]
        return _Step(self, chosen) if isinstance(chosen, int) else [_Step(self, time) for time in chosen]

    def __add__(self, other: Sequence[Any]) -> list[Any]:
        return [*self, *other]

    def __radd__(self, other: Sequence[Any]) -> list[Any]:
        return [*other, *self]

    @cached_property
    def pieces(self) -> list[Value]:
        trace, rows = current(), self.whole.last_value
        counts: Sequence[Dim] = (trace.prober.ints if trace.exact else trace.prober.dims)(self.counts)
        starts = [0, *itertools.accumulate(counts)]
        rows = ops.reshape(rows, [starts[-1], *rows.shape[1:]])
        return [ops.slice_axis(rows, 0, start, count) for start, count in zip(starts, counts, strict=False)]


class _Step(TracedArray):
    """One array of a `TracedSteps`. It is cut out only when it is used."""

    def __init__(self, steps: TracedSteps, time: int) -> None:
        self._steps, self._time = steps, time
        self.is_tensor, self.extent = steps.whole.is_tensor, steps.whole.extent.for_view()

    @cached_property
    def last_value(self) -> Value:  # type: ignore[override]
        return self._steps.pieces[self._time]


def prefer_joined(arrays: Sequence[Any]) -> None:
    """Starts again if these are exactly a list among the arguments, which can come as one array."""
    source = getattr(arrays[0], "source", None) if arrays else None
    if source and source[0][:-1] not in current().joined:
        path = source[0][:-1]
        if all(getattr(x, "source", None) == ((*path, n), len(arrays)) for n, x in enumerate(arrays)):
            raise StartAgain(joined=path)


def as_steps(arrays: Any, name: str) -> TracedSteps:
    if isinstance(arrays, TracedSteps):
        return arrays
    if getattr(arrays, "ndim", 0) > 1:
        x = value_of(arrays)
        require(x.shape[0] != 0, f"{name} has no steps")
        rows = ops.reshape(x, [x.shape[0] * x.shape[1], *x.shape[2:]])
        return TracedSteps(rows, ops.full(x.shape[:1], x.shape[1], INT64))
    require(
        isinstance(arrays, list | tuple) and len(arrays) > 0, f"{name} must be a list of at least one array"
    )
    prefer_joined(arrays)
    kinds = {(x.dtype, x.shape[1:]) if type(x) is np.ndarray and x.ndim else None for x in arrays}
    if len(kinds) == 1 and None not in kinds:
        return TracedSteps(
            value_of(np.concatenate(arrays)), value_of(np.array([len(x) for x in arrays], INT64))
        )
    values = [value_of(x) for x in arrays]
    for time, x in enumerate(values):
        alike = (
            x.rank > 0 and x.dtype == values[0].dtype and scope.same_shape(x.shape[1:], values[0].shape[1:])
        )
        require(
            alike,
            f"{name}[{time}] is {x.type} and {name}[0] is {values[0].type}, but may differ only in rows",
        )
    return TracedSteps(ops.concat(values, 0), sizes([x.shape[0] for x in values]))
