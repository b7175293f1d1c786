"""Reverse-mode differentiation. Gradients are ordinary values, so they can be differentiated in turn."""

from __future__ import annotations

from collections.abc import Sequence

import cellfuse.ir.passes  # noqa: F401 (before its modules, or threads that import at once can deadlock)
from cellfuse.ir import ops
from cellfuse.ir.graph import Value
from cellfuse.ir.transforms.grad import control, moves, pointwise, products, scans  # noqa: F401 (fill RULES)
from cellfuse.ir.transforms.grad.backward import RULES, gradients, influenced
from cellfuse.ir.transforms.grad.cotangents import Cotangent, summing_type

__all__ = ["RULES", "grad", "influenced", "vjp"]


def vjp(outputs: Sequence[Value], cotangents: Sequence[Value], wrt: Sequence[Value]) -> list[Value]:
    """The gradient of `sum(outputs[n] * cotangents[n])` by each of `wrt`, with the cotangents held fixed."""
    seeds = [
        (y, Cotangent(ops.broadcast(ops.cast(g, summing_type(y)), y.shape)))
        for y, g in zip(outputs, cotangents, strict=True)
    ]
    return [
        ops.full(x.shape, 0, x.dtype) if g is None else ops.cast(ops.reshape(g.dense, x.shape), x.dtype)
        for x, g in zip(wrt, gradients(seeds, wrt), strict=True)
    ]


def grad(of: Value, wrt: Sequence[Value]) -> list[Value]:
    """The gradient of the sum of `of` by each of `wrt`."""
    return vjp([of], [ops.scalar(1, summing_type(of))], wrt)
