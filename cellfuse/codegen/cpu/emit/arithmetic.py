"""Every scalar function and cast of the IR, on scalars and vectors alike."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from cellfuse.codegen.cpu.emit import doubles, maths
from cellfuse.codegen.cpu.emit.builder import BITS, Function, Val, constant, suffix
from cellfuse.codegen.cpu.machine import VECTOR_DOUBLES
from cellfuse.ir.graph import BFLOAT16, BOOL, FLOAT32, FLOAT64, HALVES

_FLOAT_OPCODES = {
    **{name: f"f{name}" for name in ("add", "sub", "mul", "div")},
    **{"eq": "fcmp oeq", "ne": "fcmp une", "lt": "fcmp olt", "le": "fcmp ole"},
}
_FLOAT_INTRINSICS = {"abs": "fabs", "round": "rint", "sqrt": "sqrt", "floor": "floor", "ceil": "ceil"}
_INTEGER_OPCODES = {
    **{name: name for name in ("add", "sub", "mul", "and", "or", "xor")},
    **{"eq": "icmp eq", "ne": "icmp ne", "lt": "icmp {}lt", "le": "icmp {}le"},
}


def stored_as(dtype: np.dtype) -> str:
    """The element type in memory. Half-precision values are only ever held as bits."""
    return "float" if dtype == FLOAT32 else "double" if dtype == FLOAT64 else f"i{dtype.itemsize * 8}"


def literal_value(value: Any, dtype: np.dtype) -> Val:
    if dtype in HALVES:
        return constant(int(np.asarray(value, dtype).view(np.uint16)), "i16")
    return constant(np.asarray(value, dtype).item(), "i1" if dtype == BOOL else stored_as(dtype))


def apply(f: Function, function: str, arguments: Sequence[Val], dtype: np.dtype) -> Val:
    """Emits one scalar function of the IR. `dtype` is the type of the last argument."""
    if function == "where":
        return f.select(*arguments)
    if dtype.kind == "f":
        return _apply_to_floats(f, function, arguments)
    return _apply_to_integers(f, function, arguments, "s" if dtype.kind == "i" else "u")


def multiply_add(f: Function, a: Val, b: Val, total: Val) -> Val:
    if total.element in ("float", "double"):
        return maths.fma(f, a, b, total)
    return f.op("add", f.op("mul", a, b), total)


def reduce_lanes(f: Function, function: str, x: Val, dtype: np.dtype) -> Val:
    while x.lanes > 2:
        halves = [f.shuffle(x, range(start, start + x.lanes // 2)) for start in (0, x.lanes // 2)]
        x = apply(f, function, halves, dtype)
    return x if x.lanes == 1 else apply(f, function, [f.extract(x, 0), f.extract(x, 1)], dtype)


def _apply_to_floats(f: Function, function: str, arguments: Sequence[Val]) -> Val:
    x = arguments[0]
    if function in _FLOAT_OPCODES:
        return f.op(_FLOAT_OPCODES[function], *arguments)
    if function in _FLOAT_INTRINSICS:
        return f.intrinsic(_FLOAT_INTRINSICS[function], x)
    if function == "neg":
        return f.pure(f"fneg {x}", x.element, x.lanes, x)
    if function in ("max", "min"):
        a, b = sorted(arguments, key=lambda value: not value.is_constant)
        picked = f.select(f.op("fcmp ogt" if function == "max" else "fcmp olt", a, b), a, b)  # b, if NaN
        return f.select(f.op("fcmp uno", a, a), a, picked)
    if x.element == "float" and hasattr(maths, function):
        return getattr(maths, function)(f, x)
    if x.element == "float" or function in VECTOR_DOUBLES:
        return getattr(doubles, function)(f, *arguments)
    name, lanes = doubles.library_name(function, x), max(value.lanes for value in arguments)
    # The library reads a denormal's bits but computes with it as zero, and so gives neither answer.
    flushed = [f.select(f.op("fcmp oeq", y, 0), f.op("fmul", y, 0), y) for y in arguments]
    results = [
        f.call(name, x.element, *(f.extract(value, lane) for value in flushed), pure=True)
        for lane in range(lanes)
    ]
    return f.gathered(results, lanes)


def _apply_to_integers(f: Function, function: str, arguments: Sequence[Val], sign: str) -> Val:
    x, y = arguments[0], arguments[-1]
    if function in _INTEGER_OPCODES:
        return f.op(_INTEGER_OPCODES[function].format(sign), x, y)
    if function in ("max", "min"):
        return f.intrinsic(sign + function, x, y)
    if function == "not":
        return f.op("xor", x, -1)
    if function == "neg":
        return f.op("sub", 0, x)
    if function == "abs":
        return f.intrinsic("smax", x, f.op("sub", 0, x)) if sign == "s" else x
    if function in ("shl", "shr"):
        count = f.intrinsic("umin", y, BITS[x.element] - 1)
        if function == "shr" and sign == "s":
            return f.op("ashr", x, count)
        return f.select(f.op("icmp eq", count, y), f.op("shl" if function == "shl" else "lshr", x, count), 0)
    # The processor traps on a division by 0, and on the lowest integer by -1.
    by_zero = f.op("icmp eq", y, 0)
    traps = f.op("or", by_zero, f.op("icmp eq", y, -1)) if sign == "s" else by_zero
    result = _divide(f, function, x, f.select(traps, 1, y), sign, y.is_constant)
    return result if function == "rem" else f.select(traps, f.op("mul", x, y), result)


def _divide(f: Function, function: str, x: Val, y: Val, sign: str, by_constant: bool) -> Val:
    """No processor divides vectors of integers, but a float64 quotient is exact for up to 32 bits."""
    if by_constant or x.element == "i64" or x.lanes == y.lanes == 1:
        return f.op(sign + function, x, y)
    ratio = f.op("fdiv", *(f.convert(f"{sign}itofp", value, "double") for value in (x, y)))
    quotient = f.convert(f"fpto{sign}i", ratio, x.element)
    return quotient if function == "div" else f.op("sub", x, f.op("mul", quotient, y))


def cast(f: Function, x: Val, source: np.dtype, target: np.dtype) -> Val:
    if source == target:
        return x
    if source in HALVES:
        return cast(f, _widen_half(f, x, source), FLOAT32, target)
    if target in HALVES:
        single = cast(f, x, source, FLOAT32)
        if source == FLOAT64:
            single = _rounded_to_odd(f, single, x)
        return _to_bfloat16(f, single) if target == BFLOAT16 else _to_float16(f, single)
    if target == BOOL:
        return apply(f, "ne", f.alike(x, 0), source)
    element, signed = stored_as(target), source.kind == "i"
    if source == BOOL and target.kind == "f":
        return f.select(x, constant(1, element), 0)  # one instruction, where converting takes three
    if source.kind != "f" and target.kind == "f":
        return f.convert("sitofp" if signed else "uitofp", x, element)
    if source.kind != "f":
        return _resize(f, x, element, signed)
    if target.kind == "f":
        return f.convert("fpext" if target == FLOAT64 else "fptrunc", x, element)
    through = "i32" if np.can_cast(target, np.int32) else "i64"
    if target == np.uint64:
        name = f"llvm.fptoui.sat.{suffix('i64', x.lanes)}.{suffix(x.element, x.lanes)}"
        large = f.call(name, "i64", x, lanes=x.lanes, pure=True)
        return f.select(f.op("fcmp olt", x, 0), cast(f, x, source, np.dtype(np.int64)), large)
    whole = f.convert("fptosi", x, through)  # poison when out of range, hence the freeze
    return _resize(f, f.pure(f"freeze {whole}", through, x.lanes, whole), element, True)


def _resize(f: Function, x: Val, element: str, signed: bool) -> Val:
    if x.element == element:
        return x
    return f.convert("trunc" if BITS[element] < BITS[x.element] else "sext" if signed else "zext", x, element)


# Halves are converted in integer arithmetic: LLVM's own conversions call a library that may not be loaded.


def _widen_half(f: Function, x: Val, source: np.dtype) -> Val:
    top = f.op("shl", f.convert("zext", x, "i32"), 16)
    if source == BFLOAT16:
        return f.convert("bitcast", top, "float")
    size = f.op("lshr", f.op("and", top, 0x7FFF0000), 3)
    rebias = f.select(f.op("icmp uge", size, 31 << 23), constant(224 << 23, "i32"), 112 << 23)
    normal = f.convert("bitcast", f.op("add", size, rebias), "float")
    subnormal = f.op("fmul", f.convert("sitofp", size, "float"), 2.0**-37)
    result = f.select(f.op("icmp ult", size, 1 << 23), subnormal, normal)
    return f.intrinsic("copysign", result, f.convert("bitcast", top, "float"))


def _round_off(f: Function, bits: Val, dropped: int) -> Val:
    """Shifts right, with ties to even."""
    odd = f.op("and", f.op("lshr", bits, dropped), 1)
    return f.op("lshr", f.op("add", f.op("add", bits, (1 << dropped - 1) - 1), odd), dropped)


def _to_bfloat16(f: Function, x: Val) -> Val:
    rounded = _round_off(f, f.convert("bitcast", x, "i32"), 16)
    return f.convert("trunc", f.select(f.op("fcmp uno", x, x), 0x7FC0, rounded), "i16")


def _to_float16(f: Function, x: Val) -> Val:
    size = f.intrinsic("fabs", x)
    normal = f.op("sub", _round_off(f, f.convert("bitcast", size, "i32"), 13), 112 << 10)
    subnormal = f.convert("bitcast", f.op("fadd", size, 0.5), "i32")  # in the low bits, rounded
    bits = f.select(f.op("fcmp olt", size, 2.0**-14), subnormal, f.intrinsic("umin", normal, 0x7C00))
    bits = f.select(f.op("fcmp uno", x, x), 0x7E00, bits)
    sign = f.op("and", f.op("lshr", f.convert("bitcast", x, "i32"), 16), 0x8000)
    return f.convert("trunc", f.op("or", bits, sign), "i16")


def _rounded_to_odd(f: Function, single: Val, double: Val) -> Val:
    """Marks an inexact result in its last bit, so that a second rounding is as good as one."""
    back = f.convert("fpext", single, "double")
    overshot = f.op("fcmp ogt", f.intrinsic("fabs", back), f.intrinsic("fabs", double))
    bits = f.op("sub", f.convert("bitcast", single, "i32"), f.convert("zext", overshot, "i32"))
    inexact = f.convert("zext", f.op("fcmp one", back, double), "i32")
    return f.convert("bitcast", f.op("or", bits, inexact), "float")
