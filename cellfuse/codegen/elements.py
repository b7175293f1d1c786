"""What one element of each primitive's result is, in terms of elements of its operands."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from cellfuse.codegen import scalars
from cellfuse.codegen.scalars import Checked, Conditions, Fold, Scalar, apply, holds, literal
from cellfuse.errors import InternalError
from cellfuse.ir import primitives as p
from cellfuse.ir.functions import identity
from cellfuse.ir.graph import Value
from cellfuse.ir.narrow import NarrowConv, NarrowDot
from cellfuse.ir.positions import Position
from cellfuse.ir.symbolic import Dim, Var, flatten

FOLDS = (p.Reduce, p.Dot, p.Conv, p.ReduceWindow)


class Reader(Protocol):
    def read(self, value: Value, at: Position, mask: Conditions = ()) -> Scalar:
        """The element, or zero where `mask` does not hold."""

    def fold_axes(self, extents: tuple[Dim, ...]) -> tuple[Var, ...]: ...

    def check_number(self, check: p.Bounded) -> int: ...


def indexed_position(x: Value, axis: int, indices: Sequence[Value], at: Position, reader: Reader) -> Position:
    """The element of `x` that a gather reads, or a scatter writes, for the position `at` of its selection."""
    end = axis + indices[0].rank
    picked = [
        scalars.as_index(reader.read(i, at[axis:end]), x.shape[axis + n]) for n, i in enumerate(indices)
    ]
    return (*at[:axis], *picked, *at[end:])


def element(value: Value, at: Position, reader: Reader) -> Scalar:
    inputs = value.inputs
    match op := value.op:
        case p.Iota():
            return scalars.cast(scalars.index_value(at[0]), value.dtype)
        case p.Sizes(values):
            position = flatten(at, value.shape)
            chosen = scalars.index_value(values[0])
            for n, size in enumerate(values[1:], 1):
                chosen = apply("where", holds([position - n]), scalars.index_value(size), chosen)
            return scalars.cast(chosen, value.dtype)
        case p.Elementwise(function):
            return apply(function, *(reader.read(x, at) for x in inputs))
        case p.Cast(dtype):
            return scalars.cast(reader.read(inputs[0], at), dtype)
        case p.Bounded(low, high):
            return Checked(reader.read(inputs[0], at), low, high, reader.check_number(op))
        case p.Gather(axis):
            return reader.read(inputs[0], indexed_position(inputs[0], axis, inputs[1:], at, reader))
        case p.Pad(padding):
            inner = tuple(i - before for i, (before, _) in zip(at, padding, strict=True))
            return _read_or(
                reader.read(inputs[1], ()), inputs[0], inner, _inside(inner, inputs[0].shape), reader
            )
        case p.Reduce(function, reduced):
            axes = reader.fold_axes(tuple(inputs[0].shape[axis] for axis in reduced))
            folded, kept = iter(axes), iter(at)
            where = tuple(next(folded).expr if a in reduced else next(kept) for a in range(inputs[0].rank))
            return _fold(function, axes, reader.read(inputs[0], where))
        case p.Dot(left, right, result):
            sizes = op.sizes(inputs[0].shape, inputs[1].shape)
            axes = reader.fold_axes(tuple(sizes[label] for label in op.contracted))
            index = dict(zip((*result, *op.contracted), (*at, *(axis.expr for axis in axes)), strict=True))
            a = reader.read(inputs[0], tuple(index[label] for label in left))
            b = reader.read(inputs[1], tuple(index[label] for label in right))
            return _fold("add", axes, _term(op, a, b))
        case p.Conv(windows, groups):
            x, weights = inputs
            axes = reader.fold_axes(weights.shape[1:])
            space, mask = _window_position(windows, at[2:], axes[1:], x.shape[2:])
            channel = at[1] // (weights.shape[0] // groups) * weights.shape[1] + axes[0].expr
            seen = reader.read(x, (at[0], channel, *space), mask)
            return _fold("add", axes, _term(op, seen, reader.read(weights, (at[1], *(k.expr for k in axes)))))
        case p.ReduceWindow(function, windows):
            axes = reader.fold_axes(tuple(window.size for window in windows))
            where, mask = _window_position(windows, at, axes, inputs[0].shape)
            fill = literal(identity(function, value.dtype), value.dtype)
            return _fold(function, axes, _read_or(fill, inputs[0], where, mask, reader))
    raise InternalError(f"{value} has no element-wise meaning")


def _term(op: p.Dot | p.Conv, a: Scalar, b: Scalar) -> Scalar:
    if isinstance(op, NarrowDot | NarrowConv) and op.operands.term != "mul":
        return apply(op.operands.term, a, b)
    return apply("mul", a, scalars.cast(b, a.dtype))


def _fold(function: str, axes: Sequence[Var], body: Scalar) -> Scalar:
    if any(axis.extent == 0 for axis in axes):
        return literal(identity(function, body.dtype), body.dtype)
    moving = tuple(axis for axis in axes if axis.extent != 1)
    return Fold(function, moving, body) if moving else body


def _inside(at: Position, shape: Sequence[Dim]) -> Conditions:
    return tuple(bound for i, size in zip(at, shape, strict=True) for bound in (i, size - 1 - i))


def _read_or(fill: Scalar, x: Value, at: Position, mask: Conditions, reader: Reader) -> Scalar:
    kept = scalars.simplified(mask)
    if kept is None:
        return fill
    seen = reader.read(x, at, kept)
    return seen if fill is literal(0, fill.dtype) else apply("where", holds(kept), seen, fill)


def _window_position(
    windows: Sequence[p.Window], at: Position, taps: Sequence[Var], shape: Sequence[Dim]
) -> tuple[Position, Conditions]:
    position: list[Dim] = []
    mask: list[Dim] = []
    for window, i, tap, size in zip(windows, at, taps, shape, strict=True):
        spread_out = i * window.stride + tap.expr * window.dilation - window.before
        position.append(spread_out // window.spread)
        # Without padding the window stays inside by construction, even where the algebra cannot show it.
        if window.before != 0:
            mask.append(spread_out)
        if window.after != 0:
            mask.append((size - 1) * window.spread - spread_out)
        mask.append(-(spread_out % window.spread))
    kept = scalars.simplified(mask)
    return tuple(position), (-1,) if kept is None else kept
