"""Convolution along one axis, in PyTorch's layout."""

from __future__ import annotations

import numbers
from typing import Any

from cellfuse.frontend.operators import windows
from cellfuse.frontend.python.array import widened
from cellfuse.ir import ops, scope
from cellfuse.ir.graph import Value
from cellfuse.ir.primitives import require
from cellfuse.nn.operation import Settings, floats, operation, whole


def conv1d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: int = 1,
    padding: int | str | tuple[int, int] = 0,
    dilation: int = 1,
    groups: int = 1,
) -> Any:
    """PyTorch's `conv1d`, of `x` as `[N, C, T]` or `[C, T]` with `weight` as `[filters, C / groups, taps]`.

    Args:
        padding: the zeros at each end, "valid" or "same". A pair gives those before and after, so
            `(taps - 1, 0)` makes the convolution causal.
    """
    settings = tuple(tuple(n) if isinstance(n, list) else n for n in (stride, padding, dilation, groups))
    if bias is None:
        return _conv1d(settings, x=x, weight=weight)
    return _conv1d(settings, x=x, weight=weight, bias=bias)


@operation
def _conv1d(settings: Settings, x: Value, weight: Value, bias: Value | None = None) -> Value:
    stride, padding, dilation, groups = (
        n[0] if isinstance(n, tuple) and len(n) == 1 else n for n in settings
    )
    stride, dilation = whole(stride, "stride", 1), whole(dilation, "dilation", 1)
    groups = whole(groups, "groups", 1)
    require(floats(x, "x").rank in (2, 3), f"x is {list(x.shape)}, but must be [N, C, T] or [C, T]")
    require(weight.rank == 3, f"weight is {list(weight.shape)}, but must be [filters, C / groups, taps]")
    filters, channels, taps = map(scope.specialise, weight.shape)
    fits = taps > 0 and filters % groups == 0 and scope.equal(x.shape[-2], channels * groups, assume=True)
    require(
        fits, f"weight is {list(weight.shape)}, which does not fit x, {list(x.shape)}, in {groups} group(s)"
    )
    for name, other in (("weight", weight), ("bias", bias or weight)):
        require(other.dtype == x.dtype, f"{name} is {other.dtype}, but x is {x.dtype}")
    if bias:
        require(scope.same_shape(bias.shape, [filters]), f"bias is {list(bias.shape)}, not [{filters}]")
    overlap = (taps - 1) * dilation
    pads = _pads(padding, overlap, stride)
    fits = scope.at_least(x.shape[-1] + sum(pads), overlap + 1, assume=True)
    require(fits, f"x has {x.shape[-1]} steps, but with its padding weight needs {overlap + 1 - sum(pads)}")
    batch = ops.reshape(widened(x), (x.shape[0] if x.rank == 3 else 1, channels * groups, x.shape[-1]))
    attributes: Any = {"group": groups, "strides": [stride], "dilations": [dilation], "pads": pads}
    y = windows.conv(batch, widened(weight), bias and widened(bias), **attributes)
    return ops.cast(y if x.rank == 3 else ops.squeeze(y, 0), x.dtype)


def _pads(padding: Any, overlap: int, stride: int) -> list[int]:
    if isinstance(padding, str) and padding in ("same", "valid"):
        require(padding == "valid" or stride == 1, f"padding is 'same', but stride is {stride}, not 1")
        return [overlap // 2, overlap - overlap // 2] if padding == "same" else [0, 0]
    pair = (padding, padding) if isinstance(padding, numbers.Integral) else padding
    require(
        isinstance(pair, tuple) and len(pair) == 2,
        f"padding is {padding!r}, not a whole number, a pair of them, 'same' or 'valid'",
    )
    return [whole(n, "padding", 0) for n in pair]
