"""Products of quantised values, four bytes to a lane, where the processor has an instruction for that."""

from __future__ import annotations

import numpy as np

from cellfuse.codegen.elements import ByteDot
from cellfuse.ir import ops
from cellfuse.ir import primitives as p
from cellfuse.ir.folding import apply, as_array, as_scalar, const
from cellfuse.ir.graph import FLOAT32, INT32, Value
from cellfuse.ir.passes.rewriting import Replacement, Uses, rewrite, rule

_DEPTHS = range(16, 2**31 // 255**2)  # long enough to pay for making words, and too short to overflow


@rule(p.Dot)
def _multiply_bytes(value: Value, uses: Uses) -> Replacement:
    """(x - zero) @ w = x @ (w - shift) + sum(x) * shift - zero * sum(w), with bytes in the product.

    Exact in integers, and a float32 sum is rounded once instead of at every term.
    """
    op, (left, right) = value.op, value.inputs
    assert isinstance(op, p.Dot)
    weights = as_array(right) if isinstance(right.op, p.Const) and right.rank == 2 else None
    if weights is None or value.dtype not in (INT32, FLOAT32) or len(op.contracted) != 1:
        return None
    (inner,) = op.contracted
    columns = [label for label in op.right if label not in op.left]
    if len(columns) != 1 or inner not in op.right or (quantised := _as_bytes(left)) is None:
        return None
    weights = np.moveaxis(weights, op.right.index(inner), 0)
    if len(weights) not in _DEPTHS or not weights.size or not _spans_a_byte(weights):
        return None
    rows = [label for label in op.result if label not in columns]
    levels, zero = ops.transpose(quantised[0], [op.left.index(x) for x in (*rows, inner)]), quantised[1]
    weights = weights.astype(INT32)
    shift = np.clip(0, weights.max(0) - 127, weights.min(0) + 128).astype(INT32)
    product = ByteDot((*rows, inner), (inner, *columns), (*rows, *columns))
    (total,) = apply(product, [_words(levels), const(_constant_words(weights - shift))])
    if shift.any():
        total = total + ops.sum(levels, -1, keepdims=True) * const(shift)
    total = total - zero * const(weights.sum(0, dtype=INT32))
    return ops.move_axis(ops.cast(total, value.dtype), -1, op.result.index(columns[0]))


use_byte_products = rewrite(_multiply_bytes)


def _spans_a_byte(weights: np.ndarray) -> bool:
    whole = (np.abs(weights.astype(float)) <= 255).all() and (weights == np.rint(weights)).all()
    return bool(whole and np.ptp(weights, axis=0).max() <= 255)


def _as_bytes(value: Value) -> tuple[Value, Value] | None:
    """Levels in 0..255 and one zero point, both int32, whose difference is the value."""
    match value:
        case Value(p.View() as view, [x]) if found := _as_bytes(x):
            return apply(view, found[:1])[0], found[1]
        case Value(p.Cast(), [x]) if x.dtype in (np.uint8, np.int8):
            lowest = int(np.iinfo(x.dtype).min)
            return ops.cast(x, INT32) - lowest, ops.scalar(-lowest, INT32)
        case Value(p.Elementwise("sub"), [Value(p.Cast()) as x, other]):
            found, zero = _as_bytes(x), _one_byte(other)
            return None if found is None or zero is None else (found[0], found[1] + zero)
    return None


def _one_byte(value: Value) -> Value | None:
    """The byte that all elements equal, as int32."""
    if (number := as_scalar(value)) is not None:
        return ops.scalar(int(number), INT32) if number in range(-128, 256) else None
    match value:
        case Value(p.View(), [x]):
            return _one_byte(x)
        case Value(p.Cast(), [x]) if x.dtype in (np.uint8, np.int8) and x.size == 1:
            return ops.cast(ops.reshape(x, ()), INT32)
    return None


def _words(levels: Value) -> Value:
    *rows, depth = levels.shape
    padded = ops.pad(levels, [(0, 0)] * len(rows) + [(0, -depth % 4)])
    quads = ops.reshape(padded, (*rows, padded.shape[-1] // 4, 4))
    words = ops.index_axis(quads, len(rows) + 1, 0)
    for n in (1, 2, 3):
        words = words | ops.elementwise("shl", ops.index_axis(quads, len(rows) + 1, n), 8 * n)
    return words


def _constant_words(weights: np.ndarray) -> np.ndarray:
    padded = np.pad(weights.T.astype(np.int8), [(0, 0), (0, -len(weights) % 4)])
    return np.ascontiguousarray(padded).view(INT32).T
