"""Keeps the float32 denormals that matter from being flushed to zero, by holding them in float64.

They matter in two places: in a value that a tiny constant keeps from zero, as in `log(x + 1e-38)`, and on the
way from an exponential to a logarithm. What reads such a value computes in float64 too. Wherever the value is
no denormal, it is rounded to float32 as usual.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection

import numpy as np

from cellfuse.errors import UnsupportedError
from cellfuse.ir import ops
from cellfuse.ir import primitives as p
from cellfuse.ir.control import crossings
from cellfuse.ir.folding import apply, const
from cellfuse.ir.graph import (
    BFLOAT16,
    FLOAT32,
    FLOAT64,
    Graph,
    Node,
    TensorType,
    Value,
    all_nodes,
    behind,
    following,
    is_float,
    originating_from,
)

TINY = 1e-15  # constants below it are followed, since their products and quotients may be denormal
_NORMAL = float(np.finfo(np.float32).smallest_normal)
_LEAST = float(np.finfo(np.float32).smallest_subnormal)
_MOVES = (p.View, p.Concat, p.Pad, p.Gather)
_LINEAR = (*_MOVES, p.Cast, p.Dot, p.Conv, p.Scatter, p.Reduce, p.ReduceWindow, p.Cumulative)
_EXPONENTIALS = [p.Elementwise(name) for name in ("exp", "exp2", "sigmoid")]
_LOGARITHMS = [p.Elementwise(name) for name in ("log", "log2", "log10")]

Positions = Collection[int | None]
Floors = dict[Value, float]
"""For each value that a tiny constant keeps from zero, what is left of it when the data is zero."""


def _constant_floor(array: np.ndarray) -> float | None:
    """The element nearest to zero, unless both signs occur, as they do in weights."""
    for part in (array.flat[:16], array):
        if not part.size or not (part.min() >= 0 or part.max() <= 0):
            return None
    numbers = array[array != 0].astype(FLOAT64)
    return float(numbers[np.abs(numbers).argmin()]) if numbers.size else None


def _number(value: Value) -> float | None:
    op = behind(value, p.View).op
    return _constant_floor(op.array) if isinstance(op, p.Const) else None


def _floor_of(value: Value, floors: Floors) -> float | None:
    if isinstance(value.op, p.Const):
        return _constant_floor(value.op.array)
    known = [floors[x] for x in value.inputs if x in floors]
    if not known:
        return None
    # A tiny factor alone keeps nothing from zero.
    has_data = any(x in floors and _number(x) is None for x in value.inputs)
    match value:
        case Value(p.Elementwise("sub"), [a, b]):
            return floors[a] if a in floors else -floors[b]
        case Value(p.Elementwise("neg" | "abs" as function)):
            return -known[0] if function == "neg" else abs(known[0])
        case Value(p.Elementwise("mul"), factors) if has_data:
            return math.prod(floors.get(x) or _number(x) or 1 for x in factors)
        case Value(p.Elementwise("div"), [a, b]) if has_data and b not in floors:
            # A count that is not known yet may well make a denormal of it.
            return floors[a] / (_number(b) or 2)
        case Value(p.Dot() | p.Conv()) if has_data:
            return math.prod(floors[x] for x in value.inputs if x in floors and _number(x) is None)
        case Value(
            p.Elementwise(function) | p.Reduce(function) | p.ReduceWindow(function) | p.Cumulative(function)
        ):
            return min(known, key=abs) if function in ("add", "max", "min", "where") else None
    return min(known, key=abs) if isinstance(value.op, (*_MOVES, p.Cast)) else None


def _floors(nodes: list[Node]) -> Floors:
    floors: Floors = {}

    def note(value: Value, floor: float | None) -> None:
        if floor and abs(floor) < TINY and (value.dtype == FLOAT64 or abs(floor) > _LEAST / 2):
            floors.setdefault(value, floor)

    while True:
        count = len(floors)
        for node in nodes:
            for value in node.outputs:
                if is_float(value.dtype) and (floors or isinstance(node.op, p.Const)):
                    note(value, _floor_of(value, floors))
            for crossing in crossings(node) if floors else ():
                floor = min((floors[x] for x in crossing.senders if x in floors), key=abs, default=None)
                for value in crossing.receivers:
                    note(value, floor)
        if len(floors) == count:
            return floors


def _small_with(value: Value) -> tuple[Value, ...]:
    """The operands that can make the value a denormal by being one."""
    match value:
        case Value(p.Reduce("add")) if _is_shifted_total(value):
            return ()
        case Value(p.Elementwise("add" | "sub" | "max"), operands):
            return () if any(map(_is_offset, operands)) else operands
        case Value(p.Elementwise("div" | "pow" | "sqrt" | "log1p" | "neg" | "abs"), operands):
            return operands[:1]
        case Value(p.Elementwise("mul" | "min" | "where"), operands):
            return operands
    return value.inputs if isinstance(value.op, _LINEAR) else ()


def _is_offset(value: Value) -> bool:
    """Whether a term keeps a sum from zero: an ordinary constant, or a number given in the call."""
    source = behind(value, p.View, p.Cast)
    if isinstance(source.op, p.Const):
        return bool((np.abs(source.op.array) > TINY).all())
    return isinstance(source.op, p.Parameter) and not source.rank and bool(value.rank)


def _is_shifted_total(total: Value) -> bool:
    """Whether it is `sum(exp(x - max(x)))`, which is at least 1."""
    match behind(total.inputs[0], p.View):
        case Value(p.Elementwise("exp"), [Value(p.Elementwise("sub"), [_, shift])]):
            shift = behind(shift, p.View)
            peak = behind(shift.inputs[1], p.View) if shift.op == p.Elementwise("where") else shift
            return isinstance(total.op, p.Reduce) and peak.op == p.Reduce("max", total.op.axes)
    return False


def _between_exp_and_log(nodes: list[Node]) -> list[Value]:
    """The values through which a denormal exponential would reach a logarithm."""
    crossed = {x: each for node in nodes for each in crossings(node) for x in each.receivers}
    readers: dict[Value, list[Value]] = defaultdict(list)

    def operands(value: Value) -> list[Value]:
        found = crossed[value].senders if value in crossed else _small_with(value)
        for x in found:  # the receivers of a crossing have one type, so they are widened together
            readers[x] += crossed[value].receivers if value in crossed else [value]
        return [x for x in found if is_float(x.dtype)]

    before_log = following([node.inputs[0] for node in nodes if node.op in _LOGARITHMS], operands)
    return following([x for x in before_log if x.op in _EXPONENTIALS], readers.__getitem__)


def _refuse_in_float64(node: Node, floors: Floors) -> None:
    if isinstance(node.op, p.Elementwise) and node.op.function in ("add", "sub", "max", "min", "lt", "le"):
        for x in node.inputs:
            if abs(floors.get(x, 1)) < np.finfo(FLOAT64).smallest_normal:
                raise UnsupportedError(
                    f"{node.origin or 'the function'} has the constant {floors[x]:.3g}, a float64 denormal, "
                    "which compiled code would flush to zero. Fix: make it at least 2.3e-308."
                )


def widen_denormals(graph: Graph) -> Graph:
    """The pass. It enters bodies itself, since a value may be made outside a loop and matter inside it."""
    nodes = list(all_nodes(graph))
    floors = _floors(nodes)
    for node in nodes if floors else ():
        _refuse_in_float64(node, floors)
    denormal = dict.fromkeys(_between_exp_and_log(nodes), 0.0)
    denormal |= {x: n for x, n in floors.items() if abs(n) < _NORMAL}
    denormal = {x: n for x, n in denormal.items() if x.dtype in (FLOAT32, BFLOAT16)}
    return _Widener(denormal).rebuilt(graph, ()) if denormal else graph


class _Widener:
    """Copies a graph. Each value gets an image in its own type, and each of `floors` another in float64."""

    def __init__(self, floors: Floors) -> None:
        self.floors = floors
        self.images: dict[Value, Value] = {}
        self.wide_images: dict[Value, Value] = {}

    def rebuilt(self, graph: Graph, wide_results: Positions) -> Graph:
        parameters = [
            ops.parameter(TensorType(FLOAT64, x.shape)) if x in self.floors else x for x in graph.parameters
        ]
        for old, new in zip(graph.parameters, parameters, strict=True):
            self.receive(old, new)
        for node in graph.nodes:
            with originating_from(node.origin):
                if node.op.bodies:
                    self.visit_bodies(node)
                elif not isinstance(node.op, p.Parameter):
                    self.visit(node.outputs[0])
        return Graph(tuple(parameters), tuple(self.sent(graph.results, wide_results)))

    def wide(self, x: Value) -> Value:
        return self.wide_images.get(x) or ops.cast(self.images[x], FLOAT64 if is_float(x.dtype) else x.dtype)

    def sent(self, values: tuple[Value, ...], wide_positions: Positions) -> list[Value]:
        return [self.wide(x) if n in wide_positions else self.images[x] for n, x in enumerate(values)]

    def receive(self, old: Value, new: Value) -> None:
        self.images[old] = ops.cast(new, old.dtype)
        if old in self.floors:
            if floor := self.floors[old]:  # the cast flushes but a select does not, so an output shows it
                self.images[old] = ops.where(ops.equal(new, floor), floor, self.images[old])
            self.wide_images[old] = ops.cast(new, FLOAT64)

    def visit(self, value: Value) -> None:
        op, is_denormal = value.op, value in self.floors
        reads_denormal = any(x in self.floors for x in value.inputs)
        if isinstance(op, p.Const) and is_denormal:
            self.images[value], self.wide_images[value] = value, const(op.array, FLOAT64)
        elif is_denormal and (isinstance(op, _MOVES) or op == p.Elementwise("where")):
            (self.images[value],) = apply(op, [self.images[x] for x in value.inputs])
            (self.wide_images[value],) = apply(op, list(map(self.wide, value.inputs)))
        elif is_denormal or (reads_denormal and isinstance(op, p.Elementwise | p.Cast)):
            operands = list(map(self.wide, value.inputs))
            exact = operands[0] if isinstance(op, p.Cast) else apply(op, operands)[0]
            if is_denormal:
                rounded, size = ops.cast(ops.cast(exact, value.dtype), FLOAT64), ops.absolute(exact)
                exact = ops.where((size < _NORMAL) & (size > _LEAST / 2), exact, rounded)
            self.receive(value, exact)
        else:
            (self.images[value],) = apply(op, [self.images[x] for x in value.inputs])

    def visit_bodies(self, node: Node) -> None:
        wide = [x for x in crossings(node) if x.receivers[0] in self.floors]
        bodies = [self.rebuilt(body, {x.result for x in wide}) for body in node.op.bodies]
        results = apply(node.op.with_bodies(bodies), self.sent(node.inputs, {x.operand for x in wide}))
        for old, new in zip(node.outputs, results, strict=True):
            self.receive(old, new)
