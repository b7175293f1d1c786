"""Operators on quantised operands that carry their own scales and zero points.

Each rounds in the order in which onnxruntime does, since a tie that goes the other way moves a whole level.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cellfuse.errors import ModelError
from cellfuse.frontend.operators.norms import per_channel
from cellfuse.frontend.operators.pointwise import as_one_number, leaky_relu
from cellfuse.frontend.operators.products import gemm, scaled
from cellfuse.frontend.operators.quantised import (
    centred,
    dequantise,
    integer_conv,
    integer_matmul,
    one_or_many,
    quantise,
    quantise_dynamically,
    rounded,
    saturated,
)
from cellfuse.frontend.operators.shapes import concat
from cellfuse.frontend.operators.windows import (
    Numbers,
    average_pool,
    global_average_pool,
    rounded_up,
    sliding_windows,
)
from cellfuse.frontend.table import MICROSOFT, Flag, find_lowering, lowering
from cellfuse.ir import ops
from cellfuse.ir.folding import as_scalar
from cellfuse.ir.graph import FLOAT32, Value
from cellfuse.ir.primitives import require
from cellfuse.ir.symbolic import product

lowering("QuantizeLinear", domain=MICROSOFT, keeps_halves=True)(quantise)
lowering("DequantizeLinear", domain=MICROSOFT, keeps_halves=True)(dequantise)


def _floats(x: Value) -> Value:
    return ops.cast(x, FLOAT32)


def _number(x: Value | None) -> Value:
    """A scale or zero point that serves a whole tensor."""
    return _floats(as_one_number(x, "a scale or zero point")) if x else ops.scalar(0, FLOAT32)


def _requantised(total: Value, factor: Value, zero: Value) -> Value:
    return saturated(rounded(_floats(total) * factor) + _number(zero), zero.dtype)


def _product_scale(a: Value, a_scale: Value, b_scale: Value) -> Value:
    """The scale of `a @ b`. A vector has one for each row of `a`, or for each column of `b`."""
    a_scale, b_scale = _floats(one_or_many(a_scale)), _floats(one_or_many(b_scale))
    return (ops.unsqueeze(a_scale, 1) if a_scale.rank == 1 and a.rank > 1 else a_scale) * b_scale


@lowering("QLinearMatMul", keeps_halves=True)
def qlinear_matmul(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    scale: Value,
    zero: Value,
) -> Value:
    total = integer_matmul(a, b, a_zero, b_zero)
    factor = _product_scale(a, a_scale, b_scale) / _number(scale)
    return _requantised(total, ops.broadcast(factor, total.shape), zero)


@lowering("QLinearConv", passes_to=sliding_windows)
def qlinear_conv(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    scale: Value,
    zero: Value,
    bias: Value | None = None,
    *,
    group: int = 1,
    kernel_shape: Numbers = (),
    **attributes: Any,
) -> Value:
    total = integer_conv(x, w, x_zero, w_zero, group=group, kernel_shape=kernel_shape, **attributes)
    total = total if bias is None else total + per_channel(bias, total)
    w_scale = _number(w_scale) if w_scale.size == 1 else per_channel(w_scale, total)
    return _requantised(total, _number(x_scale) * w_scale / _number(scale), zero)


@lowering("QGemm", domain=MICROSOFT)
def quantised_gemm(
    a: Value,
    a_scale: Value,
    a_zero: Value | None,
    b: Value,
    b_scale: Value,
    b_zero: Value | None = None,
    c: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: Flag = 0,
    transB: Flag = 0,
) -> Value:
    b = centred(ops.move_axis(b, 0, -1) if transB else b, b_zero and one_or_many(b_zero))
    total = gemm(centred(a, a_zero and as_one_number(a_zero, "a_zero_point")), b, c, transA=transA)
    factor = ops.broadcast(scaled(_number(a_scale), alpha) * _floats(one_or_many(b_scale)), total.shape)
    if scale is None:
        return _floats(total) * factor
    if zero is None:
        raise ModelError("it has y_scale, but no y_zero_point")
    return _requantised(total, factor / _number(scale), zero)


@lowering("MatMulIntegerToFloat", domain=MICROSOFT, keeps_halves=True)
def integer_matmul_to_float(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    """The scales are whatever the sums were multiplied by before onnxruntime fused that in."""
    y = _floats(integer_matmul(a, b, a_zero, b_zero))
    y = y * ops.broadcast(_floats(one_or_many(a_scale)) * _floats(one_or_many(b_scale)), y.shape)
    return ops.cast(y if bias is None else y + ops.broadcast(_floats(bias), y.shape), b_scale.dtype)


@lowering("DynamicQuantizeMatMul", domain=MICROSOFT, note="rows share one range, so they affect each other")
def dynamic_matmul(
    a: Value, b: Value, b_scale: Value, b_zero: Value | None = None, bias: Value | None = None
) -> Value:
    levels, scale, zero = quantise_dynamically(a)
    return integer_matmul_to_float(levels, b, scale, b_scale, zero, b_zero, bias)


@lowering("QLinearAdd", domain=MICROSOFT)
def qlinear_add(
    a: Value,
    a_scale: Value,
    a_zero: Value | None,
    b: Value,
    b_scale: Value,
    b_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
) -> Value:
    left, right = (_number(x) / _number(scale) for x in (a_scale, b_scale))
    shift = _number(zero) - (left * _number(a_zero) + right * _number(b_zero))
    return saturated(rounded(_floats(a) * left + (_floats(b) * right + shift)), a.dtype)


@lowering("QLinearMul", domain=MICROSOFT)
def qlinear_multiply(
    a: Value,
    a_scale: Value,
    a_zero: Value | None,
    b: Value,
    b_scale: Value,
    b_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
) -> Value:
    levels = (_floats(a) - _number(a_zero)) * (_floats(b) - _number(b_zero))
    factor = _number(a_scale) * _number(b_scale) / _number(scale)
    return saturated(rounded(levels * factor + _number(zero)), a.dtype)


def _through_floats(
    function: Callable[[Value], Value],
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    scale: Value,
    zero: Value | None,
) -> Value:
    y = function((_floats(x) - _number(x_zero)) * _number(x_scale))
    return saturated(rounded(y / _number(scale)) + _number(zero), x.dtype)


def _rescaled(x: Value, x_scale: Value, x_zero: Value | None, scale: Value, zero: Value | None) -> Value:
    old, new = ([as_scalar(_number(n)) for n in pair] for pair in ((x_scale, x_zero), (scale, zero)))
    return x if None not in old and old == new else _through_floats(_floats, x, x_scale, x_zero, scale, zero)


@lowering("QLinearSigmoid", domain=MICROSOFT)
def qlinear_sigmoid(
    x: Value, x_scale: Value, x_zero: Value | None, scale: Value, zero: Value | None = None
) -> Value:
    return _through_floats(ops.sigmoid, x, x_scale, x_zero, scale, zero)


@lowering("QLinearLeakyRelu", domain=MICROSOFT)
def qlinear_leaky_relu(
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
    *,
    alpha: float = 0.01,
) -> Value:
    return _through_floats(lambda x: leaky_relu(x, alpha=alpha), x, x_scale, x_zero, scale, zero)


@lowering("QLinearSoftmax", domain=MICROSOFT)
def qlinear_softmax(
    x: Value, x_scale: Value, x_zero: Value | None, scale: Value, zero: Value, *, opset: int, axis: int = -1
) -> Value:
    if (softmax := find_lowering("", "Softmax", opset)) is None:
        raise ModelError(f"there is no opset {opset}")
    shares = softmax.function(_floats(x) * _number(x_scale), axis=axis)
    return _requantised(shares, ops.floor(1 / _number(scale)), zero)


def _pooling(function: Callable[[Value], Value], channels_last: int) -> Callable[[Value], Value]:
    return (lambda x: ops.move_axis(function(ops.move_axis(x, -1, 1)), 1, -1)) if channels_last else function


@lowering("QLinearAveragePool", domain=MICROSOFT, passes_to=sliding_windows)
def qlinear_average_pool(
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
    *,
    kernel_shape: Numbers,
    ceil_mode: Flag = 0,
    channels_last: Flag = 0,
    count_include_pad: int = 0,
    **attributes: Any,
) -> Value:
    def pool(x: Value) -> Value:
        if not count_include_pad:
            return average_pool(x, kernel_shape=kernel_shape, ceil_mode=ceil_mode, **attributes)
        # Unlike AveragePool, it also counts the part of a window that overhangs the padding.
        windows = rounded_up(sliding_windows(x, kernel_shape, **attributes), ceil_mode)
        return ops.reduce_window("add", x, windows) / product(kernel_shape)

    return _through_floats(_pooling(pool, channels_last), x, x_scale, x_zero, scale, zero)


@lowering("QLinearGlobalAveragePool", domain=MICROSOFT)
def qlinear_global_average_pool(
    x: Value, x_scale: Value, x_zero: Value, scale: Value, zero: Value, *, channels_last: Flag = 0
) -> Value:
    return _through_floats(_pooling(global_average_pool, channels_last), x, x_scale, x_zero, scale, zero)


@lowering("QLinearConcat", domain=MICROSOFT)
def qlinear_concat(scale: Value, zero: Value, *triples: Value, axis: int) -> Value:
    require(len(triples) > 0 and len(triples) % 3 == 0, "each piece needs a scale and a zero point")
    pieces = zip(triples[::3], triples[1::3], triples[2::3], strict=True)
    return concat(*(_rescaled(*piece, scale, zero) for piece in pieces), axis=axis)


@lowering("QLinearWhere", domain=MICROSOFT)
def qlinear_where(
    condition: Value,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    scale: Value,
    zero: Value,
) -> Value:
    sides = _rescaled(a, a_scale, a_zero, scale, zero), _rescaled(b, b_scale, b_zero, scale, zero)
    return ops.where(condition, *sides)
