"""Python numbers and sizes follow Python's rules in a traced function, whichever call came first."""

import math
import numbers
import random
import warnings
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from cellfuse import CellfuseError, InputError, jit, scan, value_and_grad
from cellfuse.frontend.python import trees

ONE = np.ones(1, np.float32)


def assert_same(actual, expected, label=""):
    for ours, theirs in zip(trees.flatten(actual)[0], trees.flatten(expected)[0], strict=True):
        assert (type(ours) is np.ndarray) == isinstance(theirs, np.ndarray | np.generic), label
        if isinstance(theirs, str):
            assert ours == theirs, label
        elif (dtype := np.asarray(theirs).dtype).kind == "f":
            tolerance = {2: 4e-3, 4: 1e-5, 8: 1e-11}[dtype.itemsize]
            assert_allclose(ours, theirs, tolerance, tolerance, err_msg=label, strict=True)
        else:
            assert_array_equal(ours, theirs, label, strict=True)


def test_a_negative_power_of_integers_is_a_float():
    decay = jit(lambda w, epoch: w - 2**-epoch * w)
    assert [decay(ONE, epoch).item() for epoch in (1, 0, 2, -1)] == [0.5, 0, 0.75, -1]


def test_a_size_acts_alike_in_exact_and_general_code():
    mean = jit(lambda x: x * x.shape[0] ** -1)
    assert [mean(np.ones(n, np.float32))[0] for n in (2, 4, 8)] == [0.5, 0.25, 0.125]
    assert mean.compilations == 2


@pytest.mark.parametrize(
    ("function", "fine", "faulty", "message"),
    [
        (lambda x, n: x / 2**n, 6, 70, "beyond int64"),
        (lambda x, n: x * (n * n * n), 6, 2**21, "beyond int64"),
        (lambda x, n: x * (1 << n), 6, 63, "beyond int64"),
        (lambda x, n: x * (n + 1), 6, 2**63 - 1, "beyond int64"),
        (lambda x, n: x * (1 >> n), 6, -1, "negative shifts"),
        (lambda x, n: x * (1 / n), 6, 0, "divisions by zero"),
        (lambda x, s: x * (1 % s), 0.75, 0.0, "divisions by zero"),
        (lambda x, s: x * s**0.5, 4.0, -4.0, "no finite float"),
        (lambda x, s: x * math.floor(s), 4.5, 1e30, "no int64"),
        (lambda x, n: x.astype(np.uint8) * n, 200, 300, r"uint8 is 300, outside 0\.\.255"),
        (lambda x, n: x.astype(np.uint64) + n, 200, -1, "uint64 is -1"),
    ],
)
def test_what_generated_code_cannot_hold_is_an_error(function, fine, faulty, message):
    compiled = jit(function)
    with pytest.raises(InputError, match=message):
        compiled(ONE, faulty)
    assert_same(compiled(ONE, fine), function(ONE, fine))


QUESTIONS = [
    "isinstance(s, float), isinstance(n, int), isinstance(s, int), isinstance(n, numbers.Integral)",
    "np.isscalar(s), np.isscalar(x.shape[0]), np.isscalar(x), np.isscalar(x.sum()), isinstance(n, Iterable)",
    "isinstance(x, np.ndarray), isinstance(x.sum(), np.float32), isinstance(s, np.ndarray)",
    "isinstance(x.shape[0], int), isinstance(n > 0, bool), isinstance(n / 2, float)",
    "type(s) is float, type(n) == int, type(x.shape[0]) is int, type(n).__name__",
    "hasattr(s, 'shape'), hasattr(n, 'dtype'), hasattr(x.shape[0], 'ndim'), hasattr(n, 'bit_length')",
    "[hasattr(s, name) for name in ('__len__', '__iter__', '__array__', '__getitem__', '__float__')]",
    "hasattr(x.sum(), '__len__'), hasattr(x, '__iter__'), np.asarray(s) * 2, np.prod(x.shape)",
    "(x.shape[0] > 2) is True, (n > 1) is False, (s < 2) is True",
    "type(n)(2.5), type(x.shape[0])(s)",
    "type(n).__name__, type(x.shape[0]).__name__",
    "f'layer{n}', str(n), repr(x.shape), '%d' % n, f'{x.shape[0]:03d}', '{}'.format(n)",
    "f'{s}', str(s), f'{s:.1f}', s.is_integer(), n.bit_length(), {2: 'two'}.get(n, 'other')",
    "math.exp(s), math.sqrt(x.shape[0]), float(s), x * np.float32(s), math.gcd(n, 6), np.cbrt(s)",
    "[1, 2] * n, (0,) * x.shape[0], n == [2], n in (2, 5), [10, 20, 30, 40][n], 'ab' * n",
    "round(s), round(s, 1), int(s), math.ceil(s), math.floor(-s), divmod(-n, 2), divmod(s, 2), abs(-n)",
    "(n > 0) + (n > 1), -(n > 0), ~n, (n > 2) | (n < 0), n / 1, +(n > 0), max(n, s), sum([n, s, True])",
    "x.shape[0] ** 40 % 7, (x.shape[0] << 70) >> 69, x / x.shape[0] ** 30, x.shape[0] * 2**62 // 2**61",
]


@pytest.mark.parametrize("expression", QUESTIONS)
def test_python_gets_pythons_answers(expression):
    function = eval(
        f"lambda x, n, s: ({expression})", {**globals(), "numbers": numbers, "Iterable": Iterable}
    )
    compiled = jit(function, target="numpy")
    for length, n, s in [(2, 2, 2.5), (3, 3, 4.0), (4, 1, -0.25), (2, 2, 1.75)]:
        x = np.ones(length, np.float32)
        assert_same(compiled(x, n, s), function(x, n, s))


def test_a_size_fails_as_it_does_in_python():
    share = jit(lambda x: x * (1 / (x.shape[0] - 3)), target="numpy")
    assert [share(np.ones(n))[0] for n in (2, 4)] == [-1, 1]
    with pytest.raises(ZeroDivisionError):
        share(np.ones(3))


def test_an_array_cannot_pass_for_its_own_type():
    with pytest.raises(InputError, match="isinstance"):
        jit(lambda x: x * (type(x) is np.ndarray))(ONE)
    with pytest.raises(InputError, match="text of a traced array"):
        jit(lambda x: f"loss {x.sum()}")(ONE)


def test_a_number_that_is_fed_back_stays_a_number():
    step = jit(lambda w, rate, count: (w * rate, rate / 2, count + 1))
    state = ONE, 0.5, 0
    for _ in range(3):
        state = step(*state)
    assert_same(state, (ONE / 64, 0.0625, 3))
    assert step.compilations == 1


def test_a_real_float_compiles_nothing_for_each_value():
    warm = jit(lambda x, s: x * math.exp(s))
    assert_allclose([warm(ONE, s / 7)[0] for s in range(1, 9)], np.exp(np.arange(1, 9) / 7), 1e-6)
    assert warm.compilations == 1


def test_a_number_with_a_gradient_is_never_made_real():
    with pytest.raises(InputError, match="no contents"):
        value_and_grad(lambda s: s * math.exp(s))(0.3)


def test_numbers_in_a_carry_follow_python_too():
    assert scan(lambda c, _: (c * 3, None), 1, length=39)[0] == 3**39
    with pytest.raises(InputError, match="beyond int64"):
        scan(lambda c, _: (c * 3, None), 1, length=41)
    with pytest.raises(InputError, match="exponent is -1"):
        scan(lambda t, x: (t + 1, x * 2**-t), 0, np.ones(3))


def test_a_tiny_number_still_guards_against_zero():
    zero, guarded = ONE * 0, jit(lambda x, e: np.log(x + e))
    assert_allclose([guarded(zero, e)[0] for e in (1e-8, 1e-38)], np.log([1e-8, 1e-38]), 1e-6)
    assert_allclose(value_and_grad(lambda x: np.log(x + 1e-38).sum())(zero)[0], np.log(1e-38), 1e-6)
    corrected = jit(lambda x, decayed: x / (1 - decayed))
    assert [corrected(ONE, 0.5**n)[0] for n in range(120, 160)] == [1] * 40
    assert corrected.compilations == 2


@dataclass(frozen=True)
class Settings:
    scale: float


@pytest.mark.parametrize(
    "values", [[(1,), (1.0,), (True,)], [(0.0,), (-0.0,)], [Settings(1), Settings(1.0)], [((1,),), ((1.0,),)]]
)
def test_static_arguments_that_are_equal_but_not_alike_get_their_own_code(values):
    def scaled(x, given):
        return x * (given.scale if isinstance(given, Settings) else np.ravel(given).item())

    compiled = jit(scaled, static_argnums=1, target="numpy")
    for given in values:
        ours, theirs = (f(np.ones(1, np.int8), given) for f in (compiled, scaled))
        assert (ours.dtype, ours.tobytes()) == (theirs.dtype, theirs.tobytes())


def test_a_number_stays_a_number_through_a_transform():
    sized = value_and_grad(lambda x: (x.sum(), x.shape[0]), has_aux=True)
    assert [repr(sized(np.ones(n))[0][1]) for n in (2, 3)] == ["2", "3"]
    counted = jit(lambda x: scan(lambda count, _: (count + 1, None), 0, x)[0] * x, target="numpy")
    assert_same(counted(ONE), ONE)


def test_keys_that_are_equal_but_not_alike_get_their_own_code():
    names = jit(lambda table: [str(key) for key in table], target="numpy")
    assert [names({key: ONE})[0] for key in (1, 1.0, True)] == ["1", "1.0", "True"]


def test_a_number_may_be_a_key_of_the_result():
    keyed = jit(lambda x, n: {n: x, x.shape[0]: x}, target="numpy")
    assert [repr(list(keyed(np.ones(n), -n))) for n in (2, 3)] == ["[-2, 2]", "[-3, 3]"]


def test_a_container_keeps_its_class():
    class Attributes(dict):
        __getattr__ = dict.__getitem__

    scaled = jit(lambda given: given.x * getattr(given, "scale", 1.0), target="numpy")
    given = Attributes(x=ONE, scale=2.0)
    assert scaled(given) == 2
    given.scale = 3.0
    with pytest.raises(InputError, match="attributes of its own"):
        scaled(given)


DTYPES = ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64", "f2", "f4", "f8"]
NUMBERS = ["n", "m", "s", "x.shape[0]", "x.shape[1]", "x.size", "2", "-3", "0", "0.5", "True", "300"]
BINARY = ["+", "-", "*", "/", "//", "%", "**", "<", ">=", "==", "&", "|", "^", "<<", ">>"]
OF_NUMBERS = ["-{}", "abs({})", "round({})", "int({})", "math.ceil({})", "min({}, 3)", "(1 if {} else 2.0)"]
OF_ARRAYS = [
    "-{}",
    "abs({})",
    "{}.sum(0)",
    "{}.max()",
    "np.where(x > 1, {}, n)",
    "np.maximum({}, m)",
    "{}.T.T",
]


def expression(draw, depth, is_array):
    if not depth:
        return draw.choice(["x", "y"] if is_array else NUMBERS)
    if draw.random() < 0.25:
        return draw.choice(OF_ARRAYS if is_array else OF_NUMBERS).format(
            f"({expression(draw, depth - 1, is_array)})"
        )
    sides = [expression(draw, draw.randrange(depth), x) for x in (is_array, is_array and draw.random() < 0.4)]
    draw.shuffle(sides)
    operator = draw.choice(BINARY)
    if operator in ("**", "<<"):  # Python would take minutes over a tower of powers
        sides[1] = f"({sides[1]}) % 9 - 2"
    return f"({sides[0]}) {operator} ({sides[1]})"


def outcome(function, arguments):
    with warnings.catch_warnings(action="ignore"):
        try:
            return function(*arguments)
        except (ArithmeticError, CellfuseError, TypeError, ValueError, AttributeError) as error:
            return error


def compare_on_random_expressions(seed, target):
    """Gives how many calls gave a result, and how many more did so without `jit`."""
    draw, rng = random.Random(seed), np.random.default_rng(seed)
    text, dtypes = expression(draw, 3, draw.random() < 0.7), draw.choices(DTYPES, k=2)
    function = eval(f"lambda x, y, n, m, s: {text}")
    calls = []
    for shape in [(2, 3), (4, 2), (3, 3), (1, 5)]:
        x, y = (rng.integers(-4 * (name[0] != "u"), 5, shape).astype(name) for name in dtypes)
        calls.append((x, y, draw.randint(-3, 3), draw.randint(0, 9), draw.choice([-1.5, 0.0, 0.25, 2.0])))
    orders = []
    for order in (range(4), [2, 3, 1, 0]):
        compiled = jit(function, target=target)
        orders.append({n: outcome(compiled, calls[n]) for n in order})
    served = refused = 0
    for n, arguments in enumerate(calls):
        expected, label = outcome(function, arguments), f"seed {seed}: {text} on {arguments}"
        assert isinstance(orders[0][n], Exception) == isinstance(orders[1][n], Exception), label
        for ours in (results[n] for results in orders):
            if not isinstance(ours, Exception):
                assert not isinstance(expected, Exception), label
                assert_same(ours, expected, label)
                served += 1
            elif not isinstance(expected, Exception):
                assert isinstance(ours, CellfuseError), label
                refused += 1
    return served, refused


@pytest.mark.parametrize(("target", "seeds"), [("numpy", range(300)), ("cpu", range(300, 320))])
def test_random_expressions_give_what_the_plain_function_gives(target, seeds):
    served, refused = np.sum([compare_on_random_expressions(seed, target) for seed in seeds], 0)
    assert served > 3 * len(seeds) and refused < served / 20
