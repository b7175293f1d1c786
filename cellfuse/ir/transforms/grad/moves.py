"""Gradients of the primitives that only move elements: views, pads, concats, gathers and scatters."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from cellfuse.ir import ops
from cellfuse.ir import primitives as p
from cellfuse.ir.folding import as_array
from cellfuse.ir.graph import BOOL, INT64, Node, Value
from cellfuse.ir.passes.views import Range, ranges, take
from cellfuse.ir.symbolic import Dim, product
from cellfuse.ir.transforms.grad.backward import Contribution, node_rule, operand_rule
from cellfuse.ir.transforms.grad.cotangents import Cotangent, Piece, constant_along, varying_axes


@operand_rule(p.Reshape)
def reshape(y: Value, g: Cotangent, position: int) -> Contribution:
    shape = y.inputs[0].shape

    def move(mask: Value) -> Value | None:
        """The axes up to the last that it varies on must make up leading axes of the operand."""
        for count in range(max(varying_axes(mask), default=-1) + 1, y.rank + 1):
            for kept in range(len(shape) + 1):
                if product(shape[:kept]) == product(y.shape[:count]):
                    filled = ops.broadcast(mask, (*y.shape[:count], *mask.shape[count:]))
                    return ops.reshape(filled, (*shape[:kept], *[1] * (len(shape) - kept)))
        return None

    return g.moved(lambda g: ops.reshape(g, shape), move)


@operand_rule(p.Transpose)
def transpose(y: Value, g: Cotangent, position: int) -> Contribution:
    assert isinstance(y.op, p.Transpose)
    undo = partial(ops.transpose, order=[y.op.order.index(axis) for axis in range(y.rank)])
    return g.moved(undo, undo)


@operand_rule(p.Broadcast)
def broadcast(y: Value, g: Cotangent, position: int) -> Contribution:
    (x,) = y.inputs
    added = y.rank - x.rank
    axes = [axis for axis in range(y.rank) if axis < added or x.shape[axis - added] == 1]
    return g.moved(
        lambda g: ops.reshape(ops.sum(g, axes), x.shape),
        lambda mask: constant_along(axes)(mask) and ops.reshape(mask, mask.shape[added:]),
    )


def spread_out(x: Value, axis: int, step: int, fill: float = 0) -> Value:
    """With `step - 1` holes between neighbours."""
    if step == 1:
        return x
    length, holes = x.shape[axis], [(0, (step - 1) * (a == axis + 1)) for a in range(x.rank + 1)]
    padded = ops.pad(ops.unsqueeze(x, axis + 1), holes, fill)
    flat = ops.reshape(padded, (*x.shape[:axis], length * step, *x.shape[axis + 1 :]))
    return ops.slice_axis(flat, axis, 0, (length - 1) * step + 1)


@operand_rule(p.Slice)
def slice_(y: Value, g: Cotangent, position: int) -> Contribution:
    covered: dict[int, Range] = {}
    for axis, (start, size, step) in ranges(y).items():
        if step < 0:
            flip = partial(ops.flip, axis=axis)
            g, start, step = g.moved(flip, flip), start + (size - 1) * step, -step
        if step > 1:
            g = g.moved(partial(spread_out, axis=axis, step=step), constant_along([axis]))
        covered[axis] = Range(start, (size - 1) * step + 1)
    whole = y.inputs[0].shape
    return Piece(g, {axis: part for axis, part in covered.items() if part != (0, whole[axis], 1)})


def _taken(g: Cotangent, parts: dict[int, Range]) -> Cotangent:
    return g.moved(
        lambda g: take(g, parts),
        lambda mask: take(mask, {axis: parts[axis] for axis in varying_axes(mask) if axis in parts}),
    )


@operand_rule(p.Pad)
def pad(y: Value, g: Cotangent, position: int) -> Contribution:
    assert isinstance(y.op, p.Pad)
    x, padding = y.inputs[0], y.op.padding
    if position == 1:
        return Cotangent(
            ops.sum(ops.where(ops.pad(ops.full(x.shape, False, BOOL), padding, True), g.dense, 0))
        )
    return _taken(g, {a: Range(pair[0], x.shape[a]) for a, pair in enumerate(padding) if pair != (0, 0)})


@node_rule(p.Concat)
def concat(node: Node, gs: Sequence[Cotangent | None], wanted: Sequence[bool]) -> list[Contribution]:
    assert isinstance(node.op, p.Concat) and gs[0]
    parts: list[Contribution] = []
    start: Dim = 0
    for piece, is_wanted in zip(node.inputs, wanted, strict=True):
        size = piece.shape[node.op.axis]
        parts.append(_taken(gs[0], {node.op.axis: Range(start, size)}) if is_wanted else None)
        start = start + size
    return parts


def _counts_along(index: Value, axis: int) -> bool:
    """Whether the index is `ops.coordinates` of this axis."""
    line = [size if a == axis else 1 for a, size in enumerate(index.shape)]
    small = index.inputs[0] if isinstance(index.op, p.Broadcast) else index
    if list(small.shape) != line:
        return False
    known = as_array(small)
    if known is None:
        return isinstance(ops.behind_reshapes(small).op, p.Iota)
    return np.array_equal(known.ravel(), np.arange(known.size))


def _picked_axis(y: Value) -> int | None:
    """If a gather takes one element of each line, as a label picks its class: the axis of the lines."""
    x, *indices = y.inputs
    if not x.rank == len(indices) == y.rank:
        return None
    others = [a for a, index in enumerate(indices) if y.shape[a] != x.shape[a] or not _counts_along(index, a)]
    return others[0] if len(others) == 1 and y.shape[others[0]] == 1 else None


@operand_rule(p.Gather)
def gather(y: Value, g: Cotangent, position: int) -> Contribution:
    assert isinstance(y.op, p.Gather)
    x, *indices = y.inputs
    if (axis := _picked_axis(y)) is not None:
        is_picked = ops.equal(ops.coordinates(x.shape, axis), indices[axis])
        return g.moved(lambda g: ops.where(is_picked, ops.broadcast(g, x.shape), 0))
    zeros, distinct = ops.full(x.shape, 0, g.value.dtype), y.op.distinct
    return Cotangent(ops.scatter(zeros, indices, g.dense, y.op.axis, None if distinct else "add", distinct))


@operand_rule(p.Scatter)
def scatter(y: Value, cotangent: Cotangent, position: int) -> Contribution:
    assert isinstance(y.op, p.Scatter)
    (x, updates, *indices), axis, g = y.inputs, y.op.axis, cotangent.dense
    distinct = y.op.distinct

    def own(whole: Value) -> Value:
        """What belongs to each element of the operand."""
        return ops.gather(whole, indices, axis, distinct) if position else whole

    def combined(whole: Value, parts: Value, function: str | None) -> Value:
        return ops.scatter(whole, indices, parts, axis, function, distinct)

    def count(in_x: Value, in_updates: Value) -> Value:
        return combined(ops.cast(in_x, g.dtype), ops.cast(in_updates, g.dtype), "add")

    match y.op.function:
        case "add":
            return Cotangent(own(g))
        case None if position == 0:
            return Cotangent(combined(g, ops.full(updates.shape, 0, g.dtype), None))
        case None if distinct:
            return Cotangent(own(g))
        case None:
            numbers = ops.reshape(ops.iota(updates.size), updates.shape)
            last = own(combined(ops.full(x.shape, -1, INT64), numbers, None))
            return Cotangent(own(g)).where(ops.equal(last, numbers))
        case "mul" if position == 0:
            return Cotangent(combined(g, updates, "mul"))
        case "mul":
            is_zero = ops.equal(updates, 0)
            factors = ops.where(is_zero, 1, updates)
            other_zeros = own(count(ops.full(x.shape, False, BOOL), is_zero)) - ops.cast(is_zero, g.dtype)
            return Cotangent(own(g * combined(x, factors, "mul")) / factors).where(other_zeros < 1)
    wins = ops.equal(x, y), ops.equal(updates, ops.gather(y, indices, axis))
    return Cotangent(own(g / count(*wins))).where(wins[position])
