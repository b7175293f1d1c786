"""Builders with NumPy's conventions: implicit broadcasting, negative axes and Python scalars."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cellfuse import limits
from cellfuse.ir import primitives as p
from cellfuse.ir import scope
from cellfuse.ir.folding import apply, as_scalar, as_sizes, const, sizes
from cellfuse.ir.graph import (
    BOOL,
    HALVES,
    INT64,
    Node,
    Op,
    Operand,
    Shape,
    ShapeError,
    TensorType,
    Value,
    behind,
    current_origin,
    is_float,
)
from cellfuse.ir.symbolic import Dim, Expr, bounds, product

Axes = int | Sequence[int] | None


def _one(op: Op, *inputs: Value) -> Value:
    return apply(op, inputs)[0]


def parameter(type_: TensorType, name: str = "") -> Value:
    return _one(p.Parameter(type_, name))


def scalar(value: Operand, dtype: np.dtype) -> Value:
    if isinstance(value, Value):
        return value
    return sizes(value, dtype) if isinstance(value, Expr) else const(value, dtype)


def full(shape: Sequence[Dim], value: Operand, dtype: np.dtype) -> Value:
    return broadcast(scalar(value, dtype), shape)


def iota(size: Dim) -> Value:
    return _one(p.Iota(size))


def coordinates(shape: Sequence[Dim], axis: int) -> Value:
    """A tensor of `shape` that holds each element's position along `axis`."""
    line = reshape(iota(shape[axis]), [size if a == axis else 1 for a, size in enumerate(shape)])
    return broadcast(line, shape)


def cast(x: Value, dtype: np.dtype) -> Value:
    return x if x.dtype == dtype else _one(p.Cast(dtype), x)


def axis_index(axis: int, rank: int) -> int:
    p.require(-rank <= axis < rank, f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def axis_indices(axes: Axes, rank: int) -> tuple[int, ...]:
    listed = range(rank) if axes is None else [axes] if isinstance(axes, int) else axes
    return tuple(sorted({axis_index(axis, rank) for axis in listed}))


# Views


def reshape(x: Value, shape: Sequence[Dim]) -> Value:
    if isinstance(x.op, p.Reshape):
        (x,) = x.inputs
    return x if x.shape == tuple(shape) else _one(p.Reshape(tuple(shape)), x)


def behind_reshapes(value: Value) -> Value:
    return behind(value, p.Reshape)


def transpose(x: Value, order: Sequence[int]) -> Value:
    return x if list(order) == list(range(x.rank)) else _one(p.Transpose(tuple(order)), x)


def move_axis(x: Value, source: int, destination: int) -> Value:
    order = list(range(x.rank))
    order.insert(axis_index(destination, x.rank), order.pop(axis_index(source, x.rank)))
    return transpose(x, order)


def squeeze(x: Value, axes: Axes) -> Value:
    removed = axis_indices(axes, x.rank)
    for axis in removed:
        p.require(
            scope.equal(x.shape[axis], 1, assume=True), f"axis {axis} of {list(x.shape)} is not of size 1"
        )
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in removed])


def unsqueeze(x: Value, axes: int | Sequence[int]) -> Value:
    rank = x.rank + (1 if isinstance(axes, int) else len(axes))
    shape = list(x.shape)
    for axis in axis_indices(axes, rank):
        shape.insert(axis, 1)
    p.require(len(shape) == rank, f"the axes {axes} name one axis twice")
    return reshape(x, shape)


def _broadcast_size(a: Dim, b: Dim) -> Dim | None:
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    if scope.equal(a, b, assume=True):
        return b if isinstance(b, int) else a
    return a if scope.equal(b, 1) else b if scope.equal(a, 1) else None


def broadcast_shapes(*shapes: Sequence[Dim]) -> Shape:
    result: list[Dim] = [1] * builtins.max(map(len, shapes))
    for shape in shapes:
        for axis in range(-len(shape), 0):
            size = _broadcast_size(result[axis], shape[axis])
            if size is None:
                raise ShapeError(f"the shapes {' and '.join(str(list(s)) for s in shapes)} do not broadcast")
            result[axis] = size
    return tuple(result)


def broadcast(x: Value, shape: Sequence[Dim]) -> Value:
    if x.shape == tuple(shape):
        return x
    p.require(x.rank <= len(shape), f"cannot broadcast {list(x.shape)} to {list(shape)}")
    if isinstance(x.op, p.Broadcast) and all(
        a in (1, b) for a, b in zip(x.shape[::-1], shape[::-1], strict=False)
    ):
        (x,) = x.inputs
    # A symbolic size that has to be repeated is 1 in this variant.
    pairs = zip(x.shape, shape[len(shape) - x.rank :], strict=True)
    x = reshape(
        x,
        [1 if a == 1 or (not scope.equal(a, b, assume=True) and scope.equal(a, 1)) else a for a, b in pairs],
    )
    return _one(p.Broadcast(tuple(shape)), x)


def slice_axis(x: Value, axis: int, start: Dim, size: Dim, step: int = 1) -> Value:
    """`size` elements from `start`. They must all lie inside the axis."""
    axis = axis_index(axis, x.rank)
    if (start, size, step) == (0, x.shape[axis], 1):
        return x
    if scope.counters(start):
        return gather(x, [iota(size) * step + start], axis)

    def on_axis(value: Any, others: Sequence[Any]) -> tuple[Any, ...]:
        return (*others[:axis], value, *others[axis + 1 :])

    return _one(p.Slice(on_axis(start, [0] * x.rank), on_axis(step, [1] * x.rank), on_axis(size, x.shape)), x)


def index_axis(x: Value, axis: int, position: Dim) -> Value:
    return squeeze(slice_axis(x, axis, position, 1), axis)


def flip(x: Value, axis: int) -> Value:
    return slice_axis(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def split(x: Value, parts: int | Sequence[Dim], axis: int) -> list[Value]:
    """Into a number of equal parts, or into parts of the given sizes."""
    length = x.shape[axis_index(axis, x.rank)]
    lengths = [length // parts] * parts if isinstance(parts, int) else parts
    fits = scope.equal(builtins.sum(lengths), length, assume=True)
    p.require(fits, f"cannot split an axis of {length} into {parts}")
    return [slice_axis(x, axis, builtins.sum(lengths[:i]), size) for i, size in enumerate(lengths)]


def concat(pieces: Sequence[Value], axis: int) -> Value:
    axis = axis_index(axis, pieces[0].rank)
    return pieces[0] if len(pieces) == 1 else _one(p.Concat(axis), *pieces)


def replace_slice(x: Value, axis: int, start: Dim, part: Value) -> Value:
    """`x` with `part` in place of its own elements from `start` on. They must all lie inside the axis."""
    end = start + part.shape[axis]
    sides = [(0, start), (end, x.shape[axis] - end)]
    before, after = (
        slice_axis(x, axis, at, n if scope.at_least(n, 1, assume=True) else 0) for at, n in sides
    )
    return concat([before, part, after], axis)


def stack(pieces: Sequence[Value], axis: int = 0) -> Value:
    return concat([unsqueeze(piece, axis) for piece in pieces], axis)


def pad(x: Value, padding: Sequence[tuple[Dim, Dim]], fill: Operand = 0) -> Value:
    if any(scope.counters(amount) for pair in padding for amount in pair):
        raise scope.VaryingError
    if all(pair == (0, 0) for pair in padding):
        return x
    return _one(p.Pad(tuple(padding)), x, scalar(fill, x.dtype))


# Pointwise


def elementwise(function: str, *operands: Operand) -> Value:
    """Broadcasts the operands. Python numbers and sizes take the type of the tensors among them."""
    typed = operands[1:] if function == "where" else operands
    dtype = next((x.dtype for x in typed if isinstance(x, Value)), INT64)
    values = [scalar(x, dtype) for x in operands]
    shape = broadcast_shapes(*(value.shape for value in values))
    return _one(p.Elementwise(function), *(broadcast(value, shape) for value in values))


def _named(function: str) -> Callable[..., Value]:
    return lambda *operands: elementwise(function, *operands)


exp, expm1, log1p, sqrt = map(_named, ["exp", "expm1", "log1p", "sqrt"])
tanh, sigmoid, absolute, floor = map(_named, ["tanh", "sigmoid", "abs", "floor"])
maximum, minimum, equal, not_equal, where = map(_named, ["max", "min", "eq", "ne", "where"])


def softplus(x: Value) -> Value:
    """`log(1 + exp(x))` without overflow. Each side is smooth through 0, so all derivatives are right."""
    positive = x > 0
    return where(positive, x, 0) + log1p(exp(where(positive, -x, x)))


def _logit(probability: Value, depth: int = 8) -> Value | None:
    """What it is the sigmoid of, if that shows through views, `1 - x` and rounding to half precision."""
    match probability if depth else None:
        case Value(p.Elementwise("sigmoid"), [x]):
            return x
        case Value(p.Elementwise("sub"), [one, x]) if as_scalar(one) == 1:
            return (inner := _logit(x, depth - 1)) and -inner
        case Value(p.View() as view, [x]):
            return (inner := _logit(x, depth - 1)) and _one(view, inner)
        case Value(p.Cast(wide), [Value(p.Cast(narrow), [x])]) if narrow in HALVES and x.dtype == wide:
            return _logit(x, depth - 1)
    return None


def log(x: Value) -> Value:
    """The logarithm. That of `sigmoid(x)` or `1 - sigmoid(x)`, as in an exported BCE, stays finite."""
    return -softplus(-logit) if (logit := _logit(x)) else elementwise("log", x)


def clamp(x: Value, low: Operand, high: Operand) -> Value:
    return minimum(maximum(x, low), high)


def scale_gradient(x: Value, scale: float) -> Value:
    """The identity, with its gradient scaled. With a scale of 0 nothing goes back, not even a NaN."""
    return _one(p.ScaleGradient(float(scale)), x) if is_float(x.dtype) else x


def stop_gradient(x: Value) -> Value:
    return scale_gradient(x, 0)


def watched(x: Value) -> Value:
    """`x` under an identity of its own, to differentiate by. What is built on it is never folded."""
    return Node(p.ScaleGradient(1.0), [x]).outputs[0]


def bounded(x: Value, low: Dim, high: Dim, subject: str, fix: str) -> Value:
    """`x` as int64, with a check at run time that it lies in `low..high`. The error names the node."""
    p.require(x.dtype.kind in "iu", f"{subject} must be an integer, not {x.dtype}")
    origin = current_origin()
    return _one(p.Bounded(low, high, f"{origin}: {subject}" if origin else subject, fix), cast(x, INT64))


# Reductions and products


def reduce(function: str, x: Value, axes: Axes = None, keepdims: bool = False) -> Value:
    removed = axis_indices(axes, x.rank)
    if x.dtype == BOOL and function in ("max", "min"):
        counted = reduce("add", cast(x if function == "max" else ~x, INT64), removed, keepdims)
        return counted > 0 if function == "max" else equal(counted, 0)
    if all(x.shape[axis] == 1 for axis in removed):
        result = squeeze(x, removed)
    else:
        result = _one(p.Reduce(function, removed), x)
    return unsqueeze(result, removed) if keepdims else result


def sum(x: Value, axes: Axes = None, keepdims: bool = False) -> Value:
    return reduce("add", x, axes, keepdims)


def max(x: Value, axes: Axes = None, keepdims: bool = False) -> Value:
    return reduce("max", x, axes, keepdims)


def mean(x: Value, axes: Axes = None, keepdims: bool = False) -> Value:
    return sum(x, axes, keepdims) / product(x.shape[axis] for axis in axis_indices(axes, x.rank))


def cumulative(function: str, x: Value, axis: int, exclusive: bool = False, reverse: bool = False) -> Value:
    return _one(p.Cumulative(function, axis_index(axis, x.rank), exclusive, reverse), x)


def argsort(x: Value, axis: int = -1, descending: bool = False) -> Value:
    return move_axis(_one(p.ArgSort(descending), move_axis(x, axis, -1)), -1, axis)


def dot(a: Value, left: Sequence[int], b: Value, right: Sequence[int], result: Sequence[int]) -> Value:
    """A two-operand einsum with integer labels. They are renumbered, so that equal products are equal ops."""
    number = {label: n for n, label in enumerate(dict.fromkeys([*left, *right]))}
    return _one(p.Dot(*(tuple(number[label] for label in labels) for labels in (left, right, result))), a, b)


def matmul(a: Value, b: Value) -> Value:
    p.require(a.rank > 0 and b.rank > 0, "a matrix product takes no scalars")
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    rows, inner, columns = range(len(batch), len(batch) + 3)

    def labelled(x: Value, matrix: list[int]) -> tuple[Value, list[int]]:
        """Drops the batch axes that `x` is repeated along: the product need not see them."""
        own = dict(zip(range(len(batch))[len(batch) - len(x.shape[:-2]) :], x.shape, strict=False))
        kept = [label for label, size in own.items() if scope.equal(size, batch[label], assume=size != 1)]
        return reshape(x, [*(own[label] for label in kept), *x.shape[-2:]]), kept + matrix

    left, right = [rows, inner][-a.rank :], [inner, columns][: b.rank]
    result = [*range(len(batch)), *left[:-1], *right[1:]]
    return dot(*labelled(a, left), *labelled(b, right), result)


def conv(x: Value, weights: Value, windows: Sequence[p.Window], groups: int = 1) -> Value:
    return _one(p.Conv(tuple(windows), groups), x, weights)


def turn_filters(weights: Value, groups: int) -> Value:
    """The filters of the transposed convolution: inputs and outputs swap, and the taps are reversed."""
    filters, channels, *window = weights.shape
    grouped = move_axis(reshape(weights, (groups, filters // groups, channels, *window)), 1, 2)
    turned = reshape(grouped, (groups * channels, filters // groups, *window))
    for axis in range(2, turned.rank):
        turned = flip(turned, axis)
    return turned


def reduce_window(function: str, x: Value, windows: Sequence[p.Window]) -> Value:
    """The windows cover the last axes."""
    lengths = (bounds(size)[1] for size in reversed(x.shape))
    inside = math.prod(min(window.size, n) for window, n in zip(reversed(windows), lengths, strict=False))
    if (overhang := math.prod(window.size for window in windows) - inside) > limits.MAX_OVERHANG:
        what = f"the part of its window that lies outside the input, {overhang:,} elements,"
        raise limits.exceeded(what, limits.MAX_OVERHANG, "use a smaller window")
    return _one(p.ReduceWindow(function, (p.Window(1),) * (x.rank - len(windows)) + tuple(windows)), x)


# Indexing


def checked_index(index: Value, size: Dim) -> Value:
    """An index from the model or its inputs, made safe for `gather` and `scatter`. Negative ones wrap."""
    p.require(size != 0 or index.size == 0, "cannot index an empty axis")
    index = bounded(
        index, -size, size - 1, "an index", "keep every index within the axis that it selects from"
    )
    return where(index < 0, index + size, index)


def _aligned(indices: Sequence[Value]) -> list[Value]:
    shape = broadcast_shapes(*(index.shape for index in indices))
    return [broadcast(index, shape) for index in indices]


def gather(x: Value, indices: Sequence[Value], axis: int = 0, distinct: bool = False) -> Value:
    """NumPy's indexing of consecutive axes. The indices must be in range: see `checked_index`."""
    axis = axis_index(axis, x.rank)
    if len(indices) == 1 and indices[0].size == 1 and (known := as_sizes(indices[0])) is not None:
        position = known.flat[0]
        if not scope.counters(position):
            picked = slice_axis(x, axis, position, 1)
            return reshape(picked, (*x.shape[:axis], *indices[0].shape, *x.shape[axis + 1 :]))
    return _one(p.Gather(axis, distinct), x, *_aligned(indices))


def along_axis(x: Value, index: Value, axis: int) -> list[Value]:
    """Indices for every axis of `x`: `index` for `axis`, and its own position for each other one."""
    p.require(index.rank == x.rank, f"the indices {index.type} need the rank of the data {x.type}")
    axis = axis_index(axis, x.rank)
    for other in range(x.rank):
        fits = other == axis or scope.at_least(x.shape[other], index.shape[other], assume=True)
        p.require(fits, f"the indices {index.type} are larger than the data {x.type} on axis {other}")
    return [index if other == axis else coordinates(index.shape, other) for other in range(x.rank)]


def take_along_axis(x: Value, index: Value, axis: int) -> Value:
    return gather(x, along_axis(x, index, axis))


def scatter(
    x: Value,
    indices: Sequence[Value],
    updates: Value,
    axis: int = 0,
    function: str | None = None,
    distinct: bool = False,
) -> Value:
    return _one(p.Scatter(axis_index(axis, x.rank), function, distinct), x, updates, *_aligned(indices))
