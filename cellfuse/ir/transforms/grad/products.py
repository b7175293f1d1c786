"""Gradients of products, convolutions and pooling."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from cellfuse.ir import ops
from cellfuse.ir import primitives as p
from cellfuse.ir.functions import identity
from cellfuse.ir.graph import INT32, Value
from cellfuse.ir.primitives import Window
from cellfuse.ir.symbolic import MAX_SIZE, Dim, maximum, product
from cellfuse.ir.transforms.grad.backward import Contribution, gradients, operand_rule
from cellfuse.ir.transforms.grad.cotangents import (
    Cotangent,
    constant_along,
    relabelled,
    selected,
    varying_axes,
)
from cellfuse.ir.transforms.grad.moves import spread_out


@operand_rule(p.Dot)
def dot(op: p.Dot, y: Value, g: Cotangent, position: int) -> Contribution:
    x, other, result = y.inputs[position], y.inputs[1 - position], op.result
    own, others = (op.right, op.left) if position else (op.left, op.right)
    moved = {mask: relabelled(mask, result, own) for mask in g.masks}
    # What is summed over padding must be zero in both factors, since 0 * NaN is NaN.
    summed = [relabelled(mask, result, others) for mask, kept in moved.items() if kept is None]
    other = selected(other, list(filter(None, summed)))
    labels = [label for label in dict.fromkeys(own) if label in (*result, *others)]
    operands = [(g.dense, result), (other, others)][:: -1 if position else 1]
    total = relabelled(ops.dot(*operands[0], *operands[1], labels), labels, own)
    assert total
    total = ops.broadcast(total, x.shape)
    for axis, label in enumerate(own):
        if (first := own.index(label)) != axis:
            total = ops.where(ops.equal(*(ops.coordinates(x.shape, a) for a in (first, axis))), total, 0)
    return Cotangent(total, tuple(filter(None, moved.values())))


def _transposed(windows: Sequence[Window], inputs: Sequence[Dim], outputs: Sequence[Dim]) -> list[Window]:
    """Windows over the outputs that give, for each input, the outputs that saw it, last tap first."""
    turned = []
    for w, length, count in zip(windows, inputs, outputs, strict=True):
        after = (length - 1) * w.spread - (count - 1) * w.stride + w.before
        turned.append(Window(w.size, w.spread, w.dilation, w.reach - 1 - w.before, after, w.stride))
    return turned


def _patches(x: Value, windows: Sequence[Window], fill: float = 0) -> Value:
    """What each window sees, as [*leading, *outputs, *taps]. The windows cover the last axes."""
    first = x.rank - len(windows)
    shape = [
        *(w.outputs(n) for w, n in zip(windows, x.shape[first:], strict=True)),
        *(w.size for w in windows),
    ]
    padding: list[tuple[Dim, Dim]] = [(0, 0)] * first
    indices = []
    for n, w in enumerate(windows):
        x = spread_out(x, first + n, w.spread, fill)
        padding.append((maximum(w.before, 0), maximum(w.after, 0)))
        output, tap = (
            ops.reshape(ops.iota(shape[axis]), [size if a == axis else 1 for a, size in enumerate(shape)])
            for axis in (n, len(windows) + n)
        )
        indices.append(output * w.stride + tap * w.dilation + maximum(-w.before, 0))
    return ops.gather(ops.pad(x, padding, fill), indices, first)


@operand_rule(p.Conv)
def conv(op: p.Conv, y: Value, g: Cotangent, position: int) -> Contribution:
    (x, weights), windows, groups = y.inputs, op.windows, op.groups
    turned = _transposed(windows, x.shape[2:], y.shape[2:])
    if position == 0:
        back = partial(ops.conv, weights=ops.turn_filters(weights, groups), windows=turned, groups=groups)
        return g.moved(back, constant_along(range(1, y.rank))).scaled(lambda g: g)
    x = selected(x, [mask for mask in g.masks if varying_axes(mask) in ([], [0])])
    if any(window.spread > 1 for window in windows):  # from the other side, no tap falls in a hole
        return Cotangent(ops.turn_filters(_correlated(g.dense, turned, x, groups), groups))
    return Cotangent(_correlated(x, windows, g.dense, groups))


def _correlated(x: Value, windows: Sequence[Window], g: Value, groups: int) -> Value:
    """The gradient of the filters: one product of `g` with all that the windows saw."""
    seen, g = (
        ops.reshape(v, (v.shape[0], groups, v.shape[1] // groups, *v.shape[2:]))
        for v in (_patches(x, windows), g)
    )
    row, group, channel, filter_, *rest = range(4 + 2 * len(windows))
    space, taps = rest[: len(windows)], rest[len(windows) :]
    total = ops.dot(
        g, [row, group, filter_, *space], seen, [row, group, channel, *rest], [group, filter_, channel, *taps]
    )
    return ops.reshape(total, (groups * total.shape[1], *total.shape[2:]))


@operand_rule(p.ReduceWindow)
def reduce_window(op: p.ReduceWindow, y: Value, g: Cotangent, position: int) -> Contribution:
    (x,), function = y.inputs, op.function
    first = next((axis for axis, window in enumerate(op.windows) if window != Window(1)), x.rank)
    windows, along = op.windows[first:], constant_along(range(first, x.rank))
    if not windows:
        return g
    turned, taps = _transposed(windows, x.shape[first:], y.shape[first:]), product(w.size for w in windows)
    if function == "add":
        return g.moved(lambda g: ops.reduce_window("add", g, turned), along)
    if function != "mul" and all(w.stride >= w.reach and w.spread == 1 for w in windows):
        # No element is in two windows, so poolings alone find the winners, and keep the layout of `x`.
        numbers = ops.cast(ops.reshape(ops.iota(product(x.shape[first:])), x.shape[first:]), INT32)
        best = ops.equal(x, ops.reduce_window(function, y, turned)) | ops.not_equal(x, x)
        winner = ops.reduce_window("min", ops.where(best, numbers, MAX_SIZE), windows)
        wins = ops.equal(numbers, ops.reduce_window("min", winner, turned))
        return g.moved(lambda g: ops.where(wins, ops.reduce_window("add", g, turned), 0), along)

    def flat(patches: Value) -> Value:
        return ops.reshape(patches, (*patches.shape[: x.rank], taps))

    seen = flat(_patches(x, windows, identity(function, x.dtype)))
    if function == "mul":
        return gradients([(ops.reduce("mul", seen, -1), g)], [x])[0]
    # As in PyTorch, the first of equal elements takes the whole gradient.
    is_best = ops.equal(seen, ops.unsqueeze(y, -1)) | ops.not_equal(seen, seen)
    chosen = ops.reduce("min", ops.where(is_best, ops.iota(taps), taps), -1)
    is_chosen = ops.equal(flat(_patches(chosen, turned, -1)), taps - 1 - ops.iota(taps))
    return g.moved(lambda g: ops.sum(ops.where(is_chosen, flat(_patches(g, turned)), 0), -1), along)
