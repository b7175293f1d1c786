"""Folding constant scales and shifts, such as a batch norm's, into the weights of the product before them."""

from __future__ import annotations

import numpy as np

from cellfuse.ir import primitives as p
from cellfuse.ir.folding import apply, as_scalar, const
from cellfuse.ir.graph import Value
from cellfuse.ir.passes.rewriting import Replacement, Uses, rule
from cellfuse.ir.passes.views import like_view, source_axis


def _per_channel(x: Value) -> tuple[np.ndarray, int | None] | None:
    """The values in float64 and the axis of a constant that varies along one axis at most."""
    if (number := as_scalar(x)) is not None:
        return np.array([number], np.float64), None
    stored = x.inputs[0] if isinstance(x.op, p.Broadcast) else x
    axes = [axis for axis, size in enumerate(stored.shape, x.rank - stored.rank) if size != 1]
    if not isinstance(stored.op, p.Const) or len(axes) != 1:
        return None
    return stored.op.array.astype(np.float64).ravel(), axes[0]


def _affine(value: Value) -> tuple[Value, np.ndarray, np.ndarray, int | None] | None:
    """Reads a value as `x * scale + shift`, with constants that vary along the axis given last."""
    match value:
        case Value(p.Elementwise("add" | "sub" | "mul" | "div" as function), [a, b]):
            for x, other in [(a, b), (b, a)][: 1 + (function in ("add", "mul"))]:
                if found := _per_channel(other):
                    numbers, axis = found
                    if function in ("add", "sub"):
                        return x, np.ones(1), numbers if function == "add" else -numbers, axis
                    return x, numbers if function == "mul" else 1 / numbers, np.zeros(1), axis
    return None


def _along(numbers: np.ndarray, axis: int | None, rank: int) -> np.ndarray:
    return numbers.reshape([-1 if a == axis else 1 for a in range(rank)])


def _has_lost_weights(old: np.ndarray, scaled: np.ndarray) -> bool:
    normal = np.finfo(old.dtype).smallest_normal
    return bool(np.any((np.abs(scaled) < normal) & (scaled != 0) & (np.abs(old) >= normal)))


def _scaled(product: Value, scale: np.ndarray, axis: int | None, uses: Uses) -> Value | None:
    """The product with its weights scaled, or None if one would overflow or become a denormal."""
    if np.all(scale == 1):
        return product
    weights, op = product.inputs[1], product.op
    if not isinstance(weights.op, p.Const) or uses[weights] > 1:
        return None
    weight_axis = None
    if scale.size > 1:
        if isinstance(op, p.Dot) and axis is not None and op.right.count(op.result[axis]) == 1:
            weight_axis = op.right.index(op.result[axis])
        elif isinstance(op, p.Conv) and axis == 1:
            weight_axis = 0
        else:
            return None
    old = weights.op.array
    exact = old * _along(scale, weight_axis, old.ndim)
    new = exact.astype(old.dtype)
    if not np.isfinite(new).all() or _has_lost_weights(old, exact):
        return None
    return apply(op, [product.inputs[0], const(new)])[0]


@rule(p.Elementwise)
@np.errstate(all="ignore")
def fold_into_weights(value: Value, uses: Uses) -> Replacement:
    """Turns a product and its scales and shifts into one product and one bias. Changes rounding."""
    if value.dtype.kind != "f":
        return None
    scale, shift, axis, steps = np.ones(1), np.zeros(1), None, 0
    views: list[Value] = []
    x = value
    while not isinstance(x.op, p.Dot | p.Conv):
        if isinstance(x.op, p.Reshape | p.Transpose):
            if axis is not None and (axis := source_axis(x, axis)) is None:
                return None
            views.append(x)
            x = x.inputs[0]
        elif (found := _affine(x)) and (None in (axis, found[3]) or axis == found[3]) and steps < 2:
            x, inner_scale, inner_shift, inner_axis = found
            scale, shift = scale * inner_scale, shift + scale * inner_shift
            axis, steps = inner_axis if axis is None else axis, steps + 1
        else:
            return None
        if uses[x] > 1:
            return None
    bias = _along(shift, axis, x.rank).astype(value.dtype)
    if (steps == 1 and np.all(scale == 1)) or not np.isfinite(bias).all():
        return None
    result = _scaled(x, scale, axis, uses)
    if result is None:
        return None
    result = result + const(bias) if bias.any() else result
    for view in reversed(views):
        result = like_view(view, result, view.shape)
    return result
