"""Nodes that treat each step of time on its own, so that they can take any run of steps."""

from __future__ import annotations

from typing import Any

from cellfuse.ir import closure, ops
from cellfuse.ir import primitives as p
from cellfuse.ir.control import Cond, Scan
from cellfuse.ir.folding import apply
from cellfuse.ir.graph import Graph, Node
from cellfuse.ir.symbolic import Dim, product
from cellfuse.ir.transforms.along.lengths import Lengths


def is_framewise(node: Node, lengths: Lengths) -> bool:
    """Whether step `t` of the results depends on step `t` of the operands alone, and not on `t` itself."""
    axes, varies = [lengths.axis(x) for x in node.inputs], lengths.varies
    axis, result = axes[0] if axes else None, node.outputs[0]
    match node.op:
        case p.Elementwise() | p.Cast() | p.ScaleGradient() | p.Transpose() | p.Broadcast() | p.Parameter():
            return True
        case p.Bounded() | p.Pad() | p.Conv() | p.ReduceWindow() if varies(node.op):
            return False
        case p.Bounded():
            return True
        case p.Reduce(_, reduced):
            return axis not in reduced
        case p.Cumulative(_, along) | p.Concat(along):
            return along not in axes
        case p.ArgSort():
            return axis != result.rank - 1
        case p.Dot(left, right, kept):
            return all(a is None or side[a] in kept for side, a in zip((left, right), axes, strict=True))
        case p.Gather(first):
            return axis not in range(first, first + len(axes) - 1)
        case p.Scatter(first):
            return axis not in range(first, first + len(axes) - 2) and axes[2] is None
        case Cond():
            return _bodies_are_framewise(node, lengths)
        case Scan(steps=steps, ragged=ragged):
            return not ragged and not varies(steps) and _bodies_are_framewise(node, lengths)
        case _ if axis is None:
            return False
        case p.Pad(padding):
            return padding[axis] == (0, 0)
        case p.Conv(windows):
            return axes[1] is None and (axis == 0 or (axis > 1 and windows[axis - 2] == p.Window(1)))
        case p.ReduceWindow(_, windows):
            return windows[axis] == p.Window(1)
        case p.Slice(starts, steps, shape):
            whole = (starts[axis], steps[axis], shape[axis]) == (0, 1, node.inputs[0].shape[axis])
            return whole and not varies(starts)
        case p.Reshape(shape) if (new := lengths.axis(result)) is not None:
            old = node.inputs[0].shape
            return shape[new] == old[axis] and product(shape[:new]) == product(old[:axis])
    return False


def _bodies_are_framewise(node: Node, lengths: Lengths) -> bool:
    """A body also runs on steps outside the sequence, so it must not index by what it finds there."""
    inner = [x for body in node.op.bodies for x in body.nodes if lengths.varies((x.op, *_shapes(x)))]
    sizes = {n for x in [node, *inner] for shape in _shapes(x) for n in shape if lengths.varies(n)}
    indexes = any(
        isinstance(x.op, p.Bounded) or (isinstance(x.op, p.Gather) and lengths.varies(x.inputs[1].shape))
        for x in inner
    )
    return len(sizes) == 1 and not indexes and all(is_framewise(x, lengths) for x in inner)


def _shapes(node: Node) -> list[tuple[Dim, ...]]:
    return [x.shape for x in node.inputs + node.outputs]


def resized(item: Any, lengths: Lengths, size: Dim) -> Any:
    """A framewise op or a type, with `size` for its axis of time."""

    def change(leaf: Any) -> Any:
        if not isinstance(leaf, Graph):
            return size if lengths.varies(leaf) else leaf
        images = {x: ops.parameter(resized(x.type, lengths, size)) for x in leaf.parameters}
        closure.rebuild(leaf.nodes, images, lambda x, operands: apply(resized(x.op, lengths, size), operands))
        return Graph(tuple(images[x] for x in leaf.parameters), tuple(images[x] for x in leaf.results))

    return p.map_attributes(item, change)
