"""Slice, Split and Pad."""

from __future__ import annotations

from typing import Literal

from cellfuse.frontend.operators.pointwise import as_one_number
from cellfuse.frontend.operators.shapes import checked_shape, positive_or_zero
from cellfuse.frontend.probes import Prober
from cellfuse.frontend.table import Dims, Ints, lowering
from cellfuse.ir import ops, scope
from cellfuse.ir.folding import as_uniform_size
from cellfuse.ir.graph import INT64, Operand, Value
from cellfuse.ir.primitives import Elementwise, require
from cellfuse.ir.symbolic import Dim, ceildiv, maximum, minimum

_FAR = 1 << 20  # exporters write "to the end" as any of several large numbers


def _lesser(bound: Dim, limit: Dim, position: Dim) -> Dim:
    """`min(bound, limit)`.

    A small fixed position, as in x[:10], is clamped for some sizes and not for others, so one variant
    serves both. Any other is nearly always on one side, and a guard keeps the size's expression simple.
    """
    if isinstance(position, int) and abs(position) < _FAR:
        return minimum(bound, limit)
    if isinstance(position, int):
        return limit if scope.at_least(bound, limit, assume=True) else bound
    if isinstance(limit, int):  # a table is meant to be long enough, however short it is
        return bound if scope.at_least(limit, bound, assume=True) else limit
    return bound if scope.guess_at_least(limit, bound, tie_serves_both=True) else limit


def _slice_one_axis(x: Value, axis: int, start: Dim, end: Dim, step: int) -> Value:
    length = x.shape[axis]
    first, stop = (at if scope.guess_at_least(at, 0) else at + length for at in (start, end))
    # A bound that is past the far side needs no clamp: the slice is then empty.
    if step > 0:
        first, stop = length - _lesser(length - first, length, start), _lesser(stop, length, end)
    else:
        first, stop = _lesser(maximum(first, 0), length - 1, start), -_lesser(-stop, 1, end)
    span = positive_or_zero(stop - first if step > 0 else first - stop)
    count = ceildiv(span, abs(step))
    return ops.slice_axis(x, axis, first if count != 0 else 0, count, 1 if count in (0, 1) else step)


def _moving_window(x: Value, start: Value, end: Value, axis: int) -> Value | None:
    """`x[start : start + width]`, where a loop computes `start`. The window must not need clamping."""
    origin = ops.behind_reshapes(start)
    match ops.behind_reshapes(end):
        case Value(Elementwise("add"), [base, offset]) if (
            base.size == 1 and ops.behind_reshapes(base) is origin
        ):
            width, length = as_uniform_size(offset), x.shape[ops.axis_index(axis, x.rank)]
            if isinstance(width, int) and width > 0 and scope.at_least(length, width, assume=True):
                first = ops.cast(as_one_number(start, "starts"), INT64)
                first = ops.where(first < -width, first + length, first)
                fix = "keep the whole slice inside the axis"
                return ops.gather(
                    x, [ops.iota(width) + ops.bounded(first, 0, length - width, "its start", fix)], axis
                )
    return None


@lowering(
    "Slice",
    since=10,
    keeps_halves=True,
    note="a window that a loop moves by computed amounts must stay inside the axis",
)
def slice_by_inputs(
    x: Value,
    starts: Value,
    ends: Value,
    axes: Ints | None = None,
    steps: Ints | None = None,
    *,
    prober: Prober,
) -> Value:
    try:
        bounds = prober.dims(starts), prober.dims(ends)
    except scope.VaryingError:
        if steps in (None, [1]) and (window := _moving_window(x, starts, ends, axes[0] if axes else 0)):
            return window
        raise
    return slice_(x, *bounds, axes, steps)


@lowering("Slice", keeps_halves=True)
def slice_(x: Value, starts: Dims, ends: Dims, axes: Ints | None = None, steps: Ints | None = None) -> Value:
    axes = [ops.axis_index(axis, x.rank) for axis in (range(len(starts)) if axes is None else axes)]
    steps = [1] * len(starts) if steps is None else steps
    require(
        len(starts) == len(ends) == len(axes) == len(steps), "starts, ends, axes and steps differ in length"
    )
    require(len(set(axes)) == len(axes) and 0 not in steps, "an axis is named twice, or a step is 0")
    for arguments in zip(axes, starts, ends, steps, strict=True):
        x = _slice_one_axis(x, *arguments)
    return x


@lowering("Split", since=2, keeps_halves=True)
def split(
    x: Value, split: Dims | None = None, *, axis: int = 0, num_outputs: int | None = None, outputs: int
) -> list[Value]:
    count = len(split) if split else outputs if num_outputs is None else num_outputs
    require(count == outputs, f"it makes {count} parts, but has {outputs} outputs")
    if split or num_outputs is None:
        return ops.split(x, checked_shape(split) if split else count, axis)
    length = x.shape[ops.axis_index(axis, x.rank)]
    part = ceildiv(length, count)
    return ops.split(x, checked_shape([*[part] * (count - 1), length - part * (count - 1)]), axis)


PadMode = Literal["constant", "reflect", "edge", "wrap"]


def _extend(x: Value, axis: int, before: Dim, after: Dim, mode: PadMode) -> Value:
    """Pads one axis with its own elements: as views where one copy of them is enough."""
    length = x.shape[axis]
    require(length != 0, f"cannot pad the empty axis {axis} in {mode} mode")
    if mode == "edge" or length == 1:
        ends = [
            ops.broadcast(ops.slice_axis(x, axis, at, 1), (*x.shape[:axis], count, *x.shape[axis + 1 :]))
            for at, count in ((0, before), (length - 1, after))
        ]
        return ops.concat([ends[0], x, ends[1]], axis)
    available = length if mode == "wrap" else length - 1
    if scope.at_least(available, before, assume=True) and scope.at_least(available, after, assume=True):
        left, right, step = (length - before, 0, 1) if mode == "wrap" else (before, length - 2, -1)
        return ops.concat(
            [ops.slice_axis(x, axis, left, before, step), x, ops.slice_axis(x, axis, right, after, step)],
            axis,
        )
    period = length if mode == "wrap" else maximum(2 * length - 2, 1)
    phase = ops.elementwise("rem", ops.iota(before + length + after) + -before % period, period)
    return ops.gather(x, [phase if mode == "wrap" else ops.minimum(phase, period - phase)], axis)


@lowering("Pad", since=2, keeps_halves=True)
def pad(
    x: Value,
    pads: Dims,
    value: Operand | None = None,
    axes: Ints | None = None,
    *,
    mode: PadMode = "constant",
) -> Value:
    axes = [ops.axis_index(axis, x.rank) for axis in (range(x.rank) if axes is None else axes)]
    require(len(pads) == 2 * len(axes), f"{len(pads)} pads do not fit {len(axes)} axes")
    padding: list[tuple[Dim, Dim]] = [(0, 0)] * x.rank
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        (length,) = checked_shape([before + x.shape[axis] + after])
        first, last = (0 if scope.guess_at_least(n, 0, tie_serves_both=True) else -n for n in (before, after))
        kept = positive_or_zero(x.shape[axis] - first - last)
        x = ops.slice_axis(x, axis, first if kept != 0 else 0, kept)
        padding[axis] = (before + first, after + last) if kept != 0 else (length, 0)
    if mode == "constant":
        return ops.pad(
            x, padding, as_one_number(ops.scalar(0 if value is None else value, x.dtype), "the value")
        )
    for axis, pair in enumerate(padding):
        x = x if pair == (0, 0) else _extend(x, axis, *pair, mode)
    return x
