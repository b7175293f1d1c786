"""Gathers and scatters whose indices are regular become slices and concats. All rules are exact."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from cellfuse.ir import ops
from cellfuse.ir import primitives as p
from cellfuse.ir.folding import as_array, as_scalar, as_sizes
from cellfuse.ir.graph import BOOL, Value
from cellfuse.ir.passes.rewriting import Replacement, Uses, rule
from cellfuse.ir.passes.views import Range, take
from cellfuse.ir.symbolic import Dim, bounds, nonnegative

MAX_RUNS = 3  # as in a reflection at both ends; each run is a copy of its own
MAX_DEPTH = 8


def _progression(x: Value, depth: int = 0) -> tuple[Dim, Dim] | None:
    """The start and step of an integer tensor whose elements, in row-major order, are evenly spaced."""
    if x.dtype.kind != "i" or depth > MAX_DEPTH:
        return None
    inner = (_progression(operand, depth + 1) for operand in x.inputs)
    found: tuple[Dim, Dim] | None = None
    match x.op:
        case p.Iota():
            found = 0, 1
        case p.Const() | p.Sizes() if x.size == 1 and (known := as_sizes(x)) is not None:
            found = known.flat[0], 0
        case p.Reshape() | p.Cast():
            found = next(inner)
        case p.Broadcast() if x.inputs[0].size == 1 and (a := next(inner)):
            found = a[0], 0
        case p.Slice((start,), (step,)) if a := next(inner):
            found = a[0] + start * a[1], a[1] * step
        case p.Elementwise("neg") if a := next(inner):
            found = -a[0], -a[1]
        case p.Elementwise("add" | "sub" | "mul" as function) if (a := next(inner)) and (b := next(inner)):
            if function != "mul":
                sign = 1 if function == "add" else -1
                found = a[0] + b[0] * sign, a[1] + b[1] * sign
            elif a[1] == 0 or b[1] == 0:
                found = a[0] * b[0], a[0] * b[1] + a[1] * b[0]
    limits = np.iinfo(x.dtype)
    return found if found and _within(found, x.size, int(limits.min), int(limits.max)) else None


def _covers(low: Dim, high: Dim, *numbers: Dim) -> bool:
    return all(nonnegative(number - low) and nonnegative(high - number) for number in numbers)


def _within(progression: tuple[Dim, Dim], count: Dim, low: Dim, high: Dim) -> bool:
    start, step = progression
    return _covers(low, high, start, start + step * (count - 1))


def _stays_within(x: Value, low: Dim, high: Dim, depth: int = 0) -> bool:
    """Whether every element of an integer tensor can be shown to lie in `low..high`."""
    if x.dtype.kind not in "iu" or depth > MAX_DEPTH:
        return False
    sources: tuple[Value, ...] = ()
    match x.op:
        case p.Const(array) if array.size:
            return _covers(low, high, int(array.min()), int(array.max()))
        case p.ArgSort():
            return _covers(low, high, 0, x.shape[-1] - 1)
        case p.Bounded():
            return _covers(low, high, x.op.low, x.op.high)
        case p.View() | p.Gather():
            sources = x.inputs[:1]
        case p.Scatter(function=None):
            sources = x.inputs[:2]
    if sources and all(_stays_within(source, low, high, depth + 1) for source in sources):
        return True
    steps = _progression(x)
    return steps is not None and _within(steps, x.size, low, high)


@rule(p.Bounded, p.Elementwise)
def settle_range(value: Value, uses: Uses) -> Replacement:
    """A range check, or a test for a negative index, whose outcome is known."""
    x = value.inputs[0]
    match value.op:
        case p.Bounded(low, high) if _stays_within(x, low, high):
            return x
        case p.Elementwise("lt") if x.dtype.kind == "i" and as_scalar(value.inputs[1]) == 0:
            return ops.full(value.shape, False, BOOL) if _stays_within(x, 0, 2**63) else None
    return None


@rule(p.ArgSort)
def sort_of_one(value: Value, uses: Uses) -> Replacement:
    """Packed sequences are sorted by length, even in a batch of one."""
    return ops.full(value.shape, 0, value.dtype) if value.shape[-1] == 1 else None


def _runs(index: Value) -> list[Range] | None:
    """The index, flattened, as a few evenly spaced runs."""
    array = as_array(index)
    if array is None:
        start, step = _progression(index) or (0, 0)
        return [Range(start, index.size, step)] if isinstance(step, int) and step else None
    rest, runs = array.ravel(), []
    while rest.size:
        gaps = np.diff(rest)
        step = int(gaps[0]) if gaps.size else 0
        size = 1 + int(np.append(gaps != step, True).argmax()) if step else 1
        runs.append(Range(int(rest[0]), size, step or 1))
        rest = rest[size:]
        if len(runs) > MAX_RUNS:
            return None
    return runs


def _box(indices: tuple[Value, ...], axis: int) -> dict[int, Range] | None:
    """The range of each indexed axis, if constant indices visit every point of a box in row-major order."""
    arrays = [array.ravel() for index in indices if (array := as_array(index)) is not None]
    if len(arrays) < len(indices) or not arrays[0].size:
        return None
    box = {axis + n: Range(int(array[0]), int(array[-1] - array[0]) + 1) for n, array in enumerate(arrays)}
    sizes = [bounds(part.size)[0] for part in box.values()]
    if min(sizes) < 1 or np.prod(sizes, dtype=object) != arrays[0].size:
        return None
    grid = np.indices(sizes, sparse=True)
    regular = all((a.reshape(sizes) == line + a[0]).all() for a, line in zip(arrays, grid, strict=True))
    return box if regular else None


@rule(p.Gather)
def gather_to_slices(value: Value, uses: Uses) -> Replacement:
    assert isinstance(value.op, p.Gather)
    x, axis, indices = value.inputs[0], value.op.axis, value.inputs[1:]
    if box := _box(indices, axis):
        return ops.reshape(take(x, box), value.shape)
    if len(indices) == 1 and (runs := _runs(indices[0])):
        return ops.reshape(ops.concat([take(x, {axis: run}) for run in runs], axis), value.shape)
    return None


def _overwritten(x: Value, box: Mapping[int, Range], updates: Value) -> Value:
    if not box:
        return updates
    (axis, part), *others = box.items()
    end = part.start + part.size
    middle = _overwritten(take(x, {axis: part}), dict(others), updates)
    before, after = take(x, {axis: Range(0, part.start)}), take(x, {axis: Range(end, x.shape[axis] - end)})
    return ops.concat([piece for piece in (before, middle, after) if piece.shape[axis] != 0], axis)


@rule(p.Scatter)
def scatter_to_concat(value: Value, uses: Uses) -> Replacement:
    """Assignment to a slice, as in a cache's update. A chain of them then copies nothing twice."""
    assert isinstance(value.op, p.Scatter)
    x, updates = value.inputs[:2]
    box = _box(value.inputs[2:], value.op.axis)
    if not box:
        return None
    old = take(x, box)
    new = ops.reshape(updates, old.shape)
    return _overwritten(x, box, ops.elementwise(value.op.function, old, new) if value.op.function else new)


RULES = [settle_range, sort_of_one, gather_to_slices, scatter_to_concat]
