"""The table that says how each primitive is written in ONNX's standard operators."""

from __future__ import annotations

import math
import string
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cellfuse.frontend.onnx.writing import Spelling, Writer
from cellfuse.ir import closure, ops, symbolic
from cellfuse.ir import primitives as p
from cellfuse.ir.control import Cond, Scan, While
from cellfuse.ir.folding import as_array
from cellfuse.ir.functions import FUNCTIONS, identity
from cellfuse.ir.graph import BOOL, INT32, INT64, Graph, Node, Op, TensorType, Value
from cellfuse.ir.passes.loops import Loop
from cellfuse.ir.random import UINT64
from cellfuse.ir.symbolic import Dim, product

# A writer knows parameters, constants and broadcasts itself.
SPELLINGS: dict[type[Op], Spelling] = {
    p.ScaleGradient: lambda write, op, x: x,
    p.Cast: lambda write, op, x: write.cast(x, op.dtype),
    p.Iota: lambda write, op: write("Range", np.int64(0), write.size(op.size), np.int64(1)),
    p.Sizes: lambda write, op: write.cast(write("Reshape", op.values, op.shape), op.dtype),
    p.Reshape: lambda write, op, x: write("Reshape", x, op.shape, allowzero=1),
    p.Transpose: lambda write, op, x: write("Transpose", x, perm=op.order),
    p.Concat: lambda write, op, *pieces: write("Concat", *pieces, axis=op.axis),
    p.Pad: lambda write, op, x, fill: write("Pad", x, _pads(op.padding), fill),
}

_OPERATORS = {"eq": "Equal", "lt": "Less", "le": "LessOrEqual"}  # the others have the function's name
_REDUCTIONS = {"add": "ReduceSum", "mul": "ReduceProd", "max": "ReduceMax", "min": "ReduceMin"}


def _spells(op_type: type[Op]) -> Callable[[Spelling], Spelling]:
    return lambda function: SPELLINGS.setdefault(op_type, function)


def _pads(padding: Sequence[tuple[Dim, Dim]]) -> list[Dim]:
    return [pair[side] for side in (0, 1) for pair in padding]


def _is_rare(dtype: np.dtype) -> bool:
    """Whether it is an integer type that many operators lack. int64 gives the same low bits."""
    return dtype.kind in "iu" and dtype not in (INT32, INT64)


def _in_int64(function: Callable[..., Value], *operands: Value) -> Value:
    result = function(*(x if x.dtype == BOOL else ops.cast(x, INT64) for x in operands))
    return result if result.dtype == BOOL else ops.cast(result, operands[-1].dtype)


# Pointwise


def _log1p(x: Value) -> Value:
    """The quotient makes up for the rounding of the sum."""
    total = x + 1
    is_x = ops.equal(total, 1) | ops.equal(total, np.inf)
    return ops.where(is_x, x, ops.elementwise("log", total) * (x / (total - 1)))


def _expm1(x: Value) -> Value:
    half = ops.tanh(x * 0.5)
    return ops.where(ops.absolute(x) < 1, 2 * half / (1 - half), ops.exp(x) - 1)


_COMPOSED: dict[str, Callable[..., Value]] = {
    "log1p": _log1p,
    "expm1": _expm1,
    "exp2": lambda x: ops.elementwise("pow", 2, x),
    "log2": lambda x: ops.elementwise("log", x) / math.log(2),
    "log10": lambda x: ops.elementwise("log", x) / math.log(10),
    "ne": lambda a, b: ~ops.equal(a, b),
}


@_spells(p.Elementwise)
def _elementwise(write: Writer, op: p.Elementwise, *operands: Value) -> str | Value:
    name, dtype = op.function, operands[-1].dtype
    if name in _COMPOSED:
        return _COMPOSED[name](*operands)
    if name == "where" and dtype == BOOL:
        return (operands[0] & operands[1]) | (~operands[0] & operands[2])
    if name in ("shl", "shr"):
        return _shift(write, name, *operands)
    needs_sign_bit = dtype == UINT64 and name in ("div", "rem", "max", "min", "abs", "lt", "le")
    if _is_rare(dtype) and not needs_sign_bit:
        return _in_int64(lambda *xs: ops.elementwise(name, *xs), *operands)
    if name in ("div", "rem") and dtype.kind != "f":
        return _integer_division(write, name, *operands)
    if not all(isinstance(x.op, p.Broadcast) for x in operands):  # so the operator can broadcast
        operands = tuple(x.inputs[0] if isinstance(x.op, p.Broadcast) else x for x in operands)
    if name == "rem":
        return write("Mod", *operands, fmod=1)
    is_bitwise = FUNCTIONS[name].kinds == FUNCTIONS["and"].kinds and dtype != BOOL
    return write("Bitwise" * is_bitwise + _OPERATORS.get(name, name.title()), *operands)


def _integer_division(write: Writer, name: str, a: Value, b: Value) -> str:
    """A runtime may crash on dividing by 0 or -1. For both, the quotient is the product."""
    if (known := as_array(b)) is not None and (known > 0).all():
        quotient = write("Div", a, b)
        return quotient if name == "div" else write("Sub", a, write("Mul", quotient, b))
    is_special = ops.equal(b, 0) | (b.dtype.kind == "i" and ops.equal(b, -1))
    divisor, factor = write.write([ops.where(is_special, 1, b), ops.where(is_special, b, 1)])
    quotient = write("Div", a, divisor)
    return (
        write("Mul", quotient, factor) if name == "div" else write("Sub", a, write("Mul", quotient, divisor))
    )


def _shift(write: Writer, name: str, x: Value, count: Value) -> str:
    """BitShift takes only unsigned numbers, and counts within their width."""
    wide, count = ops.cast(x, INT64), ops.cast(count, INT64)
    sign = -ops.cast(x < 0, INT64) if name == "shr" and x.dtype.kind == "i" else ops.scalar(0, INT64)
    parts = wide ^ sign, count & 63, ops.cast((count >= 0) & (count < 64), INT64), sign
    bits, by, is_within, flipped = write.write([ops.cast(part, UINT64) for part in parts])
    moved = write("BitShift", bits, by, direction="LEFT" if name == "shl" else "RIGHT")
    return write.cast(write("BitwiseXor", write("Mul", moved, is_within), flipped), x.dtype)


@_spells(p.Bounded)
def _bounded(write: Writer, op: p.Bounded, x: Value) -> str:
    inside = write("Clip", x, write.size(op.low), write.size(op.high))
    return write("Add", x, write.zeros_unless(write("Not", write("Equal", x, inside))))


# Reductions and products


@_spells(p.Reduce)
def _reduce(write: Writer, op: p.Reduce, x: Value) -> str | Value:
    is_extreme = op.function in ("max", "min")
    if _is_rare(x.dtype) and not (is_extreme and x.dtype == UINT64):
        return _in_int64(lambda wide: ops.reduce(op.function, wide, op.axes), x)
    is_small = op.function == "add" and isinstance(x.op, p.Cast) and x.inputs[0].dtype.itemsize == 1
    if x.dtype.kind != "f" and not (is_extreme or is_small):
        return _last_of_running(op, x)
    result = write(_REDUCTIONS[op.function], x, op.axes, keepdims=0)
    if not is_extreme or x.dtype.kind != "f":
        return result
    # ONNX does not say that these pass a NaN on.
    nans = write("ReduceSum", write("Where", write("IsNaN", x), x, x.dtype.type(0)), op.axes, keepdims=0)
    return write("Add", result, nans)


def _last_of_running(op: p.Reduce, x: Value) -> Value:
    """onnxruntime reduces integers as doubles, which round and do not wrap. A running total is exact."""
    for axis in sorted(op.axes, reverse=True):
        padded = ops.pad(x, [(int(n == axis), 0) for n in range(x.rank)], identity(op.function, x.dtype))
        x = ops.index_axis(ops.cumulative(op.function, padded, axis), axis, x.shape[axis])
    return x


@_spells(p.Cumulative)
def _cumulative(write: Writer, op: p.Cumulative, x: Value) -> str | Value:
    if op.function == "add" and not _is_rare(x.dtype):
        return write("CumSum", x, np.int64(op.axis), exclusive=int(op.exclusive), reverse=int(op.reverse))

    def step(totals: Sequence[Value], items: Sequence[Value]) -> tuple[Sequence[Value], Sequence[Value]]:
        following = [ops.elementwise(op.function, totals[0], items[0])]
        return following, totals if op.exclusive else following

    x = ops.move_axis(x, op.axis, 0)
    start = ops.full(x.shape[1:], identity(op.function, x.dtype), x.dtype)
    return ops.move_axis(closure.scan(step, [start], [x], reverse=op.reverse)[1][0], 0, op.axis)


@_spells(p.ArgSort)
def _argsort(write: Writer, op: p.ArgSort, x: Value) -> str | Value:
    def order(keys: str | Value) -> str:
        return write.several(2, "TopK", keys, x.shape[-1:], largest=int(op.descending))[1]

    if x.dtype.kind != "f":
        return order(write.cast(x, INT64) if x.dtype != UINT64 else x)
    is_nan = write("IsNaN", x)
    by_number = order(write("Where", is_nan, x.dtype.type(0), x))
    by_nan = order(write("GatherElements", write.cast(is_nan, INT32), by_number, axis=-1))
    return write("GatherElements", by_number, by_nan, axis=-1)


@_spells(p.Dot)
def _dot(write: Writer, op: p.Dot, a: Value, b: Value) -> str | Value:
    left, right, result = op.left, op.right, op.result
    if _is_rare(a.dtype):
        return _in_int64(lambda x, y: ops.dot(x, left, y, right, result), a, b)
    is_product = len(right) >= 2 and op.contracted == left[-1:] == right[-2:-1]
    if is_product and right[:-2] in ((), left[:-2]) and result == (*left[:-1], right[-1]):
        return write("MatMul", a, b)
    texts = ("".join(string.ascii_letters[label] for label in labels) for labels in (left, right, result))
    return write("Einsum", a, b, equation="{},{}->{}".format(*texts))


def _spread(x: Value, axis: int, by: int, fill: Any) -> Value:
    """Puts `by - 1` holes between the elements of an axis."""
    if by == 1:
        return x
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    padding = [(0, by - 1 if n == axis + 1 else 0) for n in range(x.rank + 1)]
    spread = ops.reshape(ops.pad(ops.unsqueeze(x, axis + 1), padding, fill), (*before, length * by, *after))
    return ops.slice_axis(spread, axis, 0, (length - 1) * by + 1)


def _prepared(x: Value, windows: Sequence[p.Window], fill: Any) -> Value:
    """The input with its holes and its padding, for windows over the last axes."""
    for axis, window in enumerate(windows, x.rank - len(windows)):
        x = _spread(x, axis, window.spread, fill)
        length = window.before + x.shape[axis] + window.after
        added = symbolic.maximum(window.before, 0), symbolic.maximum(window.after, 0)
        x = ops.pad(x, [added if n == axis else (0, 0) for n in range(x.rank)], fill)
        x = ops.slice_axis(x, axis, added[0] - window.before, length)
    return x


@_spells(p.Conv)
def _conv(write: Writer, op: p.Conv, x: Value, weights: Value) -> str | Value:
    pads = _pads([(window.before, window.after) for window in op.windows])
    if any(window.spread > 1 for window in op.windows) or not all(type(n) is int and n >= 0 for n in pads):
        plain = [replace(window, before=0, after=0, spread=1) for window in op.windows]
        return ops.conv(_prepared(x, op.windows, 0), weights, plain, op.groups)
    strides, dilations = zip(*((window.stride, window.dilation) for window in op.windows), strict=True)
    return write("Conv", x, weights, pads=pads, strides=strides, dilations=dilations, group=op.groups)


@_spells(p.ReduceWindow)
def _reduce_window(write: Writer, op: p.ReduceWindow, x: Value) -> Value:
    shape = op.infer(x.type).shape
    x = _prepared(x, op.windows, identity(op.function, x.dtype))
    for axis, window in enumerate(op.windows):
        if (window.size, window.stride) != (1, 1):
            taps = (
                ops.unsqueeze(ops.iota(shape[axis]), 1) * window.stride
                + ops.iota(window.size) * window.dilation
            )
            x = ops.reduce(op.function, ops.gather(x, [taps], axis), axis + 1)
    return x


# Indexing


@_spells(p.Slice)
def _slice(write: Writer, op: p.Slice, x: Value) -> str:
    # Going backwards, an end is counted from the back, so that it can lie before the first element.
    ranges = zip(op.starts, op.steps, op.shape, x.shape, strict=True)
    cuts = [
        (start, start + size * step - (length if step < 0 else 0), axis, step)
        for axis, (start, step, size, length) in enumerate(ranges)
        if (start, step, size) != (0, 1, length)
    ]
    return write("Slice", x, *zip(*cuts, strict=True)) if cuts else write.name(x)


def _one_index(x: Value, axis: int, indices: Sequence[Value]) -> tuple[Value, Value]:
    """The array with its indexed axes merged into one, and the index into that."""
    end, flat = axis + len(indices), indices[0]
    for size, index in zip(x.shape[axis + 1 : end], indices[1:], strict=True):
        flat = flat * size + index
    return ops.reshape(x, (*x.shape[:axis], product(x.shape[axis:end]), *x.shape[end:])), flat


@_spells(p.Gather)
def _gather(write: Writer, op: p.Gather, x: Value, *indices: Value) -> str:
    return write("Gather", *write.write(_one_index(x, op.axis, indices)), axis=op.axis)


@_spells(p.Scatter)
def _scatter(write: Writer, op: p.Scatter, x: Value, updates: Value, *indices: Value) -> str:
    merged, index = _one_index(x, op.axis, indices)
    shape = (*x.shape[: op.axis], index.size, *merged.shape[op.axis + 1 :])
    places = ops.broadcast(ops.reshape(index, (index.size, *[1] * (merged.rank - op.axis - 1))), shape)
    operands = write.write([merged, places, ops.reshape(updates, shape)])
    result = write("ScatterElements", *operands, axis=op.axis, reduction=op.function or "none")
    return write("Reshape", result, x.shape, allowzero=1)


# Control flow


@_spells(Scan)
def _scan(write: Writer, op: Scan, *operands: Value) -> Sequence[str | Value]:
    if op.ragged:
        return Loop(Node(op, operands)).masked()
    given, body = op.roles(operands), op.body
    xs = write.write(given.xs or [ops.iota(op.steps)])  # a Scan counts its steps by a sequence
    if not given.xs:
        body = Graph((*body.parameters, ops.parameter(TensorType(INT64, ()))), body.results)
    y_count = len(body.results) - op.carry_count
    return write.several(
        len(body.results),
        "Scan",
        *given.carries,
        *xs,
        body=write.subgraph(body, given.consts),
        num_scan_inputs=len(xs),
        scan_input_directions=[1] * len(xs) if op.reverse else None,
        scan_output_directions=[1] * y_count if op.reverse and y_count else None,
    )


@_spells(Cond)
def _cond(write: Writer, op: Cond, predicate: Value, *operands: Value) -> list[str]:
    if_true, if_false = (write.subgraph(branch, operands) for branch in op.bodies)
    return write.several(len(op.if_true.results), "If", predicate, then_branch=if_true, else_branch=if_false)


@_spells(While)
def _while(write: Writer, op: While, *operands: Value) -> list[str]:
    consts, carries = operands[: op.const_count], operands[op.const_count :]
    unread = [ops.parameter(TensorType(dtype, ())) for dtype in (INT64, BOOL)]  # the step and the condition
    body = write.subgraph(op.body, consts, unread, (op.body.results[0], *op.body.results))
    return write.several(len(carries), "Loop", "", carries[0], *carries, body=body)
