"""Random numbers as a hash of a seed and of each element's position.

They are ordinary arithmetic. So every target draws alike, a gradient sees the draws of its forward pass,
and no pass can merge two draws or move one out of a loop unless their seeds are the same.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from cellfuse.ir import ops
from cellfuse.ir.graph import FLOAT64, Operand, Shape, Value
from cellfuse.ir.symbolic import product

UINT32, UINT64 = np.dtype(np.uint32), np.dtype(np.uint64)
_GOLDEN = 0x9E3779B97F4A7C15  # 2**64 over the golden ratio, whose multiples lie far apart

# The finalisers of MurmurHash3: the shift before each multiplication, with its factor, and the last shift.
_FINALISERS = {
    UINT32: ([(16, 0x85EBCA6B), (13, 0xC2B2AE35)], 16),
    UINT64: ([(33, 0xFF51AFD7ED558CCD), (33, 0xC4CEB9FE1A85EC53)], 33),
}


def _mixed(x: Value) -> Value:
    """A one-to-one function in which each bit of the input changes half of the output's."""
    rounds, last = _FINALISERS[x.dtype]
    for shift, factor in rounds:
        x = (x ^ ops.elementwise("shr", x, shift)) * factor
    return x ^ ops.elementwise("shr", x, last)


def derived(seed: Value, number: Operand) -> Value:
    """A uint64 seed that is independent of `seed`, and of what any other `number` derives from it."""
    return _mixed((seed + 1) * _GOLDEN + number)


def _halves(seed: Value) -> tuple[Value, Value]:
    return ops.cast(seed & 0xFFFFFFFF, UINT32), ops.cast(
        ops.elementwise("shr", seed, 32) & 0xFFFFFFFF, UINT32
    )


def _hashed(shape: Shape, first: Value, second: Value) -> Value:
    positions = ops.cast(ops.reshape(ops.iota(product(shape)), shape), UINT32)
    return _mixed(_mixed(positions ^ first) + second)


def bits(shape: Shape, seed: Value, stream: int = 0) -> Value:
    """Uniform uint32 numbers, from a scalar that `derived` made. Each `stream` of it is independent."""
    low, high = _halves(seed)
    return _hashed(shape, low, high + stream * _GOLDEN % 2**32)


def bits_at_step(shape: Shape, seed: Value, stream: int, steps: Sequence[Value]) -> Value:
    """Like `bits`, for any int64 as the seed, and anew for each number of a step."""
    low, high = _halves(seed)
    first = _mixed(_mixed(_mixed(low) + stream) ^ high)
    for step in steps:
        first = _mixed(first + ops.cast(step, UINT32))
    return _hashed(shape, first, _mixed(first + low))


def _fraction(draws: Value, count: int, dtype: np.dtype) -> Value:
    """The top `count` bits, of at most 31, as a number from 0 up to 1. Signed integers convert faster."""
    top = ops.cast(ops.elementwise("shr", draws, 32 - count), np.dtype(np.int32))
    return ops.cast(top, dtype) * 2.0**-count


def uniform(shape: Shape, dtype: np.dtype, seed: Value, stream: int = 0) -> Value:
    """float32 or float64 numbers from 0 up to, and not including, 1. It uses `stream` and the next."""
    if dtype != FLOAT64:
        return _fraction(bits(shape, seed, stream), 24, dtype)
    coarse, fine = (_fraction(bits(shape, seed, stream + n), 27 - n, dtype) for n in range(2))
    return coarse + fine * 2.0**-27


def normal(shape: Shape, dtype: np.dtype, seed: Value) -> Value:
    """Standard normal float32 or float64 numbers, by the method of Box and Muller."""
    if dtype == FLOAT64:
        positive = 1 - uniform(shape, dtype, seed)
    else:  # 31 bits reach 6.6 deviations, where 24 would stop at 5.8
        positive = _fraction(bits(shape, seed), 31, dtype) + 2.0**-32
    angle = (uniform(shape, dtype, seed, 2) - 0.5) * math.pi
    return ops.sqrt(ops.absolute(2 * ops.log(positive))) * ops.elementwise("sin", angle)


def dropped(x: Value, ratio: Value, draws: Value) -> tuple[Value, Value]:
    """Dropout by the `bits` in `draws`, and which elements it keeps. `ratio` is a float64 scalar below 1."""
    kept = draws >= ops.cast(ratio * float(2**32), UINT32)
    return ops.where(kept, x * ops.cast(1 / (1 - ratio), x.dtype), 0), kept
