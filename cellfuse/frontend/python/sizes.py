"""Reads the sizes, shapes and axes that NumPy's functions take. Any of their numbers may be traced."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from cellfuse.frontend.python.array import TracedArray, decidable
from cellfuse.frontend.python.trace import current
from cellfuse.ir.primitives import require
from cellfuse.ir.symbolic import Dim


def to_size(size: Any) -> Dim:
    """One integer as a size. It stays symbolic if it can, so that other sizes reuse the code."""
    if not isinstance(size, TracedArray):
        return operator.index(size)
    require(size.dtype.kind in "iu" and not size.ndim, f"a size must be one integer, not {size.value.type}")
    prober, value = current().prober, current().actual(size.value)
    return prober.dims(value if prober.can_probe(value) else decidable(size, "a size"))[0]


def listed(items: Any) -> list[Any]:
    """The items as a list. NumPy takes one integer wherever it takes several."""
    return list(items) if isinstance(items, Sequence) or getattr(items, "ndim", 0) > 0 else [items]


def to_shape(shape: Any) -> list[Dim]:
    return [to_size(size) for size in listed(shape)]


def to_axes(axes: Any) -> list[int] | None:
    return None if axes is None else [operator.index(axis) for axis in listed(axes)]
