"""Products of quantised values, four bytes to a lane, where the processor has an instruction for that."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from cellfuse.codegen.cpu.words import Product, Side, byte_words, bytes_for
from cellfuse.ir import ops
from cellfuse.ir import primitives as p
from cellfuse.ir.folding import apply, as_scalar, const
from cellfuse.ir.graph import FLOAT32, INT32, Value
from cellfuse.ir.passes.rewriting import Pass, Replacement, Uses, rewrite, rule

_LEAST_DEPTH = 16  # that pays for making words


def byte_products(levels: range) -> Pass:
    """The pass for a processor whose instruction takes these 256 levels on the left."""

    @rule(p.Dot, p.Conv)
    def multiply_bytes(value: Value, uses: Uses) -> Replacement:
        """(x - zero) @ w = (x - zero) @ (w - shift) + sum(x - zero) * shift, with bytes in the product.

        Exact in integers, and a float32 sum is rounded once instead of at every term.
        """
        left, right = value.inputs
        if not isinstance(right.op, p.Const) or value.dtype not in (INT32, FLOAT32):
            return None
        if not (quantised := _as_bytes(left)) or not (each := Product.of(value)) or not each.takes_bytes:
            return None
        weights, summed = right.op.array, each.w.summed
        if weights.shape[summed[0]] < _LEAST_DEPTH or not _spans_a_byte(weights, summed):
            return None
        weights = weights.astype(INT32)
        highest, lowest = weights.max(summed, keepdims=True), weights.min(summed, keepdims=True)
        shift = np.clip(0, highest - 127, lowest + 128).astype(INT32)
        x, zero = (part + levels.start if levels.start else part for part in quantised)
        words = byte_words(each.x.parts(x & 255 if levels.start else x, 4))
        total = each.of_bytes(bytes_for(levels), words, zero, const(weights - shift))
        if shift.any():
            total = total + _sums(each, x, words, zero, levels) * each.per_column(const(shift))
        return ops.cast(total, value.dtype)

    return rewrite(multiply_bytes)


def _sums(each: Product, x: Value, words: Value, zero: Value, levels: range) -> Value:
    """The sum of `x - zero` over all that each result reads."""
    if isinstance(each.op, p.Dot):
        return each.x.aligned(ops.sum(x, each.x.summed, keepdims=True), each.result.rank) - zero * each.depth
    ones = const(np.ones((1, *each.w.value.shape[1:]), INT32))
    return replace(each, w=Side(ones, each.w.summed, each.w.kept)).of_bytes(
        bytes_for(levels), words, zero, ones
    )


def _spans_a_byte(weights: np.ndarray, summed: tuple[int, ...]) -> bool:
    whole = (np.abs(weights.astype(float)) <= 255).all() and (weights == np.rint(weights)).all()
    return bool(whole and np.ptp(weights, axis=summed).max() <= 255)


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
