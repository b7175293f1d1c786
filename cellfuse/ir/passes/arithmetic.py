"""Rules for pointwise ops. None turns a NaN into a number or a number into a NaN, so `x * 0` stays."""

from __future__ import annotations

import math

import numpy as np

from cellfuse.ir import ops
from cellfuse.ir import primitives as p
from cellfuse.ir.folding import apply, as_scalar
from cellfuse.ir.graph import BOOL, HALVES, Value
from cellfuse.ir.passes.rewriting import Replacement, Uses, rule

_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1, "pow": 1, "max": -math.inf, "min": math.inf, "or": 0}
_COMMUTATIVE = ("add", "mul", "max", "min", "and", "or")


@rule(p.Elementwise)
def drop_neutral(value: Value, uses: Uses) -> Replacement:
    """Drops `+ 0`, `* 1`, a `where` on a constant and the like. Exact, but for the sign of a zero."""
    match value:
        case Value(p.Elementwise("where"), [condition, a, b]):
            known = as_scalar(condition)
            return None if known is None else a if known else b
        case Value(p.Elementwise("neg" | "not"), [Value(inner, [x])]) if inner == value.op:
            return x
        case Value(p.Elementwise("and" | "or"), [a, b]) if a is b:
            return a
        case Value(p.Elementwise(function), [a, b]):
            neutral = True if function == "and" and value.dtype == BOOL else _NEUTRAL.get(function)
            for x, other in [(a, b), (b, a)][: 1 + (function in _COMMUTATIVE)]:
                if (
                    neutral is not None
                    and (known := as_scalar(other)) is not None
                    and known.item() == neutral
                ):
                    return x
    return None


@rule(p.Elementwise)
def cheaper_function(value: Value, uses: Uses) -> Replacement:
    """Small powers become products or a root, which round a little differently. The division is exact."""
    if value.dtype.kind != "f" or value.op not in (p.Elementwise("pow"), p.Elementwise("div")):
        return None
    x, number = value.inputs[0], as_scalar(value.inputs[1])
    if number is None:
        return None
    if value.op == p.Elementwise("div"):
        fraction, exponent = math.frexp(number)
        return x * (1 / float(number)) if abs(fraction) == 0.5 and abs(exponent) < 100 else None
    if number == 0.5:
        return ops.where(ops.equal(x, -math.inf), math.inf, ops.sqrt(x))
    return x * x if number == 2 else x * x * x if number == 3 else None


def _holds_exactly(narrow: np.dtype, wide: np.dtype) -> bool:
    if narrow in HALVES or wide in HALVES:
        return narrow == BOOL or (narrow in HALVES and wide.kind == "f" and wide not in HALVES)
    return bool(np.can_cast(narrow, wide)) and (narrow == BOOL or narrow.itemsize < wide.itemsize)


@rule(p.Cast)
def merge_casts(value: Value, uses: Uses) -> Replacement:
    """A cast that loses nothing need not precede another."""
    match value.inputs[0]:
        case x if x.dtype == value.dtype:
            return x
        case Value(p.Cast(middle), [x]) if _holds_exactly(x.dtype, middle):
            # An integer wraps where the same number as a float would not, and halves go through float32.
            alike = (
                x.dtype == BOOL or (x.dtype.kind == "f") == (middle.kind == "f") or value.dtype.kind == "f"
            )
            if x.dtype == value.dtype or (alike and x.dtype not in HALVES and value.dtype not in HALVES):
                return ops.cast(x, value.dtype)
    return None


@rule(p.Elementwise, p.Cast)
def compute_before_broadcast(value: Value, uses: Uses) -> Replacement:
    """Where every operand repeats along an axis, the result does too, and is computed once."""
    if not all(isinstance(x.op, p.Broadcast) for x in value.inputs):
        return None
    small = [x.inputs[0] for x in value.inputs]
    shape = ops.broadcast_shapes(*(x.shape for x in small))
    if shape.count(1) + value.rank - len(shape) == value.shape.count(1):
        return None
    return ops.broadcast(apply(value.op, [ops.broadcast(x, shape) for x in small])[0], value.shape)


@rule(p.Elementwise)
def select_as_maximum(value: Value, uses: Uses) -> Replacement:
    """A ReLU or a hard sigmoid selects for its gradient's sake. Exact, but for the sign of a zero."""
    match value:
        case Value(p.Elementwise("where"), [Value(p.Elementwise("le"), [low, high]), limit, x]):
            if (known := as_scalar(limit)) is not None and not np.isnan(known):
                if low is x and as_scalar(high) == known:
                    return ops.maximum(x, known)
                if high is x and as_scalar(low) == known:
                    return ops.minimum(x, known)
    return None


@rule(p.Elementwise)
def select_after_adding(value: Value, uses: Uses) -> Replacement:
    """Two terms with one mask, as a layer's directions give their input's gradient, share a select."""
    match value:
        case Value(
            p.Elementwise("add"),
            [
                Value(p.Elementwise("where"), [mask, a, zero]),
                Value(p.Elementwise("where"), [same, b, nought]),
            ],
        ) if mask is same and as_scalar(zero) == as_scalar(nought) == 0:
            return ops.where(mask, a + b, 0)
    return None


RULES = [
    drop_neutral,
    cheaper_function,
    merge_casts,
    compute_before_broadcast,
    select_as_maximum,
    select_after_adding,
]
