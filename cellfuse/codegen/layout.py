"""Where a value's elements lie in memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from cellfuse.codegen.scalars import Buffer, Conditions
from cellfuse.ir import primitives as p
from cellfuse.ir.graph import Node, Shape, Value
from cellfuse.ir.positions import Position
from cellfuse.ir.symbolic import Dim, Var, flatten, stride


@dataclass(frozen=True)
class Place:
    """Somewhere that a value is stored: all or part of a buffer, in any order."""

    buffer: Buffer
    offset: Callable[[Position], Dim]
    when: Callable[[Position], Conditions] = lambda at: ()
    readable: bool = True  # the value stays there, so that kernels may load it
    needed_by: int = 0  # the fusion's count of steps when the first reader of the whole buffer was placed
    moves: int = 0

    def through(self, move: Callable[[Position], Position]) -> Place:
        """The place of a value whose element `at` is this one's `move(at)`."""
        return replace(
            self,
            offset=lambda at: self.offset(move(at)),
            when=lambda at: self.when(move(at)),
            moves=self.moves + 1,
        )

    def is_contiguous(self, shape: Shape, axis: int) -> bool:
        axes = [Var("i", size) for size in shape]
        return (
            not shape or shape[axis] == 1 or stride(self.offset(tuple(a.expr for a in axes)), axes[axis]) == 1
        )


def last_axis(shape: Shape) -> int:
    return max((axis for axis, size in enumerate(shape) if size != 1), default=0)


def dense(buffer: Buffer, shape: Shape, innermost: int | None = None) -> Place:
    """Row-major, but for the axis `innermost`, which goes last."""
    order = sorted(range(len(shape)), key=lambda axis: axis == innermost)
    return Place(buffer, lambda at: flatten([at[axis] for axis in order], [shape[axis] for axis in order]))


def channel_axes(nodes: Iterable[Node]) -> dict[Value, int]:
    """The values around convolutions, each with the axis that is best stored last: the channels."""
    axes: dict[Value, int] = {}
    for node in nodes:
        value = node.outputs[0] if node.outputs else None
        inherited = next((axes[x] for x in node.inputs if x in axes), None)
        if value is None:
            continue
        match node.op:
            case p.Conv():
                axes |= {x: 1 for x in (node.inputs[0], value) if x.shape[1] != 1}
            case p.Transpose(order) if inherited is not None:
                axes[value] = order.index(inherited)
            case p.Elementwise() | p.Cast() | p.Slice() | p.Pad() | p.Concat() | p.ReduceWindow():
                if inherited is not None and value.shape[inherited] != 1:
                    axes[value] = inherited
    return axes
