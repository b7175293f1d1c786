"""Rules that shorten chains of views, so that other rules can see through them. All are exact."""

from __future__ import annotations

from cellfuse.ir import ops
from cellfuse.ir import primitives as p
from cellfuse.ir.folding import apply
from cellfuse.ir.graph import Value
from cellfuse.ir.passes.rewriting import Replacement, Uses, rule


@rule(p.Reshape, p.Broadcast, p.Slice, p.Transpose)
def drop_idle_view(value: Value, uses: Uses) -> Replacement:
    """A view that keeps every element in its place is at most a reshape."""
    (x,) = value.inputs
    match value.op:
        case p.Reshape() if x.shape == value.shape:
            return x
        case p.Broadcast() if x.size == value.size:
            return ops.reshape(x, value.shape)
        case p.Slice(_, steps) if x.shape == value.shape:
            return x if all(s == 1 or n == 1 for s, n in zip(steps, x.shape, strict=True)) else None
        case p.Transpose(order):
            moved = [axis for axis in order if x.shape[axis] != 1]
            return ops.reshape(x, value.shape) if moved == sorted(moved) else None
    return None


@rule(p.Reshape, p.Broadcast, p.Slice, p.Transpose)
def merge_views(value: Value, uses: Uses) -> Replacement:
    """Two views of one kind make one."""
    match value:
        case Value(p.Reshape(), [Value(p.Reshape(), [x])]):
            return ops.reshape(x, value.shape)
        case Value(p.Broadcast(), [Value(p.Broadcast(), [x])]):
            return ops.broadcast(x, value.shape)
        case Value(p.Transpose(outer), [Value(p.Transpose(inner), [x])]):
            return ops.transpose(x, [inner[axis] for axis in outer])
        case Value(p.Slice(starts, steps, shape), [Value(p.Slice(origins, strides), [x])]):
            first = tuple(o + s * stride for o, s, stride in zip(origins, starts, strides, strict=True))
            return apply(
                p.Slice(first, tuple(a * b for a, b in zip(steps, strides, strict=True)), shape), [x]
            )
    return None


RULES = [drop_idle_view, merge_views]
