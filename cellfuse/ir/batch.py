"""Ops applied to many independent items at once: each stacked operand and result has a new first axis.

The items are a pool's streams, a batch's requests, or the steps of a loop that work is hoisted from.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from cellfuse.ir import closure, ops
from cellfuse.ir import primitives as p
from cellfuse.ir.closure import Values
from cellfuse.ir.control import Cond, Scan, While
from cellfuse.ir.folding import apply
from cellfuse.ir.graph import Graph, Node, Op, Value, all_nodes, originating_from
from cellfuse.ir.symbolic import Dim


def batch(graph: Graph, count: Dim, arguments: Values, stacked: Sequence[bool]) -> list[Value]:
    """The stacked results of `count` runs of a graph. Arguments that are not `stacked` serve every run."""
    results, varying = _call(graph, count, arguments, stacked)
    return _all_stacked(results, varying, count)


def batch_nodes(
    nodes: Sequence[Node], count: Dim, shared: Mapping[Value, Value], stacked: Mapping[Value, Value]
) -> dict[Value, Value]:
    """Applies `nodes` to `count` items at once, and gives the image of each result, stacked if it varies.

    `shared` has the images of the operands that are the same for every item, `stacked` those of the others.
    """
    images, varying = {**shared, **stacked}, _varying(nodes, stacked)
    for node in nodes:
        if not node.outputs or node.outputs[0] in images:
            continue
        operands, flags = [images[x] for x in node.inputs], [x in varying for x in node.inputs]
        with originating_from(node.origin):
            results = _apply(node, count, operands, flags) if any(flags) else apply(node.op, operands)
        images.update(zip(node.outputs, results, strict=True))
    return images


def runs_at_once(node: Node, varying: Collection[Value]) -> bool:
    """Whether batching keeps the node one op. If not, it becomes a loop over the items."""
    match node.op:
        case p.Conv() | p.Pad():
            return node.inputs[1] not in varying
        case Cond() if node.inputs[0] in varying:
            # Both branches then run for every item, so neither may fail or never end.
            return not any(isinstance(x.op, p.Bounded | While) for x in all_nodes(*node.op.bodies))
    return not isinstance(node.op, While | p.Parameter)


def _varying(nodes: Sequence[Node], sources: Collection[Value]) -> set[Value]:
    found = set(sources)
    for node in nodes:
        if not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


def _call(
    graph: Graph, count: Dim, arguments: Values, stacked: Sequence[bool]
) -> tuple[list[Value], list[bool]]:
    """The results, and which of them are stacked."""
    given = dict(zip(graph.parameters, arguments, strict=True))
    sources = {x: given[x] for x, flag in zip(graph.parameters, stacked, strict=True) if flag}
    images, varying = batch_nodes(graph.nodes, count, given, sources), _varying(graph.nodes, sources)
    return [images[x] for x in graph.results], [x in varying for x in graph.results]


def _all_stacked(values: Values, stacked: Sequence[bool], count: Dim) -> list[Value]:
    pairs = zip(values, stacked, strict=True)
    return [x if flag else ops.broadcast(x, (count, *x.shape)) for x, flag in pairs]


def _apply(node: Node, count: Dim, operands: list[Value], stacked: list[bool]) -> Values:
    if not runs_at_once(node, [x for x, flag in zip(node.inputs, stacked, strict=True) if flag]):
        return _one_by_one(node.op, count, operands, stacked)
    if isinstance(node.op, Scan):
        return _scan(node.op, count, operands, stacked)
    if isinstance(node.op, Cond):
        return _cond(node.op, count, operands, stacked)
    return [_primitive(node.outputs[0], count, operands, stacked)]


def _one_by_one(op: Op, count: Dim, operands: list[Value], stacked: list[bool]) -> Values:
    def step(carries: Values, items: Values) -> tuple[Values, Values]:
        own = iter(items)
        return [], apply(op, [next(own) if flag else x for x, flag in zip(operands, stacked, strict=True)])

    return closure.scan(step, [], [x for x, flag in zip(operands, stacked, strict=True) if flag])[1]


def _cond(op: Cond, count: Dim, operands: list[Value], stacked: list[bool]) -> Values:
    predicate, *arguments = operands

    def side(body: Graph) -> Values:
        return batch(body, count, arguments, stacked[1:])

    if not stacked[0]:
        return closure.cond(predicate, lambda: side(op.if_true), lambda: side(op.if_false))
    return [
        ops.where(ops.unsqueeze(predicate, range(1, a.rank)), a, b)
        for a, b in zip(side(op.if_true), side(op.if_false), strict=True)
    ]


def _scan(op: Scan, count: Dim, operands: list[Value], stacked: list[bool]) -> Values:
    """One loop steps every item. A ragged one takes the rows of all items as its rows."""
    given, flags = op.roles(operands), op.roles(stacked)
    carries = _all_stacked(given.carries, flags.carries, count)
    xs = [ops.move_axis(x, 0, 1) if flag else x for x, flag in zip(given.xs, flags.xs, strict=True)]
    inner = [(count, *x.shape) for x in op.body.results]
    outer = [(count * shape[1], *shape[2:]) if op.ragged else shape for shape in inner]

    def step(now: Values, at: Values) -> tuple[Values, Values]:
        arguments = [*given.consts, *map(ops.reshape, now, inner), *at]
        results = batch(op.body, count, arguments, [*flags.consts, *[True] * len(now), *flags.xs])
        results = list(map(ops.reshape, results, outer))
        return results[: len(now)], results[len(now) :]

    lengths = given.lengths
    if lengths is not None:
        lengths = ops.reshape(_all_stacked([lengths], stacked[-1:], count)[0], [count * lengths.shape[-1]])
    finals, ys = closure.scan(
        step, list(map(ops.reshape, carries, outer)), xs, steps=op.steps, reverse=op.reverse, lengths=lengths
    )
    shapes = [(op.steps, *shape) for shape in inner[op.carry_count :]]
    return [*map(ops.reshape, finals, inner), *(ops.move_axis(y, 1, 0) for y in map(ops.reshape, ys, shapes))]


def _primitive(item: Value, count: Dim, operands: list[Value], stacked: list[bool]) -> Value:
    shape, x = (count, *item.shape), operands[0]

    def repeated(start: int = 0, stop: int | None = None) -> list[Value]:
        return _all_stacked(operands[start:stop], stacked[start:stop], count)

    def with_item(indices: list[Value]) -> list[Value]:
        return [ops.coordinates(indices[0].shape, 0), *indices]

    op: Op
    match op := item.op:
        case p.Elementwise() | p.Cast() | p.ScaleGradient() | p.Bounded() | p.ArgSort():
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
            on_left, on_right = ([-1] * flag for flag in stacked)
            return ops.dot(x, [*on_left, *left], operands[1], [*on_right, *right], [-1, *result])
        case p.Conv(windows, groups):
            merged = ops.reshape(x, (count * x.shape[1], *x.shape[2:]))
            return ops.reshape(ops.conv(merged, operands[1], windows, groups), shape)
        case p.Gather(axis) if not any(stacked[1:]):
            op = p.Gather(axis + 1)
        case p.Gather(axis):
            indices = repeated(1)
            if stacked[0]:
                x, indices = ops.move_axis(x, 0, axis), with_item(indices)
            return ops.move_axis(ops.gather(x, indices, axis), axis, 0)
        case p.Scatter(axis, function) if not any(stacked[2:]):
            op, operands = p.Scatter(axis + 1, function), [*repeated(0, 2), *operands[2:]]
        case p.Scatter(axis, function):
            x, updates = (ops.move_axis(value, 0, axis) for value in repeated(0, 2))
            return ops.move_axis(ops.scatter(x, with_item(repeated(2)), updates, axis, function), axis, 0)
        case _:
            raise AssertionError(f"no batching rule for {op}")
    return apply(op, operands)[0]
