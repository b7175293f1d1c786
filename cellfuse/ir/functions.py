"""The scalar functions of `Elementwise`, with their NumPy meaning. Each target spells all of them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

FLOATS, INTEGERS, NUMBERS, BITS, ANY = "f", "iu", "fiu", "biu", "bfiu"


@dataclass(frozen=True)
class Function:
    evaluate: Callable[..., Any]
    arity: int
    kinds: str  # the NumPy dtype kinds that it takes
    compares: bool = False  # its result is bool


def _remainder(a: np.ndarray, b: np.ndarray) -> Any:
    return np.fmod(a, b if a.dtype.kind == "f" else np.where(b == -1, np.ones_like(b), b))


def _divide(a: np.ndarray, b: np.ndarray) -> Any:
    """Division, in which integers truncate as in C. An integer divided by zero gives 0, remainder 0."""
    return a / b if a.dtype.kind == "f" else (a - _remainder(a, b)) // b


def _sigmoid(x: np.ndarray) -> Any:
    small = np.exp(-np.abs(x))
    return np.where(x >= 0, 1, small) / (1 + small)


def _erf(x: np.ndarray) -> Any:
    return np.vectorize(math.erf, otypes=[x.dtype])(x)


_UNARY_FLOAT = (
    "sqrt exp exp2 expm1 log log2 log10 log1p floor ceil "
    "tanh sin cos tan asin acos atan sinh cosh asinh acosh atanh"
)

FUNCTIONS: dict[str, Function] = {
    "add": Function(np.add, 2, NUMBERS),
    "sub": Function(np.subtract, 2, NUMBERS),
    "mul": Function(np.multiply, 2, NUMBERS),
    "div": Function(_divide, 2, NUMBERS),
    "rem": Function(_remainder, 2, NUMBERS),  # has the dividend's sign
    "max": Function(np.maximum, 2, NUMBERS),  # max and min propagate NaN
    "min": Function(np.minimum, 2, NUMBERS),
    "neg": Function(np.negative, 1, NUMBERS),
    "abs": Function(np.abs, 1, NUMBERS),
    "pow": Function(np.power, 2, FLOATS),
    "sigmoid": Function(_sigmoid, 1, FLOATS),
    "erf": Function(_erf, 1, FLOATS),
    "round": Function(np.rint, 1, FLOATS),  # ties go to even
    **{name: Function(getattr(np, name), 1, FLOATS) for name in _UNARY_FLOAT.split()},
    "eq": Function(np.equal, 2, ANY, compares=True),
    "ne": Function(np.not_equal, 2, ANY, compares=True),
    "lt": Function(np.less, 2, NUMBERS, compares=True),
    "le": Function(np.less_equal, 2, NUMBERS, compares=True),
    "and": Function(np.bitwise_and, 2, BITS),
    "or": Function(np.bitwise_or, 2, BITS),
    "xor": Function(np.bitwise_xor, 2, BITS),
    "not": Function(np.invert, 1, BITS),
    "shl": Function(np.left_shift, 2, INTEGERS),  # a count outside the width shifts every bit out
    "shr": Function(np.right_shift, 2, INTEGERS),
    "where": Function(np.where, 3, ANY),  # the first operand is bool
}

REDUCERS: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def identity(function: str, dtype: np.dtype) -> Any:
    """What a reduction by `function` gives over nothing."""
    if function in ("add", "mul"):
        return dtype.type(function == "mul")
    if dtype.kind == "f":
        return dtype.type(-np.inf if function == "max" else np.inf)
    return dtype.type(np.iinfo(dtype).min if function == "max" else np.iinfo(dtype).max)
