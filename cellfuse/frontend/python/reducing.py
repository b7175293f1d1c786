"""NumPy's reductions, orderings and products, on traced arrays."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cellfuse.frontend.operators import products, reductions
from cellfuse.frontend.python.array import TracedArray, implements, traced, value_of, widened
from cellfuse.frontend.python.builders import Builder, along, gives_values, of_values
from cellfuse.frontend.python.sizes import listed, to_axes
from cellfuse.frontend.python.ufuncs import promoted, refuse_keywords
from cellfuse.ir import ops
from cellfuse.ir.graph import BOOL, FLOAT64, INT64, Value, is_float
from cellfuse.ir.primitives import Ints, require
from cellfuse.ir.symbolic import Dim, product

# Reductions


def _summed_in(x: Value, dtype: Any) -> np.dtype:
    return np.zeros(0, x.dtype).sum().dtype if dtype is None else np.dtype(dtype)


def _averaged_in(x: Value, dtype: Any) -> np.dtype:
    return np.dtype(dtype) if dtype is not None else x.dtype if is_float(x.dtype) else FLOAT64


def _reduced_axes(x: Value, axis: Any) -> Ints:
    named = to_axes(axis)
    axes = ops.axis_indices(named, x.rank)
    require(named is None or len(named) == len(axes), f"the axes {axis} name one axis twice")
    return axes


def _accumulation(function: Builder, result: Callable[[Value, Any], np.dtype]) -> Builder:
    def reduction(
        x: Value, axis: Any = None, dtype: Any = None, *, keepdims: Any = False, **more: Any
    ) -> Value:
        refuse_keywords(more.keys() - {"ddof"})
        dtype, axes = result(x, dtype), _reduced_axes(x, axis)
        return ops.cast(function(widened(ops.cast(x, dtype)), axes, bool(keepdims), **more), dtype)

    return reduction


def _count(x: Value, axes: Ints) -> Dim:
    return product(x.shape[axis] for axis in axes)


def _mean(x: Value, axes: Ints, keepdims: bool) -> Value:
    """NumPy sums in the type that it is asked for, even an integer one, and divides in floats."""
    total = ops.sum(x, axes, keepdims)
    return ops.cast(total, _averaged_in(x, None)) / _count(x, axes)


def _variance(x: Value, axes: Ints, keepdims: bool, ddof: Any = 0) -> Value:
    require(x.dtype.kind == "f", f"a variance is computed in floats, not in {x.dtype}")
    centred = x - ops.mean(x, axes, keepdims=True)
    freedom = ops.maximum(ops.scalar(_count(x, axes), x.dtype) - value_of(ddof, x.dtype), 0)
    return ops.sum(centred * centred, axes, keepdims) / freedom


of_values("sum")(_accumulation(ops.sum, _summed_in))
of_values("prod")(_accumulation(lambda *arguments: ops.reduce("mul", *arguments), _summed_in))
of_values("mean")(_accumulation(_mean, _averaged_in))
of_values("var")(_accumulation(_variance, _averaged_in))
of_values("std")(_accumulation(lambda *a, **k: ops.sqrt(_variance(*a, **k)), _averaged_in))


def _extreme(function: str, dtype: np.dtype | None = None) -> Builder:
    def reduction(x: Value, axis: Any = None, *, keepdims: Any = False, **more: Any) -> Value:
        refuse_keywords(more)
        x, axes = x if dtype is None else ops.cast(x, dtype), _reduced_axes(x, axis)
        require(dtype is not None or all(x.shape[a] != 0 for a in axes), f"{x.type} has no {function} there")
        return ops.cast(ops.reduce(function, widened(x), axes, bool(keepdims)), x.dtype)

    return reduction


of_values("max", "amax")(_extreme("max"))
of_values("min", "amin")(_extreme("min"))
of_values("any")(_extreme("max", BOOL))
of_values("all")(_extreme("min", BOOL))


def _ordered(x: Value) -> Value:
    return ops.cast(x, INT64) if x.dtype == BOOL else widened(x)


def _position_of(function: Builder) -> Builder:
    def position(x: Value, axis: Any = None, *, keepdims: Any = False) -> Value:
        line, dimension = along(_ordered(x), axis)
        found = function(line, axis=dimension, keepdims=keepdims)
        return ops.reshape(found, [1] * x.rank) if keepdims and axis is None else found

    return position


of_values("argmax")(_position_of(reductions.arg_max))
of_values("argmin")(_position_of(reductions.arg_min))


@of_values("argsort")
def argsort(x: Value, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Value:
    return ops.argsort(*along(_ordered(x), axis))


@of_values("sort")
def sort(x: Value, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Value:
    x, axis = along(x, axis)
    return ops.take_along_axis(x, argsort(x, axis), axis)


def running(
    function: str, x: Value, axis: Any, dtype: Any, exclusive: bool = False, reverse: bool = False
) -> Value:
    (x, axis), dtype = along(x, axis), _summed_in(x, dtype)
    return ops.cast(ops.cumulative(function, widened(ops.cast(x, dtype)), axis, exclusive, reverse), dtype)


of_values("cumsum")(lambda x, axis=None, dtype=None: running("add", x, axis, dtype))
of_values("cumprod")(lambda x, axis=None, dtype=None: running("mul", x, axis, dtype))


@implements("norm")
def norm(x: TracedArray, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Any:
    vector = (x.ndim if axis is None else len(listed(axis))) == 1
    require(
        ord is None or (ord in (1, 2, math.inf) if vector else ord == "fro"),
        f"no traced norm has ord={ord!r}",
    )
    x = x.astype(_averaged_in(x.value, None))
    if ord in (1, math.inf):
        is_sum = ord == 1 or 0 in x.value.shape  # the norm of nothing is 0
        return (abs(x).sum if is_sum else abs(x).max)(axis, keepdims=keepdims)
    return np.sqrt((x * x).sum(axis, keepdims=keepdims))


# Products


@gives_values("einsum")
def einsum(subscripts: str, *operands: Any, optimize: Any = False) -> Value:
    values = promoted(operands)
    return ops.cast(products.einsum(*map(_ordered, values), equation=subscripts), values[0].dtype)


@gives_values("tensordot")
def tensordot(a: Any, b: Any, axes: Any = 2) -> Value:
    x, y = promoted([a, b])
    pairs = axes if isinstance(axes, Sequence) else (range(-operator.index(axes), 0), range(axes))
    ours, theirs = (
        [ops.axis_index(n, z.rank) for n in to_axes(ns) or ()] for z, ns in zip((x, y), pairs, strict=True)
    )
    require(len(ours) == len(theirs), f"the axes {axes} do not pair off")
    right = [ours[theirs.index(axis)] if axis in theirs else x.rank + axis for axis in range(y.rank)]
    result = [label for label in (*range(x.rank), *right) if label not in ours]
    return ops.cast(ops.dot(_ordered(x), range(x.rank), _ordered(y), right, result), x.dtype)


@gives_values("dot")
def dot(a: Any, b: Any) -> Value:
    a, b = TracedArray(value_of(a)), TracedArray(value_of(b))
    return tensordot(a, b, (-1, max(b.ndim - 2, 0)) if a.ndim and b.ndim else 0)


gives_values("outer")(lambda a, b: tensordot(traced(a).ravel(), traced(b).ravel(), 0))
gives_values("vdot")(lambda a, b: tensordot(traced(a).ravel(), traced(b).ravel(), 1))
gives_values("inner")(lambda a, b: tensordot(a, b, (-1, -1)))
