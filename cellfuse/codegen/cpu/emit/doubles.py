"""Vector functions that compute in float64, for float64 itself and where float32 lacks the digits.

Their polynomials are Taylor series, cut off where the next term is below the result's last bit.
An argument that is too large for them goes to the C library, and changes no other lane.
WebAssembly need not have that library, so there a float32 argument is reduced here.
"""

from __future__ import annotations

import math
from fractions import Fraction

from cellfuse.codegen.cpu.emit.builder import BITS, Function, Val, constant
from cellfuse.codegen.cpu.emit.maths import clamp, exponent_and_mantissa, fma, horner

_HALF_PI = Fraction("3.1415926535897932384626433832795028841971693993751058209749445923078164") / 2
_LN2 = Fraction("0.69314718055994530941723212145817656807550013436025")
_ROUNDER = 1.5 * 2**52  # adding it rounds to an integer, and leaves that in the lowest bits
_EXACT_BITS = 29  # a number of so many bits has an exact product with any integer up to `_MOST_PERIODS`
_MOST_PERIODS = 2 ** (53 - _EXACT_BITS)


def library_name(function: str, x: Val) -> str:
    return {"rem": "fmod"}.get(function, function) + "f" * (x.element == "float")


def _or_library(f: Function, function: str, result: Val, is_hard: Val, *arguments: Val) -> Val:
    """`result`, with the lanes that are hard computed by the C library."""
    element, lanes = result.element, result.lanes
    with f.when(f.any_lane(is_hard), [result], rare=True) as region:
        slots = [f.stack(element, lanes) for _ in arguments]
        for x, slot in zip(arguments, slots, strict=True):
            f.store(f.splat(x, lanes), slot)
        with f.loop(0, lanes) as lane:
            pointers = [f.at(slot, lane.index, element) for slot in slots]
            values = [f.load(pointer, element) for pointer in pointers]
            f.store(f.call(library_name(function, result), element, *values), pointers[0])
        region.values = [f.select(is_hard, f.load(slots[0], element, lanes), result)]
    return region.values[0]


def _widened(f: Function, x: Val) -> Val:
    return x if x.element == "double" else f.convert("fpext", x, "double")


def _narrowed(f: Function, x: Val, like: Val) -> Val:
    return x if like.element == "double" else f.convert("fptrunc", x, "float")


def _bits(f: Function, x: Val) -> Val:
    return f.convert("bitcast", x, f"i{BITS[x.element]}")


def _reduce(f: Function, x: Val, period: Fraction, parts: int) -> tuple[Val, Val]:
    """Splits `x` into `n * period + r`. Gives n in the low bits of an i64, and r.

    The period is taken off in parts, all but the last exactly, so that r keeps its relative accuracy.
    """
    rounded = fma(f, x, float(1 / period), _ROUNDER)
    n = f.op("fsub", rounded, _ROUNDER)
    for _ in range(parts - 1):
        unit = Fraction(2) ** (math.frexp(period)[1] - _EXACT_BITS)
        x, period = fma(f, n, -float(period // unit * unit), x), period % unit
    return _bits(f, rounded), fma(f, n, -float(period), x)


# Exponentials


def _power_of_two(f: Function, biased: Val) -> Val:
    return f.convert("bitcast", f.op("shl", biased, 52), "double")


def _exponential(f: Function, x: Val, degree: int = 13) -> tuple[Val, Val]:
    """The n and the excess for which `exp(x)` is `2^n * (1 + excess)`."""
    n, r = _reduce(f, x, _LN2, 2)
    series = horner(f, r, [1 / math.factorial(power) for power in range(2, degree + 1)])
    return n, fma(f, series, f.op("fmul", r, r), r)


def exp(f: Function, x: Val) -> Val:
    """The power of two is applied in halves, since 2^1024 is no float64."""
    n, excess = _exponential(f, clamp(f, x, -746, 710))
    biased = f.op("add", n, 2 * 1023)
    half = f.op("lshr", biased, 1)
    scale = _power_of_two(f, half)
    return f.op("fmul", fma(f, excess, scale, scale), _power_of_two(f, f.op("sub", biased, half)))


def sigmoid(f: Function, x: Val) -> Val:
    return f.op("fdiv", 1, f.op("fadd", exp(f, f.op("fsub", 0, x)), 1))


def tanh(f: Function, x: Val) -> Val:
    """`t / (t + 2)` with `t = expm1(2|x|)`, which stays accurate near 0."""
    n, excess = _exponential(f, f.op("fmul", clamp(f, f.intrinsic("fabs", x), high=20), 2))
    scale = _power_of_two(f, f.op("add", n, 1023))
    t = fma(f, excess, scale, f.op("fsub", scale, 1))
    return f.intrinsic("copysign", f.op("fdiv", t, f.op("fadd", t, 2)), x)


def _log_of_single(f: Function, size: Val) -> Val:
    """The logarithm of a float32 that is not negative, as a float64 that is good to 36 bits."""
    exponent, mantissa = exponent_and_mantissa(f, size)
    mantissa = _widened(f, mantissa)
    whole = f.select(f.op("fcmp olt", size, math.inf), f.convert("sitofp", exponent, "float"), size)
    whole = f.select(f.op("fcmp oeq", size, 0), -math.inf, whole)
    s = f.op("fdiv", f.op("fsub", mantissa, 1), f.op("fadd", mantissa, 1))
    series = horner(f, f.op("fmul", s, s), [2 / power for power in range(1, 15, 2)])  # of 2 atanh(s)
    return fma(f, _widened(f, whole), float(_LN2), f.op("fmul", series, s))


def pow(f: Function, x: Val, y: Val) -> Val:
    """A power of float32 values, which is exact wherever float32 can hold it."""
    x, y = f.alike(x, y)
    size = f.intrinsic("fabs", x)
    logarithm = f.op("fmul", _log_of_single(f, size), _widened(f, y))
    n, excess = _exponential(f, clamp(f, logarithm, -104, 89), degree=8)
    scale = _power_of_two(f, f.op("add", n, 1023))
    is_one = f.op("or", f.op("fcmp oeq", size, 1), f.op("fcmp oeq", y, 0))
    result = f.select(is_one, 1, _narrowed(f, fma(f, excess, scale, scale), x))
    is_fraction, half = f.op("fcmp une", f.intrinsic("rint", y), y), f.op("fmul", y, 0.5)
    is_even = f.op("fcmp oeq", f.intrinsic("rint", half), half)
    result = f.select(f.op("or", is_fraction, is_even), result, f.intrinsic("copysign", result, x))
    is_negative = f.op("and", f.op("fcmp olt", x, 0), f.op("fcmp ogt", x, -math.inf))
    return f.select(f.op("and", is_negative, is_fraction), math.nan, result)


def rem(f: Function, x: Val, y: Val) -> Val:
    """The exact remainder of float32 values."""
    x, y = f.alike(x, y)
    a, b = (f.intrinsic("fabs", value) for value in (x, y))
    quotient, rest = _divided(f, _widened(f, a), _widened(f, b))
    if f.is_wasm:
        with f.when(f.any_lane(f.op("fcmp ogt", quotient, 2**28)), [rest], rare=True) as region:
            rest = _widened(f, a)
            for power in range(252, -1, -28):  # long division, as no quotient reaches 2^280
                rest = _divided(f, rest, f.op("fmul", _widened(f, b), 2.0**power))[1]
            region.values = [rest]
        rest = region.values[0]
    rest = _narrowed(f, rest, x)
    result = f.select(f.op("fcmp olt", a, b), x, f.intrinsic("copysign", rest, x))
    return result if f.is_wasm else _or_library(f, "rem", result, f.op("fcmp ogt", quotient, 2**28), x, y)


def _divided(f: Function, a: Val, b: Val) -> tuple[Val, Val]:
    """The whole quotient and the remainder, which are exact for 24-bit numbers up to a quotient of 2^28."""
    quotient = f.intrinsic("floor", f.op("fdiv", a, b))
    return quotient, f.op("fsub", a, f.op("fmul", quotient, b))


# Trigonometry


def _reduce_huge(f: Function, size: Val, n: Val, r: Val) -> list[Val]:
    """`n` and `r` of `_reduce` by quarter turns, put right for float32 angles beyond `_MOST_PERIODS`.

    Such an angle is an integer times 2^e. Whole turns drop out, so 96 bits of 1 / 2pi from the e-th suffice.
    """
    is_huge = f.op("and", f.op("fcmp ogt", size, _MOST_PERIODS), f.op("fcmp olt", size, math.inf))
    with f.when(f.any_lane(is_huge), [n, r], rare=True) as region:
        bits = f.convert("zext", _bits(f, size), "i64")
        e, integer = f.op("sub", f.op("lshr", bits, 23), 150), f.op("or", f.op("and", bits, 2**23 - 1), 2**23)
        words = [constant(2 ** (64 * count) // (4 * _HALF_PI)) for count in (1, 2, 3, 4)]
        near = [f.select(f.op("icmp slt", e, 64), *words[k : k + 2]) for k in range(3)]
        high, low = (f.intrinsic("fshl", *near[k : k + 2], e) for k in (0, 1))
        carry = f.op("lshr", f.op("mul", integer, f.op("lshr", low, 32)), 32)
        turns = f.op("add", f.op("mul", integer, high), carry)  # in units of 2^-64
        quarters = f.op("lshr", f.op("add", turns, 2**61), 62)
        rest = f.convert("sitofp", f.op("shl", turns, 2), "double")
        rest = f.op("fmul", rest, float(_HALF_PI / 2**64))
        region.values = [f.select(is_huge, quarters, n), f.select(is_huge, rest, r)]
    return region.values


def _circular(f: Function, x: Val) -> tuple[Val, Val, Val]:
    """The quarter turns in `|x|`, in an integer's low bits, and the sine and cosine of what is left."""
    is_single = x.element == "float"
    n, r = _reduce(f, _widened(f, f.intrinsic("fabs", x)), _HALF_PI, 2 if is_single else 4)
    if is_single and f.is_wasm:
        n, r = _reduce_huge(f, f.intrinsic("fabs", x), n, r)
    n, r = f.convert("trunc", n, "i32") if is_single else n, _narrowed(f, r, x)
    square = f.op("fmul", r, r)
    terms = [(-1) ** (power // 2) / math.factorial(power) for power in range(11 if is_single else 18)]
    return (
        n,
        fma(f, horner(f, square, terms[3::2]), f.op("fmul", square, r), r),
        horner(f, square, terms[::2]),
    )


def _is_odd(f: Function, n: Val) -> Val:
    return f.op("icmp ne", f.op("and", n, 1), 0)


def _signed(f: Function, function: str, x: Val, value: Val, half_turns: Val) -> Val:
    """The function of `x`, from a value that is right but for a sign that each half turn flips."""
    top = BITS[x.element] - 1
    sign = f.op("shl", half_turns, top)
    if function != "cos":
        sign = f.op("xor", sign, f.op("and", _bits(f, x), 1 << top))
    result = f.convert("bitcast", f.op("xor", _bits(f, value), sign), x.element)
    if x.element == "float" and f.is_wasm:
        return result
    return _or_library(f, function, result, f.op("fcmp ogt", f.intrinsic("fabs", x), _MOST_PERIODS), x)


def sin(f: Function, x: Val) -> Val:
    n, sine, cosine = _circular(f, x)
    return _signed(f, "sin", x, f.select(_is_odd(f, n), cosine, sine), f.op("lshr", n, 1))


def cos(f: Function, x: Val) -> Val:
    n, sine, cosine = _circular(f, x)
    return _signed(f, "cos", x, f.select(_is_odd(f, n), sine, cosine), f.op("lshr", f.op("add", n, 1), 1))


def tan(f: Function, x: Val) -> Val:
    n, sine, cosine = _circular(f, x)
    is_odd = _is_odd(f, n)
    ratio = f.op("fdiv", f.select(is_odd, cosine, sine), f.select(is_odd, sine, cosine))
    return _signed(f, "tan", x, ratio, n)
