"""Moving work that needs no recurrence out of a scan, where it is one large op over all steps, or into it."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from cellfuse.ir import closure, ops, scope
from cellfuse.ir import primitives as p
from cellfuse.ir.batch import batch_nodes, runs_at_once
from cellfuse.ir.control import Scan
from cellfuse.ir.folding import apply
from cellfuse.ir.graph import Node, TensorType, Value, all_nodes, behind, reachable, watermark
from cellfuse.ir.passes.loops import Loop
from cellfuse.ir.passes.rewriting import Replacement, Uses, rule
from cellfuse.ir.passes.views import source_axis

# Pointwise work is left in the body, where it fuses with the gates for nothing.
_COSTLY = (p.Dot, p.Conv, p.Gather, p.Reduce, p.ReduceWindow, p.Cumulative, p.ArgSort)


_LARGE_STACK = 8 << 20
HUGE_STACK = 256 << 20  # bytes of all steps' values, from which memory matters more than larger products
_MOST_DRAWN_IN = 16  # ops between a sequence and the smaller ones that it is made from


def _is_far_less(few: Collection[Value], many: Collection[Value]) -> bool:
    fewer, more = (sum(scope.estimate(x.size) for x in values) for values in (few, many))
    return 2 * fewer <= more


def _stacked_bytes(loop: Loop, values: Collection[Value]) -> int:
    return sum(scope.estimate(loop.op.steps * x.size) * x.dtype.itemsize for x in values)


def is_chunked(loop: Loop, values: Collection[Value]) -> bool:
    """Whether to leave the values in a loop around another, where they come in large pieces already."""
    is_nest = any(isinstance(node.op, Scan) for node in loop.op.body.nodes)
    return is_nest and _stacked_bytes(loop, values) >= _LARGE_STACK


def independent(loop: Loop, sources: Collection[Value], nodes: Collection[Node]) -> set[Value]:
    """The results of `nodes` that follow from `sources`, and can be computed for all steps at once."""
    varying, invariant = set(sources), loop.invariants()
    for node in loop.op.body.nodes:
        if node not in nodes or node.outputs[0] in invariant or not runs_at_once(node, varying):
            continue
        if node.op.bodies or isinstance(node.op, p.Scatter):
            continue
        if loop.op.ragged and isinstance(node.op, p.Bounded):
            continue  # outside, it would also check the padding
        if all(value in varying or value in invariant for value in node.inputs):
            varying.update(node.outputs)
    return varying.difference(sources)


@rule(Scan)
def hoist(value: Value, uses: Uses) -> Replacement:
    """Moves costly ops that read only per-step inputs out of the loop, to become per-step inputs."""
    loop = Loop(value.node)
    if loop.op.steps == 1:
        return None
    free = independent(loop, loop.inner.xs, set(loop.op.body.nodes))
    costly = {x for x in free if isinstance(x.op, _COSTLY)}
    cuts = [x for x in loop.frontier(loop.op.body.results, costly)[1] if x in costly]
    if not cuts or is_chunked(loop, cuts):
        return None
    stacked = batch_nodes(reachable(cuts), loop.op.steps, loop.consts, loop.xs)
    carries, ys = loop.rebuilt(xs=loop.xs | {cut: stacked[cut] for cut in cuts})
    return [*carries.values(), *ys]


@rule(Scan)
def sink(value: Value, uses: Uses) -> Replacement:
    """A product that only ys need, such as an output layer, is done after the loop. The body shrinks."""
    loop = Loop(value.node)
    if loop.op.steps == 1 or loop.op.ragged:
        return None
    invariant = loop.invariants()
    recurrent = {*loop.inner.carries, *loop.inner.xs}
    recurrent.update(x for node in reachable(loop.next.values()) for x in node.outputs)
    recurrent -= invariant
    head = independent(loop, recurrent, {n for n in loop.op.body.nodes if n.outputs[0] not in recurrent})
    nodes, _ = loop.frontier([y for y in loop.ys if y in head], recurrent)
    if not any(isinstance(node.op, p.Dot | p.Conv) and node.outputs[0] in head for node in nodes):
        return None
    sunk = [y for y in loop.ys if y in head]
    needed = [x for x in loop.frontier(sunk, recurrent)[1] if x in recurrent and x not in loop.xs]
    edited = {node.outputs[0].size for node in all_nodes(loop.op.body) if isinstance(node.op, p.Scatter)}
    if any(x.size in edited for x in needed):
        return None  # every version of a carry that is only edited would have to be kept
    products = [node for node in nodes if isinstance(node.op, p.Dot | p.Conv)]
    reuses_weights = not all(invariant.isdisjoint(node.inputs) for node in products)
    is_huge = is_chunked(loop, needed) or _stacked_bytes(loop, needed) >= HUGE_STACK
    if (is_huge or not reuses_weights) and _is_far_less(sunk, needed):
        return None  # storing a large state for each step would cost more than it gains
    kept = list(dict.fromkeys([*(y for y in loop.ys if y not in head), *needed]))
    carries, ys = loop.rebuilt(ys=kept)
    stacked = batch_nodes(nodes, loop.op.steps, loop.consts, loop.xs | dict(zip(kept, ys, strict=True)))
    return [*carries.values(), *(stacked[y] for y in loop.ys)]


@rule(Scan)
def draw_in(value: Value, uses: Uses) -> Replacement:
    """A sequence that pointwise ops make from far smaller ones is made step by step, and never stored."""
    loop = Loop(value.node)
    if loop.op.steps == 1 or loop.op.ragged:
        return None
    drawn, rows = dict[Value, Value](), _Rows(uses)
    for parameter, sequence in loop.xs.items():
        row = rows.of(sequence, 0)
        sources = {node.outputs[0] for node in reachable([row], after=rows.start)} & rows.sequences.keys()
        if _is_far_less(sources, [row]) and isinstance(behind(row, p.View).op, p.Elementwise | p.Cast):
            drawn[parameter] = row
    if not drawn:
        return None
    images = closure.rebuild(loop.op.body.nodes, loop.consts | drawn)
    results = [images.get(x, x) for x in loop.op.body.results]
    read = {node.outputs[0] for node in reachable(results) if isinstance(node.op, p.Parameter)}
    xs = {x: sequence for x, sequence in (loop.xs | rows.sequences).items() if x in read}
    consts, body = closure.closed_over([*loop.carries, *xs], results)
    return apply(
        replace(loop.op, body=body, const_count=len(consts)), [*consts, *loop.carries.values(), *xs.values()]
    )


class _Rows:
    """Computes one step of sequences, from a parameter for a step of each of `sequences`."""

    def __init__(self, uses: Uses) -> None:
        self.uses, self.start = uses, watermark()
        self.sequences: dict[Value, Value] = {}
        self._parameters: dict[tuple[Value, int], Value] = {}

    def of(self, value: Value, axis: int, depth: int = _MOST_DRAWN_IN) -> Value:
        """`axis` is the value's time axis."""
        op, shape = value.op, (*value.shape[:axis], *value.shape[axis + 1 :])
        if depth and isinstance(op, p.Broadcast):  # what lies behind it would be computed many times
            x = ops.unsqueeze(value.inputs[0], range(value.rank - value.inputs[0].rank))
            return ops.broadcast(ops.squeeze(x, axis) if x.shape[axis] == 1 else self.of(x, axis, 0), shape)
        if depth and self.uses.get(value, 0) <= 1:
            if isinstance(op, p.Elementwise | p.Cast):
                return apply(op, [self.of(x, axis, depth - 1) for x in value.inputs])[0]
            if isinstance(op, p.Reshape | p.Transpose) and (source := source_axis(value, axis)) is not None:
                row = self.of(value.inputs[0], source, depth - 1)
                if isinstance(op, p.Reshape):
                    return ops.reshape(row, shape)
                return ops.transpose(row, [n - (n > source) for n in op.order if n != source])
        if (value, axis) not in self._parameters:
            parameter = self._parameters[value, axis] = ops.parameter(TensorType(value.dtype, shape))
            self.sequences[parameter] = ops.move_axis(value, axis, 0)
        return self._parameters[value, axis]
