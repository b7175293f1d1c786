"""The table of gradient rules, and the backward walk that applies them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

from cellfuse.ir import primitives as p
from cellfuse.ir.graph import Node, Op, Value, is_float, originating_from, reachable
from cellfuse.ir.transforms.grad.cotangents import Cotangent, Piece, assembled

OpT = TypeVar("OpT", bound=Op)
Contribution: TypeAlias = "Cotangent | Piece | None"
Seeds: TypeAlias = Sequence[tuple[Value, Cotangent]]
NodeRule: TypeAlias = Callable[[Node, Sequence["Cotangent | None"], Sequence[bool]], Sequence[Contribution]]
"""From a node, its results' cotangents and which operands want one, to each operand's."""
OperandRule: TypeAlias = Callable[[OpT, Value, Cotangent, int], Contribution]
"""From a node's op, its only result and that result's cotangent, to that of the operand at a position."""

# Sources have no operands, and the others give integers.
RULES: dict[type[Op], NodeRule | None] = dict.fromkeys(
    [p.Parameter, p.Const, p.Sizes, p.Iota, p.Bounded, p.ArgSort]
)


def node_rule(op_type: type[Op]) -> Callable[[NodeRule], NodeRule]:
    def register(function: NodeRule) -> NodeRule:
        RULES[op_type] = function
        return function

    return register


def operand_rule(op_type: type[OpT]) -> Callable[[OperandRule[OpT]], OperandRule[OpT]]:
    def register(function: OperandRule[Any]) -> OperandRule[OpT]:
        RULES[op_type] = lambda node, gs, wanted: [
            function(node.op, node.outputs[0], gs[0], n) if is_wanted and gs[0] else None
            for n, is_wanted in enumerate(wanted)
        ]
        return function

    return register


def influenced(nodes: Iterable[Node], sources: Iterable[Value]) -> set[Value]:
    """The floats among the sources, and those that a gradient can pass back from to one of them."""
    found = {x for x in sources if is_float(x.dtype)}
    for node in nodes:
        if node.op != p.ScaleGradient(0) and not found.isdisjoint(node.inputs):
            found.update(x for x in node.outputs if is_float(x.dtype))
    return found


def pull_back(seeds: Seeds, nodes: Sequence[Node], active: Collection[Value]) -> dict[Value, Cotangent]:
    """Walks back through `nodes`, and gives the cotangent of each active value that the seeds reach."""
    pending: dict[Value, list[Piece]] = defaultdict(list)
    found: dict[Value, Cotangent] = {}

    def contribute(value: Value, part: Contribution) -> None:
        if part and value in active and value.size != 0:
            pending[value].append(part if isinstance(part, Piece) else Piece(part, {}))

    def total(value: Value) -> Cotangent | None:
        if value in pending:
            found[value] = assembled(pending.pop(value), value.shape)
        return found.get(value)

    for value, cotangent in seeds:
        contribute(value, cotangent)
    for node in reversed(nodes):
        with originating_from(node.origin and f"gradient of {node.origin}"):
            cotangents, wanted = list(map(total, node.outputs)), [x in active for x in node.inputs]
            if any(cotangents) and any(wanted) and (rule := RULES[type(node.op)]):
                for value, part in zip(node.inputs, rule(node, cotangents, wanted), strict=True):
                    contribute(value, part)
    for value in list(pending):
        total(value)
    return found


def gradients(seeds: Seeds, wrt: Sequence[Value], held: Iterable[Value] = ()) -> list[Cotangent | None]:
    """The cotangent of each of `wrt`, or None if no seed depends on it. None passes through `held`."""
    nodes = reachable([y for y, _ in seeds], after=min((x.node.serial for x in wrt), default=0) - 1)
    found = pull_back(seeds, nodes, influenced(nodes, wrt).difference(held))
    return [found.get(x) for x in wrt]
