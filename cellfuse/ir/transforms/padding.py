"""Makes a graph indifferent to padding at the end of one axis, so that unequal lengths can share a batch.

The axis keeps its symbol, which now stands for the padded size. The true length becomes data. Wherever
time is summed over or looked across, the padding is first replaced by what changes nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from cellfuse.ir import closure, ops
from cellfuse.ir import primitives as p
from cellfuse.ir.closure import Values
from cellfuse.ir.control import Scan, While
from cellfuse.ir.counting import as_data
from cellfuse.ir.folding import apply, mentions
from cellfuse.ir.functions import identity
from cellfuse.ir.graph import INT64, Graph, Node, Shape, TensorType, Value, all_nodes
from cellfuse.ir.scope import Guard
from cellfuse.ir.symbolic import Dim, Symbol, product


class PaddingMattersError(Exception):
    """Padding could change a result of this graph."""


def with_padding(graph: Graph, time: Symbol) -> Graph:
    """The graph with a last parameter, the true length. Results are right up to that length.

    A length for which the graph's guards do not hold fails a range check.
    """
    length = ops.parameter(TensorType(INT64, ()))
    padder = _Padder(time, length)
    for guard in time.scope.guards:
        padder.require(guard)
    images = closure.rebuild(graph.nodes, {x: x for x in graph.parameters}, padder.apply)
    results = [images[x] for x in graph.results]
    # As a result, since a check that nothing reads would be dropped.
    return Graph((*graph.parameters, length), (*results, padder.length))


class _Padder:
    def __init__(self, time: Symbol, length: Value) -> None:
        self.time, self.length = time, length

    def require(self, guard: Guard) -> None:
        if self.mentions(guard.value):
            value = self.true(guard.value)
            holds = {"==": ops.equal(value, 0), "!=": ops.not_equal(value, 0), ">=": value >= 0}[
                guard.relation
            ]
            length = ops.where(holds, self.length, 0)
            self.length = ops.bounded(length, 1, self.time.expr, "a length", "run this request alone")

    def mentions(self, item: Any) -> bool:
        return mentions(item, self.time)

    def true(self, size: Dim) -> Value:
        return as_data(size, self.time, self.length)

    def axes(self, shape: Shape) -> list[int]:
        found = [axis for axis, size in enumerate(shape) if self.mentions(size)]
        if any(shape[axis] != self.time.expr for axis in found):
            raise PaddingMattersError
        return found

    def filled(self, x: Value, fill: Any, among: Sequence[int] | None = None) -> Value:
        """`x` with `fill` in the padding of the axes `among`, or of all axes."""
        for axis in self.axes(x.shape):
            if among is None or axis in among:
                x = ops.where(ops.coordinates(x.shape, axis) < self.length, x, fill)
        return x

    def apply(self, node: Node, operands: list[Value]) -> Values:
        op = node.op
        for value in node.outputs:
            self.axes(value.shape)
        if not self.mentions((op, *(x.shape for x in operands))):
            return apply(op, operands)
        match op:
            case p.Sizes(values):
                numbers = ops.stack([self.true(size) for size in values])
                return [ops.cast(ops.reshape(numbers, op.shape), op.dtype)]
            case p.Slice():
                return [self.slice(op, operands[0])]
            case p.Bounded():
                return [self.bounded(op, operands[0])]
            case Scan():
                return self.scan(op, operands)
        return apply(op, self.neutralised(node, operands))

    def neutralised(self, node: Node, operands: list[Value]) -> Values:
        """The operands, such that the padding reaches no result but its own."""
        x = operands[0] if operands else node.outputs[0]
        match op := node.op:
            case p.Elementwise() | p.Cast() | p.ScaleGradient() | p.Transpose() | p.Broadcast() | p.Iota():
                return operands
            case p.Concat(axis) if not any(axis in self.axes(piece.shape) for piece in operands):
                return operands
            case p.Pad(padding) if not self.mentions(padding):
                return operands
            case p.Reshape(shape) if self.between(x.shape) == self.between(shape):
                return operands
            case p.ArgSort() if not self.mentions(x.shape[-1]):
                return operands
            case p.Scatter() if not self.mentions(operands[2].shape):
                return operands
            case p.Reduce(function, axes):
                return [self.filled(x, identity(function, x.dtype), axes)]
            case p.Cumulative(function, axis):
                return [self.filled(x, identity(function, x.dtype), [axis])]
            case p.Dot(left, right):
                summed = [
                    [a for a, label in enumerate(side) if label in op.contracted] for side in (left, right)
                ]
                return [self.filled(side, 0, axes) for side, axes in zip(operands, summed, strict=True)]
            case p.Conv(windows) if not self.mentions((windows, operands[1].shape)):
                return [self.filled(x, 0, range(2, x.rank)), operands[1]]
            case p.ReduceWindow(function, windows) if not self.mentions(windows):
                moving = [axis for axis, window in enumerate(windows) if window != p.Window(1)]
                return [self.filled(x, identity(function, x.dtype), moving)]
            case p.Gather():
                return [x, *(self.filled(index, 0) for index in operands[1:])]
        raise PaddingMattersError

    def between(self, shape: Shape) -> list[Dim]:
        """How many elements lie before, between and after the time axes."""
        ends = [-1, *self.axes(shape), len(shape)]
        return [product(shape[a + 1 : b]) for a, b in pairwise(ends)]

    def slice(self, op: p.Slice, x: Value) -> Value:
        """The slice, as a gather where its start depends on the length, as that of the last step does."""
        for axis, (start, size, step) in enumerate(zip(op.starts, op.shape, op.steps, strict=True)):
            if self.mentions(start) or (self.mentions(size) and not self.mentions(x.shape[axis])):
                index = ops.clamp(ops.iota(size) * step + self.true(start), 0, x.shape[axis] - 1)
                x = ops.gather(x, [index], axis)
            else:
                x = ops.slice_axis(x, axis, start, size, step)
        return x

    def bounded(self, op: p.Bounded, x: Value) -> Value:
        if not self.mentions(op):
            return apply(op, [self.filled(x, op.low)])[0]
        inside = (x >= self.true(op.low)) & (x <= self.true(op.high))
        return apply(op, [self.filled(ops.where(inside, x, op.high + 1), op.low)])[0]

    def scan(self, op: Scan, operands: list[Value]) -> Values:
        """A loop over time becomes a ragged one, of a single row."""
        endless = any(isinstance(x.op, While) for x in all_nodes(op.body))  # on padding, it might be
        if op.steps != self.time.expr or self.mentions(op.body) or endless:
            raise PaddingMattersError
        if op.ragged:
            return apply(op, operands)
        given = op.roles(operands)

        def step(now: Values, at: Values) -> tuple[Values, Values]:
            results = closure.call(op.body, [*given.consts, *(ops.squeeze(x, 0) for x in now), *at])
            rows = [ops.unsqueeze(x, 0) for x in results]
            return rows[: len(now)], rows[len(now) :]

        carries, lengths = [ops.unsqueeze(x, 0) for x in given.carries], ops.unsqueeze(self.length, 0)
        finals, ys = closure.scan(
            step, carries, given.xs, steps=op.steps, reverse=op.reverse, lengths=lengths
        )
        return [*(ops.squeeze(x, 0) for x in finals), *(ops.squeeze(y, 1) for y in ys)]
