"""Recognises integer tensors whose elements are evenly spaced. Such an index needs no table in memory."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cellfuse.ir import primitives as p
from cellfuse.ir.folding import as_array
from cellfuse.ir.graph import Value
from cellfuse.ir.positions import Position, any_position, is_tangled, source_position
from cellfuse.ir.symbolic import Dim, Var, flatten, leaves, lies_in, product, stride, substitute, total

_MAX_DEPTH = 10  # ops that are followed back from an index
_ARITHMETIC: dict[str, Any] = {name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")}


class Spacing(NamedTuple):
    """The element at a position is `start + sum(position * steps)`. An axis of size 1 has the step 0."""

    start: Dim
    steps: tuple[Dim, ...]

    def at(self, position: Position) -> Dim:
        return total([self.start, *map(operator.mul, position, self.steps)])


def spacing_of(x: Value) -> Spacing | None:
    """How the tensor's elements are spaced, or None if they cannot be shown to be even along every axis."""
    axes = [Var("i", size) for size in x.shape]
    element = _element(x, tuple(axis.expr for axis in axes), _MAX_DEPTH)
    if element is None:
        return None
    steps = [step for axis in axes if (step := stride(element, axis)) is not None]
    if len(steps) < len(axes) or not all(leaves(step).isdisjoint(axes) for step in steps):
        return None
    return Spacing(substitute(element, dict.fromkeys(axes, 0)), tuple(steps))


def as_run(x: Value) -> tuple[Dim, int] | None:
    """The start and the step, if the elements in row-major order differ by one fixed number that is not 0."""
    if spacing := spacing_of(x):
        at = any_position(x.shape)
        step = 1 if x.size == 1 else next((n for n in reversed(spacing.steps) if n != 0), 0)
        if isinstance(step, int) and step and spacing.at(at) == spacing.start + flatten(at, x.shape) * step:
            return spacing.start, step
    return None


def as_box(indices: Sequence[Value]) -> list[tuple[Dim, Dim]] | None:
    """The start and size of each side, if the indices list every point of a box in row-major order."""
    arrays = [array for index in indices if (array := as_array(index)) is not None and array.size]
    shape = indices[0].shape
    if len(arrays) == len(indices):  # constants may list the points in any shape, such as one flat row
        shape = sides = tuple(int(array.flat[-1]) - int(array.flat[0]) + 1 for array in arrays)
        if min(sides) < 1 or product(sides) != arrays[0].size:
            return None
        spacings = [_fitted(array.reshape(sides)) for array in arrays]
    else:
        spacings = list(map(spacing_of, indices))
    if not all(x and sum(step != 0 for step in x.steps) == x.steps.count(1) <= 1 for x in spacings):
        return None
    found = [(x.start, x.steps.index(1) if 1 in x.steps else None) for x in filter(None, spacings)]
    if [axis for _, axis in found if axis is not None] != [a for a, size in enumerate(shape) if size != 1]:
        return None
    return [(start, 1 if axis is None else shape[axis]) for start, axis in found]


def _fitted(array: np.ndarray) -> Spacing | None:
    rises = [np.diff(array, axis=axis) for axis in range(array.ndim)]
    if any((rise != rise.flat[0]).any() for rise in rises if rise.size):
        return None
    return Spacing(int(array.flat[0]), tuple(int(rise.flat[0]) if rise.size else 0 for rise in rises))


def _element(x: Value, at: Position, depth: int) -> Dim | None:
    """One element as a formula of its position. None unless it is sure not to wrap in the tensor's type."""
    if x.dtype.kind != "i" or x.size == 0 or not depth or is_tangled(at):
        return None
    found: Dim | None = None
    match x.op:
        case p.Iota():
            found = at[0]
        case p.Sizes(values) if len(set(values)) == 1:
            found = values[0]
        case p.Const(array) if spacing := _fitted(array):
            found = spacing.at(at)
        case p.View():
            return _element(x.inputs[0], source_position(x, at), depth - 1)
        case p.Cast():
            found = _element(x.inputs[0], at, depth - 1)
        case p.Elementwise(function) if function in _ARITHMETIC:
            operands = [n for y in x.inputs if (n := _element(y, at, depth - 1)) is not None]
            if len(operands) == len(x.inputs) and not is_tangled(operands):
                found = _ARITHMETIC[function](*operands)
    limits = np.iinfo(x.dtype)
    return found if found is not None and lies_in(found, int(limits.min), int(limits.max)) else None
