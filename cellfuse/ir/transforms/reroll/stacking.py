"""Stacking values so that evenly spaced slices of one tensor become a view of it, and nothing is copied."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from cellfuse.ir import ops
from cellfuse.ir import primitives as p
from cellfuse.ir.folding import apply
from cellfuse.ir.graph import Value
from cellfuse.ir.scope import estimate


class _Gap(NamedTuple):
    axis: int
    size: int


def _gap(first: Value, second: Value) -> _Gap | None:
    """How far on the second lies, if both are slices that are alike but for their place on one axis."""
    a, b = map(ops.behind_reshapes, (first, second))
    if not isinstance(a.op, p.Slice) or not isinstance(b.op, p.Slice) or first.type != second.type:
        return None
    if a.inputs != b.inputs or (a.op.steps, a.shape) != (b.op.steps, b.shape):
        return None
    moves = [
        (axis, y - x) for axis, (x, y) in enumerate(zip(a.op.starts, b.op.starts, strict=True)) if x != y
    ]
    match moves:
        case [(axis, int(size))]:
            return _Gap(axis, size)
    return None


def overlap(first: Value, second: Value) -> bool:
    gap = _gap(first, second)
    return gap is not None and abs(gap.size) < estimate(ops.behind_reshapes(first).shape[gap.axis])


def goes_backwards(values: Sequence[Value]) -> bool:
    gap = _gap(*values[-2:])
    return gap is not None and gap.size < 0


def _runs(values: Sequence[Value]) -> Iterator[tuple[Sequence[Value], _Gap | None]]:
    """The values in runs that are evenly spaced, or else one by one."""
    gaps, start = [*map(_gap, values, values[1:]), None], 0
    while start < len(values):
        end = start
        while gaps[end] and gaps[end] == gaps[start]:
            end += 1
        yield values[start : end + 1], gaps[start]
        start = end + 1


def _stacked_run(run: Sequence[Value], gap: _Gap | None) -> Value:
    first, count = ops.behind_reshapes(run[0]), len(run)
    if gap is None:
        return ops.unsqueeze(run[0], 0)
    op = first.op
    assert isinstance(op, p.Slice)
    (source,), axis = first.inputs, gap.axis
    start, step, width = op.starts[axis], op.steps[axis], op.shape[axis]

    def on_axis(values: tuple, value: object) -> tuple:
        return (*values[:axis], value, *values[axis + 1 :])

    across = replace(
        op,
        starts=on_axis(op.starts, 0),
        steps=on_axis(op.steps, 1),
        shape=on_axis(op.shape, source.shape[axis]),
    )
    source = (
        source if across.shape == source.shape and set(across.steps) == {1} else apply(across, [source])[0]
    )
    if width == 1 or gap.size == width * step:
        taken = ops.slice_axis(source, axis, start, count * width, gap.size if width == 1 else step)
    else:  # windows that overlap or leave gaps
        positions = ops.unsqueeze(ops.iota(count) * gap.size + start, 1) + ops.iota(width) * step
        taken = ops.gather(source, [positions], axis)
    apart = ops.reshape(taken, (*op.shape[:axis], count, *op.shape[axis:]) if width != 1 else taken.shape)
    return ops.reshape(ops.move_axis(apart, axis, 0), (count, *run[0].shape))


def stacked(values: Sequence[Value]) -> Value:
    return ops.concat([_stacked_run(*run) for run in _runs(values)], 0)


def joined(values: Sequence[Value], axis: int) -> Value:
    """As `ops.concat` does."""
    pieces = []
    for run, gap in _runs(values):
        shape = list(run[0].shape)
        shape[axis] *= len(run)
        pieces.append(ops.reshape(ops.move_axis(_stacked_run(run, gap), 0, axis), shape) if gap else run[0])
    return ops.concat(pieces, axis)
