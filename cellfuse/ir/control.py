"""The primitives that hold a body. Bodies are closed: what they use from outside is an operand."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from cellfuse.ir.graph import BOOL, INT64, Graph, Node, Op, TensorType, Value
from cellfuse.ir.primitives import require
from cellfuse.ir.scope import same_shape
from cellfuse.ir.symbolic import Dim

T = TypeVar("T")


def _require_types(actual: Sequence[TensorType], expected: Sequence[TensorType], what: str) -> None:
    require(len(actual) == len(expected), f"{what}: {len(actual)} values where {len(expected)} are expected")
    for position, (a, b) in enumerate(zip(actual, expected, strict=True)):
        require(
            a.dtype == b.dtype and same_shape(a.shape, b.shape), f"{what}: value {position} is {a}, not {b}"
        )


def _types(values: Sequence[Value]) -> list[TensorType]:
    return [value.type for value in values]


@dataclass(frozen=True)
class ScanOperands(Generic[T]):
    """A scan's operands, or its body's parameters, by role."""

    consts: tuple[T, ...]
    carries: tuple[T, ...]
    xs: tuple[T, ...]
    lengths: T | None


@dataclass(frozen=True)
class LoopOp(Op):
    body: Graph
    const_count: int

    @property
    def bodies(self) -> tuple[Graph, ...]:
        return (self.body,)

    def with_bodies(self, bodies: Sequence[Graph]) -> Op:
        return replace(self, body=bodies[0])


@dataclass(frozen=True)
class Scan(LoopOp):
    """Runs `body(*consts, *carries, *xs[t]) -> (*carries, *ys[t])` for each of `steps` times.

    Gives the final carries, then each y stacked on a new first axis. `reverse` walks time downwards;
    ys keep the order of xs.

    With `ragged`, a last operand holds an int64 length in 0..steps for each row. Every carry and y has
    the rows on its first axis, and the body must not mix them. A row takes only the steps before its
    length, so in reverse it starts at its own end. Its ys are zero past that.
    """

    carry_count: int
    steps: Dim
    reverse: bool = False
    ragged: bool = False

    def roles(self, operands: Sequence[T]) -> ScanOperands[T]:
        first_x, end = self.const_count + self.carry_count, len(self.body.parameters)
        return ScanOperands(
            tuple(operands[: self.const_count]),
            tuple(operands[self.const_count : first_x]),
            tuple(operands[first_x:end]),
            operands[end] if len(operands) > end else None,
        )

    def infer(self, *operands: TensorType) -> list[TensorType]:
        given, inner = self.roles(operands), self.roles(_types(self.body.parameters))
        carries = _types(self.body.results[: self.carry_count])
        ys = _types(self.body.results[self.carry_count :])
        _require_types(given.consts + given.carries, inner.consts + inner.carries, "the loop's operands")
        _require_types(given.xs, [self._stacked(x) for x in inner.xs], "the loop's sequences")
        _require_types(carries, inner.carries, "the state after a step of the loop")
        require(self.ragged == (given.lengths is not None), "a ragged loop takes lengths, and no other does")
        if given.lengths is not None:
            for row_major in carries + ys:
                _require_types([given.lengths], [TensorType(INT64, row_major.shape[:1])], "the lengths")
        return [*given.carries, *map(self._stacked, ys)]

    def _stacked(self, step: TensorType) -> TensorType:
        return TensorType(step.dtype, (self.steps, *step.shape))


@dataclass(frozen=True)
class Cond(Op):
    """Runs one of two branches. Its operands are a bool scalar, then the arguments of the branch."""

    if_true: Graph
    if_false: Graph

    def infer(self, *operands: TensorType) -> list[TensorType]:
        _require_types(operands[:1], [TensorType(BOOL, ())], "the condition")
        for branch in self.bodies:
            _require_types(operands[1:], _types(branch.parameters), "the branch's operands")
        _require_types(_types(self.if_false.results), _types(self.if_true.results), "the branches disagree")
        return _types(self.if_true.results)

    @property
    def bodies(self) -> tuple[Graph, ...]:
        return (self.if_true, self.if_false)

    def with_bodies(self, bodies: Sequence[Graph]) -> Op:
        return Cond(*bodies)


@dataclass(frozen=True)
class While(LoopOp):
    """Runs `body(*consts, *carries) -> carries` as long as the first carry, a bool scalar, is true."""

    def infer(self, *operands: TensorType) -> list[TensorType]:
        carries = operands[self.const_count :]
        _require_types(operands, _types(self.body.parameters), "the loop's operands")
        _require_types(carries[:1], [TensorType(BOOL, ())], "the loop's condition")
        _require_types(_types(self.body.results), carries, "the state after a step of the loop")
        return list(carries)


@dataclass(frozen=True)
class Crossing:
    """Values of one type that pass into a node's bodies, out of them, or round a loop."""

    operand: int | None  # its position among the node's operands
    result: int | None  # and among the results, of the node and of each body
    senders: tuple[Value, ...]  # the operand, and the bodies' results
    receivers: tuple[Value, ...]  # the bodies' parameters, and the node's result


def crossings(node: Node) -> list[Crossing]:
    """Every way in which a value crosses the boundary of the node's bodies."""
    op, bodies = node.op, node.op.bodies
    if not bodies:
        return []
    carries = op.carry_count if isinstance(op, Scan) else len(node.outputs) if isinstance(op, While) else 0
    first_carry = op.const_count if isinstance(op, LoopOp) else 0
    skipped = int(isinstance(op, Cond))  # its condition goes to no parameter

    def crossing(parameter: int | None, result: int | None) -> Crossing:
        senders, receivers = [], []
        if parameter is not None:
            senders.append(node.inputs[parameter + skipped])
            receivers += [body.parameters[parameter] for body in bodies]
        if result is not None:
            senders += [body.results[result] for body in bodies]
            receivers.append(node.outputs[result])
        return Crossing(
            None if parameter is None else parameter + skipped, result, (*senders,), (*receivers,)
        )

    carried = {first_carry + n: n for n in range(carries)}
    entering = [crossing(n, carried.get(n)) for n in range(len(bodies[0].parameters))]
    return entering + [crossing(None, n) for n in range(carries, len(node.outputs))]
