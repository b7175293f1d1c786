"""Gathers and scatters whose indices are regular become slices and concats. All rules are exact."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from cellfuse.ir import ops
from cellfuse.ir import primitives as p
from cellfuse.ir.folding import as_array, as_scalar
from cellfuse.ir.graph import BOOL, Value
from cellfuse.ir.passes.rewriting import Replacement, Uses, rule
from cellfuse.ir.passes.views import Range, take
from cellfuse.ir.positions import any_position
from cellfuse.ir.spacing import as_box, as_run, spacing_of
from cellfuse.ir.symbolic import Dim, lies_in

MAX_RUNS = 3  # as in a reflection at both ends; each run is a copy of its own
MAX_DEPTH = 8


def _stays_within(x: Value, low: Dim, high: Dim, depth: int = 0) -> bool:
    """Whether every element of an integer tensor can be shown to lie in `low..high`."""
    if x.dtype.kind not in "iu" or depth > MAX_DEPTH:
        return False
    known: tuple[Dim, ...] = ()
    sources: tuple[Value, ...] = ()
    match x.op:
        case p.Const(array) if array.size:
            known = int(array.min()), int(array.max())
        case p.ArgSort():
            known = 0, x.shape[-1] - 1
        case p.Bounded():
            known = x.op.low, x.op.high
        case p.View() | p.Gather():
            sources = x.inputs[:1]
        case p.Scatter(function=None):
            sources = x.inputs[:2]
    if sources and all(_stays_within(source, low, high, depth + 1) for source in sources):
        return True
    if not known and (spacing := spacing_of(x)):
        known = (spacing.at(any_position(x.shape)),)
    return bool(known) and all(lies_in(number, low, high) for number in known)


@rule(p.Bounded, p.Elementwise)
def decide_range_check(value: Value, uses: Uses) -> Replacement:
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
    """The order of one element is known. PyTorch's exports sort rows by length even in a batch of one."""
    return ops.full(value.shape, 0, value.dtype) if value.shape[-1] == 1 else None


def _runs(index: Value) -> list[Range] | None:
    """The index, flattened, as a few evenly spaced runs."""
    array = as_array(index)
    if array is None:
        run = as_run(index)
        return run and [Range(run[0], index.size, run[1])]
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
    box = as_box(indices) if all(as_array(index) is not None for index in indices) else None
    return {axis + n: Range(*side) for n, side in enumerate(box)} if box else None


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
    """An assignment to a slice, as in a cache, becomes a concat. A chain of them copies nothing twice."""
    assert isinstance(value.op, p.Scatter)
    x, updates = value.inputs[:2]
    box = _box(value.inputs[2:], value.op.axis)
    if not box:
        return None
    old = take(x, box)
    new = ops.reshape(updates, old.shape)
    return _overwritten(x, box, ops.elementwise(value.op.function, old, new) if value.op.function else new)


RULES = [decide_range_check, sort_of_one, gather_to_slices, scatter_to_concat]
