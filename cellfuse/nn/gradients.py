"""Functions that change only the gradient. Going forward they give `x` itself: no copy, and no kernel."""

from __future__ import annotations

import numbers
from typing import Any

from cellfuse.base.tensor_info import is_torch
from cellfuse.errors import InputError
from cellfuse.frontend.python import trees
from cellfuse.frontend.python.array import TracedArray, value_of, widened
from cellfuse.frontend.python.steps import TracedSteps
from cellfuse.ir import ops
from cellfuse.ir.graph import Value, is_float


def stop_gradient(x: Any) -> Any:
    """Passes no gradient back. `x` is an array, or a nest of them."""
    return scale_gradient(x, 0.0)


def flip_gradient(x: Any) -> Any:
    """Passes the gradient back negated."""
    return scale_gradient(x, -1.0)


def scale_gradient(x: Any, scale: Any) -> Any:
    """Passes the gradient back multiplied by `scale`."""
    if not isinstance(scale, numbers.Real) and getattr(scale, "ndim", None) != 0:
        raise InputError(f"scale_gradient: scale is {scale!r}. Fix: give one number.")

    def scaled(leaf: Any) -> Any:
        if isinstance(leaf, TracedSteps):
            return TracedSteps(_scaled(leaf.rows, scale), leaf.counts)
        if isinstance(leaf, TracedArray):
            view = leaf.holding(_scaled(leaf.value, scale))
            view.extent = leaf.extent.for_view()
            return view
        if not is_torch(leaf) or not leaf.requires_grad:
            return leaf
        from cellfuse.functions.autograd import ScaledGradient

        return ScaledGradient.apply(leaf, float(scale)) if scale else leaf.detach()

    return trees.mapped(scaled, x)


def _scaled(x: Value, scale: Any) -> Value:
    if not is_float(x.dtype):
        return x
    if not isinstance(scale, TracedArray):
        return ops.scale_gradient(x, float(scale))
    # A scale that changes during training is data. What it multiplies here is exactly 0.
    wide = widened(x)
    held = ops.stop_gradient(wide)
    nothing = ops.where(ops.absolute(held) < float("inf"), wide - held, 0)
    return ops.cast(held + ops.stop_gradient(value_of(scale, wide.dtype)) * nothing, x.dtype)
