"""Gradients of the primitives that only move elements: views, pads, concats, gathers and scatters."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from cellfuse.ir import ops
from cellfuse.ir import primitives as p
from cellfuse.ir.graph import BOOL, INT64, Node, Value
from cellfuse.ir.passes.views import Range, ranges, take
from cellfuse.ir.spacing import spacing_of
from cellfuse.ir.symbolic import product
from cellfuse.ir.transforms.grad.backward import Contribution, node_rule, operand_rule
from cellfuse.ir.transforms.grad.cotangents import Cotangent, Piece, constant_along, relabelled, varying_axes


@operand_rule(p.Reshape)
def reshape(op: p.Reshape, y: Value, g: Cotangent, position: int) -> Contribution:
    shape = y.inputs[0].shape

    def move(mask: Value) -> Value | None:
        """The mask for the operand, if the axes up to its last varying one make up leading axes there."""
        for count in range(max(varying_axes(mask), default=-1) + 1, y.rank + 1):
            for kept in range(len(shape) + 1):
                if product(shape[:kept]) == product(y.shape[:count]):
                    filled = ops.broadcast(mask, (*y.shape[:count], *mask.shape[count:]))
                    return ops.reshape(filled, (*shape[:kept], *[1] * (len(shape) - kept)))
        return None

    return g.moved(lambda g: ops.reshape(g, shape), move)


@operand_rule(p.Transpose)
def transpose(op: p.Transpose, y: Value, g: Cotangent, position: int) -> Contribution:
    undo = partial(ops.transpose, order=[op.order.index(axis) for axis in range(y.rank)])
    return g.moved(undo, undo)


@operand_rule(p.Broadcast)
def broadcast(op: p.Broadcast, y: Value, g: Cotangent, position: int) -> Contribution:
    (x,) = y.inputs
    added = y.rank - x.rank
    axes = [axis for axis in range(y.rank) if axis < added or x.shape[axis - added] == 1]
    return g.moved(
        lambda g: ops.reshape(ops.sum(g, axes), x.shape),
        lambda mask: constant_along(axes)(mask) and ops.reshape(mask, mask.shape[added:]),
    )


def spread_out(x: Value, axis: int, step: int, fill: float = 0) -> Value:
    """`x` with `step - 1` holes between neighbours along the axis."""
    if step == 1:
        return x
    length, holes = x.shape[axis], [(0, (step - 1) * (a == axis + 1)) for a in range(x.rank + 1)]
    padded = ops.pad(ops.unsqueeze(x, axis + 1), holes, fill)
    flat = ops.reshape(padded, (*x.shape[:axis], length * step, *x.shape[axis + 1 :]))
    return ops.slice_axis(flat, axis, 0, (length - 1) * step + 1)


@operand_rule(p.Slice)
def slice_(op: p.Slice, y: Value, g: Cotangent, position: int) -> Contribution:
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
def pad(op: p.Pad, y: Value, g: Cotangent, position: int) -> Contribution:
    x, padding = y.inputs[0], op.padding
    if position == 1:
        return Cotangent(
            ops.sum(ops.where(ops.pad(ops.full(x.shape, False, BOOL), padding, True), g.dense, 0))
        )
    return _taken(g, {a: Range(pair[0], x.shape[a]) for a, pair in enumerate(padding) if pair != (0, 0)})


@node_rule(p.Concat)
def concat(node: Node, gs: Sequence[Cotangent | None], wanted: Sequence[bool]) -> list[Contribution]:
    assert isinstance(node.op, p.Concat) and gs[0]
    axis = node.op.axis
    parts = [{axis: Range(start, piece.shape[axis])} for piece, start in node.op.starts(node.inputs)]
    return [_taken(gs[0], part) if is_wanted else None for part, is_wanted in zip(parts, wanted, strict=True)]


def _counts_along(index: Value, axis: int) -> bool:
    """Whether the index is `ops.coordinates` of this axis."""
    return spacing_of(index) == (0, tuple(int(a == axis and size != 1) for a, size in enumerate(index.shape)))


def _kept_axes(x: Value, axis: int, indices: Sequence[Value]) -> list[int]:
    """For each axis of `x`, the axis of the selection that runs along it, or a negative number."""
    shape = indices[0].shape
    indexed = [
        next((axis + a for a in range(len(shape)) if shape[a] == size and _counts_along(index, a)), -1 - n)
        for n, (index, size) in enumerate(zip(indices, x.shape[axis:], strict=False))
    ]
    return [*range(axis), *indexed, *range(axis + len(shape), x.rank + len(shape) - len(indices))]


@operand_rule(p.Gather)
def gather(op: p.Gather, y: Value, g: Cotangent, position: int) -> Contribution:
    (x, *indices), axis, distinct = y.inputs, op.axis, op.distinct
    kept = _kept_axes(x, axis, indices)
    picked = [a for a, label in enumerate(kept) if label != a and x.shape[a] != 1]
    if x.rank == len(indices) == y.rank and len(picked) == 1:
        (along,) = picked
        if y.shape == (*x.shape[:along], 1, *x.shape[along + 1 :]):  # as a label picks its class
            is_picked = ops.equal(ops.coordinates(x.shape, along), indices[along])
            return g.moved(lambda g: ops.where(is_picked, ops.broadcast(g, x.shape), 0))
    zeros = ops.full(x.shape, 0, g.value.dtype)
    return g.moved(
        lambda g: ops.scatter(zeros, indices, g, axis, None if distinct else "add", distinct),
        lambda mask: relabelled(mask, range(y.rank), kept),
    )


@operand_rule(p.Scatter)
def scatter(op: p.Scatter, y: Value, g: Cotangent, position: int) -> Contribution:
    (x, updates, *indices), axis, distinct = y.inputs, op.axis, op.distinct

    def picked(whole: Value) -> Value:
        return ops.gather(whole, indices, axis, distinct)

    def combined(whole: Value, parts: Value, function: str | None) -> Value:
        return ops.scatter(whole, indices, parts, axis, function, distinct)

    def count(in_x: Value, in_updates: Value) -> Value:
        return combined(ops.cast(in_x, x.dtype), ops.cast(in_updates, x.dtype), "add")

    if position == 1:
        g = g.moved(picked, lambda mask: relabelled(mask, _kept_axes(x, axis, indices), range(updates.rank)))
    match op.function, position:
        case "add", _:
            return g
        case None, 0:
            return g.moved(lambda g: combined(g, ops.full(updates.shape, 0, g.dtype), None))
        case None, 1 if distinct:
            return g
        case None, 1:
            numbers = ops.reshape(ops.iota(updates.size), updates.shape)
            return g.where(ops.equal(picked(combined(ops.full(x.shape, -1, INT64), numbers, None)), numbers))
        case "mul", 0:
            return g.scaled(lambda g: combined(g, updates, "mul"))
        case "mul", 1:
            is_zero = ops.equal(updates, 0)
            factors = ops.where(is_zero, 1, updates)
            other_zeros = picked(count(ops.full(x.shape, False, BOOL), is_zero)) - ops.cast(is_zero, x.dtype)
            return g.scaled(lambda g: g * picked(combined(x, factors, "mul")) / factors).where(
                other_zeros < 1
            )
    wins = ops.equal(x, y), ops.equal(updates, picked(y))
    return g.scaled(lambda g: g / (picked(count(*wins)) if position else count(*wins))).where(wins[position])
