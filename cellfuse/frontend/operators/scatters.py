"""The Scatter family. An assignment to a slice, which exporters spell as ScatterND, becomes views again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, TypeAlias

import numpy as np

from cellfuse.frontend.operators.indexing import index_columns
from cellfuse.frontend.operators.pointwise import modulo
from cellfuse.frontend.table import lowering
from cellfuse.ir import ops, scope
from cellfuse.ir.folding import as_scalar, sizes
from cellfuse.ir.graph import BOOL, INT32, INT64, Value
from cellfuse.ir.primitives import require
from cellfuse.ir.spacing import as_box
from cellfuse.ir.symbolic import Dim

Combination: TypeAlias = Literal["none", "add", "mul", "max", "min", "mean"]


def _scatter(x: Value, indices: Sequence[Value], updates: Value, reduction: Combination) -> Value:
    if reduction == "none":
        return ops.scatter(x, indices, updates)
    if reduction == "mean":
        return _scattered_mean(x, indices, updates)
    wide = INT32 if x.dtype == BOOL else x.dtype
    return ops.cast(
        ops.scatter(ops.cast(x, wide), indices, ops.cast(updates, wide), function=reduction), x.dtype
    )


def _scattered_mean(x: Value, indices: Sequence[Value], updates: Value) -> Value:
    """The mean of each element and the updates to it. Integers round down."""
    ones = ops.full(x.shape, 1, INT64), ops.full(updates.shape, 1, INT64)
    wide = x.dtype if x.dtype.kind == "f" else np.dtype(f"{x.dtype.kind}8")
    count = ops.cast(_scatter(ones[0], indices, ones[1], "add"), wide)
    total = _scatter(ops.cast(x, wide), indices, ops.cast(updates, wide), "add")
    return ops.cast((total if wide.kind == "f" else total - modulo(total, count)) / count, x.dtype)


@lowering("Scatter", "ScatterElements")
def scatter_elements(
    x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: Combination = "none"
) -> Value:
    axis = ops.axis_index(axis, x.rank)
    indices = ops.checked_index(indices, x.shape[axis])
    is_slice = indices.shape == updates.shape == (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    if reduction == "none" and is_slice and (position := as_scalar(indices)) is not None:
        return ops.replace_slice(x, axis, int(position), updates)
    return _scatter(x, ops.along_axis(x, indices, axis), updates, reduction)


def _box_inside(columns: Sequence[Value], shape: Sequence[Dim]) -> list[tuple[Dim, Dim]] | None:
    """The box that the coordinates list, if it lies inside `shape`. That may rest on guards."""
    box = as_box(columns)
    margins = [
        x for (at, size), limit in zip(box or (), shape, strict=False) for x in (at, limit - at - size)
    ]
    try:
        return box if all(scope.at_least(margin, 0, assume=True) for margin in margins) else None
    except scope.VaryingError:
        return None


def _replace_box(x: Value, box: Sequence[tuple[Dim, Dim]], updates: Value, axis: int = 0) -> Value:
    if axis == len(box):
        return updates
    start, size = box[axis]
    inside = _replace_box(ops.slice_axis(x, axis, start, size), box, updates, axis + 1)
    if scope.counters(start):
        return ops.scatter(x, [ops.iota(size) + sizes(start)], inside, axis)
    return ops.replace_slice(x, axis, start, inside)


@lowering("ScatterND")
def scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: Combination = "none") -> Value:
    if indices.shape[-1:] == (0,):  # no coordinates select the whole tensor
        whole = ops.full((*indices.shape[:-1], 1), 0, INT64)
        return ops.squeeze(scatter_nd(ops.unsqueeze(x, 0), whole, updates, reduction=reduction), 0)
    columns = index_columns(indices, x.shape)
    rest = x.shape[len(columns) :]
    expected = (*indices.shape[:-1], *rest)
    require(scope.same_shape(updates.shape, expected), f"the updates {updates.type} are not {list(expected)}")
    if reduction == "none" and (box := _box_inside(columns, x.shape)):
        return _replace_box(x, box, ops.reshape(updates, (*(size for _, size in box), *rest)))
    return _scatter(x, list(map(ops.checked_index, columns, x.shape)), updates, reduction)
