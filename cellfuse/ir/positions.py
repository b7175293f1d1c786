"""The position of one element in a tensor, and where views take it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from cellfuse.errors import InternalError
from cellfuse.ir import primitives as p
from cellfuse.ir.graph import Value
from cellfuse.ir.symbolic import Dim, Var, atoms_of, flatten, unflatten

Position: TypeAlias = "tuple[Dim, ...]"

_MAX_INDEX_ATOMS = 64


def is_tangled(position: Sequence[Dim]) -> bool:
    """Whether its formulas have grown so long that they should be followed no further."""
    return sum(1 for index in position for _ in atoms_of(index)) > _MAX_INDEX_ATOMS


def any_position(shape: Sequence[Dim]) -> Position:
    return tuple(Var("i", size).expr for size in shape)


def source_position(view: Value, at: Position) -> Position:
    """Where a view's element lies in its operand."""
    (x,) = view.inputs
    match view.op:
        case p.Reshape():
            return reshaped(at, view.shape, x.shape)
        case p.Transpose(order):
            return tuple(at[order.index(axis)] for axis in range(x.rank))
        case p.Broadcast():
            return tuple(
                0 if size == 1 else i for size, i in zip(x.shape, at[len(at) - x.rank :], strict=True)
            )
        case p.Slice(starts, steps):
            return tuple(start + i * step for start, i, step in zip(starts, at, steps, strict=True))
    raise InternalError(f"{view} is not a view")


def reshaped(at: Position, old: Sequence[Dim], new: Sequence[Dim]) -> Position:
    """The same element's position in the new shape. Axes shared at either end need no division."""
    sized = [(i, size) for i, size in zip(at, old, strict=True) if size != 1]
    wanted = [size for size in new if size != 1]
    head: list[Dim] = []
    tail: list[Dim] = []
    while sized and wanted and sized[0][1] == wanted[0]:
        head.append(sized.pop(0)[0])
        wanted.pop(0)
    while sized and wanted and sized[-1][1] == wanted[-1]:
        tail.insert(0, sized.pop()[0])
        wanted.pop()
    middle = unflatten(flatten([i for i, _ in sized], [size for _, size in sized]), wanted)
    indices = iter([*head, *middle, *tail])
    return tuple(0 if size == 1 else next(indices) for size in new)
