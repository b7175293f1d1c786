"""Applying a primitive. What is known at compile time, constants and sizes alike, is computed here."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from cellfuse.base.long_work import note_array
from cellfuse.ir import primitives as p
from cellfuse.ir import scope, symbolic
from cellfuse.ir.functions import identity
from cellfuse.ir.graph import BOOL, INT64, Graph, Node, Op, Shape, Value, behind, is_float
from cellfuse.ir.symbolic import Dim, Expr

MAX_FOLDED_GROWTH = 1 << 18  # elements by which a folded constant may exceed its operands
MAX_FOLDED_SIZE = 1 << 24  # elements in a folded constant that is larger than each of its operands
MAX_FOLDED_TAPS = 1024  # in a window: NumPy takes them one by one
MAX_FOLDED_PRODUCTS, MAX_FOLDED_INTEGER_PRODUCTS = 1 << 34, 1 << 22  # only floats have BLAS
MAX_SIZES = 256  # elements in a tensor of symbolic sizes
_MAX_GUARDED = 1 << 61  # so that a guard on a size can itself be computed in int64
_MAYBE_KNOWN = p.Const, p.Sizes, p.Broadcast


def const(array: Any, dtype: np.dtype | type | None = None) -> Value:
    """A constant. The array must not change afterwards."""
    return Node(p.Const(np.asarray(array, dtype)), ()).outputs[0]


def sizes(values: Any, dtype: np.dtype = INT64) -> Value:
    """A tensor of sizes, from one size or nested lists of them. Constant if none is symbolic."""
    array = np.array(values, object)
    flat = tuple(value if isinstance(value, Expr) else int(value) for value in array.flat)
    if not any(isinstance(value, Expr) for value in flat):
        return const(np.array(flat, INT64).astype(dtype).reshape(array.shape))
    return Node(p.Sizes(flat, array.shape, dtype), ()).outputs[0]


def as_array(value: Value) -> np.ndarray | None:
    """The contents of a constant, or of a broadcast of one, without copying."""
    match value:
        case Value(p.Const(array)):
            return array
        case Value(p.Broadcast() as op, [Value(p.Const(array))]) if _fits_numpy(value.shape):
            return op.evaluate(array)
    return None


def _fits_numpy(shape: Shape) -> bool:
    fixed = [max(size, 1) for size in shape if isinstance(size, int)]
    return len(fixed) == len(shape) and math.prod(fixed) <= symbolic.MAX_SIZE


def as_scalar(value: Value) -> Any:
    """The one number that fills the whole tensor, or None."""
    op = behind(value, p.View).op
    if not isinstance(op, p.Const) or not op.array.size:
        return None
    array = op.array
    first = array.flat[0]
    if array.flat[-1].tobytes() != first.tobytes() or array.flat[:64].tobytes() != first.tobytes() * min(
        array.size, 64
    ):
        return None
    if array.tobytes() != first.tobytes() * array.size:
        return None
    return first


def _is_small(value: Value) -> bool:
    return isinstance(value.size, int) and value.size <= MAX_SIZES and not _has_symbols(value.shape)


def as_sizes(value: Value) -> np.ndarray | None:
    """An object array of `int` and `Expr`, for a small tensor of whole numbers known from shapes."""
    if not _is_small(value):
        return None
    match value:
        case Value(p.Sizes(values, shape)):
            return np.array(values, object).reshape(shape)
        case Value(p.Broadcast() as op, [x]) if (inner := as_sizes(x)) is not None:
            return op.evaluate(inner)
        case Value(p.Const(array)) if array.dtype.kind in "biu":
            return array.astype(object)
        case Value(p.Const(array)) if np.all(np.abs(array.astype(float)) < 2**24) and np.all(
            array == np.trunc(array)
        ):
            return array.astype(INT64).astype(object)
    return None


def as_uniform_size(value: Value) -> Dim | None:
    """The one size that fills the whole tensor, or None."""
    casts = set()
    while isinstance(value.op, p.View) or (isinstance(value.op, p.Cast) and _holds_sizes(value.dtype)):
        casts |= {value.dtype, value.inputs[0].dtype} if isinstance(value.op, p.Cast) else set()
        (value,) = value.inputs
    known = as_sizes(value)
    if known is None or len(set(known.flat)) != 1:
        return None
    return known.flat[0] if all(_is_exact(known, dtype) for dtype in sorted(casts, key=str)) else None


def _holds_sizes(dtype: np.dtype) -> bool:
    return dtype.itemsize >= 4


def _is_exact(values: Any, dtype: np.dtype) -> bool:
    """Whether the type holds these sizes, so that they neither wrap nor round. A yes may rest on a guard."""
    if dtype == BOOL:
        return True
    if is_float(dtype):
        high = 2 ** (ml_dtypes.finfo(dtype).nmant + 1)
        low = -high
    else:
        low, high = np.iinfo(dtype).min, min(np.iinfo(dtype).max, np.iinfo(INT64).max)
    return all(_fits_range(size, low, high) for size in np.asarray(values, object).flat)


def _fits_range(size: Dim, low: int, high: int) -> bool:
    least, most = symbolic.bounds(size)
    counters = scope.counters(size)
    if (low <= least and most <= high) or any(x.extent == symbolic.MAX_SIZE for x in counters):
        return True  # such a counter only serves to find where a loop stops
    low, high = max(low, -_MAX_GUARDED), min(high, _MAX_GUARDED)
    if any(abs(factor) > _MAX_GUARDED for _, factor in symbolic.terms(size)):
        return False
    if not counters and not low <= scope.estimate(size) <= high:
        return False  # arithmetic at run time is right for every size, and needs no guard
    try:
        return scope.at_least(size, low, assume=True) and scope.at_least(high, size, assume=True)
    except scope.VaryingError:
        return False


def varies(op: Op) -> bool:
    """Whether the op depends on the counter of a loop that is being traced. Only `Sizes` can."""
    return isinstance(op, p.Sizes) and any(scope.counters(value) for value in op.values)


def apply(op: Op, inputs: Sequence[Value] = ()) -> tuple[Value, ...]:
    """The op's results: folded if they are known, otherwise those of a new node."""
    node = Node(op, inputs)
    if any(scope.counters(size) for x in node.outputs for size in x.shape if isinstance(size, Expr)):
        raise scope.VaryingError
    if op.bodies:
        return tuple(_filled(x, 0) if 0 in x.shape else x for x in node.outputs)
    if isinstance(op, p.Parameter | p.Const | p.Sizes):
        return node.outputs
    (result,) = node.outputs
    if isinstance(op, p.Broadcast) and result.size != inputs[0].size:
        return node.outputs
    try:
        return (
            _fold_empty(result)
            or _fold_constants(result)
            or _fold_sizes(result)
            or _fold_quotient(result)
            or result,
        )
    except scope.VaryingError:
        return node.outputs


def reapply(node: Node, inputs: Sequence[Value]) -> tuple[Value, ...]:
    """`apply` of a node's op to other operands. Passes do this for most nodes, and seldom can one fold."""
    may_fold = True
    for new, old in zip(inputs, node.inputs, strict=True):
        if new.type is not old.type and new.type != old.type:
            return apply(node.op, inputs)
        op = new.op
        may_fold &= isinstance(op, _MAYBE_KNOWN) or (type(op) is p.Elementwise and op.function == "div")
    if may_fold or node.op.bodies:
        return apply(node.op, inputs)
    return Node(node.op, inputs, like=node).outputs


def _filled(like: Value, number: Any) -> Value:
    return Node(p.Broadcast(like.shape), [const(number, like.dtype)]).outputs[0]


def _fold_empty(result: Value) -> Value | None:
    """No kernel is left to read or write an empty tensor."""
    if 0 in result.shape:
        return _filled(result, 0)
    kept = [value for value in result.inputs if 0 not in value.shape]
    if len(kept) == len(result.inputs):
        return None
    match result.op:
        case p.Reduce(function) | p.ReduceWindow(function):
            return _filled(result, identity(function, result.dtype))
        case p.Dot() | p.Conv():
            return _filled(result, 0)
        case p.Pad():
            return apply(p.Broadcast(result.shape), kept)[0]
        case p.Concat() if len(kept) > 1:
            return apply(result.op, kept)[0]
        case p.Concat() | p.Scatter():
            return kept[0]
    return None


def _fold_constants(result: Value) -> Value | None:
    op = result.op
    arrays = [array for value in result.inputs if (array := as_array(value)) is not None]
    if len(arrays) < len(result.inputs) or not isinstance(result.size, int):
        return None
    if isinstance(op, p.Bounded):
        (x,) = arrays
        if not x.size or all(symbolic.lies_in(int(n), op.low, op.high) for n in (x.min(), x.max())):
            return result.inputs[0]
        return None  # an error only if the code is reached
    stored = sum(x.op.array.size for x in result.inputs if isinstance(x.op, p.Const))
    if max([result.size, *(array.size for array in arrays)]) > stored + MAX_FOLDED_GROWTH:
        return None
    if result.size > max([MAX_FOLDED_SIZE, *(array.size for array in arrays)]):
        return None
    if _has_symbols(op) or _is_slow(op, arrays, result.size):
        return None
    with np.errstate(all="ignore"):
        array = np.asarray(op.evaluate(*arrays), result.dtype)
    note_array(array.nbytes if array.flags.owndata else 0)
    return const(array)


def _is_slow(op: Op, arrays: Sequence[np.ndarray], size: int) -> bool:
    """Whether NumPy would take seconds, where generated code is quicker or may never be reached."""
    if isinstance(op, p.Conv | p.ReduceWindow) and math.prod(x.size for x in op.windows) > MAX_FOLDED_TAPS:
        return True
    if not isinstance(op, p.Conv | p.Dot):
        return False
    left, right = (array.shape for array in arrays)
    depth = right[1:] if isinstance(op, p.Conv) else [op.sizes(left, right)[label] for label in op.contracted]
    most = MAX_FOLDED_PRODUCTS if arrays[0].dtype.kind == "f" else MAX_FOLDED_INTEGER_PRODUCTS
    return size * scope.estimate(symbolic.product(depth)) > most


def expressions_in(item: Any) -> Iterator[Expr]:
    """The symbolic sizes in a graph, an op, a size or a tuple of those."""
    if isinstance(item, Graph):
        item = tuple((node.op, *(x.shape for x in node.outputs)) for node in item.nodes)
    elif isinstance(item, Op | p.Window):
        item = tuple(vars(item).values())
    if isinstance(item, Expr):
        yield item
    elif isinstance(item, tuple):
        for part in item:
            yield from expressions_in(part)


def _has_symbols(item: Any) -> bool:
    return next(expressions_in(item), None) is not None


def mentions(item: Any, symbol: symbolic.Symbol) -> bool:
    """Whether a graph, an op, a size or a tuple of those depends on the symbol."""
    return any(symbol in symbolic.leaves(size) for size in expressions_in(item))


def _is_not_negative(size: Dim) -> bool:
    """For those to whom 0 may have either sign. It is assumed, unless the size is never above 0."""
    return not symbolic.nonnegative(-size) and scope.guess_at_least(size, 0, tie_serves_both=True)


def _truncating_divide(a: Dim, b: Dim) -> Dim:
    if not scope.at_least(b, 1, assume=True):
        return 0 if scope.equal(b, 0) else -_truncating_divide(a, -b)
    return a // b if _is_not_negative(a) else -(-a // b)


def _ceiling_divide(a: Dim, b: Dim) -> Dim:
    return symbolic.ceildiv(a, b) if symbolic.nonnegative(b) else symbolic.ceildiv(-a, -b)


def _remainder(a: Dim, b: Dim) -> Dim:
    if scope.at_least(b, 1, assume=True) and _is_not_negative(a):
        return a % b
    return 0 if scope.equal(b, 0) else a - b * _truncating_divide(a, b)


def size_modulo(a: Value, b: Value) -> Value | None:
    """Python's `%` of sizes by a positive number, as in `-length % hop`. It needs no guard on their signs."""
    if a.dtype != INT64 or b.dtype != INT64 or b.shape not in ((), a.shape):
        return None
    dividends, divisor = as_sizes(a), as_scalar(b)
    if dividends is None or divisor is None or divisor < 1 or not _has_symbols(tuple(dividends.flat)):
        return None
    return sizes(dividends % int(divisor)) if _is_exact(dividends, INT64) else None


def _within(size: Dim, low: Dim, high: Dim) -> bool:
    """An index made of a loop's counter is worth a guard: the loop then reads its input in order."""
    if scope.counters(size):
        return scope.at_least(size, low, assume=True) and scope.at_least(high, size, assume=True)
    return symbolic.lies_in(size, low, high)


_SIZE_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "neg": lambda a: -a,
    "abs": lambda a: symbolic.maximum(a, -a),
    "max": symbolic.maximum,
    "min": symbolic.minimum,
    "floor": lambda a: a,
    "ceil": lambda a: a,
    "where": lambda condition, a, b: a if condition else b,
    "eq": scope.equal,
    "ne": lambda a, b: not scope.equal(a, b),
    "lt": lambda a, b: not scope.at_least(a, b),
    "le": lambda a, b: scope.at_least(b, a),
}
_INTEGER_SIZE_FUNCTIONS = _SIZE_FUNCTIONS | {"div": _truncating_divide, "rem": _remainder}


def _fold_quotient(result: Value) -> Value | None:
    """A size divided by a whole number in floats and then rounded, as Python's `math.ceil(n / 2)` exports."""
    rounding: Callable[[Dim, Dim], Dim]
    match result.op:
        case p.Elementwise("floor" | "ceil" as function):
            rounding = symbolic.floordiv if function == "floor" else _ceiling_divide
        case p.Cast(dtype) if dtype.kind == "i" and _holds_sizes(dtype):
            rounding = _truncating_divide
        case _:
            return None
    match result.inputs[0]:
        case Value(p.Elementwise("div"), [a, b]) if a.dtype.kind == "f":
            dividends, divisors = as_sizes(a), as_sizes(b)
            if (
                dividends is not None
                and divisors is not None
                and all(isinstance(x, int) and x for x in divisors.flat)
                and _is_exact(dividends, a.dtype)
                and _is_exact(quotients := np.frompyfunc(rounding, 2, 1)(dividends, divisors), result.dtype)
            ):
                return sizes(quotients, result.dtype)
    return None


def _fold_sizes(result: Value) -> Value | None:
    """Shape arithmetic. A comparison that the ranges do not decide is taken from the call, and guarded.

    What would wrap or round in its type is left to run time, so that it does so in every variant.
    """
    op = result.op
    if not _is_small(result) or isinstance(op, p.Iota):
        return None
    operands = [array for value in result.inputs if (array := as_sizes(value)) is not None]
    if len(operands) < len(result.inputs) or not any(_has_symbols(tuple(x.flat)) for x in operands):
        return None
    computes = isinstance(op, p.Cast | p.Elementwise | p.Reduce)
    if computes and not all(map(_is_exact, operands, (x.dtype for x in result.inputs))):
        return None
    functions = _SIZE_FUNCTIONS if result.dtype.kind == "f" else _INTEGER_SIZE_FUNCTIONS
    values: Any
    match op:
        case p.View() | p.Concat() if not _has_symbols(op):
            values = op.evaluate(*operands)
        case p.Gather() if not any(_has_symbols(tuple(index.flat)) for index in operands[1:]):
            values = op.evaluate(operands[0], *(index.astype(INT64) for index in operands[1:]))
        case p.Cast(dtype) if dtype == BOOL:
            values = np.frompyfunc(functions["ne"], 2, 1)(operands[0], 0)
        case p.Cast(dtype) if _holds_sizes(dtype):
            values = operands[0]
        case p.Elementwise(function) if function in functions:
            values = np.frompyfunc(functions[function], len(operands), 1)(*operands)
        case p.Reduce(function, axes) if operands[0].size:
            values = operands[0]
            for axis in sorted(axes, reverse=True):
                values = np.frompyfunc(functions[function], 2, 1).reduce(values, axis)
        case p.Bounded(low, high) if all(_within(x, low, high) for x in operands[0].flat):
            values = operands[0]
        case _:
            return None
    # `Sizes` rounds to a float as a cast does, so that needs no guard until something reads it.
    must_fit = computes and not (isinstance(op, p.Cast) and is_float(result.dtype))
    return sizes(values, result.dtype) if not must_fit or _is_exact(values, result.dtype) else None
