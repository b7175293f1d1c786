"""Moving work that needs no recurrence out of a scan, where it is one large op over all steps."""

from __future__ import annotations

from collections.abc import Collection

from cellfuse.ir import primitives as p
from cellfuse.ir.batch import batch_nodes, runs_at_once
from cellfuse.ir.control import Scan
from cellfuse.ir.graph import Node, Value, all_nodes, reachable
from cellfuse.ir.passes.loops import Loop
from cellfuse.ir.passes.rewriting import Replacement, Uses, rule

# Pointwise work is left in the body, where it fuses with the gates for nothing.
_COSTLY = (p.Dot, p.Conv, p.Gather, p.Reduce, p.ReduceWindow, p.Cumulative, p.ArgSort)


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
    if not cuts:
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
    kept = list(dict.fromkeys([*(y for y in loop.ys if y not in head), *needed]))
    carries, ys = loop.rebuilt(ys=kept)
    stacked = batch_nodes(nodes, loop.op.steps, loop.consts, loop.xs | dict(zip(kept, ys, strict=True)))
    return [*carries.values(), *(stacked[y] for y in loop.ys)]
