"""Scalar functions and casts in machine code."""

import math

import numpy as np
import pytest

from cellfuse.ir import ops
from cellfuse.ir.functions import FUNCTIONS
from cellfuse.ir.graph import BFLOAT16, FLOAT16, FLOAT32, is_float
from tests.support.native import FOUR_LANES, MACHINES, check, compiled, normal

NUMBERS = ["float32", "float64", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
DTYPES = [*map(np.dtype, ["bool", *NUMBERS]), FLOAT16, BFLOAT16]


def awkward(dtype):
    if dtype.kind == "f":
        return np.array(
            [0, -0.0, 1, -1, 0.5, -2.5, 1.5, 3, 1e-9, 40, -200, 200, np.inf, -np.inf, np.nan], dtype
        )
    if dtype.kind == "b":
        return np.array([False, True, True])
    limits = np.iinfo(dtype)
    return np.append(
        np.array([0, 1, -1, 2, 7, -7, 8, 33, 64]).astype(dtype), np.array([limits.min, limits.max], dtype)
    )


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize(
    "dtype", ["bool", "float32", "float64", "int8", "uint16", "int32", "int64", "uint64"]
)
def test_every_function_on_every_pair_of_awkward_values(dtype, machine):
    values = awkward(np.dtype(dtype))
    names = [name for name, x in FUNCTIONS.items() if values.dtype.kind in x.kinds and x.arity < 3]

    def every_function(x, y):
        return [ops.elementwise(name, *(x, y)[: FUNCTIONS[name].arity]) for name in names]

    check(every_function, [x.ravel() for x in np.meshgrid(values, values)], machine=machine, tolerance=1e-6)


@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_casts(source):
    values = np.array([0, 1, 2.5, 3.5, 100.75, 127, -1, -100.5]).astype(
        np.int16 if source.kind == "u" else float
    )
    check(
        lambda x: [ops.cast(x, dtype) for dtype in DTYPES if dtype.kind != "u" or not is_float(source)],
        [values.astype(source)],
        tolerance=0,
    )
    check(lambda x: [ops.cast(x, dtype) for dtype in DTYPES], [values[:6].astype(source)], tolerance=0)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("half", [FLOAT16, BFLOAT16], ids=str)
def test_halves_convert_exactly(half):
    every = np.arange(2**16, dtype=np.uint16).view(half)
    (wide,) = compiled(lambda x: ops.cast(x, FLOAT32), every)(every)
    np.testing.assert_array_equal(wide, every.astype(FLOAT32))
    ties = (wide[1:].astype(float) + wide[:-1]) / 2
    for source in (np.float32, np.float64):
        near = np.concatenate([ties, np.nextafter(ties, np.inf), ties * 1.0001, ties * 1e5]).astype(source)
        near = near[~(np.abs(near) < 2e-38)]
        (narrow,) = compiled(lambda x: ops.cast(x, half), near)(near)
        np.testing.assert_array_equal(narrow.astype(FLOAT32), near.astype(half).astype(FLOAT32))


def sweep(low, high):
    tiny = np.geomspace(1e-30, 1, 20_000)
    points = np.concatenate([np.linspace(low, high, 400_000), np.linspace(-2, 2, 400_000), tiny, -tiny])
    return points[(points > low) & (points <= high) & (points != 0)].astype(np.float32)


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize(
    ("name", "truth", "low", "high", "absolute", "relative"),
    [
        ("exp", np.exp, -87, 88.7, math.inf, 2e-7),
        ("sigmoid", lambda x: 1 / (1 + np.exp(-x)), -80, 100, 2e-7, 1e-6),
        ("tanh", np.tanh, -20, 20, 2e-7, 3e-7),
        ("expm1", np.expm1, -30, 88.7, math.inf, 3e-7),
        ("log", np.log, 0, 1e4, math.inf, 2e-7),
        ("log1p", np.log1p, -1, 1e4, math.inf, 3e-7),
        ("atan", np.arctan, -100, 100, 2e-7, 2e-7),
        ("erf", np.vectorize(math.erf), -6, 6, 2e-7, 3e-7),
    ],
)
def test_accuracy(name, truth, low, high, absolute, relative, machine):
    x = sweep(low, high)
    x = x[x != 1]
    (actual,) = compiled(lambda x: ops.elementwise(name, x), x, machine=machine)(x)
    expected = truth(x.astype(np.float64))
    assert np.abs(actual - expected).max() <= absolute
    assert np.abs(actual / expected - 1).max() <= relative


def whole_range(dtype):
    """Numbers of every size and both signs, many near 1 and near multiples of pi / 2, and special ones."""
    limits, random = np.finfo(dtype), np.random.default_rng(0)
    turns = np.concatenate([np.arange(1, 30_000), random.integers(1, 2**24, 100_000)]) * (np.pi / 2)
    near_one = 1 + np.geomspace(limits.eps, 1, 5_000) * [[1], [-1]]
    spread = np.exp(random.uniform(np.log(limits.tiny) + 1, np.log(limits.max) - 1, 30_000))
    usual = [random.uniform(0, high, 30_000) for high in (1, 4, 100, 750)]
    x = np.concatenate([turns, *near_one, spread, *usual, [0, 1, 89.4, limits.max, np.inf, np.nan]])
    return random.permutation(np.concatenate([x, -x])).astype(dtype)


def assert_near(actual, truth, relative):
    """Results that round to zero, infinity or NaN must be just that, sign included."""
    rounded, tiny = truth.astype(actual.dtype), np.finfo(actual.dtype).tiny
    np.testing.assert_allclose(actual, np.where(np.isinf(rounded), rounded, truth), relative, tiny * 1.01)
    assert (np.signbit(actual) == np.signbit(truth))[~np.isnan(truth)].all()


EVERY_WIDTH = [*MACHINES, pytest.param(FOUR_LANES, id="four lanes")]
RELATIVE_ERRORS = {
    "float32": {
        **dict.fromkeys(["sin", "cos", "acos", "cosh", "exp"], 2e-7),
        **dict.fromkeys(["tan", "asin", "sinh", "asinh", "acosh", "atanh"], 3e-7),
    },
    "float64": dict.fromkeys(["sin", "cos", "tan", "exp", "tanh", "sigmoid"], 7e-16),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("machine", EVERY_WIDTH)
@pytest.mark.parametrize("dtype", RELATIVE_ERRORS)
def test_accuracy_over_the_whole_range(dtype, machine):
    x, bounds = whole_range(dtype), RELATIVE_ERRORS[dtype]
    results = compiled(lambda x: [ops.elementwise(name, x) for name in bounds], x, machine=machine)(x)
    for (name, bound), actual in zip(bounds.items(), results, strict=True):
        assert_near(actual, FUNCTIONS[name].evaluate(x.astype(np.float64)), bound)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("machine", EVERY_WIDTH)
def test_powers_are_rounded_once_and_remainders_are_exact(machine):
    x, random = whole_range("float32"), np.random.default_rng(1)
    finite = (random.uniform(-90, 90, x.size) / np.log(np.abs(x))).astype(np.float32)
    bases, exponents = (grid.ravel() for grid in np.meshgrid(np.arange(-20, 21), np.arange(6)))
    special = [grid.ravel() for grid in np.meshgrid(*[awkward(FLOAT32)] * 2)]
    y = np.concatenate([exponents, special[1], finite, np.rint(finite), x[::-1]], dtype=np.float32)
    x = np.concatenate([bases, special[0], x, x, x], dtype=np.float32)
    y[np.abs(y) < 1e-30] = 0  # or a remainder may be a denormal
    both = compiled(
        lambda x, y: [ops.elementwise(name, x, y) for name in ("pow", "rem")], x, y, machine=machine
    )
    power, rest = both(x, y)
    assert_near(power, np.power(x.astype(np.float64), y), 6.5e-8)
    np.testing.assert_array_equal(power[: bases.size], bases**exponents)
    assert_near(rest, np.fmod(x, y), 0)


def test_a_huge_angle_changes_no_other_lane():
    x = normal(64) * 100
    sine = compiled(lambda x: ops.elementwise("sin", x), x)
    np.testing.assert_array_equal(sine(np.where(np.arange(64) % 2, x, 1e30))[0][1::2], sine(x)[0][1::2])


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("dtype", ["uint8", "int16", "int32", "uint32"])
def test_integer_division_is_exact(dtype, machine):
    limits, random = np.iinfo(dtype), np.random.default_rng(0)
    x, y = random.integers(limits.min, limits.max, (2, 5_000), dtype, endpoint=True)
    y >>= random.integers(0, limits.bits, y.size, dtype)
    check(lambda x, y: [x / y, ops.elementwise("rem", x, y)], [x, y], machine=machine)


def test_denormals_are_flushed_in_the_call_and_only_there():
    x = np.full(5, 1e-30, np.float32)
    assert not compiled(lambda x: x * 1e-10, x)(x)[0].any()
    assert (x * np.float32(1e-10)).all()


@pytest.mark.parametrize("function", ["max", "min"])
def test_reductions_propagate_nan(function):
    x = normal(19, 37)
    x[3, 36] = x[18, 0] = np.nan
    check(lambda x: [ops.reduce(function, x, 0), ops.reduce(function, x, 1)], [x])
