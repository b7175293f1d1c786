"""Dropout from a hash of each element's position, so that every target draws alike."""

from __future__ import annotations

import numpy as np

from cellfuse.ir import ops
from cellfuse.ir.graph import FLOAT64, Value

_UINT32 = np.dtype(np.uint32)


def _mixed(x: Value) -> Value:
    """MurmurHash3's finaliser: each bit of the input changes half of the output's."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        x = (x ^ ops.elementwise("shr", x, shift)) * factor
    return x ^ ops.elementwise("shr", x, 16)


def dropout(x: Value, ratio: Value, seed: Value, stream: int) -> Value:
    """`ratio` is a float64 scalar and `seed` an int64. Each `stream` of a seed is independent."""
    low, high = (ops.cast(part & 0xFFFFFFFF, _UINT32) for part in (seed, ops.elementwise("shr", seed, 32)))
    first = _mixed(_mixed(_mixed(low) + stream) ^ high)
    positions = ops.cast(ops.reshape(ops.iota(x.size), x.shape), _UINT32)
    draws = _mixed(_mixed(positions ^ first) + _mixed(first + low))
    kept = draws >= ops.cast(ops.cast(ratio, FLOAT64) * float(2**32), _UINT32)
    return ops.where(kept, x * ops.cast(1 / (1 - ratio), x.dtype), 0)
