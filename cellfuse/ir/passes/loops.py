"""Taking a scan apart and putting it together again, and the rules that make loops smaller."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from cellfuse.ir import closure, ops
from cellfuse.ir import primitives as p
from cellfuse.ir.control import Cond, Scan
from cellfuse.ir.folding import apply, as_array
from cellfuse.ir.graph import Graph, Node, Value, all_nodes
from cellfuse.ir.passes.rewriting import (
    Image,
    Replacement,
    Uses,
    count_uses,
    merge_groups,
    replace_nodes,
    rule,
)
from cellfuse.ir.passes.views import ranges, take
from cellfuse.ir.symbolic import nonnegative

MAX_UNROLLED_STEPS = 2
MAX_UNROLLED_NODES = 400  # a single step is always unrolled, since that copies nothing


class Loop:
    """A scan node. `consts`, `carries` and `xs` map the body's parameters to the node's operands."""

    def __init__(self, node: Node, operands: Sequence[Value] | None = None) -> None:
        assert isinstance(node.op, Scan)
        self.op: Scan = node.op
        self.inner, outer = self.op.roles(self.op.body.parameters), self.op.roles(operands or node.inputs)
        self.consts = dict(zip(self.inner.consts, outer.consts, strict=True))
        self.carries = dict(zip(self.inner.carries, outer.carries, strict=True))
        self.xs = dict(zip(self.inner.xs, outer.xs, strict=True))
        self.lengths = outer.lengths
        self.next = dict(zip(self.inner.carries, self.op.body.results, strict=False))
        self.ys = self.op.body.results[self.op.carry_count :]

    def invariants(self) -> set[Value]:
        """The body's values that are the same in every step."""
        found = set(self.consts)
        for node in self.op.body.nodes:
            if not isinstance(node.op, p.Parameter) and found.issuperset(node.inputs):
                found.update(node.outputs)
        return found

    @staticmethod
    def frontier(results: Iterable[Value], given: Collection[Value]) -> tuple[list[Node], list[Value]]:
        """The nodes that compute `results` from `given` and parameters, and which of those they read."""
        return closure.cut(results, lambda x: x in given or isinstance(x.op, p.Parameter))

    def rebuilt(
        self,
        consts: Mapping[Value, Value] | None = None,
        carries: Mapping[Value, Value] | None = None,
        xs: Mapping[Value, Value] | None = None,
        ys: Sequence[Value] | None = None,
    ) -> tuple[dict[Value, Value], list[Value]]:
        """The final carries and stacked ys of a loop in which the body's values have these roles instead.

        Operands that it does not read are left out, and invariant work ends up in front of it.
        """
        fixed = self.consts if consts is None else consts
        state = self.carries if carries is None else carries
        sequences = self.xs if xs is None else xs
        results = [*(self.next[carry] for carry in state), *(self.ys if ys is None else ys)]
        final, stacked = self.alike(fixed, state, sequences, results, self.op.reverse)
        return dict(zip(state, final, strict=True)), stacked

    def masked(self) -> list[Value]:
        """The results of a ragged loop, from a dense one in which rows that have ended keep their state."""
        op, lengths = self.op, self.lengths
        assert lengths

        def step(carries: Sequence[Value], xs: Sequence[Value]) -> tuple[list[Value], list[Value]]:
            results = closure.call(op.body, [*self.consts.values(), *carries, *xs[:-1]])
            results = closure.masked_step(results, carries, lengths > xs[-1])
            return results[: op.carry_count], results[op.carry_count :]

        xs = [*self.xs.values(), ops.iota(op.steps)]
        finals, ys = closure.scan(step, list(self.carries.values()), xs, reverse=op.reverse)
        return [*finals, *ys]

    def alike(
        self,
        fixed: Mapping[Value, Value],
        state: Mapping[Value, Value],
        sequences: Mapping[Value, Value],
        results: Sequence[Value],
        reverse: bool,
    ) -> tuple[list[Value], list[Value]]:
        """A scan over the same steps and lengths, whose step computes `results` from the mappings' keys."""
        nodes, read = self.frontier(results, {*fixed, *sequences})
        used = [value for value in read if value in sequences]

        def step(now: Sequence[Value], at: Sequence[Value]) -> tuple[list[Value], list[Value]]:
            images = closure.rebuild(nodes, {**fixed, **dict(zip([*state, *used], [*now, *at], strict=True))})
            return [images[x] for x in results[: len(state)]], [images[x] for x in results[len(state) :]]

        return closure.scan(
            step,
            list(state.values()),
            [sequences[x] for x in used],
            steps=self.op.steps,
            reverse=reverse,
            lengths=self.lengths,
        )


def _checks_data(graph: Graph) -> bool:
    return any(isinstance(node.op, p.Bounded) for node in all_nodes(graph))


@rule(Scan)
def inline_single_step(value: Value, uses: Uses) -> Replacement:
    return unroll.function(value, uses) if Loop(value.node).op.steps == 1 else None


@rule(Scan)
def unroll(value: Value, uses: Uses) -> Replacement:
    """A very short scan becomes copies of its body, so that it fuses with what is around it."""
    loop = Loop(value.node)
    op, steps = loop.op, loop.op.steps
    if not isinstance(steps, int) or not 1 <= steps <= MAX_UNROLLED_STEPS:
        return None
    if (steps - 1) * len(op.body.nodes) > MAX_UNROLLED_NODES or (op.ragged and _checks_data(op.body)):
        return None
    return unrolled(value.node, steps)


def unrolled(node: Node, steps: int) -> list[Value]:
    """The results of a scan of that many steps, from copies of its body."""
    loop = Loop(node)
    op, carries = loop.op, list(loop.carries.values())
    ys: dict[int, list[Value]] = {}
    for time in range(steps)[:: -1 if op.reverse else 1]:
        xs = [ops.index_axis(x, 0, time) for x in loop.xs.values()]
        results = closure.call(op.body, [*loop.consts.values(), *carries, *xs])
        if loop.lengths is not None:
            results = closure.masked_step(results, carries, loop.lengths > time)
        carries, ys[time] = results[: op.carry_count], results[op.carry_count :]
    return [*carries, *(ops.stack([ys[time][n] for time in range(steps)]) for n in range(len(loop.ys)))]


@rule(p.Slice)
def last_step(value: Value, uses: Uses) -> Replacement:
    """The last y of a dense scan is its final state, if the body gives one value as both."""
    (stacked,) = value.inputs
    op = stacked.op
    if not isinstance(op, Scan) or op.ragged or stacked.index < op.carry_count:
        return None
    parts = ranges(value)
    if parts.pop(0, None) != (0 if op.reverse else op.steps - 1, 1, 1) or not nonnegative(op.steps - 1):
        return None
    y = ops.behind_reshapes(op.body.results[stacked.index])
    for state, final in zip(op.body.results[: op.carry_count], stacked.node.outputs, strict=False):
        if ops.behind_reshapes(state) is y:
            return take(ops.reshape(final, (1, *stacked.shape[1:])), parts)
    return None


def merge_twins(graph: Graph) -> Graph:
    """Scans that differ only in their ys become one. A gradient adds such a twin, for its residuals."""
    groups: dict[tuple[Any, ...], list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if isinstance(op := node.op, Scan):
            # Bodies that share their parameters came from one step function.
            groups[op.body.parameters, op.carry_count, op.steps, op.reverse, node.inputs].append(node)

    def merged(twins: list[Node], image: Image) -> Mapping[Value, Value]:
        loop, ys = Loop(twins[0]), [y for twin in twins for y in Loop(twin).ys]
        body, count = Graph(loop.op.body.parameters, (*loop.next.values(), *ys)), len(loop.next)
        results = apply(loop.op.with_bodies([body]), list(map(image, twins[0].inputs)))
        finals = {x: results[x.index] for twin in twins for x in twin.outputs[:count]}
        stacks = (x for twin in twins for x in twin.outputs[count:])
        return finals | dict(zip(stacks, results[count:], strict=True))

    return merge_groups(graph, groups.values(), merged)


def prune(graph: Graph) -> Graph:
    """Takes out of loops and branches what nothing uses, and out of loops what never changes."""
    uses = count_uses(graph)

    def pruned(node: Node, image: Image) -> Mapping[Value, Value] | None:
        operands = list(map(image, node.inputs))
        wanted = [value for value in node.outputs if uses[value]]
        if isinstance(node.op, Scan):
            return _pruned_scan(Loop(node, operands), wanted)
        if isinstance(node.op, Cond) and (
            len(wanted) < len(node.outputs) or as_array(operands[0]) is not None
        ):
            sides = [Graph(b.parameters, tuple(b.results[x.index] for x in wanted)) for b in node.op.bodies]
            results = closure.cond(
                operands[0], *(partial(closure.call, side, operands[1:]) for side in sides)
            )
            return dict(zip(wanted, results, strict=True))
        return None

    return replace_nodes(graph, pruned)


def _pruned_scan(loop: Loop, wanted: Sequence[Value]) -> dict[Value, Value] | None:
    count, body = loop.op.carry_count, loop.op.body
    steady = {
        carry: initial
        for carry, initial in loop.carries.items()
        if loop.next[carry] is carry
        or (isinstance(initial.op, p.Const) and loop.next[carry].op == initial.op)
    }
    ys = list(dict.fromkeys(body.results[x.index] for x in wanted if x.index >= count))
    live = {loop.inner.carries[x.index] for x in wanted if x.index < count}.difference(steady)
    while True:
        nodes, read = loop.frontier([*ys, *(loop.next[carry] for carry in live)], ())
        if not (more := {x for x in read if x in loop.carries}.difference(live, steady)):
            break
        live |= more
    invariant = loop.invariants()
    idle = len(live) + len(ys) < len(body.results) or not {*loop.consts, *loop.xs}.issubset(read)
    misplaced = any(n.outputs[0] in invariant and not isinstance(n.op, closure.FREE) for n in nodes) or any(
        isinstance(x.op, closure.FREE) for x in loop.consts.values()
    )
    if not idle and not misplaced:
        return None
    carries = {carry: initial for carry, initial in loop.carries.items() if carry in live}
    finals, stacked = loop.rebuilt(consts=loop.consts | steady, carries=carries, ys=ys)
    finals |= steady
    return {
        x: finals[loop.inner.carries[x.index]]
        if x.index < count
        else stacked[ys.index(body.results[x.index])]
        for x in wanted
    }
