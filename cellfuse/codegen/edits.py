"""Recognises a tensor that differs from another in only a few elements, and spells it as scatters.

Assignments to slices arrive as concats, conditional ones as selects, and the gradient of an indexed read as
a sum with a tensor that is mostly zeros. Each would touch every element.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from cellfuse.codegen.fusion import amount
from cellfuse.ir import ops
from cellfuse.ir import primitives as p
from cellfuse.ir.folding import as_scalar
from cellfuse.ir.functions import identity
from cellfuse.ir.graph import FLOAT32, HALVES, Node, Value
from cellfuse.ir.positions import any_position, is_tangled, source_position
from cellfuse.ir.symbolic import Dim, flatten, leaves, total

_FEW = 16  # times fewer elements than the whole
_MAX_VISITS = 128  # in one search


def is_few(part: Dim, whole: Dim) -> bool:
    """Whether one count of elements is far less than the other, or may be in some call."""
    return not leaves(whole) <= leaves(part) or _FEW * amount(part) <= amount(whole)


@dataclass(frozen=True)
class _Spot:
    """Where the elements of a tensor go in the flattened whole, and which of them count."""

    positions: Value
    mask: Value | None = None

    def moved(self, move: Callable[[Value], Value]) -> _Spot:
        return _Spot(move(self.positions), self.mask and move(self.mask))

    def part(self, axis: int, start: Dim, size: Dim) -> _Spot:
        return self.moved(lambda x: ops.slice_axis(x, axis, start, size))

    def where(self, condition: Value) -> _Spot:
        return _Spot(self.positions, self.mask & condition if self.mask else condition)


@dataclass(frozen=True)
class _Edit:
    spot: _Spot
    updates: Value
    function: str | None
    distinct: bool

    def applied(self, flat: Value) -> Value:
        at, mask, updates = [self.spot.positions], self.spot.mask, ops.cast(self.updates, flat.dtype)
        if mask:
            idle = identity(self.function, flat.dtype) if self.function else ops.gather(flat, at)
            updates = ops.where(mask, updates, idle)
        return ops.scatter(flat, at, updates, 0, self.function, self.distinct)


@dataclass(frozen=True)
class Patch:
    """A few edits that turn `base` into a tensor like `result`."""

    result: Value
    base: Value
    edits: list[_Edit]

    def as_scatters(self) -> Value:
        flat = ops.reshape(self.base, [self.base.size])
        for edit in self.edits:
            flat = edit.applied(flat)
        return ops.reshape(flat, self.result.shape)


def find_patch(value: Value) -> Patch | None:
    """The edits that make the value from one of the tensors behind its operands, if they are few."""
    return _Search().patch(value)


def _is_widened(value: Value) -> bool:
    """Whether it may be a stage of the same elements, moved in float32."""
    return value.dtype == FLOAT32 and isinstance(value.op, p.Cast | p.Scatter)


def _bases(value: Value) -> Iterator[Value]:
    """What lies behind the views among the value's operands, and the transposes on the way there."""
    for base in value.inputs:
        while isinstance(base.op, p.View) or (value.dtype in HALVES and _is_widened(base)):
            if isinstance(base.op, p.Transpose):
                yield base
            base = base.inputs[0]
        yield base


def _count(edits: list[_Edit]) -> Dim:
    return total(edit.updates.size for edit in edits)


def _lies_at(value: Value, spot: _Spot, base: Value) -> bool:
    """Whether the value is just the elements that `base` has at the spot."""
    start = any_position(value.shape)

    def source(x: Value) -> tuple[Value, Dim]:
        at = start
        while x is not base and not is_tangled(at):
            if isinstance(x.op, p.View):
                at = source_position(x, at)
            elif not (x.op == p.Cast(FLOAT32) and x.inputs[0].dtype in HALVES):
                break
            (x,) = x.inputs
        return x, flatten(at, x.shape)

    (root, offset), (numbers, wanted) = source(value), source(spot.positions)
    return root is base and isinstance(numbers.op, p.Iota) and offset == wanted


class _Search:
    def __init__(self) -> None:
        self.visits = 0

    def patch(self, value: Value) -> Patch | None:
        for base in _bases(value):
            if (base.dtype, base.size) == (value.dtype, value.size):
                positions = Node(p.Iota(value.size), ()).outputs[0]  # not folded to a table
                edits = self.edits(value, _Spot(ops.reshape(positions, value.shape)), base)
                only_moves = not any(edit.function for edit in edits)
                if is_few(_count(edits), value.size) and (only_moves or value.dtype not in HALVES):
                    return Patch(value, base, edits)
        return None

    def edits(self, value: Value, spot: _Spot, base: Value | None) -> list[_Edit]:
        """What puts the value at the spot in `base`. Without a base, what adds it to whatever is there."""
        if value.size == 0 or (_lies_at(value, spot, base) if base else as_scalar(value) == 0):
            return []
        self.visits += 1
        found = self._from_operands(value, spot, base) if self.visits < _MAX_VISITS else None
        return [_Edit(spot, value, None if base else "add", True)] if found is None else found

    def _from_operands(self, value: Value, spot: _Spot, base: Value | None) -> list[_Edit] | None:
        match value:
            case Value(p.Reshape(), [x]):
                return self.edits(x, spot.moved(lambda y: ops.reshape(y, x.shape)), base)
            case Value(p.Cast(narrow), [x]) if base and narrow == base.dtype and _is_widened(x):
                return self.edits(x, spot, base) if narrow in HALVES else None
            case Value(p.Scatter(axis, function, distinct), [x, updates, *indices]):
                before, picked = self.edits(x, spot, base), spot.moved(lambda y: ops.gather(y, indices, axis))
                if base or function == "add" or (distinct and not function and not before):
                    return [*before, _Edit(picked, updates, function if base else "add", distinct)]
            case Value(p.Concat()) if spot.mask and (patch := self.patch(value)):
                return self.edits(patch.as_scatters(), spot, base)  # its base may be an edited one in turn
            case Value(p.Concat(axis) as op, pieces):
                parts = [(x, spot.part(axis, start, x.shape[axis])) for x, start in op.starts(pieces)]
                return [edit for x, part in parts for edit in self.edits(x, part, base)]
            case Value(p.Elementwise("where"), [condition, a, b]):
                return self.edits(a, spot.where(condition), base) + self.edits(
                    b, spot.where(~condition), base
                )
            case Value(p.Elementwise("add"), [a, b]):
                orders = [(a, b), (b, a)] if base else [(a, b)]
                sums = [self.edits(x, spot, base) + self.edits(y, spot, None) for x, y in orders]
                return min(sums, key=lambda edits: amount(_count(edits)))
        return None
