"""Rules that shorten chains of views, so that other rules can see through them. All are exact."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from cellfuse.ir import ops
from cellfuse.ir import primitives as p
from cellfuse.ir.folding import apply
from cellfuse.ir.graph import Shape, Value
from cellfuse.ir.passes.rewriting import Replacement, Uses, rule
from cellfuse.ir.symbolic import Dim, product


class Range(NamedTuple):
    start: Dim
    size: Dim
    step: int = 1


def ranges(value: Value) -> dict[int, Range]:
    """What a slice takes of each axis that it does not take whole."""
    assert isinstance(value.op, p.Slice)
    parts = map(Range, value.op.starts, value.shape, value.op.steps)
    return {
        axis: part._replace(step=1) if part.size == 1 else part
        for axis, (part, size) in enumerate(zip(parts, value.inputs[0].shape, strict=True))
        if part != (0, size, 1) and (part.size, size) != (1, 1)
    }


def take(x: Value, parts: Mapping[int, Range]) -> Value:
    """The inverse of `ranges`."""
    every = [parts.get(axis, Range(0, size)) for axis, size in enumerate(x.shape)]
    if all(part == (0, size, 1) for part, size in zip(every, x.shape, strict=True)):
        return x
    starts, sizes, steps = zip(*every, strict=True)
    return apply(p.Slice(starts, steps, sizes), [x])[0]


def source_axis(view: Value, axis: int) -> int | None:
    """The operand's axis that a reshape, transpose or broadcast carries over as `axis`, if there is one."""
    (x,) = view.inputs
    match view.op:
        case p.Transpose(order):
            return order[axis]
        case p.Broadcast():
            source = axis - view.rank + x.rank
            return source if source >= 0 and x.shape[source] != 1 else None
        case p.Reshape():
            before = product(view.shape[:axis])
            alike = (a for a, size in enumerate(x.shape) if size == view.shape[axis])
            return next((a for a in alike if product(x.shape[:a]) == before), None)
    return None


def like_view(view: Value, x: Value, shape: Shape) -> Value:
    """The same reshape, transpose or broadcast of another operand."""
    if isinstance(view.op, p.Transpose):
        return ops.transpose(x, view.op.order)
    return ops.reshape(x, shape) if isinstance(view.op, p.Reshape) else ops.broadcast(x, shape)


@rule(p.Reshape, p.Broadcast, p.Slice, p.Transpose)
def drop_idle_view(value: Value, uses: Uses) -> Replacement:
    """A view that keeps every element in its place is at most a reshape."""
    (x,) = value.inputs
    match value.op:
        case p.Reshape() if x.shape == value.shape:
            return x
        case p.Broadcast() if x.size == value.size:
            return ops.reshape(x, value.shape)
        case p.Slice() if not ranges(value):
            return x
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


@rule(p.Reshape, p.Slice, p.Transpose)
def view_of_one_element(value: Value, uses: Uses) -> Replacement:
    """However one repeated element is rearranged, it is still that element repeated."""
    match value.inputs[0]:
        case Value(p.Broadcast(), [x]) if x.size == 1 and value.size != 0:
            return ops.broadcast(ops.reshape(x, ()), value.shape)
    return None


@rule(p.Slice)
def slice_first(value: Value, uses: Uses) -> Replacement:
    """Slices move towards the data, past other views, to meet the concat or loop that made it."""
    (view,) = value.inputs
    if not isinstance(view.op, p.Reshape | p.Transpose | p.Broadcast) or value.size == 0:
        return None
    moved: dict[int, Range] = {}
    for axis, part in ranges(value).items():
        if (source := source_axis(view, axis)) is not None:
            moved[source] = part
        elif not isinstance(view.op, p.Broadcast):
            return None
    return like_view(view, take(view.inputs[0], moved), value.shape)


@rule(p.ScaleGradient)
def drop_gradient_scale(value: Value, uses: Uses) -> Replacement:
    """Removes a `ScaleGradient`, which is only the identity once gradients have been taken."""
    return value.inputs[0]


RULES = [drop_idle_view, merge_views, view_of_one_element, slice_first]
