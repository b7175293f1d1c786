"""Guessing what one step computes, from a value and its counterpart in the step before.

Nothing here has to be right: `matching` compares the guess with every step that it is to stand for.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Collection, Container, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from cellfuse.base.concurrency import cached_property
from cellfuse.ir import closure, ops, scope
from cellfuse.ir import primitives as p
from cellfuse.ir.graph import Node, Value, behind
from cellfuse.ir.transforms.reroll.numbering import Numbering
from cellfuse.ir.transforms.reroll.stacking import overlap

POINTWISE = (p.View, p.Elementwise, p.Cast, p.ScaleGradient)


class NeedsLaterStep(Exception):
    """A step needs the results of the steps after it, so no one loop can compute them all."""


@dataclass(frozen=True, eq=False)
class Step:
    """New nodes that compute `result` and the next carries from parameters and from the graph's `shared`."""

    shared: frozenset[Value]
    carries: dict[Value, Value]  # each parameter, and its value for the next step
    xs: dict[Value, Value]  # each parameter, and its value in the step that the guess was made from
    result: Value
    has_windows: bool  # whether the xs of successive steps overlap, so that stacking them would copy

    @cached_property
    def nodes(self) -> list[Node]:
        return self.leading_to([self.result, *self.carries.values()])

    def leading_to(self, values: Iterable[Value]) -> list[Node]:
        return closure.cut(values, lambda x: x in self.shared or isinstance(x.op, p.Parameter))[0]

    def following(self, sources: Iterable[Value], through: Callable[[Node], bool] = bool) -> set[Value]:
        """The sources, and what depends on them by way of nodes that it may go `through`."""
        found = set(sources)
        for node in self.nodes:
            if not found.isdisjoint(node.inputs) and through(node):
                found.update(node.outputs)
        return found

    @cached_property
    def recurrent(self) -> set[Value]:
        return self.following(self.carries)

    @property
    def origin(self) -> str:
        """That of the node which tells most about the step: its first product with the state, or the like."""
        recurrent = [node for node in self.nodes if node.outputs[0] in self.recurrent] or self.nodes
        return min(recurrent, key=lambda node: isinstance(node.op, POINTWISE)).origin

    @property
    def has_own_weights(self) -> bool:
        """Whether the steps are layers, each with a matrix or filters that are best packed on their own."""
        raw = self.following(self.xs, lambda node: not isinstance(node.op, p.Dot | p.Conv)) - self.recurrent

        def are_weights(node: Node, side: int) -> bool:
            x, other = node.inputs[side], node.inputs[1 - side]
            if x not in raw or not _is_matrix(node, side):
                return False
            origin = self.xs.get(behind(x, *POINTWISE), x)
            is_larger = scope.estimate(x.size) > scope.estimate(other.size)
            return other not in self.shared or (isinstance(origin.op, p.Const) and is_larger)

        products = [node for node in self.nodes if isinstance(node.op, p.Dot | p.Conv)]
        return any(are_weights(node, side) for node in products for side in (0, 1))


def _is_matrix(product: Node, side: int) -> bool:
    """Whether the operand is summed along one axis, and has another that the other operand lacks."""
    if not isinstance(op := product.op, p.Dot):
        return side == 1
    sizes, labels = op.sizes(*(x.shape for x in product.inputs)), (op.left, op.right)
    own = set(labels[side]) - set(labels[1 - side])
    return all(any(sizes[label] != 1 for label in part) for part in (own, op.contracted))


def copied(node: Node, operands: Sequence[Value]) -> Sequence[Value]:
    """The node's op on other operands of the same types, without folding."""
    return Node(node.op, operands).outputs


class Guesser:
    """`spare` is how many more values it may look at, which keeps the whole search linear in the graph."""

    def __init__(self, graph: Numbering, rolled: Container[Value], largest: int, spare: int) -> None:
        self.graph, self.rolled, self.largest, self.spare = graph, rolled, largest, spare

    def step(self, value: Value, counterpart: Value, has_carries: bool) -> Step | None:
        """Goes back from both values side by side, as far as what they share or take in."""
        graph = self.graph
        earlier, later = {value: counterpart}, {counterpart: value}
        shared, carries, xs, inside = set[Value](), list[Value](), list[Value](), set[Node]()
        pending = [(-value.node.serial, value.index, value)]
        while pending:
            now = heapq.heappop(pending)[2]
            then = earlier[now]
            self.spare -= 1
            if now.type != then.type or self.spare < 0 or len(inside) > self.largest:
                return None
            if then.node in inside and then is not now:
                raise NeedsLaterStep
            if now is then:
                shared.add(now)
            elif self._are_inputs(now, then):
                xs.append(now)
            elif now in later:
                carries.append(now)
            elif graph.kinds.get(now.node, -1) != graph.kinds.get(then.node):
                return None
            else:
                inside.add(now.node)
                later.update(zip(then.node.outputs, now.node.outputs, strict=True))
                for a, b in zip(graph.operands[now.node], graph.operands[then.node], strict=False):
                    if a not in earlier:
                        earlier[a], later[b] = b, a
                        heapq.heappush(pending, (-a.node.serial, a.index, a))
                    elif earlier[a] is not b:
                        return None
        operands = {x for node in inside for x in graph.operands[node]}
        if not inside or bool(carries) != has_carries:
            return None
        if not operands <= earlier.keys() or any(x.node in inside for x in (*carries, *xs)):
            return None
        images = {x: ops.parameter(x.type) for x in (*carries, *xs)}
        closure.rebuild(
            sorted(inside, key=lambda node: node.serial),
            images,
            lambda node, _: copied(node, [images.get(x, x) for x in graph.operands[node]]),
        )
        following = {images[x]: images.get(later[x], later[x]) for x in carries}
        has_windows = any(overlap(earlier[x], x) for x in xs)
        step = Step(frozenset(shared), following, {images[x]: x for x in xs}, images[value], has_windows)
        return reduce(_with_plainer_carry, following, step)

    def _are_inputs(self, now: Value, then: Value) -> bool:
        if now in self.rolled or then in self.rolled:
            return True
        if source := self.graph.source(now):
            return source is self.graph.source(then)
        return self.graph.is_given(now) and self.graph.is_given(then)


def _with_plainer_carry(step: Step, carry: Value) -> Step:
    """Ends the step later, so that it hands on what the first step was given."""
    if (plainer := _plainer(step, carry)) is None:
        return step
    moved = step.leading_to([plainer])
    following = closure.rebuild(moved, {carry: step.carries[carry]}, copied)[plainer]
    rest = closure.cut(
        [step.result, following, *step.carries.values()],
        lambda x: x is plainer or x in step.shared or isinstance(x.op, p.Parameter),
    )[0]
    images = closure.rebuild(rest, {plainer: ops.parameter(plainer.type)}, copied)
    carries = {old: new for old, new in step.carries.items() if old is not carry}
    carries[images[plainer]] = following
    return replace(
        step, carries={old: images.get(new, new) for old, new in carries.items()}, result=images[step.result]
    )


def _plainer(step: Step, carry: Value) -> Value | None:
    """All that the step uses of a carry, if that is a reshape or is smaller, as a decoder's token is."""
    results, reshaped = {step.result, *step.carries.values()}, carry
    while reshaped not in results:
        readers = [node for node in step.nodes if reshaped in node.inputs]
        if len(readers) != 1 or not isinstance(readers[0].op, p.Reshape) or readers[0].outputs[0] in results:
            break
        (reshaped,) = readers[0].outputs
    if reshaped is not carry:
        return reshaped
    # The last step would run these for nothing, and a check among them might fail.
    checks = [
        x for node in step.nodes if isinstance(node.op, p.Bounded) or node.op.bodies for x in node.outputs
    ]
    alone = step.following([carry]) - step.following({*step.carries, *step.xs, *checks} - {carry})
    exits = alone & {x for node in step.nodes if node.outputs[0] not in alone for x in node.inputs}
    if len(exits) != 1 or not alone.isdisjoint(results):
        return None
    narrowest = _narrowest(step, exits.pop(), alone)
    return narrowest if _elements(narrowest) < _elements(carry) else None


def _narrowest(step: Step, last: Value, among: Collection[Value]) -> Value:
    """The last of the smallest values through which all passes on its way to `last`."""
    narrowest, live = last, {last}
    for node in reversed(step.leading_to([last])):
        live = live.difference(node.outputs).union(x for x in node.inputs if x in among)
        if len(live) == 1 and _elements(only := next(iter(live))) < _elements(narrowest):
            narrowest = only
    return narrowest


def _elements(value: Value) -> int:
    return math.prod(map(scope.estimate, value.shape))
