"""NumPy's functions on traced arrays, under NumPy's names and parameters."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import numpy as np

from cellfuse.frontend.operators import indexing, products, reductions, shapes, slicing
from cellfuse.frontend.python import trees
from cellfuse.frontend.python.array import (
    NUMPY,
    NeedsContentsError,
    TracedArray,
    from_size,
    implements,
    listed,
    to_axes,
    to_shape,
    to_size,
    traced,
    value_of,
    widened,
)
from cellfuse.frontend.python.steps import TracedSteps, prefer_packed
from cellfuse.frontend.python.ufuncs import example, promoted
from cellfuse.ir import ops, scope
from cellfuse.ir.graph import BOOL, FLOAT64, INT64, Value, is_float
from cellfuse.ir.primitives import require
from cellfuse.ir.symbolic import ceildiv, minimum

Builder = Callable[..., Any]


def _gives_values(*names: str) -> Callable[[Builder], Builder]:
    """For a function that gives an IR value, or a list of them."""

    def register(function: Builder) -> Builder:
        implements(*names)(wraps(function)(lambda *a, **k: trees.mapped(TracedArray, function(*a, **k))))
        return function

    return register


def _of_values(*names: str) -> Callable[[Builder], Builder]:
    """For one that also takes an IR value first."""

    def register(function: Builder) -> Builder:
        _gives_values(*names)(wraps(function)(lambda x, *a, **k: function(value_of(x), *a, **k)))
        return function

    return register


def _along(x: Value, axis: Any) -> tuple[Value, int]:
    """Without an axis, NumPy goes along the flattened array."""
    return (ravel(x), 0) if axis is None else (x, ops.axis_index(operator.index(axis), x.rank))


# Creation and types

NUMPY.update({name: lambda x, name=name: getattr(traced(x), name) for name in ("shape", "ndim", "size")})
NUMPY["result_type"] = lambda *kinds: np.result_type(
    *(example(x) if isinstance(x, TracedArray) else x for x in kinds)
)
_of_values("copy")(lambda x: x)
_gives_values("asarray", "array")(
    lambda x, dtype=None: value_of(x, None if dtype is None else np.dtype(dtype))
)
_of_values("astype")(lambda x, dtype, copy=True: ops.cast(x, np.dtype(dtype)))


@_gives_values("full")
def full(shape: Any, fill_value: Any, dtype: Any = None, order: str = "C", device: None = None) -> Value:
    fill = value_of(fill_value, None if dtype is None else np.dtype(dtype))
    return ops.broadcast(fill, shapes.checked_shape(to_shape(shape)))


@_of_values("full_like")
def full_like(x: Value, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Value:
    return full(
        TracedArray(x).shape if shape is None else shape, fill_value, x.dtype if dtype is None else dtype
    )


for _name, _fill in {"zeros": 0.0, "ones": 1.0}.items():
    _gives_values(_name)(lambda shape, dtype=None, order="C", fill=_fill: full(shape, fill, dtype))
    _of_values(f"{_name}_like")(lambda x, dtype=None, fill=_fill, **k: full_like(x, fill, dtype, **k))


@_gives_values("arange")
def arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = INT64) -> Value:
    first, end = to_shape([0, start] if stop is None else [start, stop])
    step = operator.index(step)
    require(step != 0, "the step of np.arange cannot be 0")
    count = shapes.positive_or_zero(ceildiv(end - first if step > 0 else first - end, abs(step)))
    return ops.cast(ops.iota(count) * step + first, np.dtype(dtype))


# Rearranging


@_of_values("reshape")
def reshape(x: Value, shape: Any) -> Value:
    return shapes.reshape(x, to_shape(shape), allowzero=1)


@_of_values("ravel")
def ravel(x: Value) -> Value:
    return ops.reshape(x, [x.size])


@_of_values("transpose")
def transpose(x: Value, axes: Any = None) -> Value:
    order = to_axes(axes)
    return shapes.transpose(x, perm=order and [ops.axis_index(axis, x.rank) for axis in order])


@_of_values("swapaxes")
def swapaxes(x: Value, axis1: Any, axis2: Any) -> Value:
    a, b = (ops.axis_index(operator.index(axis), x.rank) for axis in (axis1, axis2))
    return ops.transpose(x, [{a: b, b: a}.get(axis, axis) for axis in range(x.rank)])


@_of_values("moveaxis")
def moveaxis(x: Value, source: Any, destination: Any) -> Value:
    moved = np.moveaxis(np.empty(range(x.rank)), to_axes(source) or (), to_axes(destination) or ())
    return ops.transpose(x, moved.shape)


_of_values("squeeze")(lambda x, axis=None: shapes.squeeze(x, to_axes(axis) or ()))
_of_values("expand_dims")(lambda x, axis: ops.unsqueeze(x, to_axes(axis) or ()))
_of_values("broadcast_to")(lambda x, shape: ops.broadcast(x, shapes.checked_shape(to_shape(shape))))
_of_values("tril")(lambda x, k=0: indexing.triangle(x, value_of(k, INT64), upper=0))
_of_values("triu")(lambda x, k=0: indexing.triangle(x, value_of(k, INT64)))


@_of_values("flip")
def flip(x: Value, axis: Any = None) -> Value:
    for flipped in ops.axis_indices(to_axes(axis), x.rank):
        x = ops.flip(x, flipped)
    return x


@_of_values("roll")
def roll(x: Value, shift: Any, axis: Any = None) -> Value:
    line, axis = _along(x, axis)
    if x.size == 0:
        return x
    length = line.shape[axis]
    positions = ops.elementwise("rem", ops.iota(length) + -to_size(shift) % length, length)
    return ops.reshape(ops.gather(line, [positions], axis), x.shape)


@_of_values("tile")
def tile(x: Value, reps: Any) -> Value:
    counts = to_shape(reps)
    x = ops.unsqueeze(x, range(len(counts) - x.rank))
    return shapes.tile(x, [*[1] * (x.rank - len(counts)), *counts])


@_of_values("repeat")
def repeat(x: Value, repeats: Any, axis: Any = None) -> Value:
    (x, axis), count = _along(x, axis), to_size(repeats)
    copies = shapes.tile(
        ops.unsqueeze(x, axis + 1), [count if a == axis + 1 else 1 for a in range(x.rank + 1)]
    )
    return ops.reshape(copies, [size * count if a == axis else size for a, size in enumerate(x.shape)])


@_of_values("pad")
def pad(x: Value, pad_width: Any, mode: Any = "constant", constant_values: Any = 0) -> Value:
    require(mode in ("constant", "reflect", "edge", "wrap"), f"np.pad has no traced mode {mode!r}")
    widths = trees.mapped(lambda n: n.tolist() if isinstance(n, np.ndarray) else to_size(n), pad_width)
    amounts = np.broadcast_to(np.array(widths, object), (x.rank, 2)).T.ravel().tolist()
    shapes.checked_shape(amounts)
    return slicing.pad(x, amounts, value_of(constant_values, x.dtype), mode=mode)


# Joining, splitting and selecting


@_gives_values("concatenate")
def concatenate(arrays: Any, axis: Any = 0) -> Value:
    if isinstance(arrays, TracedSteps) and axis == 0:
        arrays.forget_iteration()
        return arrays.rows
    arrays = list(arrays)
    if axis == 0:
        prefer_packed(arrays)
    lines = [_along(x, axis) for x in promoted(arrays)]
    return ops.concat([x for x, _ in lines], lines[0][1])


@_gives_values("stack")
def stack(arrays: Any, axis: Any = 0) -> Value:
    return ops.stack(promoted(list(arrays)), operator.index(axis))


def _at_least(rank: int, arrays: Any) -> list[Value]:
    return [ops.unsqueeze(x, range(rank - x.rank)) for x in promoted(list(arrays))]


_gives_values("vstack")(lambda arrays: ops.concat(_at_least(2, arrays), 0))
_gives_values("hstack")(lambda arrays: ops.concat(pieces := _at_least(1, arrays), min(pieces[0].rank - 1, 1)))


@_of_values("split")
def split(x: Value, indices_or_sections: Any, axis: Any = 0) -> list[Value]:
    x, axis = _along(x, axis)
    if not isinstance(indices_or_sections, Sequence) and not getattr(indices_or_sections, "ndim", 0):
        require(indices_or_sections > 0, f"cannot split into {indices_or_sections} parts")
        return ops.split(x, operator.index(indices_or_sections), axis)
    cuts = [0, *to_shape(indices_or_sections), x.shape[axis]]
    return [slicing.slice_(x, [start], [end], [axis]) for start, end in itertools.pairwise(cuts)]


@_of_values("array_split")
def array_split(x: Value, indices_or_sections: Any, axis: Any = 0) -> list[Value]:
    if isinstance(count := indices_or_sections, int) and count > 0:
        length = x.shape[ops.axis_index(operator.index(axis), x.rank)]
        indices_or_sections = [
            from_size(n * (length // count) + minimum(n, length % count)) for n in range(1, count)
        ]
    return split(x, indices_or_sections, axis)


_of_values("hsplit")(lambda x, indices_or_sections: split(x, indices_or_sections, min(x.rank - 1, 1)))


@_of_values("diag")
def diag(x: Value) -> Value:
    require(x.rank in (1, 2), f"{x.type} is neither a vector nor a matrix")
    line = ops.iota(minimum(x.shape[0], x.shape[-1]))
    return (
        ops.gather(x, [line, line])
        if x.rank == 2
        else ops.where(ops.equal(ops.unsqueeze(line, 1), line), x, 0)
    )


@_of_values("unstack")
def unstack(x: Value, *, axis: Any = 0) -> tuple[Value, ...]:
    x, axis = _along(x, axis)
    return tuple(ops.index_axis(x, axis, position) for position in range(scope.specialise(x.shape[axis])))


def _index(indices: Any) -> Value:
    index = value_of(indices)
    require(index.dtype.kind in "iu", f"an index must be an integer, not {index.dtype}")
    return index


@_of_values("take")
def take(x: Value, indices: Any, axis: Any = None) -> Value:
    x, axis = _along(x, axis)
    return indexing.gather(x, _index(indices), axis=axis)


@_of_values("take_along_axis")
def take_along_axis(x: Value, indices: Any, axis: Any = -1) -> Value:
    (x, axis), index = _along(x, axis), _index(indices)
    require(index.rank == x.rank, f"the indices {index.type} need the rank of the data {x.type}")
    others = ops.broadcast_shapes(*((*y.shape[:axis], 1, *y.shape[axis + 1 :]) for y in (x, index)))
    x, index = (ops.broadcast(y, (*others[:axis], y.shape[axis], *others[axis + 1 :])) for y in (x, index))
    return indexing.gather_elements(x, index, axis=axis)


@_of_values("where")
def where(condition: Value, x: Any = None, y: Any = None) -> Value:
    if x is None or y is None:
        raise NeedsContentsError("the size of np.where(mask) depends on data. Fix: use np.where(mask, x, y).")
    return ops.where(ops.cast(condition, BOOL), *promoted([x, y]))


@implements("clip")
def clip(x: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    for name, limit in (("maximum", a_min), ("maximum", min), ("minimum", a_max), ("minimum", max)):
        x = x if limit is None else NUMPY[name](x, limit)
    return x


@implements("round", "around")
def round_(x: TracedArray, decimals: int = 0) -> Any:
    return (
        x
        if x.dtype.kind in "biu" and decimals >= 0
        else (np.rint(x * 10.0**decimals) / 10.0**decimals).astype(x.dtype)
    )


@implements("diff")
def diff(x: TracedArray, n: int = 1, axis: Any = -1) -> Any:
    before = (slice(None),) * ops.axis_index(operator.index(axis), x.ndim)
    for _ in range(n):
        x = (operator.ne if x.dtype == BOOL else operator.sub)(x[*before, 1:], x[*before, :-1])
    return x


# Reductions


def _summed_in(x: Value, dtype: Any) -> np.dtype:
    return np.zeros(0, x.dtype).sum().dtype if dtype is None else np.dtype(dtype)


def _averaged_in(x: Value, dtype: Any) -> np.dtype:
    return np.dtype(dtype) if dtype is not None else x.dtype if is_float(x.dtype) else FLOAT64


def _accumulation(function: Builder, result: Callable[[Value, Any], np.dtype]) -> Builder:
    def reduction(
        x: Value, axis: Any = None, dtype: Any = None, *, keepdims: Any = False, **more: Any
    ) -> Value:
        dtype = result(x, dtype)
        return ops.cast(function(widened(ops.cast(x, dtype)), to_axes(axis), bool(keepdims), **more), dtype)

    return reduction


def _variance(x: Value, axes: list[int] | None, keepdims: bool, ddof: int = 0) -> Value:
    centred = x - ops.mean(x, axes, keepdims=True)
    count = math.prod(x.shape[axis] for axis in ops.axis_indices(axes, x.rank))
    return ops.sum(centred * centred, axes, keepdims) / (count - operator.index(ddof))


_of_values("sum")(_accumulation(ops.sum, _summed_in))
_of_values("prod")(_accumulation(lambda *arguments: ops.reduce("mul", *arguments), _summed_in))
_of_values("mean")(_accumulation(ops.mean, _averaged_in))
_of_values("var")(_accumulation(_variance, _averaged_in))
_of_values("std")(_accumulation(lambda *a, **k: ops.sqrt(_variance(*a, **k)), _averaged_in))


def _extreme(function: str, dtype: np.dtype | None = None) -> Builder:
    def reduction(x: Value, axis: Any = None, *, keepdims: Any = False) -> Value:
        x, axes = x if dtype is None else ops.cast(x, dtype), ops.axis_indices(to_axes(axis), x.rank)
        require(dtype is not None or all(x.shape[a] != 0 for a in axes), f"{x.type} has no {function} there")
        return ops.cast(ops.reduce(function, widened(x), axes, bool(keepdims)), x.dtype)

    return reduction


_of_values("max", "amax")(_extreme("max"))
_of_values("min", "amin")(_extreme("min"))
_of_values("any")(_extreme("max", BOOL))
_of_values("all")(_extreme("min", BOOL))


def _ordered(x: Value) -> Value:
    return ops.cast(x, INT64) if x.dtype == BOOL else widened(x)


def _position_of(function: Builder) -> Builder:
    def position(x: Value, axis: Any = None, *, keepdims: Any = False) -> Value:
        line, along = _along(_ordered(x), axis)
        found = function(line, axis=along, keepdims=keepdims)
        return ops.reshape(found, [1] * x.rank) if keepdims and axis is None else found

    return position


_of_values("argmax")(_position_of(reductions.arg_max))
_of_values("argmin")(_position_of(reductions.arg_min))


@_of_values("argsort")
def argsort(x: Value, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Value:
    return ops.argsort(*_along(_ordered(x), axis))


@_of_values("sort")
def sort(x: Value, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Value:
    x, axis = _along(x, axis)
    return ops.take_along_axis(x, argsort(x, axis), axis)


def running(
    function: str, x: Value, axis: Any, dtype: Any, exclusive: bool = False, reverse: bool = False
) -> Value:
    (x, axis), dtype = _along(x, axis), _summed_in(x, dtype)
    return ops.cast(ops.cumulative(function, widened(ops.cast(x, dtype)), axis, exclusive, reverse), dtype)


_of_values("cumsum")(lambda x, axis=None, dtype=None: running("add", x, axis, dtype))
_of_values("cumprod")(lambda x, axis=None, dtype=None: running("mul", x, axis, dtype))


@implements("norm")
def norm(x: TracedArray, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Any:
    vector = (x.ndim if axis is None else len(listed(axis))) == 1
    require(
        ord is None or (ord in (1, 2, math.inf) if vector else ord == "fro"),
        f"no traced norm has ord={ord!r}",
    )
    x = x.astype(_averaged_in(x.value, None))
    if ord in (1, math.inf):
        return (abs(x).sum if ord == 1 else abs(x).max)(axis, keepdims=keepdims)
    return np.sqrt((x * x).sum(axis, keepdims=keepdims))


# Products


@_gives_values("einsum")
def einsum(subscripts: str, *operands: Any, optimize: Any = False) -> Value:
    values = promoted(operands)
    return ops.cast(products.einsum(*map(_ordered, values), equation=subscripts), values[0].dtype)


@_gives_values("tensordot")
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


@_gives_values("dot")
def dot(a: Any, b: Any) -> Value:
    a, b = TracedArray(value_of(a)), TracedArray(value_of(b))
    return tensordot(a, b, (-1, max(b.ndim - 2, 0)) if a.ndim and b.ndim else 0)


_gives_values("outer")(lambda a, b: tensordot(traced(a).ravel(), traced(b).ravel(), 0))
_gives_values("vdot")(lambda a, b: tensordot(traced(a).ravel(), traced(b).ravel(), 1))
_gives_values("inner")(lambda a, b: tensordot(a, b, (-1, -1)))
