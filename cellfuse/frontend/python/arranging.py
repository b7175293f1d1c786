"""NumPy's functions that make, rearrange, join and select, on traced arrays."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from cellfuse.frontend.operators import indexing, shapes, slicing
from cellfuse.frontend.python import trees
from cellfuse.frontend.python.array import (
    NUMPY,
    NeedsContentsError,
    TracedArray,
    from_size,
    implements,
    traced,
    value_of,
)
from cellfuse.frontend.python.builders import along, gives_values, of_values
from cellfuse.frontend.python.sizes import to_axes, to_shape, to_size
from cellfuse.frontend.python.steps import TracedSteps, prefer_joined
from cellfuse.frontend.python.ufuncs import example, promoted
from cellfuse.ir import ops, scope
from cellfuse.ir.graph import BOOL, INT64, Value
from cellfuse.ir.primitives import require
from cellfuse.ir.symbolic import ceildiv, minimum

# Creation and types

NUMPY.update({name: lambda x, name=name: getattr(traced(x), name) for name in ("shape", "ndim", "size")})
NUMPY["result_type"] = lambda *kinds: np.result_type(
    *(example(x) if isinstance(x, TracedArray) else x for x in kinds)
)
of_values("copy")(lambda x: x)
gives_values("asarray", "array")(
    lambda x, dtype=None: value_of(x, None if dtype is None else np.dtype(dtype))
)
of_values("astype")(lambda x, dtype, copy=True: ops.cast(x, np.dtype(dtype)))


@gives_values("full")
def full(shape: Any, fill_value: Any, dtype: Any = None, order: str = "C", device: None = None) -> Value:
    fill = value_of(fill_value, None if dtype is None else np.dtype(dtype))
    return ops.broadcast(fill, shapes.checked_shape(to_shape(shape)))


@of_values("full_like")
def full_like(x: Value, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Value:
    return full(
        TracedArray(x).shape if shape is None else shape, fill_value, x.dtype if dtype is None else dtype
    )


for _name, _fill in {"zeros": 0.0, "ones": 1.0}.items():
    gives_values(_name)(
        lambda shape, dtype=None, order="C", device=None, fill=_fill: full(shape, fill, dtype)
    )
    of_values(f"{_name}_like")(lambda x, dtype=None, fill=_fill, **k: full_like(x, fill, dtype, **k))


@gives_values("arange")
def arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = INT64) -> Value:
    first, end = to_shape([0, start] if stop is None else [start, stop])
    step = operator.index(step)
    require(step != 0, "the step of np.arange cannot be 0")
    count = shapes.positive_or_zero(ceildiv(end - first if step > 0 else first - end, abs(step)))
    return ops.cast(ops.iota(count) * step + first, np.dtype(dtype))


# Rearranging


@of_values("reshape")
def reshape(x: Value, shape: Any) -> Value:
    return shapes.reshape(x, to_shape(shape), allowzero=1)


@of_values("ravel", "flatten")
def ravel(x: Value) -> Value:
    return ops.reshape(x, [x.size])


@of_values("transpose")
def transpose(x: Value, axes: Any = None) -> Value:
    order = to_axes(axes)
    return shapes.transpose(x, perm=order and [ops.axis_index(axis, x.rank) for axis in order])


@of_values("swapaxes")
def swapaxes(x: Value, axis1: Any, axis2: Any) -> Value:
    a, b = (ops.axis_index(operator.index(axis), x.rank) for axis in (axis1, axis2))
    return ops.transpose(x, [{a: b, b: a}.get(axis, axis) for axis in range(x.rank)])


@of_values("moveaxis")
def moveaxis(x: Value, source: Any, destination: Any) -> Value:
    moved = np.moveaxis(np.empty(range(x.rank)), to_axes(source) or (), to_axes(destination) or ())
    return ops.transpose(x, moved.shape)


of_values("squeeze")(lambda x, axis=None: shapes.squeeze(x, to_axes(axis) or ()))
of_values("expand_dims")(lambda x, axis: ops.unsqueeze(x, to_axes(axis) or ()))
of_values("broadcast_to")(lambda x, shape: ops.broadcast(x, shapes.checked_shape(to_shape(shape))))
of_values("tril")(lambda x, k=0: indexing.triangle(x, value_of(k, INT64), upper=0))
of_values("triu")(lambda x, k=0: indexing.triangle(x, value_of(k, INT64)))


@of_values("flip")
def flip(x: Value, axis: Any = None) -> Value:
    for flipped in ops.axis_indices(to_axes(axis), x.rank):
        x = ops.flip(x, flipped)
    return x


@of_values("roll")
def roll(x: Value, shift: Any, axis: Any = None) -> Value:
    line, axis = along(x, axis)
    if x.size == 0:
        return x
    length = line.shape[axis]
    positions = ops.elementwise("rem", ops.iota(length) + -to_size(shift) % length, length)
    return ops.reshape(ops.gather(line, [positions], axis), x.shape)


@of_values("tile")
def tile(x: Value, reps: Any) -> Value:
    counts = to_shape(reps)
    x = ops.unsqueeze(x, range(len(counts) - x.rank))
    return shapes.tile(x, [*[1] * (x.rank - len(counts)), *counts])


@of_values("repeat")
def repeat(x: Value, repeats: Any, axis: Any = None) -> Value:
    (x, axis), count = along(x, axis), to_size(repeats)
    copies = shapes.tile(
        ops.unsqueeze(x, axis + 1), [count if a == axis + 1 else 1 for a in range(x.rank + 1)]
    )
    return ops.reshape(copies, [size * count if a == axis else size for a, size in enumerate(x.shape)])


@of_values("pad")
def pad(x: Value, pad_width: Any, mode: Any = "constant", constant_values: Any = 0) -> Value:
    require(mode in ("constant", "reflect", "edge", "wrap"), f"np.pad has no traced mode {mode!r}")
    widths = trees.mapped(lambda n: n.tolist() if isinstance(n, np.ndarray) else to_size(n), pad_width)
    amounts = np.broadcast_to(np.array(widths, object), (x.rank, 2)).T.ravel().tolist()
    shapes.checked_shape(amounts)
    return slicing.pad(x, amounts, value_of(constant_values, x.dtype), mode=mode)


# Joining, splitting and selecting


@gives_values("concatenate")
def concatenate(arrays: Any, axis: Any = 0) -> Value:
    if isinstance(arrays, TracedSteps) and axis == 0:
        arrays.forget_iteration()
        return arrays.rows
    arrays = list(arrays)
    if axis == 0:
        prefer_joined(arrays)
    lines = [along(x, axis) for x in promoted(arrays)]
    return ops.concat([x for x, _ in lines], lines[0][1])


@gives_values("stack")
def stack(arrays: Any, axis: Any = 0) -> Value:
    return ops.stack(promoted(list(arrays)), operator.index(axis))


def _at_least(rank: int, arrays: Any) -> list[Value]:
    return [ops.unsqueeze(x, range(rank - x.rank)) for x in promoted(list(arrays))]


gives_values("vstack")(lambda arrays: ops.concat(_at_least(2, arrays), 0))
gives_values("hstack")(lambda arrays: ops.concat(pieces := _at_least(1, arrays), min(pieces[0].rank - 1, 1)))


@of_values("split")
def split(x: Value, indices_or_sections: Any, axis: Any = 0) -> list[Value]:
    x, axis = along(x, axis)
    if not isinstance(indices_or_sections, Sequence) and not getattr(indices_or_sections, "ndim", 0):
        require(indices_or_sections > 0, f"cannot split into {indices_or_sections} parts")
        return ops.split(x, operator.index(indices_or_sections), axis)
    cuts = [0, *to_shape(indices_or_sections), x.shape[axis]]
    return [slicing.slice_(x, [start], [end], [axis]) for start, end in itertools.pairwise(cuts)]


@of_values("array_split")
def array_split(x: Value, indices_or_sections: Any, axis: Any = 0) -> list[Value]:
    if isinstance(count := indices_or_sections, int) and count > 0:
        length = x.shape[ops.axis_index(operator.index(axis), x.rank)]
        indices_or_sections = [
            from_size(n * (length // count) + minimum(n, length % count)) for n in range(1, count)
        ]
    return split(x, indices_or_sections, axis)


of_values("hsplit")(lambda x, indices_or_sections: split(x, indices_or_sections, min(x.rank - 1, 1)))


@of_values("diag")
def diag(x: Value) -> Value:
    require(x.rank in (1, 2), f"{x.type} is neither a vector nor a matrix")
    line = ops.iota(minimum(x.shape[0], x.shape[-1]))
    return (
        ops.gather(x, [line, line])
        if x.rank == 2
        else ops.where(ops.equal(ops.unsqueeze(line, 1), line), x, 0)
    )


@of_values("unstack")
def unstack(x: Value, *, axis: Any = 0) -> tuple[Value, ...]:
    x, axis = along(x, axis)
    return tuple(ops.index_axis(x, axis, position) for position in range(scope.specialise(x.shape[axis])))


def _index(indices: Any) -> Value:
    index = value_of(indices)
    require(index.dtype.kind in "iu", f"an index must be an integer, not {index.dtype}")
    return index


@of_values("take")
def take(x: Value, indices: Any, axis: Any = None) -> Value:
    x, axis = along(x, axis)
    return indexing.gather(x, _index(indices), axis=axis)


@of_values("take_along_axis")
def take_along_axis(x: Value, indices: Any, axis: Any = -1) -> Value:
    (x, axis), index = along(x, axis), _index(indices)
    require(index.rank == x.rank, f"the indices {index.type} need the rank of the data {x.type}")
    others = ops.broadcast_shapes(*((*y.shape[:axis], 1, *y.shape[axis + 1 :]) for y in (x, index)))
    x, index = (ops.broadcast(y, (*others[:axis], y.shape[axis], *others[axis + 1 :])) for y in (x, index))
    return indexing.gather_elements(x, index, axis=axis)


@of_values("where")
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
