"""Products of quantised values, four bytes to a lane, where the processor has an instruction for that."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from cellfuse.codegen.cpu.words import ByteWeights, Product, Side, byte_words, bytes_for
from cellfuse.ir import ops
from cellfuse.ir import primitives as p
from cellfuse.ir.folding import apply, as_scalar, const
from cellfuse.ir.graph import FLOAT32, INT32, Value, behind
from cellfuse.ir.passes.rewriting import Pass, Replacement, Uses, rewrite, rule

_BYTES = (np.uint8, np.int8)
_LEAST_DEPTH = 16  # that pays for making words
_ROUNDING = 2.0**-22  # of a level times its scale in float32, and of the scale that is worked out from those

_Packed = tuple[ByteWeights, np.ndarray, np.ndarray | None]


def byte_products(levels: range) -> Pass:
    """The pass for a processor whose instruction takes these 256 levels on the left."""
    packed: dict[Hashable, _Packed | None] = {}  # layers may share their weights

    @rule(p.Dot, p.Conv)
    def multiply_bytes(value: Value, uses: Uses) -> Replacement:
        """(x - zero) @ w = (x - zero) @ (w - shift) + sum(x - zero) * shift, with bytes in the product.

        Exact in integers, and a float32 sum is rounded once instead of at every term.
        """
        left, right = value.inputs
        if not isinstance(right.op, p.Const) or value.dtype not in (INT32, FLOAT32):
            return None
        left, scale = _without_scale(left)
        if not (quantised := _as_bytes(left)) or not (each := Product.of(value)) or not each.takes_bytes:
            return None
        if (key := (right, each.w.summed, scale is not None)) not in packed:
            packed[key] = _packed(each.w, right.op.array, scale is not None)
        if (found := packed[key]) is None:
            return None
        weights, shift, steps = found
        if scale is not None:
            scale = each.per_column(const(steps, FLOAT32)) * scale
        x, zero = (part + levels.start if levels.start else part for part in quantised)
        words = byte_words(each.x.parts(x & 255 if levels.start else x, 4))
        total = each.of_bytes(bytes_for(levels), words, zero, weights)
        if shift.any():
            total = total + _sums(each, x, words, zero, levels) * each.per_column(const(shift))
        return ops.cast(total, value.dtype) if scale is None else ops.cast(total, FLOAT32) * scale

    return rewrite(multiply_bytes)


def _packed(side: Side, weights: np.ndarray, is_scaled: bool) -> _Packed | None:
    """The weights as bytes, if they fit, with each column's shift and step."""
    summed, steps = side.summed, None
    if weights.shape[summed[0]] < _LEAST_DEPTH:
        return None
    if is_scaled:
        if (steps := _steps(weights, summed)) is None:
            return None
        weights = np.rint(weights / steps)
    highest, lowest = weights.max(summed, keepdims=True), weights.min(summed, keepdims=True)
    if not _spans_a_byte(highest, lowest):
        return None
    whole = weights.astype(INT32, copy=False)
    if whole is not weights and not np.array_equal(whole, weights):
        return None
    shift = np.clip(0, highest - 127, lowest + 128).astype(INT32)
    return side.as_bytes(const(whole - shift if shift.any() else whole)), shift, steps


def _sums(each: Product, x: Value, words: Value, zero: Value, levels: range) -> Value:
    """The sum of `x - zero` over all that each result reads."""
    if isinstance(each.op, p.Dot):
        return each.x.aligned(ops.sum(x, each.x.summed, keepdims=True), each.result.rank) - zero * each.depth
    ones = const(np.ones((1, *each.w.value.shape[1:]), INT32))
    side = Side(ones, each.w.summed, each.w.kept)
    return replace(each, w=side).of_bytes(bytes_for(levels), words, zero, side.as_bytes(ones))


def _without_scale(value: Value) -> tuple[Value, Value | None]:
    """The levels behind what a DequantizeLinear gives, and its one scale. Any other value is passed on."""
    match value:
        case Value(p.View() as view, [x]):
            levels, scale = _without_scale(x)
            return (value, None) if scale is None else (apply(view, [levels])[0], scale)
        case Value(p.Elementwise("mul"), [levels, scales]) if value.dtype == FLOAT32:
            if (scale := behind(scales, p.View)).size == 1:
                return levels, ops.reshape(scale, ())
    return value, None


@np.errstate(all="ignore")
def _steps(weights: np.ndarray, summed: tuple[int, ...]) -> np.ndarray | None:
    """For each column, a number of which its weights are multiples, as those of a DequantizeLinear are."""
    peaks = np.abs(weights).max(summed, keepdims=True).astype(np.float64)
    columns = np.moveaxis(weights, summed, range(-len(summed), 0)).reshape(peaks.size, -1)
    gaps = np.diff(np.sort(np.abs(columns)), prepend=0)
    least = np.where(gaps > 0, gaps, np.inf).min(1).reshape(peaks.shape)
    for guess in (least, least.min()):  # a short column may lack two neighbouring levels
        steps = np.where(peaks == 0, 1, peaks / np.rint(peaks / guess))
        if (np.abs(np.rint(weights / steps) * steps - weights) <= _ROUNDING * np.abs(weights)).all():
            return steps
    return None


def _spans_a_byte(highest: np.ndarray, lowest: np.ndarray) -> bool:
    return bool((highest <= 255).all() and (lowest >= -255).all() and (highest - lowest <= 255).all())


def _as_bytes(value: Value) -> tuple[Value, Value] | None:
    """Levels and one zero point, both int32 in 0..255, whose difference is the value."""
    match value:
        case Value(p.View() as view, [x]) if found := _as_bytes(x):
            return apply(view, found[:1])[0], found[1]
        case Value(p.Cast(), [x]) if x.dtype in _BYTES:
            lowest = int(np.iinfo(x.dtype).min)
            return ops.cast(x, INT32) - lowest, ops.scalar(-lowest, INT32)
        case Value(p.Cast(dtype), [x]) if (x.dtype, dtype) == (INT32, FLOAT32):
            return _as_bytes(x)
        case Value(p.Elementwise("sub"), [Value(p.Cast(), [byte]) as x, other]) if byte.dtype in _BYTES:
            found, zero = _as_bytes(x), _one_byte(other, byte.dtype)
            return None if found is None or zero is None else (found[0], found[1] + zero)
    return None


def _one_byte(value: Value, dtype: np.dtype) -> Value | None:
    """The byte of this type that all elements equal, as int32."""
    if (number := as_scalar(value)) is not None:
        limits = np.iinfo(dtype)
        return ops.scalar(int(number), INT32) if number in range(limits.min, limits.max + 1) else None
    match value:
        case Value(p.View(), [x]):
            return _one_byte(x, dtype)
        case Value(p.Cast(), [x]) if x.dtype == dtype and x.size == 1:
            return ops.cast(ops.reshape(x, ()), INT32)
    return None
