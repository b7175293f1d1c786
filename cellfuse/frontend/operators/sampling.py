"""GridSample."""

from __future__ import annotations

import itertools
import math
from typing import Literal, TypeAlias

from cellfuse import limits
from cellfuse.frontend.operators.resize import cubic_weight
from cellfuse.frontend.table import MICROSOFT, Flag, lowering
from cellfuse.ir import ops, scope
from cellfuse.ir.graph import FLOAT64, INT64, Value, is_float
from cellfuse.ir.primitives import require
from cellfuse.ir.symbolic import Dim, maximum, product

Mode: TypeAlias = Literal["linear", "nearest", "cubic", "bilinear", "bicubic"]
Padding: TypeAlias = Literal["zeros", "border", "reflection"]


def _taps(position: Value, mode: Mode) -> list[tuple[Value, Value | int]]:
    """The whole positions that are read for a position on one axis, each with its weight."""
    if mode == "nearest":
        return [(ops.elementwise("round", position), 1)]
    before = ops.floor(position)
    rest = position - before
    if mode.endswith("linear"):
        return [(before, 1 - rest), (before + 1, rest)]
    return [(before + n, cubic_weight(n - rest if n > 0 else rest - n, -0.75)) for n in range(-1, 3)]


def _index(at: Value, size: Dim, padding: Padding, align_corners: int) -> Value:
    """The element that stands for a whole position, which may lie outside the axis or be NaN."""
    if padding == "reflection":
        period = maximum(2 * (size - align_corners), 1)
        at = at - ops.floor(at / period) * period
        at = ops.minimum(at, period - 1 + align_corners - at)
    return ops.minimum(ops.cast(ops.where(at > 0, ops.minimum(at, size), 0), INT64), size - 1)


@lowering("GridSample")
@lowering("GridSample", domain=MICROSOFT)
def grid_sample(
    x: Value, grid: Value, *, align_corners: Flag = 0, mode: Mode = "linear", padding_mode: Padding = "zeros"
) -> Value:
    count, sizes = x.rank - 2, x.shape[2:]
    fits = count > 0 and grid.rank == x.rank and 0 not in sizes
    fits = fits and scope.same_shape((grid.shape[0], grid.shape[-1]), (x.shape[0], count))
    require(fits, f"the grid {grid.type} does not hold positions in {x.type}")
    points = ops.reshape(grid, (x.shape[0], 1, product(grid.shape[1:-1]), count))
    axes = []
    for axis, size in enumerate(sizes):
        unit = ops.index_axis(points, -1, count - 1 - axis) + 1
        position = unit / 2 * (size - 1) if align_corners else (unit * size - 1) / 2
        stride = product(sizes[axis + 1 :])
        axes.append(
            [
                (_index(at, size, padding_mode, align_corners) * stride, (at >= 0) & (at < size), weight)
                for at, weight in _taps(position, mode)
            ]
        )
    if math.prod(map(len, axes)) > limits.MAX_INDEXED_TAPS:
        raise limits.exceeded(
            "the number of elements for each point", limits.MAX_INDEXED_TAPS, "use fewer axes"
        )
    flat = ops.reshape(x, (*x.shape[:2], product(sizes)))
    flat = flat if is_float(x.dtype) or mode == "nearest" else ops.cast(flat, FLOAT64)
    terms = []
    for (index, inside, weight), *others in itertools.product(*axes):
        for offset, within, share in others:
            index, inside, weight = index + offset, inside & within, weight * share
        value = ops.take_along_axis(flat, ops.broadcast(index, (*x.shape[:2], points.shape[2])), 2)
        value = ops.where(inside, value, 0) if padding_mode == "zeros" else value
        terms.append(value * ops.cast(weight, value.dtype) if isinstance(weight, Value) else value)
    return ops.reshape(ops.cast(sum(terms[1:], terms[0]), x.dtype), (*x.shape[:2], *grid.shape[1:-1]))
