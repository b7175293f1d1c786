"""Rules for matrix products and convolutions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cellfuse.ir import ops, scope
from cellfuse.ir import primitives as p
from cellfuse.ir.closure import dependents
from cellfuse.ir.control import Scan
from cellfuse.ir.folding import apply, as_scalar
from cellfuse.ir.graph import Graph, Node, Value
from cellfuse.ir.passes.rewriting import Image, Replacement, Uses, merge_groups, replace_nodes, rule
from cellfuse.ir.passes.views import ranges, take
from cellfuse.ir.symbolic import Dim

_MAX_PARTS = 4


@rule(p.Dot)
def relabel_operands(value: Value, uses: Uses) -> Replacement:
    """A transposed operand is the same operand with its labels in another order."""
    assert isinstance(value.op, p.Dot)
    if not any(isinstance(x.op, p.Transpose) for x in value.inputs):
        return None

    def plain(x: Value, labels: Sequence[int]) -> tuple[Value, Sequence[int]]:
        if isinstance(x.op, p.Transpose):
            return x.inputs[0], [labels[x.op.order.index(axis)] for axis in range(x.rank)]
        return x, labels

    left, right = plain(value.inputs[0], value.op.left), plain(value.inputs[1], value.op.right)
    return ops.dot(*left, *right, value.op.result)


@rule(p.Dot, p.Conv)
def product_with_zeros(value: Value, uses: Uses) -> Replacement:
    """A product of zeros, such as a first state, with finite weights is zeros."""
    for zeros, weights in (value.inputs, value.inputs[::-1]):
        if isinstance(weights.op, p.Const) and as_scalar(zeros) == 0 and np.isfinite(weights.op.array).all():
            return ops.full(value.shape, 0, value.dtype)
    return None


@rule(p.Conv)
def pad_in_window(value: Value, uses: Uses) -> Replacement:
    """Zeros around a convolution's input become its own padding, which is never stored."""
    match value:
        case Value(p.Conv(windows, groups), [Value(p.Pad(padding), [x, fill]), weights]):
            if as_scalar(fill) != 0 or padding[:2] != ((0, 0), (0, 0)) or x.size == 0:
                return None
            wider = [
                replace(
                    window, before=window.before + a * window.spread, after=window.after + b * window.spread
                )
                for window, (a, b) in zip(windows, padding[2:], strict=True)
            ]
            return ops.conv(x, weights, wider, groups)
    return None


RULES = [relabel_operands, product_with_zeros, pad_in_window]


@rule(p.Slice)
def slice_before_computing(value: Value, uses: Uses) -> Replacement:
    """Where only a part of a result is used, as the last step of a sequence is, only that is computed."""
    (x,) = value.inputs
    parts = ranges(value)
    if uses[x] > 1 or value.size == x.size:
        return None
    match x.op:
        case p.Elementwise() | p.Cast():
            return apply(x.op, [take(operand, parts) for operand in x.inputs])
        case p.Dot(left, right, result):
            by_label = {result[axis]: part for axis, part in parts.items()}
            operands = [
                take(
                    operand, {axis: by_label[label] for axis, label in enumerate(labels) if label in by_label}
                )
                for operand, labels in zip(x.inputs, (left, right), strict=True)
            ]
            return apply(x.op, operands)
    return None


@rule(p.Conv)
def split_phases(value: Value, uses: Uses) -> Replacement:
    """A transposed convolution as plain ones, with filters for each phase of its stride. Exact.

    No tap then falls in a hole. Each use removes the holes of one axis.
    """
    assert isinstance(value.op, p.Conv)
    (x, weights), windows = value.inputs, list(value.op.windows)
    spread = [n for n, w in enumerate(windows) if w.spread > 1 and w.stride == w.dilation == 1]
    if not spread or value.op.groups != 1 or not isinstance(before := windows[spread[-1]].before, int):
        return None
    axis, size, period = spread[-1] + 2, windows[spread[-1]].size, windows[spread[-1]].spread
    # Output `q * period + phase` of the uncropped result sums `x[q - t] * flipped[t * period + phase]`.
    first, skipped = divmod(size - 1 - before, period)
    count, (whole, longer) = (skipped + value.shape[axis] + period - 1) // period, divmod(size, period)

    def resized(shape: Sequence[Dim], *sizes: Dim) -> tuple[Dim, ...]:
        return (*shape[:axis], *sizes, *shape[axis + 1 :])

    padded = ops.pad(ops.flip(weights, axis), [(0, -size % period * (n == axis)) for n in range(x.rank)])
    by_phase = ops.move_axis(
        ops.reshape(padded, resized(weights.shape, whole + bool(longer), period)), axis + 1, 0
    )
    batch, filters, *space = resized(value.shape, count)
    pieces = []
    for phase, phases, taps in ((0, longer, whole + 1), (longer, period - longer, whole)):
        if phases and not taps:
            pieces.append(ops.full((batch, phases * filters, *space), 0, value.dtype))
        elif phases:
            own = ops.slice_axis(ops.slice_axis(by_phase, 0, phase, phases), axis + 1, taps - 1, taps, -1)
            windows[axis - 2] = p.Window(taps, before=taps - 1 - first, after=count + first - x.shape[axis])
            pieces.append(ops.conv(x, ops.reshape(own, (phases * filters, *own.shape[2:])), windows))
    joined = ops.move_axis(ops.reshape(ops.concat(pieces, 1), (batch, period, filters, *space)), 1, axis + 1)
    return ops.slice_axis(
        ops.reshape(joined, resized(value.shape, count * period)), axis, skipped, value.shape[axis]
    )


@rule(Scan)
def split_joined_products(value: Value, uses: Uses) -> Replacement:
    """`concat(a, b) @ w` in a step becomes `a @ w1 + b @ w2` if the parts come from an earlier product.

    Backward steps are like that. Each part is then a whole result of its kernel, which threads can divide
    among them. A product that makes gates stays whole, since each gate would need a sum for each part.
    Changes rounding slightly.
    """
    (body,) = value.op.bodies
    products = [node.outputs[0] for node in body.nodes if isinstance(node.op, p.Dot)]
    later = dependents(products, body.results)

    def split(node: Node, image: Image) -> Mapping[Value, Value] | None:
        match node:
            case Node(p.Dot(left, right) as op, [Value(p.Concat(axis), parts) as joined, weights]):
                if (
                    joined.node not in later
                    or len(parts) > _MAX_PARTS
                    or scope.estimate(node.outputs[0].size) > scope.estimate(joined.size)
                    or op.contracted != (left[axis],)
                    or not left.count(left[axis]) == right.count(left[axis]) == 1
                ):
                    return None
                rows = ops.split(image(weights), [x.shape[axis] for x in parts], right.index(left[axis]))
                terms = [apply(op, [image(x), w])[0] for x, w in zip(parts, rows, strict=True)]
                return {node.outputs[0]: sum(terms[1:], terms[0])}
        return None

    changed = replace_nodes(body, split)
    return None if changed is body else apply(value.op.with_bodies([changed]), value.inputs)


def _weighted(graph: Graph) -> list[tuple[Value, p.Dot]]:
    """The products of something with a constant matrix, whose columns come last in the result."""
    return [
        (node.outputs[0], node.op)
        for node in graph.nodes
        if isinstance(node.op, p.Dot)
        and isinstance(node.inputs[1].op, p.Const)
        and len(node.op.right) == 2
        and set(node.op.right) - set(node.op.left) == set(node.op.result[-1:])
        and len(node.op.contracted) == 1
    ]


def merge_gate_products(graph: Graph) -> Graph:
    """Products of one sequence with several matrices, all for the same scan, become one wide product."""
    readers: dict[Value, set[Node]] = defaultdict(set)
    for node in graph.nodes:
        for value in node.inputs:
            readers[value].add(node)
    groups: dict[Any, list[Node]] = defaultdict(list)
    for value, op in _weighted(graph):
        if len(readers[value]) == 1 and isinstance((scan := min(readers[value], key=id)).op, Scan):
            groups[op, value.inputs[0], scan].append(value.node)

    def merged(group: list[Node], image: Image) -> Mapping[Value, Value]:
        op, products = group[0].op, [node.outputs[0] for node in group]
        assert isinstance(op, p.Dot)
        weights = ops.concat([x.inputs[1] for x in products], op.right.index(op.result[-1]))
        (wide,) = apply(op, [image(group[0].inputs[0]), weights])
        return dict(zip(products, ops.split(wide, [x.shape[-1] for x in products], -1), strict=True))

    return merge_groups(graph, groups.values(), merged)


def merge_step_products(graph: Graph) -> Graph:
    """Hoisting, for a loop that its exporter unrolled: `x[t] @ w` for every `t` becomes one `x @ w`."""
    groups: dict[Any, list[Node]] = defaultdict(list)
    sources: dict[Node, tuple[Value, int]] = {}  # the sequence, and its time axis
    times: dict[Node, int] = {}
    for value, op in _weighted(graph):
        step = ops.behind_reshapes(value.inputs[0])
        if isinstance(step.op, p.Slice) and len(parts := ranges(step)) == 1:
            ((axis, part),) = parts.items()
            if part.size == 1 and isinstance(part.start, int):
                sources[value.node], times[value.node] = (step.inputs[0], axis), part.start
                groups[op, value.inputs[0].shape, value.inputs[1], sources[value.node]].append(value.node)

    def span(group: list[Node]) -> range:
        return range(min(times[x] for x in group), max(times[x] for x in group) + 1)

    def merged(group: list[Node], image: Image) -> Mapping[Value, Value]:
        (sequence, axis), taken = sources[group[0]], span(group)
        op, (x, weights) = group[0].op, group[0].inputs
        assert isinstance(op, p.Dot)
        steps = ops.move_axis(ops.slice_axis(image(sequence), axis, taken.start, len(taken)), axis, 0)
        steps = ops.reshape(steps, (len(taken), *x.shape))
        whole = ops.dot(steps, [-1, *op.left], weights, op.right, [-1, *op.result])
        return {node.outputs[0]: ops.index_axis(whole, 0, times[node] - taken.start) for node in group}

    return merge_groups(graph, [x for x in groups.values() if len(x) >= len(span(x))], merged)
