"""The instructions that make and multiply the words of `ir/narrow.py`."""

from __future__ import annotations

from collections.abc import Sequence

from cellfuse.codegen.cpu.emit.builder import Function, Val, constant, type_of
from cellfuse.codegen.cpu.machine import Machine
from cellfuse.ir.narrow import PAIRS, SIGNED_BYTES

_LEAST_LANES = 4  # no instruction is narrower
_BYTE_STEPS = {
    4: ("ssse3.pmadd.ub.sw.128", "sse2.pmadd.wd"),
    8: ("avx2.pmadd.ub.sw", "avx2.pmadd.wd"),
    16: ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"),
}


def recode(f: Function, function: str, arguments: Sequence[Val]) -> Val:
    if function != "pair":
        return f.convert("bitcast", arguments[0], "i32" if function == "bits" else "float")
    lanes = max(x.lanes for x in arguments)
    wide = max(lanes, _LEAST_LANES)
    low, high = (_resized(f, x, wide) for x in arguments)
    both = f.call(
        f"llvm.x86.avx512bf16.cvtne2ps2bf16.{wide * 32}", "bfloat", high, low, lanes=2 * wide, pure=True
    )
    order = [n // 2 + n % 2 * wide for n in range(2 * wide)]
    return _resized(f, _viewed(f, f.shuffle(f.convert("bitcast", both, "i16"), order), "i32", wide), lanes)


def widen_float16(f: Function, x: Val) -> Val:
    return f.convert("fpext", f.convert("bitcast", x, "half"), "float")


def add_products(f: Function, machine: Machine, term: str, left: Val, right: Val, total: Val) -> Val:
    """Adds to each lane of `total` the products of the numbers in two words."""
    lanes = max(total.lanes, _LEAST_LANES)
    so_far, a, b = (_resized(f, x, lanes) for x in (total, left, right))
    if term == PAIRS.term:
        pairs = [_viewed(f, x, "bfloat", 2 * lanes) for x in (a, b)]
        result = f.call(f"llvm.x86.avx512bf16.dpbf16ps.{lanes * 32}", "float", so_far, *pairs, lanes=lanes)
    elif term == SIGNED_BYTES.term:
        quads = [_viewed(f, x, "i8", 4 * lanes) for x in (a, b)]
        result = f.call("llvm.aarch64.neon.sdot.v4i32.v16i8", "i32", so_far, *quads, lanes=lanes)
    elif machine.has_vnni:
        result = f.call(f"llvm.x86.avx512.vpdpbusd.{lanes * 32}", "i32", so_far, a, b, lanes=lanes)
    else:
        result = f.op("add", so_far, _small_byte_products(f, a, b))
    return _resized(f, result, total.lanes)


def _small_byte_products(f: Function, a: Val, b: Val) -> Val:
    """Goes through 16 bits, which hold two products only if the unsigned bytes are below 128."""
    lanes = a.lanes
    first, second = _BYTE_STEPS[lanes]
    quads = [_viewed(f, x, "i8", 4 * lanes) for x in (a, b)]
    pairs = f.call(f"llvm.x86.{first}", "i16", *quads, lanes=2 * lanes)
    return f.call(f"llvm.x86.{second}", "i32", pairs, f.splat(constant(1, "i16"), 2 * lanes), lanes=lanes)


def _viewed(f: Function, x: Val, element: str, lanes: int) -> Val:
    return f.pure(f"bitcast {x} to {type_of(element, lanes)}", element, lanes, x)


def _resized(f: Function, x: Val, lanes: int) -> Val:
    """The first lanes of `x`, or `x` repeated."""
    if x.lanes in (1, lanes):
        return f.splat(x, lanes)
    return f.extract(x, 0) if lanes == 1 else f.shuffle(x, [n % x.lanes for n in range(lanes)])
