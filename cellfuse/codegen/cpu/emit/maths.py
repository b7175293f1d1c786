"""Vector functions that compute in float32, each under its own name. NaN goes through each of them.

The polynomials are minimax fits over the reduced ranges.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from cellfuse.codegen.cpu.emit.builder import Function, Operand, Val, constant

_LN2 = math.log(2)
_LN2_HIGH = 0.693359375  # few enough bits that its multiples are exact
_LOG10_2_HIGH = 0.301025390625  # likewise
_ROUNDER = 1.5 * 2**23 + 127  # adding it rounds to an integer, and leaves that biased in the lowest bits

# (exp(r) - 1 - r) / r^2 for |r| <= ln(2) / 2
_EXP_COARSE = (0.499992251, 0.166671187, 0.0418909863, 0.00831243023)
_EXP = (0.49999997, 0.16666542, 0.0416672044, 0.00836664718, 0.0013882498)
# (2 atanh(s) / s - 2) / s^2 in s^2, for |s| <= 0.1716
_LOG = (0.666667759, 0.399775267, 0.298721552)
# erf(x) / x - 1 in x^2, for |x| <= 1, and log(erfc(x)) for 1 <= x <= 4
_ERF_NEAR = (
    0.128379166,
    -0.37612626,
    0.112836003,
    -0.0268544443,
    0.00518953428,
    -0.000802083116,
    7.88908801e-05,
)
_ERF_FAR = (
    -0.000353717187,
    -1.12704003,
    -0.638225675,
    -0.10303738,
    0.0218053237,
    -0.00293960865,
    0.000185574143,
)
# (atan(x) / x - 1) / x^2 in x^2, for |x| <= 1
_ATAN = (
    -0.333332991,
    0.199985483,
    -0.142642417,
    0.109521856,
    -0.0840344982,
    0.057957583,
    -0.0311778335,
    0.0109145982,
    -0.00179361981,
)
# (asin(x) / x - 1) / x^2 in x^2, for |x| <= 1/2: `numpy.polynomial.Chebyshev.interpolate` at degree 5
_ASIN = (0.166666663, 0.0750009454, 0.0445994015, 0.031100663, 0.0171492372, 0.0336908487)
# (sinh(x) / x - 1) / x^2 in x^2, for |x| <= 1: its Taylor series
_SINH = tuple(1 / math.factorial(power) for power in (3, 5, 7, 9))


def fma(f: Function, a: Operand, b: Operand, c: Operand) -> Val:
    return f.intrinsic("fmuladd", a, b, c)


def horner(f: Function, x: Val, coefficients: Sequence[float]) -> Val:
    result = fma(f, x, coefficients[-1], coefficients[-2])
    for coefficient in coefficients[-3::-1]:
        result = fma(f, result, x, coefficient)
    return result


def clamp(f: Function, x: Val, low: float | None = None, high: float = math.inf) -> Val:
    if low is not None:
        x = f.select(f.op("fcmp ogt", low, x), low, x)
    return f.select(f.op("fcmp olt", high, x), high, x)


def _reduce(f: Function, x: Val, rate: float, exact: bool) -> tuple[Val, Val]:
    """Splits `rate * x` into `n * ln(2) + rate * r`. Gives n + 127 in the low bits of an i32, and r."""
    rounded = fma(f, x, rate / _LN2, _ROUNDER)
    n = f.op("fsub", rounded, _ROUNDER)
    for part in (_LN2_HIGH, _LN2 - _LN2_HIGH) if exact else (_LN2,):
        x = fma(f, n, -part / rate, x)
    return f.convert("bitcast", rounded, "i32"), x


def _power_of_two(f: Function, biased: Val) -> Val:
    return f.convert("bitcast", f.op("shl", biased, 23), "float")


def _series(f: Function, r: Val, coefficients: Sequence[float], rate: float = 1) -> Val:
    """`expm1(rate * r) / rate`, in pairs of terms: a recurrence waits for the longest chain."""
    c = [coefficient * rate ** (power + 1) for power, coefficient in enumerate(coefficients)]
    square = f.op("fmul", r, r)
    upper = fma(f, r, c[3], c[2])
    if len(c) > 4:
        upper = fma(f, square, c[4], upper)
    return fma(f, fma(f, upper, square, fma(f, r, c[1], c[0])), square, r)


def _scaled_up(f: Function, biased: Val, excess: Val) -> Val:
    """`(1 + excess) * 2^n`, for an `n` from `_reduce`. One instruction does it, or else two halves of 2^n."""
    if f.has_avx512 and excess.lanes == 16:
        power = f.op("fsub", f.convert("bitcast", biased, "float"), _ROUNDER)
        x, every_lane, usual_rounding = f.op("fadd", excess, 1), constant(-1, "i16"), constant(4, "i32")
        operands = (x, power, x, every_lane, usual_rounding)
        return f.call("llvm.x86.avx512.mask.scalef.ps.512", "float", *operands, lanes=16, pure=True)
    n = f.op("sub", biased, 0x4B400000 - 127)
    half = f.op("lshr", n, 1)
    scale = _power_of_two(f, half)
    return f.op("fmul", fma(f, excess, scale, scale), _power_of_two(f, f.op("sub", n, half)))


def exp(f: Function, x: Val) -> Val:
    biased, r = _reduce(f, clamp(f, x, -104, 89), 1, exact=True)
    return _scaled_up(f, biased, _series(f, r, _EXP))


def exp2(f: Function, x: Val) -> Val:
    """Two to the power `x`, which is exact at whole numbers."""
    biased, r = _reduce(f, clamp(f, x, -150, 129), _LN2, exact=False)
    return _scaled_up(f, biased, _series(f, f.op("fmul", r, _LN2), _EXP))


def expm1(f: Function, x: Val) -> Val:
    biased, r = _reduce(f, clamp(f, x, -20, 89), 1, exact=True)
    half_scale = _power_of_two(f, f.op("sub", biased, 1))
    result = f.op("fmul", fma(f, _series(f, r, _EXP), half_scale, f.op("fsub", half_scale, 0.5)), 2)
    return f.select(f.op("fcmp olt", f.intrinsic("fabs", x), 2**-30), x, result)


def sigmoid(f: Function, x: Val) -> Val:
    biased, r = _reduce(f, clamp(f, x, -88, 87), -1, exact=False)
    scale = _power_of_two(f, biased)
    negated = f.pure(f"fneg {scale}", "float", scale.lanes, scale)
    one = f.select(f.op("fcmp olt", x, -87), *f.alike(0, 1, x)[:2]) if f.is_wasm else 1  # gives no denormal
    return f.op("fdiv", one, fma(f, _series(f, r, _EXP_COARSE, -1), negated, f.op("fadd", scale, 1)))


def tanh(f: Function, x: Val) -> Val:
    """`t / (t + 1)` with `t = expm1(2x) / 2`, which stays accurate near 0."""
    biased, r = _reduce(f, clamp(f, x, -10, 10), 2, exact=False)
    scale = _power_of_two(f, biased)
    t = fma(f, _series(f, r, _EXP, 2), scale, fma(f, scale, 0.5, -0.5))
    return f.op("fdiv", t, f.op("fadd", t, 1))


def exponent_and_mantissa(f: Function, x: Val) -> tuple[Val, Val]:
    """Splits a positive number so that the mantissa is within a factor of sqrt(2) of 1."""
    if f.is_wasm:
        is_denormal = f.op("fcmp olt", x, 2**-126)
        x = f.select(is_denormal, f.op("fmul", x, 2**23), x)
    bits = f.convert("bitcast", x, "i32")
    exponent = f.op("ashr", f.op("sub", bits, 0x3F3504F3), 23)
    mantissa = f.convert("bitcast", f.op("sub", bits, f.op("shl", exponent, 23)), "float")
    return f.select(is_denormal, f.op("sub", exponent, 23), exponent) if f.is_wasm else exponent, mantissa


def _logarithm(f: Function, x: Val, combine: Callable[[Val, Val], Val]) -> Val:
    """A logarithm, which `combine` makes of the binary exponent and the mantissa's natural logarithm."""
    exponent, mantissa = exponent_and_mantissa(f, x)
    m = f.op("fsub", mantissa, 1)
    s = f.op("fdiv", m, f.op("fadd", mantissa, 1))
    square = f.op("fmul", s, s)
    correction = f.op("fsub", f.op("fmul", horner(f, square, _LOG), square), m)
    result = combine(f.convert("sitofp", exponent, "float"), fma(f, s, correction, m))
    result = f.select(f.op("fcmp oeq", x, math.inf), x, result)
    special = f.select(f.op("fcmp oeq", x, 0), *f.alike(-math.inf, math.nan, x)[:2])
    return f.select(f.op("fcmp ogt", x, 0), result, special)


def log(f: Function, x: Val) -> Val:
    return _logarithm(f, x, lambda n, rest: fma(f, n, _LN2, rest))


def log2(f: Function, x: Val) -> Val:
    """The logarithm to base 2, which is exact at powers of two."""
    return _logarithm(f, x, lambda n, rest: fma(f, rest, 1 / _LN2, n))


def log10(f: Function, x: Val) -> Val:
    """The logarithm to base 10. It is exact at powers of ten, as the large, exact term is added last."""

    def combine(n: Val, rest: Val) -> Val:
        small = fma(f, rest, math.log10(math.e), f.op("fmul", n, math.log10(2) - _LOG10_2_HIGH))
        return fma(f, n, _LOG10_2_HIGH, small)

    return _logarithm(f, x, combine)


def log1p(f: Function, x: Val) -> Val:
    """Corrects for what `1 + x` rounds away."""
    total = f.op("fadd", x, 1)
    lost = f.op("fdiv", f.op("fsub", x, f.op("fsub", total, 1)), total)
    return f.op("fadd", log(f, total), f.select(f.op("fcmp ord", lost, lost), lost, 0))


def erf(f: Function, x: Val) -> Val:
    size = clamp(f, f.intrinsic("fabs", x), high=4)
    near = fma(f, horner(f, f.op("fmul", x, x), _ERF_NEAR), x, x)
    biased, r = _reduce(f, horner(f, size, _ERF_FAR), 1, exact=False)
    negated = f.convert("bitcast", f.op("shl", f.op("add", biased, 256), 23), "float")  # -2^n
    far = f.op("fadd", fma(f, _series(f, r, _EXP_COARSE), negated, negated), 1)
    return f.select(f.op("fcmp olt", size, 1), near, f.intrinsic("copysign", far, x))


def atan(f: Function, x: Val) -> Val:
    """The arc tangent. Beyond 1 it is computed as `pi / 2 - atan(1 / x)`."""
    size = f.intrinsic("fabs", x)
    is_far = f.op("fcmp ogt", size, 1)
    r = f.select(is_far, f.op("fdiv", 1, size), size)
    square = f.op("fmul", r, r)
    near = fma(f, f.op("fmul", horner(f, square, _ATAN), square), r, r)
    return f.intrinsic("copysign", f.select(is_far, f.op("fsub", math.pi / 2, near), near), x)


def _arc(f: Function, x: Val) -> tuple[Val, Val]:
    """Whether `|x|` is beyond 1/2, and an angle: `acos(|x|) / 2` if it is, or else `asin(|x|)`."""
    size = f.intrinsic("fabs", x)
    is_far = f.op("fcmp ogt", size, 0.5)
    square = f.select(is_far, fma(f, size, -0.5, 0.5), f.op("fmul", x, x))
    r = f.select(is_far, f.intrinsic("sqrt", square), size)
    return is_far, fma(f, f.op("fmul", horner(f, square, _ASIN), square), r, r)


def asin(f: Function, x: Val) -> Val:
    is_far, angle = _arc(f, x)
    return f.intrinsic("copysign", f.select(is_far, fma(f, angle, -2, math.pi / 2), angle), x)


def acos(f: Function, x: Val) -> Val:
    is_far, angle = _arc(f, x)
    far = f.select(f.op("fcmp olt", x, 0), fma(f, angle, -2, math.pi), f.op("fadd", angle, angle))
    return f.select(is_far, far, f.op("fsub", math.pi / 2, f.intrinsic("copysign", angle, x)))


def _half_exponentials(f: Function, x: Val) -> tuple[Val, Val]:
    """`exp(|x|) / 2`, which is finite for longer than `exp` is, and `exp(-|x|) / 2`."""
    biased, r = _reduce(f, clamp(f, f.intrinsic("fabs", x), high=90), 1, exact=True)
    rising = _scaled_up(f, f.op("sub", biased, 1), _series(f, r, _EXP))
    return rising, f.op("fdiv", 0.25, rising)


def cosh(f: Function, x: Val) -> Val:
    return f.op("fadd", *_half_exponentials(f, x))


def sinh(f: Function, x: Val) -> Val:
    square = f.op("fmul", x, x)
    near = fma(f, f.op("fmul", horner(f, square, _SINH), square), x, x)
    far = f.intrinsic("copysign", f.op("fsub", *_half_exponentials(f, x)), x)
    return f.select(f.op("fcmp olt", square, 1), near, far)


def _area(f: Function, size: Val, excess: Val) -> Val:
    """`log1p(excess)`. For a huge `size` that is `log(2 * size)`, and `excess` may have overflowed."""
    is_huge = f.op("fcmp ogt", size, 2**26)
    result = log1p(f, f.select(is_huge, size, excess))
    return f.select(is_huge, f.op("fadd", result, _LN2), result)


def asinh(f: Function, x: Val) -> Val:
    size, root = f.intrinsic("fabs", x), f.intrinsic("sqrt", fma(f, x, x, 1))
    excess = fma(f, size, f.op("fdiv", size, f.op("fadd", root, 1)), size)
    return f.intrinsic("copysign", _area(f, size, excess), x)


def acosh(f: Function, x: Val) -> Val:
    t = f.op("fsub", x, 1)
    excess = f.op("fadd", t, f.intrinsic("sqrt", fma(f, t, t, f.op("fadd", t, t))))
    return f.select(f.op("fcmp olt", x, 1), math.nan, _area(f, x, excess))


def atanh(f: Function, x: Val) -> Val:
    size = f.intrinsic("fabs", x)
    excess = f.op("fdiv", f.op("fadd", size, size), f.op("fsub", 1, size))
    return f.intrinsic("copysign", f.op("fmul", log1p(f, excess), 0.5), x)
