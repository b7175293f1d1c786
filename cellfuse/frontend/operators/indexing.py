"""The Gather family, and other operators that select by index or by mask."""

from __future__ import annotations

from collections.abc import Sequence

from cellfuse.frontend.operators.pointwise import as_one_number
from cellfuse.frontend.operators.shapes import checked_shape
from cellfuse.frontend.probes import Prober
from cellfuse.frontend.table import Flag, Size, lowering
from cellfuse.ir import ops, scope
from cellfuse.ir.folding import as_array, as_uniform_size
from cellfuse.ir.graph import BOOL, INT64, Value
from cellfuse.ir.primitives import Concat, require
from cellfuse.ir.spacing import as_run
from cellfuse.ir.symbolic import Dim


@lowering("Gather", keeps_halves=True)
def gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = ops.axis_index(axis, x.rank)
    length = x.shape[axis]
    known = as_array(indices)
    if known is not None and known.size:
        low, high = int(known.min()), int(known.max())
        fits = scope.at_least(length, max(high + 1, -low), assume=True)
        require(fits, f"the index {high if high >= -low else low} is outside an axis of {length}")
        indices = ops.cast(indices, INT64)
        indices = indices if low >= 0 else ops.where(indices < 0, indices + length, indices)
    else:
        indices = ops.checked_index(indices, length)
    if as_array(indices) is not None and (run := as_run(indices)):
        picked = ops.slice_axis(x, axis, run[0], indices.size, run[1])
        return ops.reshape(picked, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))
    return ops.gather(x, [indices], axis)


@lowering("GatherElements", keeps_halves=True)
def gather_elements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return ops.take_along_axis(x, ops.checked_index(indices, x.shape[ops.axis_index(axis, x.rank)]), axis)


def index_columns(indices: Value, sizes: Sequence[Dim]) -> list[Value]:
    """One index, not yet checked, for each entry of the last axis."""
    require(indices.rank > 0, "the indices need at least one axis")
    count = scope.specialise(indices.shape[-1])
    require(0 < count <= len(sizes), f"{count} coordinates do not fit the axes {list(sizes)}")
    if indices.op == Concat(indices.rank - 1) and len(indices.inputs) == count:
        return [ops.squeeze(piece, -1) for piece in indices.inputs]
    return [ops.index_axis(indices, -1, k) for k in range(count)]


@lowering("GatherND", keeps_halves=True)
def gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    fits = 0 <= batch_dims < indices.rank and scope.same_shape(
        x.shape[:batch_dims], indices.shape[:batch_dims]
    )
    require(fits, f"{x.type} and {indices.type} do not share {batch_dims} batch axes")
    batch = [ops.coordinates(indices.shape[:-1], axis) for axis in range(batch_dims)]
    sizes = x.shape[batch_dims:]
    return ops.gather(x, [*batch, *map(ops.checked_index, index_columns(indices, sizes), sizes)])


def checked_lengths(lengths: Value, rows: Dim, steps: Dim, name: str = "sequence_lens") -> Value | None:
    """Each row's length, checked at run time. None if all are known to be full."""
    fits = scope.same_shape(lengths.shape, [rows])
    require(fits, f"{name} is {lengths.type}, but there are {rows} rows in the batch")
    if as_uniform_size(lengths) == steps:
        return None
    fix = "give each row's number of steps, at most the length of the time axis"
    return ops.bounded(lengths, 0, steps, f"a length in {name}", fix)


def reverse_rows(x: Value, lengths: Value | None) -> Value:
    """Reverses the first `lengths[row]` steps of each row of `x`, which is [time, rows, ...]."""
    if lengths is None:
        return ops.flip(x, 0)
    time, row = (ops.coordinates(x.shape[:2], axis) for axis in (0, 1))
    return ops.gather(x, [ops.where(time < lengths, lengths - 1 - time, time), row])


@lowering("ReverseSequence", keeps_halves=True)
def reverse_sequence(x: Value, lengths: Value, *, batch_axis: Flag = 1, time_axis: Flag = 0) -> Value:
    require(x.rank >= 2 and batch_axis != time_axis, f"{x.type} needs a time axis and a batch axis")
    checked = checked_lengths(lengths, x.shape[batch_axis], x.shape[time_axis])
    return ops.move_axis(reverse_rows(ops.move_axis(x, time_axis, 0), checked), 0, time_axis)


@lowering("OneHot", keeps_halves=True)
def one_hot(indices: Value, depth: Size, values: Value, *, axis: int = -1) -> Value:
    require(values.size == 2, f"values must be the pair [off, on], not {values.type}")
    require(scope.at_least(depth, 1, assume=True), f"depth is {depth}, but must be positive")
    (depth,), axis = checked_shape([depth]), ops.axis_index(axis, indices.rank + 1)
    indices = ops.unsqueeze(ops.cast(indices, INT64), axis)
    classes = ops.coordinates([depth if other == axis else 1 for other in range(indices.rank)], axis)
    off, on = (ops.index_axis(ops.reshape(values, [2]), 0, position) for position in (0, 1))
    return ops.where(ops.equal(ops.where(indices < 0, indices + depth, indices), classes), on, off)


@lowering("Trilu", keeps_halves=True)
def triangle(x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    require(x.rank >= 2, f"{x.type} is not a stack of matrices")
    diagonal = ops.coordinates(x.shape[-2:], 1) - ops.coordinates(x.shape[-2:], 0)
    limit = 0 if k is None else as_one_number(k, "k")
    return ops.where(diagonal >= limit if upper else diagonal <= limit, x, 0)


def _true_positions(mask: Value, count: Dim) -> Value:
    """Where a vector's `count` true elements are. The others are written to a spare slot past the end."""
    if count == mask.size:
        return ops.iota(count)
    ones = ops.cast(mask, INT64)
    # A product, since a select may become a branch, which a mask defeats half of the time.
    slots = (ops.cumulative("add", ones, 0, exclusive=True) - count) * ones + count
    # The clamp keeps the writes safe even if the count was made with a borderline element on its other side.
    listed = ops.scatter(ops.full([count + 1], 0, INT64), [ops.minimum(slots, count)], ops.iota(mask.size))
    return ops.slice_axis(listed, 0, 0, count)


def true_coordinates(mask: Value, count: Dim) -> list[Value]:
    """For each axis, where the `count` true elements are."""
    rest, rows = _true_positions(ops.reshape(mask, [mask.size]), count), []
    for size in reversed(mask.shape or (1,)):
        rows.append(ops.elementwise("rem", rest, size))
        rest = rest / size
    return rows[::-1]


@lowering("NonZero", note="the result's size is computed from data")
def non_zero(x: Value, *, prober: Prober) -> Value:
    mask = ops.cast(x, BOOL)
    return ops.stack(true_coordinates(mask, prober.count(mask, on_host=True)))


@lowering("Compress", keeps_halves=True, note="the result's size is computed from data")
def compress(x: Value, condition: Value, *, axis: int | None = None, prober: Prober) -> Value:
    require(condition.rank == 1, f"the condition {condition.type} must be a vector")
    if axis is None:
        x, axis = ops.reshape(x, [x.size]), 0
    length = x.shape[ops.axis_index(axis, x.rank)]
    if not scope.at_least(length, condition.size, assume=True):
        condition = ops.slice_axis(condition, 0, 0, length)
    return ops.gather(x, [_true_positions(condition, prober.count(condition, on_host=True))], axis)
