"""Arithmetic, comparison, logic, activations and casts."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from typing import Literal

import numpy as np

from cellfuse.frontend.table import DType, Flag, lowering
from cellfuse.ir import ops
from cellfuse.ir.folding import as_scalar, size_modulo
from cellfuse.ir.graph import BOOL, FLOAT64, Operand, Value
from cellfuse.ir.primitives import require

_NAMED_ALIKE = (
    "Add Sub Mul Div Neg Abs Sqrt Exp Expm1 Log1p Sigmoid Floor Ceil Round And Or Xor Not "
    "Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh"
)
_PRIMITIVES = {
    **{name: name.lower() for name in _NAMED_ALIKE.split()},
    **{f"Bitwise{name}": name.lower() for name in ("And", "Or", "Xor", "Not")},
    "Equal": "eq",
    "Less": "lt",
    "LessOrEqual": "le",
}


def _primitive(function: str) -> Callable[..., Value]:
    return lambda *operands: ops.elementwise(function, *operands)


def _folded(function: str) -> Callable[..., Value]:
    return lambda *operands: reduce(_primitive(function), operands)


for _op_type, _function in _PRIMITIVES.items():
    lowering(_op_type)(_primitive(_function))
for _op_type, _function in {"Sum": "add", "Max": "max", "Min": "min"}.items():
    lowering(_op_type)(_folded(_function))
lowering("Greater")(lambda a, b: a > b)
lowering("GreaterOrEqual")(lambda a, b: a >= b)
lowering("Reciprocal")(lambda x: 1 / x)
lowering("IsNaN")(lambda x: ops.not_equal(x, x))
lowering("Where", keeps_halves=True)(_primitive("where"))
lowering("Identity", keeps_halves=True)(lambda x: x)


def as_one_number(x: Value, name: str) -> Value:
    require(x.size == 1, f"{name} must be a single number, not {x.type}")
    return ops.reshape(x, ())


def in_floats(function: Callable[[Value], Value], x: Value) -> Value:
    """Applies a function that needs floats. Integers go through float64 and back."""
    return function(x) if x.dtype.kind == "f" else ops.cast(function(ops.cast(x, FLOAT64)), x.dtype)


@lowering("Erf")
def erf(x: Value) -> Value:
    return in_floats(_primitive("erf"), x)


@lowering("Mean")
def mean(*operands: Value) -> Value:
    return _folded("add")(*operands) / len(operands)


@lowering("Pow")
def power(base: Value, exponent: Value) -> Value:
    known = as_scalar(exponent)
    if known is not None and known in (1, 2, 3, 4):
        base = ops.broadcast(base, ops.broadcast_shapes(base.shape, exponent.shape))
        return _folded("mul")(*[base] * int(known))
    if base.dtype.kind == "f":
        return ops.elementwise("pow", base, ops.cast(exponent, base.dtype))
    if exponent.dtype.kind == "f":
        return in_floats(lambda x: power(x, exponent), base)
    # Squaring is exact where a float64 is not. A negative power truncates to 0 unless the base is 1 or -1.
    result, square, bits = ops.scalar(1, base.dtype), base, ops.absolute(exponent)
    width = 8 * exponent.dtype.itemsize if known is None else abs(int(known)).bit_length()
    for bit in range(width):
        is_clear = ops.equal(ops.elementwise("shr", bits, bit) & 1, 0)
        result, square = ops.where(is_clear, result, result * square), square * square
    is_unit = ops.equal(ops.absolute(base), 1)
    return ops.where((exponent < 0) & ~is_unit, 0, result)


def falls_short(rest: Value, divisor: Value) -> Value:
    """Where a truncating division that leaves `rest` gives one more than a flooring division does."""
    known = as_scalar(divisor)
    return (rest if known is not None and known > 0 else ops.where(divisor < 0, -rest, rest)) < 0


@lowering("Mod")
def modulo(a: Value, b: Value, *, fmod: Flag = 0) -> Value:
    if not fmod and (folded := size_modulo(a, b)) is not None:
        return folded
    rest = ops.elementwise("rem", a, b)
    if fmod or a.dtype.kind == "u":
        return rest
    result = ops.where(falls_short(rest, b), rest + b, rest)
    if a.dtype.kind != "f":
        return result
    # A zero takes the divisor's sign, and keeps its gradient.
    zero = ops.where(b < 0, ops.scalar(-0.0, a.dtype), 0.0) - (ops.stop_gradient(rest) - rest)
    return ops.where(ops.equal(rest, 0), zero, result)


@lowering("BitShift")
def bit_shift(x: Value, count: Value, *, direction: Literal["LEFT", "RIGHT"]) -> Value:
    return ops.elementwise("shl" if direction == "LEFT" else "shr", x, count)


@lowering("Sign")
def sign(x: Value) -> Value:
    negative = x if x.dtype.kind == "u" else ops.where(x < 0, -1, x)
    return ops.stop_gradient(ops.where(x > 0, 1, negative))


@lowering("IsInf")
def is_infinite(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    found = ops.full(x.shape, False, BOOL)
    for wanted, infinity in ((detect_negative, -math.inf), (detect_positive, math.inf)):
        found = found | ops.equal(x, infinity) if wanted else found
    return found


@lowering("Cast", since=6, keeps_halves=True)
def cast(x: Value, *, to: DType, saturate: int = 1, round_mode: str = "up") -> Value:
    """`saturate` and `round_mode` concern 8-bit floats only, and those are refused."""
    return ops.cast(x, to)


@lowering("CastLike", keeps_halves=True)
def cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return ops.cast(x, like.dtype)


@lowering("Clip", since=11)
def clip(x: Value, min: Operand | None = None, max: Operand | None = None) -> Value:
    for function, limit in (("max", min), ("min", max)):
        if limit is not None:
            x = ops.elementwise(function, x, as_one_number(ops.scalar(limit, x.dtype), "a limit"))
    return x


_LARGEST_FLOAT = float(np.finfo(np.float32).max)


@lowering("Clip")
def clip_by_attributes(x: Value, *, min: float = -_LARGEST_FLOAT, max: float = _LARGEST_FLOAT) -> Value:
    return ops.clamp(x, min, max)


@lowering("Relu")
def relu(x: Value) -> Value:
    """ReLU as a select, since the gradient of `maximum` at 0 would be a half."""
    return ops.where(x <= 0, 0, x)


@lowering("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return ops.where(x <= 0, x * alpha, x)


@lowering("PRelu", since=7)
def parametric_relu(x: Value, slope: Value) -> Value:
    return ops.where(x <= 0, x * ops.broadcast(slope, x.shape), x)


@lowering("ThresholdedRelu")
def thresholded_relu(x: Value, *, alpha: float = 1.0) -> Value:
    return ops.where(x <= alpha, 0, x)


@lowering("Elu")
def elu(x: Value, *, alpha: float = 1.0) -> Value:
    return ops.where(x <= 0, alpha * ops.expm1(x), x)


@lowering("Selu")
def selu(
    x: Value, *, alpha: float = 1.67326319217681884765625, gamma: float = 1.05070102214813232421875
) -> Value:
    return gamma * elu(x, alpha=alpha)


@lowering("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    """The hard sigmoid as two selects, since the gradient of `clamp` at a limit would be a half."""
    y = relu(alpha * x + beta)
    return ops.where(y >= 1, 1, y)


@lowering("Softsign")
def softsign(x: Value) -> Value:
    return x / (1 + ops.absolute(x))


@lowering("Softplus")
def softplus(x: Value) -> Value:
    return ops.softplus(x)


@lowering("Gelu")
def gelu(x: Value, *, approximate: Literal["none", "tanh"] = "none") -> Value:
    if approximate == "none":
        return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))
    # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative u.
    return x * ops.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))
