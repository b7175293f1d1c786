"""Reductions, running sums, softmax and ordering."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from cellfuse.frontend.operators.pointwise import in_floats
from cellfuse.frontend.operators.shapes import flatten
from cellfuse.frontend.table import Flag, Int, Ints, Size, lowering
from cellfuse.ir import ops, scope
from cellfuse.ir.folding import apply
from cellfuse.ir.graph import FLOAT32, HALVES, INT64, Op, Value
from cellfuse.ir.primitives import Broadcast, Cast, Elementwise, Gather, Reduce, Reshape, View, require
from cellfuse.ir.symbolic import product

Axes = Sequence[int]


def _peak(x: Value, axes: Axes) -> Value:
    """The maximum, without a gradient, since it is only a shift that cancels out."""
    return ops.stop_gradient(ops.max(x, axes, keepdims=True))


def _mean(x: Value, axes: Axes) -> Value:
    """The mean. That of integers truncates and never overflows. That of nothing is 0, as in onnxruntime."""
    if 0 in x.shape:
        return ops.sum(x, axes)
    if x.dtype.kind == "f":
        return ops.mean(x, axes)
    if x.dtype.itemsize < 8:
        return ops.cast(ops.mean(ops.cast(x, INT64), axes), x.dtype)
    count = product(x.shape[axis] for axis in axes)
    rests = ops.sum(ops.elementwise("rem", x, count), axes)
    whole, rest = ops.sum(x / count, axes) + rests / count, ops.elementwise("rem", rests, count)
    # Truncation goes towards zero, so a remainder of the opposite sign takes 1 off the magnitude.
    return whole - ops.cast((whole > 0) & (rest < 0), x.dtype) + ops.cast((whole < 0) & (rest > 0), x.dtype)


def log_sum_exp(x: Value, axes: Axes) -> Value:
    peak = _peak(x, axes)
    shift = ops.where(ops.absolute(peak) < math.inf, peak, 0)
    return ops.log(ops.sum(ops.exp(x - shift), axes)) + ops.squeeze(shift, axes)


_REDUCTIONS: dict[str, Callable[[Value, Axes], Value]] = {
    "Sum": ops.sum,
    "Mean": _mean,
    "Max": ops.max,
    "Min": partial(ops.reduce, "min"),
    "Prod": partial(ops.reduce, "mul"),
    "L1": lambda x, axes: ops.sum(ops.absolute(x), axes),
    "L2": lambda x, axes: in_floats(lambda x: ops.sqrt(ops.sum(x * x, axes)), x),
    "SumSquare": lambda x, axes: ops.sum(x * x, axes),
    "LogSum": lambda x, axes: in_floats(lambda x: _log_of_sum(ops.sum(x, axes)), x),
    "LogSumExp": lambda x, axes: in_floats(lambda x: log_sum_exp(x, axes), x),
}


def _reduction(function: Callable[[Value, Axes], Value]) -> Callable[..., Value]:
    def lower(x: Value, axes: Ints = (), *, keepdims: Flag = 1, noop_with_empty_axes: Flag = 0) -> Value:
        removed = ops.axis_indices(axes if axes or noop_with_empty_axes else None, x.rank)
        result = function(x, removed)
        return ops.unsqueeze(result, removed) if keepdims else result

    return lower


for _name, _function in _REDUCTIONS.items():
    lowering(f"Reduce{_name}")(_reduction(_function))


def _position_of(function: str) -> Callable[..., Value]:
    def lower(x: Value, *, axis: int = 0, keepdims: Flag = 1, select_last_index: Flag = 0) -> Value:
        axis = ops.axis_index(axis, x.rank)
        require(x.shape[axis] != 0, f"axis {axis} is empty, so it has no extreme")
        found = ops.equal(x, ops.reduce(function, x, axis, keepdims=True))
        if x.dtype.kind == "f":
            found = found | ops.not_equal(x, x)
        pick, otherwise = ("max", 0) if select_last_index else ("min", x.shape[axis] - 1)
        return ops.reduce(
            pick, ops.where(found, ops.coordinates(x.shape, axis), otherwise), axis, bool(keepdims)
        )

    return lower


arg_max = lowering("ArgMax")(_position_of("max"))
arg_min = lowering("ArgMin")(_position_of("min"))


@lowering("TopK")
def top_k(x: Value, k: Size, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Value]:
    """The result is always sorted, which `sorted=0` allows too."""
    length = x.shape[ops.axis_index(axis, x.rank)]
    fits = scope.at_least(k, 0, assume=True) and scope.at_least(length, k, assume=True)
    require(fits, f"cannot take {k} elements from an axis of {length}")
    order = ops.slice_axis(ops.argsort(x, axis, descending=bool(largest)), axis, 0, k)
    return [ops.take_along_axis(x, order, axis), order]


def _running(function: str) -> Callable[..., Value]:
    def lower(x: Value, axis: Int, *, exclusive: Flag = 0, reverse: Flag = 0) -> Value:
        return ops.cumulative(function, x, axis, bool(exclusive), bool(reverse))

    return lower


lowering("CumSum")(_running("add"))
lowering("CumProd")(_running("mul"))


def softmax(x: Value, *, axis: int = -1) -> Value:
    weights = ops.exp(x - _peak(x, [axis]))
    return weights / ops.sum(weights, axis, keepdims=True)


def _log_total(shifted: Value, axes: Axes) -> Value:
    """`log(sum(exp(shifted)))` for a maximum of 0. The maximum's term, 1, would round a tiny loss away."""
    peaks = ops.cast(ops.equal(shifted, 0), shifted.dtype)
    return ops.log1p(ops.sum(ops.exp(shifted) - peaks, axes) + (ops.sum(peaks, axes) - 1))


def log_softmax(x: Value, *, axis: int = -1) -> Value:
    shifted = x - _peak(x, [axis])
    return shifted - ops.unsqueeze(_log_total(shifted, [axis]), axis)


def _behind(x: Value, *skipped: type[Op]) -> Value:
    """Looks through these ops, and through rounding to half precision and back."""
    roundings = {FLOAT32, *HALVES}
    while isinstance(x.op, skipped) or (isinstance(x.op, Cast) and {x.dtype, x.inputs[0].dtype} <= roundings):
        (x,) = x.inputs
    return x


def _summed_exponents(x: Value) -> tuple[Value, Axes] | None:
    """The `e` and the axes of `sum(exp(e), axes)`."""
    match _behind(x, Reshape):
        case Value(Reduce("add", axes), [terms]) if _behind(terms).op == Elementwise("exp"):
            return _behind(terms).inputs[0], axes
    return None


def _log_of_sum(x: Value) -> Value:
    """The logarithm. That of a sum of exponentials is as accurate as LogSoftmax, and as fast."""
    if not (summed := _summed_exponents(x)):
        return ops.log(x)
    exponents, axes = summed
    match _behind(exponents):
        case Value(Elementwise("sub"), [scores, shift]) as shifted:
            peak = _behind(shift, Reshape, Broadcast)
            if peak.op == Reduce("max", tuple(axes)) and _behind(peak.inputs[0]) is _behind(scores):
                return ops.reshape(_log_total(shifted, axes), x.shape)
    return ops.reshape(log_sum_exp(exponents, axes), x.shape)


def _log_of_share(x: Value, depth: int = 8) -> Value | None:
    """The logarithm of a softmax or a sigmoid, or of a selection from one, taken without the exponential."""
    match (x := _behind(x)) if depth else None:
        case Value(View() | Gather() | Cast(), [whole, *indices]) if whole.dtype.kind == "f":
            inner = _log_of_share(whole, depth - 1)
            return inner and apply(x.op, [inner, *indices])[0]
        case Value(Elementwise("sigmoid")):
            return ops.log(x)
        case Value(Elementwise("div"), [weights, totals]) if _behind(weights).op == Elementwise("exp"):
            total = totals.inputs[0] if isinstance(totals.op, Broadcast) else totals
            if _summed_exponents(total):
                return _behind(weights).inputs[0] - ops.broadcast(_log_of_sum(total), x.shape)
    return None


def numpy_log(x: Value) -> Value:
    """The logarithm of a traced array. As in NumPy, a softmax that underflows to 0 gives `-inf`."""
    if (exact := _log_of_share(x)) is None:
        return ops.elementwise("log", x)
    return ops.where(exact < math.log(np.finfo(x.dtype).smallest_subnormal), -math.inf, exact)


@lowering("Log")
def logarithm(x: Value) -> Value:
    """The natural logarithm, which stays finite for a softmax or a sigmoid that underflows."""
    return _log_of_share(x) or _log_of_sum(x)


def hardmax(x: Value, *, axis: int = -1) -> Value:
    axis = ops.axis_index(axis, x.rank)
    if x.size == 0:
        return x
    return ops.cast(ops.equal(ops.coordinates(x.shape, axis), arg_max(x, axis=axis)), x.dtype)


def _over_trailing_axes(function: Callable[..., Value]) -> Callable[..., Value]:
    def lower(x: Value, *, axis: int = 1) -> Value:
        if ops.axis_index(axis, x.rank) == x.rank - 1:
            return function(x)
        return ops.reshape(function(flatten(x, axis=axis)), x.shape)

    return lower


for _name, _normaliser in {"Softmax": softmax, "LogSoftmax": log_softmax, "Hardmax": hardmax}.items():
    lowering(_name, since=13)(_normaliser)
    lowering(_name)(_over_trailing_axes(_normaliser))
