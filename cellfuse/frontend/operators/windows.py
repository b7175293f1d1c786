"""Convolution and pooling."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, TypeAlias

from cellfuse import limits
from cellfuse.errors import ModelError, UnsupportedError
from cellfuse.frontend.operators.norms import per_channel
from cellfuse.frontend.table import Flag, lowering
from cellfuse.ir import ops, scope
from cellfuse.ir.functions import identity
from cellfuse.ir.graph import Value
from cellfuse.ir.primitives import Window, require
from cellfuse.ir.symbolic import Dim, maximum, minimum, product

AutoPad: TypeAlias = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]
Numbers: TypeAlias = Sequence[int]


def _per_axis(name: str, given: Numbers, count: int, least: int) -> Numbers:
    if given and (len(given) != count or min(given) < least):
        raise ModelError(f"{name} is {list(given)}, but must be {count} numbers of at least {least}")
    return given or [least] * count


def _stated(x: Value, kernel: Numbers, strides: Numbers, dilations: Numbers, pads: Numbers) -> list[Window]:
    count = len(kernel)
    require(x.rank == count + 2 and count > 0, f"a window of {list(kernel)} does not fit the input {x.type}")
    pads = _per_axis("pads", pads, 2 * count, 0)
    named = {"kernel_shape": kernel, "strides": strides, "dilations": dilations}
    columns = [_per_axis(name, given, count, 1) for name, given in named.items()]
    return [Window(*row) for row in zip(*columns, pads[:count], pads[count:], strict=True)]


def _share_before(total: Dim, auto_pad: AutoPad) -> Dim:
    return total // 2 if auto_pad == "SAME_UPPER" else total - total // 2


def sliding_windows(
    x: Value,
    kernel: Numbers,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Numbers = (),
    pads: Numbers = (),
    strides: Numbers = (),
) -> list[Window]:
    windows = _stated(x, kernel, strides, dilations, pads if auto_pad == "NOTSET" else ())
    if auto_pad.startswith("SAME"):
        for axis, (window, length) in enumerate(zip(windows, x.shape[2:], strict=True)):
            before = _share_before(maximum(window.reach - 1 - (length - 1) % window.stride, 0), auto_pad)
            # No window reads the surplus after the end, which keeps the result's size a plain ceildiv.
            windows[axis] = replace(window, before=before, after=window.reach - 1 - before)
    return windows


def _kernel(w: Value, kernel_shape: Numbers, group: int) -> list[int]:
    kernel = [scope.specialise(size) for size in w.shape[2:]]
    require(
        not kernel_shape or list(kernel_shape) == kernel, f"kernel_shape does not match the weights {w.type}"
    )
    require(group > 0 and w.rank > 2, f"the weights {w.type} do not make {group} groups of filters")
    return kernel


def _fixed(w: Value) -> Value:
    return ops.reshape(w, [scope.specialise(size) for size in w.shape])


@lowering("Conv", passes_to=sliding_windows)
def conv(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    group: int = 1,
    kernel_shape: Numbers = (),
    **attributes: Any,
) -> Value:
    windows = sliding_windows(x, _kernel(w, kernel_shape, group), **attributes)
    y = ops.conv(x, _fixed(w), windows, group)
    return y if bias is None else y + per_channel(bias, y)


@lowering("ConvTranspose")
def conv_transpose(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Numbers = (),
    group: int = 1,
    kernel_shape: Numbers = (),
    output_padding: Numbers = (),
    output_shape: Numbers = (),
    pads: Numbers = (),
    strides: Numbers = (),
) -> Value:
    """A convolution with the flipped filters, over the input spread out by the stride."""
    kernel = _kernel(w, kernel_shape, group)
    stated = _stated(x, kernel, strides, dilations, pads if auto_pad == "NOTSET" else ())
    extras = _per_axis("output_padding", output_padding, len(kernel), 0)
    wanted = output_shape and _per_axis("output_shape", output_shape[-len(kernel) :], len(kernel), 1)
    windows = []
    for axis, (window, extra, length) in enumerate(zip(stated, extras, x.shape[2:], strict=True)):
        before, after, reach = window.before, window.after, window.reach
        if wanted or auto_pad.startswith("SAME"):
            full = (length - 1) * window.stride + extra + reach
            total = full - wanted[axis] if wanted else maximum(full - length * window.stride, 0)
            before = _share_before(maximum(total, 0), auto_pad)
            after = total - before
        windows.append(
            Window(
                window.size, 1, window.dilation, reach - 1 - before, reach - 1 - after + extra, window.stride
            )
        )
    y = ops.conv(x, ops.turn_filters(_fixed(w), group), windows, group)
    return y if bias is None else y + per_channel(bias, y)


def rounded_up(windows: Sequence[Window], ceil_mode: int) -> list[Window]:
    """The windows under `ceil_mode`: a last, partial one counts, unless it starts past the input's end."""
    return [
        replace(w, after=minimum(w.after + w.stride - 1, w.reach - 1)) if ceil_mode else w for w in windows
    ]


def _taps(x: Value, windows: Sequence[Window], fill: float) -> Value:
    """What each position in the window sees, stacked on a new first axis."""
    if product(window.size for window in windows) > limits.MAX_INDEXED_TAPS:  # type: ignore[operator]
        raise limits.exceeded("its window", limits.MAX_INDEXED_TAPS, "drop its second output, the indices")
    padded = ops.pad(x, [(0, 0), (0, 0), *((window.before, window.after) for window in windows)], fill)
    seen = []
    for tap in itertools.product(*(range(window.size) for window in windows)):
        view = padded
        for axis, (window, k) in enumerate(zip(windows, tap, strict=True), 2):
            view = ops.slice_axis(
                view, axis, k * window.dilation, window.outputs(x.shape[axis]), window.stride
            )
        seen.append(view)
    return ops.stack(seen)


@lowering("MaxPool", passes_to=sliding_windows)
def max_pool(
    x: Value,
    *,
    kernel_shape: Numbers,
    ceil_mode: Flag = 0,
    storage_order: Flag = 0,
    outputs: int,
    **attributes: Any,
) -> list[Value]:
    windows = rounded_up(sliding_windows(x, kernel_shape, **attributes), ceil_mode)
    y = ops.reduce_window("max", x, windows)
    if outputs == 1:
        return [y]
    positions = _taps(ops.reshape(ops.iota(x.size), x.shape), windows, -1)
    seen = _taps(x, windows, identity("max", x.dtype))
    found = (ops.equal(seen, y) | ops.not_equal(seen, seen)) & (positions >= 0)
    first = ops.reduce("min", ops.where(found, positions, x.size - 1), 0)
    if storage_order:
        order = [0, 1, *range(x.rank - 1, 1, -1)]
        columns = ops.transpose(ops.reshape(ops.iota(x.size), [x.shape[axis] for axis in order]), order)
        first = ops.gather(ops.reshape(columns, [x.size]), [first])
    return [y, first]


@lowering("AveragePool", passes_to=sliding_windows)
def average_pool(
    x: Value, *, kernel_shape: Numbers, ceil_mode: Flag = 0, count_include_pad: int = 0, **attributes: Any
) -> Value:
    stated = sliding_windows(x, kernel_shape, **attributes)
    windows = rounded_up(stated, ceil_mode)
    total = ops.reduce_window("add", x, windows)
    counted, counting = list(x.shape[2:]), windows
    if count_include_pad:
        for length, v, w in zip(counted, stated, windows, strict=True):
            if w.dilation > 1 and not scope.equal(v.outputs(length), w.outputs(length)):
                raise UnsupportedError(
                    "its last dilated window overhangs the padding, and ONNX's tests and onnxruntime "
                    "disagree on how to average that. Fix: set count_include_pad or ceil_mode to 0"
                )
        counted = [length + w.before + w.after for length, w in zip(counted, stated, strict=True)]
        counting = [
            replace(w, before=0, after=w.after - v.after) for w, v in zip(windows, stated, strict=True)
        ]
    if all(window.before == 0 and window.after == 0 for window in counting):
        return total / product(kernel_shape)
    return total / ops.reduce_window("add", ops.full(counted, 1, x.dtype), counting)


def _raised(x: Value, exponent: float) -> Value:
    return x if exponent == 1 else ops.elementwise("pow", x, exponent)


def _root(total: Value, p: int) -> Value:
    if p < 1:
        raise ModelError(f"p is {p}, but must be positive")
    return _raised(total, 1 / p)


@lowering("LpPool", since=2, passes_to=sliding_windows)
def lp_pool(x: Value, *, kernel_shape: Numbers, ceil_mode: Flag = 0, p: int = 2, **attributes: Any) -> Value:
    windows = rounded_up(sliding_windows(x, kernel_shape, **attributes), ceil_mode)
    return _root(ops.reduce_window("add", _raised(ops.absolute(x), p), windows), p)


@lowering("GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    return ops.mean(x, range(2, x.rank), keepdims=True)


@lowering("GlobalMaxPool")
def global_max_pool(x: Value) -> Value:
    return ops.max(x, range(2, x.rank), keepdims=True)


@lowering("GlobalLpPool", since=2)
def global_lp_pool(x: Value, *, p: int = 2) -> Value:
    return _root(ops.sum(_raised(ops.absolute(x), p), range(2, x.rank), keepdims=True), p)
