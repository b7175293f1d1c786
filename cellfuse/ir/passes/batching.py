"""One op applied to many steps at once: each batched operand, and the result, has a new first axis."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from cellfuse.ir import ops
from cellfuse.ir import primitives as p
from cellfuse.ir.folding import apply
from cellfuse.ir.graph import Node, Op, Value, originating_from
from cellfuse.ir.symbolic import Dim


def can_batch(node: Node, varying: Collection[Value]) -> bool:
    """Whether there is a rule for this node, when the values in `varying` differ from step to step."""
    if isinstance(node.op, p.Conv | p.Pad):
        return node.inputs[1] not in varying
    return not node.op.bodies and not isinstance(node.op, p.Scatter | p.Parameter)


def batch_nodes(
    nodes: Sequence[Node], count: Dim, shared: Mapping[Value, Value], stacked: Mapping[Value, Value]
) -> dict[Value, Value]:
    """Applies `nodes` to `count` steps at once, and gives the stacked image of each that varies.

    `shared` has the images of the operands that are the same in every step, `stacked` those of the others.
    """
    shared, stacked = dict(shared), dict(stacked)
    for node in nodes:
        if node.outputs[0] in shared or node.outputs[0] in stacked:
            continue
        batched = [value in stacked for value in node.inputs]
        operands = [stacked[value] if value in stacked else shared[value] for value in node.inputs]
        with originating_from(node.origin):
            if any(batched):
                stacked[node.outputs[0]] = _batch(node.outputs[0], count, operands, batched)
            else:
                shared.update(zip(node.outputs, apply(node.op, operands), strict=True))
    return stacked


def _batch(step: Value, count: Dim, operands: list[Value], batched: list[bool]) -> Value:
    shape, x = (count, *step.shape), operands[0]

    def repeated(start: int = 0) -> list[Value]:
        pairs = zip(operands[start:], batched[start:], strict=True)
        return [v if is_batched else ops.broadcast(v, (count, *v.shape)) for v, is_batched in pairs]

    op: Op
    match op := step.op:
        case p.Elementwise() | p.Cast() | p.Bounded() | p.ArgSort():
            operands = repeated()
        case p.Concat(axis):
            op, operands = p.Concat(axis + 1), repeated()
        case p.Reduce(function, axes):
            op = p.Reduce(function, tuple(axis + 1 for axis in axes))
        case p.Cumulative():
            op = replace(op, axis=op.axis + 1)
        case p.ReduceWindow(function, windows):
            op = p.ReduceWindow(function, (p.Window(1), *windows))
        case p.Transpose(order):
            op = p.Transpose((0, *(axis + 1 for axis in order)))
        case p.Slice(starts, steps):
            op = p.Slice((0, *starts), (1, *steps), shape)
        case p.Pad(padding):
            op = p.Pad(((0, 0), *padding))
        case p.Reshape():
            return ops.reshape(x, shape)
        case p.Broadcast():
            return ops.broadcast(ops.reshape(x, (count, *[1] * (len(shape) - x.rank), *x.shape[1:])), shape)
        case p.Dot(left, right, result):
            on_left, on_right = ([-1] * is_batched for is_batched in batched)
            return ops.dot(x, [*on_left, *left], operands[1], [*on_right, *right], [-1, *result])
        case p.Conv(windows, groups):
            merged = ops.reshape(x, (count * x.shape[1], *x.shape[2:]))
            return ops.reshape(ops.conv(merged, operands[1], windows, groups), shape)
        case p.Gather(axis) if not any(batched[1:]):
            op = p.Gather(axis + 1)
        case p.Gather(axis):
            indices = repeated(1)
            if batched[0]:
                x, indices = ops.move_axis(x, 0, axis), [ops.coordinates(indices[0].shape, 0), *indices]
            return ops.move_axis(ops.gather(x, indices, axis), axis, 0)
        case _:
            raise AssertionError(f"no batching rule for {op}")
    return apply(op, operands)[0]
