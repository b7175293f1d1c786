"""Gradients of pointwise functions, reductions and running sums. Ties of `max` and `min` share evenly."""

from __future__ import annotations

import math
from collections.abc import Callable

from cellfuse.ir import closure, ops
from cellfuse.ir import primitives as p
from cellfuse.ir.closure import Values
from cellfuse.ir.folding import as_scalar
from cellfuse.ir.graph import Value, behind
from cellfuse.ir.symbolic import product
from cellfuse.ir.transforms.grad.backward import Contribution, operand_rule
from cellfuse.ir.transforms.grad.cotangents import Cotangent, constant_along, summing_type

Partial = Callable[..., Value]  # from the result's cotangent, the result and the operands


def _halved_at_ties(g: Value, y: Value, a: Value, b: Value) -> Value:
    return ops.where(ops.equal(a, b), g * 0.5, g)


# For each function of floats, one entry an operand. None stands for a derivative of zero.
PARTIALS: dict[str, tuple[Partial | None, ...]] = {
    "mul": (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    "div": (lambda g, y, a, b: g / b, lambda g, y, a, b: -(g / b * y)),
    "rem": (lambda g, y, a, b: g, lambda g, y, a, b: g * ops.elementwise("round", (y - a) / b)),
    "max": (_halved_at_ties, _halved_at_ties),
    "min": (_halved_at_ties, _halved_at_ties),
    "pow": (
        lambda g, y, a, b: g * b * ops.elementwise("pow", a, ops.where(ops.equal(b, 0), 1, b - 1)),
        lambda g, y, a, b: g * y * ops.log(ops.where(ops.equal(a, 0), 1, a)),
    ),
    "abs": (lambda g, y, x: ops.where(x < 0, -g, ops.where(x > 0, g, 0)),),
    "sigmoid": (lambda g, y, x: g * (y * (1 - y)),),
    "tanh": (lambda g, y, x: g * (1 - y * y),),
    "erf": (lambda g, y, x: g * (2 / math.sqrt(math.pi)) * ops.exp(-(x * x)),),
    "sqrt": (lambda g, y, x: g * 0.5 / y,),
    "exp": (lambda g, y, x: g * y,),
    "exp2": (lambda g, y, x: g * y * math.log(2),),
    "expm1": (lambda g, y, x: g * ops.exp(x),),
    "log": (lambda g, y, x: g / x,),
    "log2": (lambda g, y, x: g / x / math.log(2),),
    "log10": (lambda g, y, x: g / x / math.log(10),),
    "log1p": (lambda g, y, x: g / (1 + x),),
    "sin": (lambda g, y, x: g * ops.elementwise("cos", x),),
    "cos": (lambda g, y, x: -(g * ops.elementwise("sin", x)),),
    "tan": (lambda g, y, x: g * (1 + y * y),),
    "asin": (lambda g, y, x: g / ops.sqrt((1 - x) * (1 + x)),),
    "acos": (lambda g, y, x: -(g / ops.sqrt((1 - x) * (1 + x))),),
    "atan": (lambda g, y, x: g / (1 + x * x),),
    "sinh": (lambda g, y, x: g * ops.elementwise("cosh", x),),
    "cosh": (lambda g, y, x: g * ops.elementwise("sinh", x),),
    "asinh": (lambda g, y, x: g / ops.sqrt(x * x + 1),),
    "acosh": (lambda g, y, x: g / ops.sqrt((x - 1) * (x + 1)),),
    "atanh": (lambda g, y, x: g / ((1 - x) * (1 + x)),),
    "floor": (None,),
    "ceil": (None,),
    "round": (None,),
}


@operand_rule(p.Elementwise)
def elementwise(op: p.Elementwise, y: Value, g: Cotangent, position: int) -> Contribution:
    match op.function, position:
        case ("add", _) | ("sub", 0):
            return g
        case ("neg", _) | ("sub", 1):
            return g.moved(lambda g: -g)
        case "where", _:
            return g.where(y.inputs[0] if position == 1 else _negated(y.inputs[0]))
    partial = PARTIALS[op.function][position]
    if partial is None:
        return None
    g, x = g.scaled(lambda g: partial(g, y, *y.inputs)), y.inputs[position]
    if op.function in ("max", "min"):
        return g.where(ops.equal(x, y))
    return g.where(ops.not_equal(x, 0)) if position == 0 and _is_norm(y) else g


def _is_norm(y: Value) -> bool:
    """Whether it is a root of a sum of powers. At 0 its gradient is then 0, and not infinity times 0."""
    match y:
        case Value(p.Elementwise("sqrt"), [x]):
            return _is_sum_of_powers(x)
        case Value(p.Elementwise("pow"), [x, exponent]) if 0 < (as_scalar(exponent) or 1) < 1:
            return _is_sum_of_powers(x)
    return False


def _is_sum_of_powers(x: Value, depth: int = 12) -> bool:
    """Whether it is 0 only where its own gradient is, as a variance is."""

    def holds(operand: Value) -> bool:
        return _is_sum_of_powers(operand, depth - 1)

    match x if depth else None:
        case Value(p.Elementwise("abs")):
            return True
        case Value(p.Elementwise("mul") | p.Dot(), [a, b]):
            is_square = ops.behind_reshapes(a) is ops.behind_reshapes(b)
            return is_square or all(_is_fixed(factor) or holds(factor) for factor in (a, b))
        case Value(p.Elementwise("pow"), [_, exponent]):
            return bool((as_scalar(exponent) or 0) > 1)
        case Value(p.Elementwise("add") | p.Concat(), terms):
            return all(map(holds, terms))
        case Value(p.Elementwise("div") | p.Reduce("add") | p.ReduceWindow("add") | p.View() | p.Cast()):
            return holds(x.inputs[0])
    return False


def _is_fixed(x: Value) -> bool:
    """Whether it follows from constants and sizes alone, so far as a short look shows."""
    return isinstance(behind(x, p.View, p.Cast).op, p.Const | p.Sizes)


def _negated(condition: Value) -> Value:
    """The condition negated before any broadcast, so that the mask shows along which axes it varies."""
    if isinstance(condition.op, p.Broadcast):
        return ops.broadcast(~condition.inputs[0], condition.shape)
    return ~condition


@operand_rule(p.Cast)
def cast(op: p.Cast, y: Value, g: Cotangent, position: int) -> Contribution:
    return g.moved(lambda g: ops.cast(g, summing_type(y.inputs[0])))


@operand_rule(p.ScaleGradient)
def scale_gradient(op: p.ScaleGradient, y: Value, g: Cotangent, position: int) -> Contribution:
    return g.scaled(lambda g: g * op.scale) if op.scale else None


@operand_rule(p.Reduce)
def reduce(op: p.Reduce, y: Value, g: Cotangent, position: int) -> Contribution:
    (x,), axes = y.inputs, op.axes

    def restored(value: Value) -> Value:
        return ops.unsqueeze(value, axes)

    if op.function in ("max", "min"):
        wins = ops.equal(x, restored(y))
        g = g.scaled(lambda g: g / ops.sum(ops.cast(wins, x.dtype), axes))
    g = g.moved(lambda g: ops.broadcast(restored(g), x.shape), restored)
    if op.function == "mul":
        return g.scaled(lambda g: g * product_of_others(x, axes))
    return g if op.function == "add" else g.where(wins)


def product_of_others(x: Value, axes: tuple[int, ...]) -> Value:
    """For each element, the product of all the others. It does not divide, so zeros are no special case."""
    order = [*(axis for axis in range(x.rank) if axis not in axes), *axes]
    moved, kept = ops.transpose(x, order), x.rank - len(axes)
    lines = ops.reshape(moved, (*moved.shape[:kept], product(moved.shape[kept:])))
    before, after = (ops.cumulative("mul", lines, -1, True, reverse) for reverse in (False, True))
    return ops.transpose(ops.reshape(before * after, moved.shape), [order.index(a) for a in range(x.rank)])


@operand_rule(p.Cumulative)
def cumulative(op: p.Cumulative, y: Value, g: Cotangent, position: int) -> Contribution:
    (x,) = y.inputs
    along = constant_along([op.axis])
    if op.function == "add":
        return g.moved(lambda g: ops.cumulative("add", g, op.axis, op.exclusive, not op.reverse), along)

    def step(carries: Values, inputs: Values) -> tuple[Values, Values]:
        """The carry sums the later cotangents, each times the factors between it and here."""
        (later,), (factor, own) = carries, inputs
        if op.exclusive:
            return [own + later * factor], [later]
        return [(own + later) * factor], [own + later]

    def through_later_factors(g: Value) -> Value:
        xs = [ops.move_axis(value, op.axis, 0) for value in (x, g)]
        _, (sums,) = closure.scan(step, [ops.full(xs[0].shape[1:], 0, x.dtype)], xs, reverse=not op.reverse)
        return ops.move_axis(sums, 0, op.axis)

    earlier = ops.cumulative("mul", x, op.axis, True, op.reverse)
    return g.moved(through_later_factors, along).scaled(lambda g: g * earlier)
