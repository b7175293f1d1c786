"""Enters functions of IR values in the table of NumPy's functions."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import wraps
from typing import Any

from cellfuse.frontend.python import trees
from cellfuse.frontend.python.array import TracedArray, implements, value_of
from cellfuse.ir import ops
from cellfuse.ir.graph import Value

Builder = Callable[..., Any]


def gives_values(*names: str) -> Callable[[Builder], Builder]:
    """Registers a function that returns an IR value, or a list of them."""

    def register(function: Builder) -> Builder:
        implements(*names)(wraps(function)(lambda *a, **k: trees.mapped(TracedArray, function(*a, **k))))
        return function

    return register


def of_values(*names: str) -> Callable[[Builder], Builder]:
    """Registers a function that takes an IR value first, and returns one or a list of them."""

    def register(function: Builder) -> Builder:
        gives_values(*names)(wraps(function)(lambda x, *a, **k: function(value_of(x), *a, **k)))
        return function

    return register


def along(x: Value, axis: Any) -> tuple[Value, int]:
    """The array and the axis to go along. Without an axis, NumPy flattens the array."""
    return (
        (ops.reshape(x, [x.size]), 0) if axis is None else (x, ops.axis_index(operator.index(axis), x.rank))
    )
