"""NumPy's ufuncs on traced arrays. NumPy itself says which types each computes in and gives."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import numpy as np

from cellfuse.errors import UnsupportedError
from cellfuse.frontend.operators import pointwise, reductions
from cellfuse.frontend.python.array import NUMPY, TracedArray, is_weak, traced, value_of, widened
from cellfuse.ir import ops
from cellfuse.ir.folding import as_scalar
from cellfuse.ir.graph import BFLOAT16, BOOL, FLOAT16, FLOAT32, INT64, ShapeError, Value

_UINT64 = np.dtype(np.uint64)


def _primitive(function: str) -> Callable[..., Value]:
    return partial(ops.elementwise, function)


def _rounding(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
    return lambda x: function(x) if x.dtype.kind == "f" else x


def _floor_divide(a: Value, b: Value) -> Value:
    if a.dtype.kind == "u":
        return a / b
    rest = ops.elementwise("rem", a, b)
    if a.dtype.kind == "i":
        return ops.where(pointwise.falls_short(rest, b), a / b - 1, a / b)
    near = (a - rest) / b
    near = ops.where(pointwise.falls_short(rest, b), near - 1, near)
    whole = ops.where(near - ops.floor(near) > 0.5, ops.floor(near) + 1, ops.floor(near))
    whole = ops.where(ops.equal(near, 0), a / b * 0, whole)  # for the sign
    return ops.stop_gradient(ops.where(ops.equal(b, 0), a / b, whole))


def _power(base: Value, exponent: Value) -> Value:
    known = as_scalar(exponent)
    if base.dtype.kind == "i" and (known is None or known < 0):
        fix = "convert the base to a float, since NumPy has no negative powers of integers"
        checked = ops.bounded(exponent, 0, np.iinfo(INT64).max, "an integer's exponent", fix)
        exponent = ops.cast(checked, base.dtype)
    if base.dtype.kind == "f" and not exponent.rank:
        if known == 0.5:
            return ops.sqrt(base)
        if known == -0.5:
            return 1 / ops.absolute(pointwise.power(base, -exponent))  # the root of -0.0 is -0.0
        if known in (-2, -1):
            return 1 / pointwise.power(base, -exponent)
    return pointwise.power(base, exponent)


def _log_add_exp(a: Value, b: Value) -> Value:
    gap = ops.where(ops.equal(a, b) & (ops.absolute(a) >= math.inf), 0, a - b)
    return ops.where(gap > 0, a, b) + ops.log1p(ops.exp(ops.where(gap > 0, -gap, gap)))


def _logical(function: str) -> Callable[..., Value]:
    return lambda *operands: ops.elementwise(function, *(ops.cast(x, BOOL) for x in operands))


_SAME_NAME = "add sqrt exp exp2 expm1 log2 log10 log1p sin cos tan sinh cosh tanh"
_UFUNCS: dict[str, Callable[..., Value]] = {
    **{name: _primitive(name) for name in _SAME_NAME.split()},
    **{f"arc{name}": _primitive(f"a{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{f"bitwise_{name}": _primitive(name) for name in ("and", "or", "xor")},
    **{f"logical_{name}": _logical(name) for name in ("and", "or", "xor", "not")},
    "subtract": _primitive("sub"),
    "multiply": _primitive("mul"),
    "divide": _primitive("div"),
    "floor_divide": _floor_divide,
    "remainder": pointwise.modulo,
    "fmod": _primitive("rem"),
    "power": _power,
    "negative": _primitive("neg"),
    "positive": lambda x: x,
    "absolute": ops.absolute,
    "fabs": ops.absolute,
    "sign": pointwise.sign,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "log": reductions.numpy_log,
    "logaddexp": _log_add_exp,
    "floor": _rounding(ops.floor),
    "ceil": _rounding(_primitive("ceil")),
    "rint": _primitive("round"),
    "trunc": _rounding(lambda x: ops.where(x < 0, ops.elementwise("ceil", x), ops.floor(x))),
    "maximum": ops.maximum,
    "minimum": ops.minimum,
    "equal": ops.equal,
    "not_equal": ops.not_equal,
    "less": lambda a, b: a < b,
    "less_equal": lambda a, b: a <= b,
    "greater": lambda a, b: a > b,
    "greater_equal": lambda a, b: a >= b,
    "invert": _primitive("not"),
    "left_shift": _primitive("shl"),
    "right_shift": _primitive("shr"),
    "isnan": lambda x: ops.not_equal(x, x),
    "isinf": lambda x: pointwise.is_infinite(x) if x.dtype.kind == "f" else ops.not_equal(x, x),
    "isfinite": lambda x: ops.absolute(x) < math.inf if x.dtype.kind == "f" else ops.equal(x, x),
    "matmul": ops.matmul,
}
_TAKE_BOOLS = ("bitwise", "logical", "invert", "equal", "not_equal")
_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")


def _operand(x: Any) -> Any:
    return x if is_weak(x) else traced(x)


def example(x: Any) -> Any:
    """What NumPy's rules of promotion go by: a dtype, or a Python number."""
    if not isinstance(x, TracedArray):
        return type(x)()
    return x.dtype.type().item() if x.weak else x.dtype


def promoted(operands: Sequence[Any]) -> list[Value]:
    """In the one type that NumPy would give them."""
    operands = [_operand(x) for x in operands]
    examples, half = _with_float16([example(x) for x in operands])
    dtype = np.result_type(*examples)
    return [value_of(x, half if dtype == FLOAT16 else dtype) for x in operands]


def _with_float16(examples: list[Any]) -> tuple[list[Any], np.dtype]:
    """Puts float16 for bfloat16, which has no rules of its own. Also gives what float16 then means."""
    dtypes = [x for x in examples if isinstance(x, np.dtype)]
    if BFLOAT16 not in dtypes:
        return examples, FLOAT16
    stand_in = FLOAT32 if FLOAT16 in dtypes else FLOAT16
    return [stand_in if isinstance(x, np.dtype) and x == BFLOAT16 else x for x in examples], BFLOAT16


def refuse_keywords(keywords: Collection[str]) -> None:
    if keywords:
        raise UnsupportedError(
            f"NumPy's {min(keywords)}= cannot be used with a traced array here. "
            "Fix: leave it out; convert with astype, and choose elements with np.where."
        )


def _holding(number: Any) -> np.dtype:
    """A type for a whole Python number."""
    return _UINT64 if isinstance(number, int) and number > np.iinfo(INT64).max else INT64


def _compare_integers(function: Callable[..., Value], a: Value, b: Value) -> Value:
    """Compares integers of two types by value. No type holds both an int64 and a uint64."""
    result = function(ops.cast(a, INT64), ops.cast(b, INT64))
    for x, order in ((a, (1, 0)), (b, (0, 1))):
        if x.dtype == _UINT64:
            if_larger = function(*(ops.scalar(n, INT64) for n in order))
            result = ops.where(x > np.iinfo(INT64).max, if_larger, result)
    return result


def _apply(ufunc: np.ufunc, function: Callable[..., Value], *operands: Any, **keywords: Any) -> TracedArray:
    refuse_keywords(keywords)
    operands = tuple(map(_operand, operands))
    examples, half = _with_float16([example(x) for x in operands])
    alone = all(map(is_weak, operands))
    kinds = [x if isinstance(x, np.dtype) else type(x) for x in examples]
    try:
        *inputs, output = ufunc.resolve_dtypes(
            (*(np.dtype(x) if alone or x is bool else x for x in kinds), None)
        )
    except TypeError as error:
        raise ShapeError(f"np.{ufunc.__name__} does not take {[np.dtype(x).name for x in kinds]}") from error
    *inputs, output = (half if x == FLOAT16 else x for x in (*inputs, output))
    if output == BOOL and ufunc.__name__ in _COMPARISONS and inputs[0].kind in "iu":
        # A comparison may name a number that the array's type cannot hold.
        inputs = [_holding(x) if is_weak(x) else dtype for x, dtype in zip(operands, inputs, strict=True)]
    values = [widened(value_of(x, dtype)) for x, dtype in zip(operands, inputs, strict=True)]
    if len({x.dtype for x in values}) > 1:
        return TracedArray(_compare_integers(function, *values))
    if inputs[0] == BOOL and not ufunc.__name__.startswith(_TAKE_BOOLS):
        values = [ops.cast(value, INT64) for value in values]
    return TracedArray(ops.cast(function(*values), output))


NUMPY.update({name: partial(_apply, getattr(np, name), function) for name, function in _UFUNCS.items()})
# SciPy's, which promote as np.tanh does.
NUMPY.update(expit=partial(_apply, np.tanh, ops.sigmoid), erf=partial(_apply, np.tanh, pointwise.erf))
