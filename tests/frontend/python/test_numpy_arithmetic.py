"""Every ufunc and reduction gives NumPy's result under `jit`, for every type and at the edges of each."""

import itertools
import warnings

import numpy as np
import pytest

import cellfuse
from cellfuse import CellfuseError, InputError
from cellfuse.frontend.python.ufuncs import _UFUNCS
from tests.support import COMPILED_TARGETS, TARGETS

INTEGERS = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
DTYPES = ["bool", *INTEGERS, "float16", "float32", "float64"]
UFUNCS = [getattr(np, name) for name in _UFUNCS if name != "matmul"]
EXACT = (
    "floor_divide remainder fmod floor ceil rint trunc add subtract multiply divide sqrt negative absolute"
)


def edges(dtype):
    dtype, random = np.dtype(dtype), np.random.default_rng(0)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind == "f":
        largest = np.finfo(dtype).max
        special = [0, -0.0, 1, -1, 0.1, 0.5, -0.5, -2.5, 2, 3, -3, 1000, 1e-4, np.inf, -np.inf, np.nan]
        return np.array([*special, largest, -largest, *(9 * random.standard_normal(4))], dtype)
    limits = np.iinfo(dtype)
    small = np.array([0, 1, -1, 2, -2, 3, 7, -7, 8, 31, 32, 63, 64, 70, 100, 1000]).astype(dtype)
    drawn = random.integers(limits.min, limits.max, 3, dtype)
    return np.concatenate([small, np.array([limits.min, limits.min + 1, limits.max], dtype), drawn])


def plain(function, *arguments):
    """NumPy's result, or None where it raises."""
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        try:
            return np.asarray(function(*arguments))
        except (TypeError, ValueError, OverflowError):
            return None


def assert_alike(actual, expected, name, exact=False):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), name
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected, name)
        return
    limits = np.finfo(expected.dtype)
    rtol = 0 if exact else 4 * limits.eps
    np.testing.assert_allclose(actual, expected, rtol, limits.tiny, err_msg=name)
    if exact:
        np.testing.assert_array_equal(*(np.signbit(x[expected == 0]) for x in (actual, expected)), name)


def compare(cases, arguments, target="cpu"):
    """Compiles all the cases that NumPy takes as one function."""
    expected = {name: x for name, case in cases.items() if (x := plain(case, *arguments)) is not None}
    actual = cellfuse.jit(lambda *a: {name: cases[name](*a) for name in expected}, target=target)(*arguments)
    for name in expected:
        assert_alike(np.asarray(actual[name]), expected[name], name, exact=name in EXACT.split())


def pairs(left, right):
    return [x.ravel() for x in np.meshgrid(edges(left), edges(right))]


def ufunc_cases(dtype):
    cases = {f.__name__: lambda a, b, f=f: f(*(a, b)[: f.nin]) for f in UFUNCS}
    if np.dtype(dtype).kind != "f":
        cases["power"] = lambda a, b: a ** np.maximum(b, np.zeros_like(b))
        cases["reciprocal"] = lambda a, b: np.reciprocal(np.where(a == 0, np.ones_like(a), a))
    return cases


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_ufunc_on_every_pair_of_edge_values(dtype):
    compare(ufunc_cases(dtype), pairs(dtype, dtype))


@pytest.mark.parametrize("target", [target for target in TARGETS if target != "cpu"])
@pytest.mark.parametrize("dtype", ["int16", "float32"])
def test_every_ufunc_on_the_other_targets(dtype, target):
    compare(ufunc_cases(dtype), pairs(dtype, dtype), target)


def test_operands_of_two_types():
    names = "add floor_divide remainder maximum less equal greater_equal logical_and right_shift"
    for left, right in itertools.permutations(["bool", "int8", "uint8", "int64", "uint64", "float32"], 2):
        compare({name: getattr(np, name) for name in names.split()}, pairs(left, right), "numpy")


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int64", "uint64", "float32"])
def test_constant_operands(dtype):
    numbers = [0, 1, -1, 2, -2, 3, 5, -7, 70, 0.5, -0.5]
    cases = {
        f"{f.__name__} by {n}": lambda x, f=f, n=n: f(x, n)
        for f in (np.power, np.floor_divide, np.remainder, np.left_shift)
        for n in numbers
    }
    for f, n in itertools.product((np.less, np.equal, np.greater_equal), (-1, 300, 2**63, 2**64 - 1)):
        cases[f"{f.__name__} with {n}"] = lambda x, f=f, n=n: np.stack([f(x, n), f(n, x)])
    compare(cases, [edges(dtype)])


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("exponent", [lambda n: n, lambda n: -1])
def test_a_negative_power_of_an_integer_is_an_error(exponent, target):
    with pytest.raises(InputError, match=r"exponent is -1.*Fix: convert the base to a float"):
        cellfuse.jit(lambda x, n: x ** exponent(n), target=target)(np.int32([2, 3]), np.int32([1, -1]))


@pytest.mark.parametrize("target", COMPILED_TARGETS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_logarithms_and_powers_are_exact_at_whole_powers(target, dtype):
    twos, tens = np.arange(-126, 128, dtype=dtype), np.arange(-37, 39, dtype=dtype)
    powers = [
        np.array([float(f"{base**n}") for n in map(int, ns)], dtype) for base, ns in ((2, twos), (10, tens))
    ]
    function = cellfuse.jit(lambda n, a, b: (np.exp2(n), np.log2(a), np.log10(b)), target=target)
    for actual, expected in zip(function(twos, *powers), (powers[0], twos, tens), strict=True):
        np.testing.assert_array_equal(actual, expected)


def test_digits_and_bits_are_counted_rightly():
    x = np.float32([base**n + step for base in (2, 10) for n in range(1, 20) for step in (-1, 0, 1)])
    for logarithm in (np.log2, np.log10):
        expected = np.floor(logarithm(x.astype(float)).astype(np.float32))
        np.testing.assert_array_equal(cellfuse.jit(lambda x, f=logarithm: np.floor(f(x)))(x), expected)


def reduction_cases():
    names = "sum prod mean var std max min any all argmax argmin cumsum cumprod sort"
    cases = {
        f"{name} along {axis}": lambda x, name=name, axis=axis: getattr(np, name)(x, axis)
        for name in names.split()
        for axis in (None, 1)
    }
    cases |= {f"var less {n}": lambda x, n=n: x.var(1, ddof=n) for n in (1, 2, 5, 0.5, -1)}
    cases |= {f"norm {n}": lambda x, n=n: np.linalg.norm(x, n, 1) for n in (None, 1, np.inf)}
    return cases | {
        "std less 5": lambda x: x.std(1, ddof=5),
        "argsort": lambda x: np.argsort(x, 1, kind="stable"),
        "sum in its type": lambda x: x.sum(1, (x + 0).dtype),
        "mean in its type": lambda x: x.mean(1, (x + 0).dtype),
        "einsum": lambda x: np.einsum("ab,ab->a", x, np.ones_like(x)),
        "matmul": lambda x: x @ np.ones_like(x).T,
        "dot": lambda x: np.dot(x, np.ones_like(x).T),
    }


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_reduction_on_every_pair_of_edge_values(dtype):
    x = np.stack(pairs(dtype, dtype), 1)
    cases = reduction_cases()
    if dtype == "float16":  # NumPy rounds each step to float16, where cellfuse rounds once
        x = x[np.isin(x, np.float16([1e-4, 1000, 65504, -65504]), invert=True).all(1)]
    along_rows = {name: case for name, case in cases.items() if "None" not in name or "norm" in name}
    compare(along_rows, [x], "cpu" if dtype in ("int8", "uint64", "float32") else "numpy")


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (1, 1), (2, 3)])
@pytest.mark.parametrize("dtype", ["bool", "int8", "float32"])
def test_reductions_of_few_elements_or_none(dtype, shape):
    x = np.arange(np.prod(shape)).reshape(shape).astype(dtype)
    cases = reduction_cases()
    compare(cases, [x], "numpy")
    for case in cases.values():
        if plain(case, x) is None:
            with pytest.raises(CellfuseError):
                cellfuse.jit(case, target="numpy")(x)


def test_a_variance_without_freedom_is_infinite_at_every_length():
    variance = cellfuse.jit(lambda x: x.var(ddof=3))
    for length in (5, 4, 3, 2):
        x = np.arange(length, dtype=np.float32)
        assert variance(x) == plain(lambda x: x.var(ddof=3), x)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.add(x, 1, dtype=np.float64),
        lambda x: np.add(x, 1, where=x > 0),
        lambda x: x.sum(initial=1),
        lambda x: x.max(where=x > 0, initial=0),
        lambda x: x.sum((0, -1)),
        lambda x: x.var(dtype=int),
    ],
)
def test_what_is_not_traced_is_refused(function):
    with pytest.raises(CellfuseError):
        cellfuse.jit(function, target="numpy")(np.ones(3, np.float32))
