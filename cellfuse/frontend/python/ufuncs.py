"""NumPy's ufuncs on traced arrays. NumPy itself says which types each computes in and gives."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from cellfuse.frontend.operators import pointwise
from cellfuse.frontend.python.array import NUMPY, TracedArray, is_weak, traced, value_of, widened
from cellfuse.ir import ops
from cellfuse.ir.folding import as_scalar
from cellfuse.ir.graph import BOOL, INT64, ShapeError, Value


def _primitive(function: str) -> Callable[..., Value]:
    return partial(ops.elementwise, function)


def _rounding(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
    return lambda x: function(x) if x.dtype.kind == "f" else x


def _floor_divide(a: Value, b: Value) -> Value:
    quotient = (a - pointwise.modulo(a, b)) / b
    return ops.stop_gradient(ops.elementwise("round", quotient)) if a.dtype.kind == "f" else quotient


def _power(base: Value, exponent: Value) -> Value:
    known = as_scalar(exponent) if base.dtype.kind == "f" and not exponent.rank else None
    if known in (-2, -1, -0.5):
        return 1 / (ops.sqrt(base) if known == -0.5 else pointwise.power(base, -exponent))
    return pointwise.power(base, exponent)


def _log_add_exp(a: Value, b: Value) -> Value:
    gap = ops.where(ops.equal(a, b) & (ops.absolute(a) >= math.inf), 0, a - b)
    return ops.where(gap > 0, a, b) + ops.log1p(ops.exp(ops.where(gap > 0, -gap, gap)))


def _logical(function: str) -> Callable[..., Value]:
    return lambda *operands: ops.elementwise(function, *(ops.cast(x, BOOL) for x in operands))


_SAME_NAME = "add sqrt exp expm1 log log1p sin cos tan sinh cosh tanh"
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
    "exp2": lambda x: ops.exp(x * math.log(2)),
    "log2": lambda x: ops.log(x) / math.log(2),
    "log10": lambda x: ops.log(x) / math.log(10),
    "logaddexp": _log_add_exp,
    "floor": _rounding(ops.floor),
    "ceil": _rounding(_primitive("ceil")),
    "rint": _primitive("round"),
    "trunc": _rounding(lambda x: pointwise.sign(x) * ops.floor(ops.absolute(x))),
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
    dtype = np.result_type(*map(example, operands))
    return [value_of(x, dtype) for x in operands]


def _apply(ufunc: np.ufunc, function: Callable[..., Value], *operands: Any) -> TracedArray:
    operands = tuple(map(_operand, operands))
    examples = [example(x) for x in operands]
    alone = all(map(is_weak, operands))
    kinds = [x if isinstance(x, np.dtype) else type(x) for x in examples]
    try:
        *inputs, output = ufunc.resolve_dtypes(
            (*(np.dtype(x) if alone or x is bool else x for x in kinds), None)
        )
    except TypeError as error:
        raise ShapeError(f"np.{ufunc.__name__} does not take {[np.dtype(x).name for x in kinds]}") from error
    if (
        output == BOOL
        and int in [type(x) for x in examples]
        and inputs[0].kind in "iu"
        and inputs[0].itemsize < 8
    ):
        inputs = [INT64] * len(inputs)  # a comparison may name a number that the type cannot hold
    values = [widened(value_of(x, dtype)) for x, dtype in zip(operands, inputs, strict=True)]
    if inputs[0] == BOOL and not ufunc.__name__.startswith(_TAKE_BOOLS):
        values = [ops.cast(value, INT64) for value in values]
    return TracedArray(ops.cast(function(*values), output))


NUMPY.update({name: partial(_apply, getattr(np, name), function) for name, function in _UFUNCS.items()})
# SciPy's, which promote as np.tanh does.
NUMPY.update(expit=partial(_apply, np.tanh, ops.sigmoid), erf=partial(_apply, np.tanh, pointwise.erf))
