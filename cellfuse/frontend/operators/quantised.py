"""Quantised operators, on 8- and 16-bit integers."""

from __future__ import annotations

from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from cellfuse.frontend.operators.indexing import reverse_rows
from cellfuse.frontend.operators.pointwise import as_one_number
from cellfuse.frontend.operators.recurrent import LSTM_ACTIVATIONS, Layer, Values, lstm_gates
from cellfuse.frontend.operators.windows import Numbers, conv, sliding_windows
from cellfuse.frontend.table import MICROSOFT, Flag, lowering
from cellfuse.frontend.tensors import numpy_dtype
from cellfuse.ir import closure, ops, scope
from cellfuse.ir.folding import as_array, const
from cellfuse.ir.graph import FLOAT32, INT32, Value
from cellfuse.ir.primitives import Const, require

UINT8 = np.dtype(np.uint8)

# Layers that share their weights share the wide copy too.
_centred: WeakValueDictionary[tuple[Const, Const], np.ndarray] = WeakValueDictionary()


def _spread(parameter: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """A scale or zero point, for the whole tensor, each position on an axis or each block, against `x`."""
    if parameter.size == 1 and not block_size:
        return ops.reshape(parameter, ())
    axis = ops.axis_index(axis, x.rank)
    length = x.shape[axis]
    if not block_size:
        require(
            scope.same_shape(parameter.shape, [length]),
            f"{parameter.type} does not fit axis {axis} of {x.type}",
        )
        return ops.reshape(parameter, (length, *[1] * (x.rank - 1 - axis)))
    blocks = (*x.shape[:axis], (length + block_size - 1) // block_size, *x.shape[axis + 1 :])
    fits = block_size > 0 and scope.same_shape(parameter.shape, blocks)
    require(fits, f"{parameter.type} does not fit blocks of {block_size} on axis {axis} of {x.type}")
    return ops.gather(parameter, [ops.iota(length) / block_size], axis)


def one_or_many(parameter: Value) -> Value:
    """A scale or zero point, as a scalar if it is one number."""
    return ops.reshape(parameter, ()) if parameter.size == 1 else parameter


def rounded(x: Value) -> Value:
    return ops.elementwise("round", x)


def saturated(levels: Value, dtype: np.dtype) -> Value:
    """NaN becomes the lowest level, since casting it to an integer is undefined."""
    require(dtype.kind in "iu" and dtype.itemsize <= 2, f"cannot quantise to {dtype}")
    limits = np.iinfo(dtype)
    return ops.cast(ops.where(levels > limits.min, ops.minimum(levels, limits.max), limits.min), dtype)


@lowering("QuantizeLinear", keeps_halves=True, note="to 8- and 16-bit integers")
def quantise(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,  # concerns 8-bit floats only
) -> Value:
    dtype = zero.dtype if zero else numpy_dtype(output_dtype) if output_dtype else UINT8
    ratio = ops.cast(x, FLOAT32) / ops.cast(_spread(scale, x, axis, block_size), FLOAT32)
    if precision:
        ratio = ops.cast(ops.cast(ratio, numpy_dtype(precision)), FLOAT32)
    levels = rounded(ratio)
    return saturated(
        levels + ops.cast(_spread(zero, x, axis, block_size), FLOAT32) if zero else levels, dtype
    )


def centred(x: Value, zero: Value | None) -> Value:
    if zero is None:
        return ops.cast(x, INT32)
    if isinstance(x.op, Const) and x.rank and (zeros := as_array(zero)) is not None:
        ops.broadcast(zero, x.shape)  # which must be possible
        if (levels := _centred.get(key := (x.op, Const(zeros)))) is None:
            levels = _centred[key] = np.subtract(x.op.array, zeros, dtype=INT32).reshape(x.op.array.shape)
        return const(levels)
    return ops.cast(x, INT32) - ops.broadcast(ops.cast(zero, INT32), x.shape)


@lowering("DequantizeLinear", keeps_halves=True, note="from 8-, 16- and 32-bit integers")
def dequantise(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    levels = ops.cast(centred(x, zero and _spread(zero, x, axis, block_size)), FLOAT32)
    result = levels * ops.cast(_spread(scale, x, axis, block_size), FLOAT32)
    return ops.cast(result, numpy_dtype(output_dtype) if output_dtype else scale.dtype)


@lowering("DynamicQuantizeLinear")
def quantise_dynamically(x: Value) -> list[Value]:
    """`x` on 256 levels that span its range and 0. Gives the levels, the scale and the zero point."""
    low, high = ops.minimum(ops.reduce("min", x), 0), ops.maximum(ops.max(x), 0)
    scale = ops.where(ops.equal(low, high), 1, (high - low) / 255)
    zero = rounded(ops.clamp(-low / scale, 0, 255))
    return [saturated(rounded(x / scale) + zero, UINT8), scale, saturated(zero, UINT8)]


@lowering("MatMulInteger")
def integer_matmul(a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None) -> Value:
    a_zero, b_zero = (zero and one_or_many(zero) for zero in (a_zero, b_zero))
    if a_zero and a_zero.rank == 1 and a.rank > 1:
        a_zero = ops.unsqueeze(a_zero, 1)
    return centred(a, a_zero) @ centred(b, b_zero)


@lowering("ConvInteger", passes_to=sliding_windows)
def integer_conv(
    x: Value,
    w: Value,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    *,
    group: int = 1,
    kernel_shape: Numbers = (),
    **attributes: Any,
) -> Value:
    x = centred(x, x_zero and as_one_number(x_zero, "x_zero_point"))
    w = centred(w, w_zero and _spread(w_zero, w, 0))
    return conv(x, w, group=group, kernel_shape=kernel_shape, **attributes)


def _quantised_weights(name: str, weights: Value, scale: Value, zero: Value) -> tuple[Value, Value]:
    """The weights as whole numbers in float32, in LSTM's [directions, gates, inputs], and their scales."""
    fits = weights.rank == 3 and weights.dtype.itemsize == 1 and zero.dtype == weights.dtype
    require(fits, f"{name} must be int8 or uint8 of rank 3, like its zero point, but is {weights.type}")
    directions, _, gates = weights.shape
    for parameter in (scale, zero):
        fits = parameter.shape in ((directions,), (directions, gates))
        require(fits, f"{name}'s scale and zero point must be [{directions}] or [{directions}, {gates}]")
    levels = centred(weights, ops.reshape(zero, (directions, 1, zero.size // directions)))
    return ops.move_axis(ops.cast(levels, FLOAT32), 1, 2), ops.cast(scale, FLOAT32)


def _quantised_product(x: Value, weights: Value, weight_scale: Value) -> Value:
    levels, scale, zero = quantise_dynamically(x)
    return (ops.cast(levels, FLOAT32) - ops.cast(zero, FLOAT32)) @ weights * (scale * weight_scale)


@lowering(
    "DynamicQuantizeLSTM",
    domain=MICROSOFT,
    passes_to=Layer.__init__,
    note="as in onnxruntime, rows share one range, so they affect each other",
)
def quantised_lstm(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None,
    lengths: Value | None,
    initial_h: Value | None,
    initial_c: Value | None,
    peepholes: Value | None,
    w_scale: Value,
    w_zero: Value,
    r_scale: Value,
    r_zero: Value,
    *,
    input_forget: Flag = 0,
    **attributes: Any,
) -> list[Value]:
    (w, w_scale) = _quantised_weights("W", w, w_scale, w_zero)
    (r, r_scale) = _quantised_weights("R", r, r_scale, r_zero)
    layer = Layer(x, w, r, bias, 4, LSTM_ACTIVATIONS, 0, **attributes)
    layer.expect("P", peepholes, (len(layer.reversed), 3 * layer.hidden))

    def walk(d: int, x: Value, states: Values, lengths: Value | None, reverse: bool) -> tuple[Values, Value]:
        """Runs one direction. All rows share h's range, so they start together and are masked here."""
        weights, p = layer.weights(d), peepholes and ops.index_axis(peepholes, 0, d)
        x = reverse_rows(x, lengths) if reverse else x
        time = ops.coordinates((layer.steps, 1, 1), 0)
        masks = [] if lengths is None else [time < ops.unsqueeze(lengths, 1)]
        x = x if lengths is None else ops.where(time < ops.max(lengths), x, 0)
        sums = _quantised_product(x, weights.input, ops.index_axis(w_scale, 0, d))
        sums = sums if weights.bias is None else sums + weights.bias

        def step(states: Values, inputs: Values) -> tuple[Values, Values]:
            h, c, *output = states
            total = inputs[0] + _quantised_product(
                output[0] if masks else h, weights.recurrent, ops.index_axis(r_scale, 0, d)
            )
            new = lstm_gates(ops.split(total, 4, -1), c, p, layer.functions[d], bool(input_forget))
            if masks:
                new = [ops.where(inputs[1], a, b) for a, b in zip([*new, new[0]], [h, c, 0], strict=True)]
            return new, [new[-1] if masks else new[0]]

        states, (y,) = closure.scan(step, [*states, *states[: len(masks)]], [sums, *masks])
        return states[:2], reverse_rows(y, lengths) if reverse else y

    return layer.run(walk, lengths, initial_h=initial_h, initial_c=initial_c)
