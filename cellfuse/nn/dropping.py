"""Dropout, alone and between the layers of a cell."""

from __future__ import annotations

from collections.abc import Callable
from sys import modules
from typing import Any

import numpy as np

from cellfuse.base.options import Options
from cellfuse.frontend.python.array import TracedArray, is_numeric, value_of, widened
from cellfuse.frontend.python.trace import current, running
from cellfuse.functions.arguments import Static
from cellfuse.functions.programs import Programs
from cellfuse.ir import ops, random
from cellfuse.ir.graph import FLOAT64, INT64, Value
from cellfuse.ir.primitives import require
from cellfuse.nn.operation import floats, named
from cellfuse.runtime.arrays.dynamo import DYNAMO, is_watched, unwatched

_programs = Programs("auto", Options(), "library")


def dropout(x: Any, ratio: float, seed: int | None = None) -> Any:
    """Sets the share `ratio` of the elements to 0, and scales the others by `1 / (1 - ratio)`.

    Each call and each step of a scan draws anew. A `seed` fixes the draws, on every target. Without one,
    they follow PyTorch's generator if the call has tensors.
    """
    if DYNAMO in modules and is_watched():
        return unwatched(dropout, x, ratio, seed)
    if running.get() is None:
        return _programs.call(
            dropout, (np.asarray(x) if isinstance(x, list | tuple) else x, ratio, as_argument(seed)), {}
        )
    with named("dropout"):
        value = floats(value_of(x), "x")
        return TracedArray(ops.cast(dropping(ratio, "ratio", seed, True)(widened(value), 0), value.dtype))


def as_argument(seed: Any) -> Any:
    """A seed as an argument of a program. One that is no number is left for the trace to refuse."""
    return seed % 2**63 if type(seed) is int else seed if is_numeric(seed) else Static(seed)


def dropping(ratio: Any, name: str, seed: Any, is_needed: bool) -> Callable[[Value, int], Value]:
    """Checks the settings, and gives dropout as a function of a value and of the number of its use."""
    fits = is_numeric(ratio) and ratio >= 0 and ratio < 1
    require(bool(fits), f"{name} is {ratio!r}, but must be from 0 up to, and not including, 1")
    seed = seed % 2**63 if type(seed) is int else seed
    require(
        seed is None or (is_numeric(seed) and value_of(seed).dtype.kind in "iu" and not value_of(seed).rank),
        f"seed is {seed!r}, not a whole number",
    )
    if not is_needed or ratio == 0:
        return lambda x, stream: x
    number = current().fresh_seed() if seed is None else value_of(seed, INT64)

    def drop(x: Value, stream: int) -> Value:
        draws = random.bits_at_step(x.shape, number, stream, current().step_numbers())
        return random.dropped(x, ops.cast(value_of(ratio, FLOAT64), FLOAT64), draws)[0]

    return drop
