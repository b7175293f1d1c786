"""What flows backwards, and how the contributions to one value add up.

Where a `where` or a ragged loop leaves elements out, their gradient is zero even if the derivatives on the
way there are NaN. So the condition travels with the gradient as a mask, and selects as late as it can.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from cellfuse.base.concurrency import cached_property
from cellfuse.ir import ops, scope
from cellfuse.ir import primitives as p
from cellfuse.ir.graph import FLOAT32, HALVES, Shape, Value
from cellfuse.ir.passes.views import Range
from cellfuse.ir.symbolic import Dim, nonnegative

MAX_MASKS = 3

MoveMask = Callable[[Value], "Value | None"]


def summing_type(x: Value) -> np.dtype:
    """The type of the value's cotangent."""
    return FLOAT32 if x.dtype in HALVES else x.dtype


def varying_axes(mask: Value) -> list[int]:
    return [axis for axis, size in enumerate(mask.shape) if size != 1]


def relabelled(x: Value, old: Sequence[int], new: Sequence[int]) -> Value | None:
    """`x` with an axis for each new label, of size 1 where it had none. None if it varies on another."""
    axes = varying_axes(x)
    if len({old[axis] for axis in axes}.intersection(new)) < len(axes):
        return None
    sizes = {new.index(old[axis]): x.shape[axis] for axis in axes}
    order = sorted(range(x.rank), key=lambda axis: new.index(old[axis]) if axis in axes else -1)
    return ops.reshape(ops.transpose(x, order), [sizes.get(axis, 1) for axis in range(len(new))])


def selected(x: Value, masks: Sequence[Value]) -> Value:
    return ops.where(reduce(operator.and_, masks), x, 0) if masks else x


@dataclass(frozen=True, eq=False)
class Cotangent:
    """`value` where every mask holds, and zero elsewhere. A mask has its rank, and broadcasts to it."""

    value: Value
    masks: tuple[Value, ...] = ()
    is_selected: bool = False  # `value` has the zeros already

    @cached_property
    def dense(self) -> Value:
        return self.value if self.is_selected else selected(self.value, self.masks)

    @property
    def line_masks(self) -> tuple[Value, ...]:
        """The masks that leave out whole lines, as padding does. Only they are of use beyond a product."""
        ones = self.value.shape.count(1)
        return tuple(mask for mask in self.masks if mask.shape.count(1) > ones or mask.size == 1)

    @property
    def switches(self) -> tuple[Value, ...]:
        """The masks that leave out everything or nothing, as a branch that is not taken does."""
        return tuple(mask for mask in self.masks if mask.size == 1)

    def where(self, condition: Value) -> Cotangent:
        if isinstance(condition.op, p.Broadcast):
            (small,) = condition.inputs
            condition = ops.unsqueeze(small, range(condition.rank - small.rank))
        if len(self.masks) < MAX_MASKS:
            return Cotangent(self.value, (*self.masks, condition))
        return Cotangent(self.dense, (*self.line_masks[: MAX_MASKS - 1], condition))

    def scaled(self, function: Callable[[Value], Value]) -> Cotangent:
        """The cotangent after a pointwise function, which need not keep zeros."""
        return Cotangent(function(self.value), self.masks)

    def moved(self, function: Callable[[Value], Value], move: MoveMask = lambda mask: mask) -> Cotangent:
        """The cotangent after a function that keeps zeros. `move` gives each new mask, if there is one."""
        masks = tuple(moved for mask in self.masks if (moved := move(mask)))
        if len(masks) == len(self.masks):
            return Cotangent(function(self.value), masks, self.is_selected)
        return Cotangent(function(self.dense), masks, True)


def constant_along(axes: Iterable[int]) -> MoveMask:
    """How masks pass through a function that changes only these axes: those that vary there are lost."""
    changed = set(axes)
    return lambda mask: mask if changed.isdisjoint(varying_axes(mask)) else None


def _combined(parts: Sequence[Cotangent], combine: Callable[[Sequence[Value]], Value]) -> Cotangent:
    """Joins cotangents by `combine`, which must be linear and move nothing along a mask's own axes."""
    shared = tuple(mask for mask in parts[0].masks if all(mask in part.masks for part in parts))
    if all(len(part.masks) == len(shared) for part in parts):
        return Cotangent(combine([x.value for x in parts]), shared, all(x.is_selected for x in parts))
    # The two directions of a layer each bring a mask of their own for the same padding.
    own = [next((mask for mask in part.line_masks if mask not in shared), None) for part in parts]
    if len(alike := [mask for mask in own if mask and own[0] and mask.shape == own[0].shape]) == len(parts):
        shared = (*shared, reduce(operator.or_, alike))
    return Cotangent(combine([part.dense for part in parts]), shared, True)


def added(parts: Sequence[Cotangent]) -> Cotangent:
    return parts[0] if len(parts) == 1 else _combined(parts, lambda values: reduce(operator.add, values))


@dataclass(frozen=True)
class Piece:
    """The cotangent of a slice of a value. Each range has the step 1."""

    cotangent: Cotangent
    ranges: Mapping[int, Range]


def assembled(pieces: Sequence[Piece], shape: Shape) -> Cotangent:
    """The sum of the pieces. Those side by side, such as a cell's gates, are joined and not padded."""
    whole = [piece.cotangent for piece in pieces if not piece.ranges]
    if len(whole) == len(pieces):
        return added(whole)
    axis = min(axis for piece in pieces for axis in piece.ranges)
    by_range: dict[Range | None, list[Piece]] = defaultdict(list)
    for piece in pieces:
        others = {a: part for a, part in piece.ranges.items() if a != axis}
        by_range[piece.ranges.get(axis)].append(Piece(piece.cotangent, others))
    layers: list[list[tuple[Range, Cotangent]]] = []
    for part in sorted(filter(None, by_range), key=lambda part: scope.estimate(part.start)):
        inner = assembled(by_range[part], (*shape[:axis], part.size, *shape[axis + 1 :]))
        layer = next((x for x in layers if nonnegative(part.start - x[-1][0].start - x[-1][0].size)), None)
        if layer is None:
            layers.append(layer := [])
        layer.append((part, inner))
    uncut = [assembled(by_range[None], shape)] if None in by_range else []
    return added([*uncut, *(_side_by_side(layer, axis, shape) for layer in layers)])


def _side_by_side(layer: Sequence[tuple[Range, Cotangent]], axis: int, shape: Shape) -> Cotangent:
    def joined(values: Sequence[Value]) -> Value:
        def gap(size: Dim) -> Value:
            return ops.full((*shape[:axis], size, *shape[axis + 1 :]), 0, values[0].dtype)

        pieces: list[Value] = []
        end: Dim = 0
        for (part, _), value in zip(layer, values, strict=True):
            pieces += [gap(part.start - end), value]
            end = part.start + part.size
        pieces.append(gap(shape[axis] - end))
        return ops.concat([piece for piece in pieces if piece.shape[axis] != 0], axis)

    return _combined([g.moved(lambda x: x, constant_along([axis])) for _, g in layer], joined)
