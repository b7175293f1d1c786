"""Turns the fusion's decisions into scalar expressions and kernels."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from cellfuse.codegen import elements, scalars
from cellfuse.codegen.fusion import Fusion, Group
from cellfuse.codegen.kernels import Kernel, Store
from cellfuse.codegen.layout import Place
from cellfuse.codegen.scalars import Buffer, Conditions, Scalar
from cellfuse.ir import primitives as p
from cellfuse.ir.folding import as_scalar
from cellfuse.ir.graph import INT64, Op, Value
from cellfuse.ir.positions import Position, source_position
from cellfuse.ir.spacing import Spacing, spacing_of
from cellfuse.ir.symbolic import MAX_SIZE, Dim, Var, flatten


class Tables:
    """The constants and checks of one program."""

    def __init__(self) -> None:
        self.constants: dict[p.Const, Buffer | Scalar | Spacing] = {}
        self.checks: dict[p.Bounded, int] = {}
        self.feeding_steps: set[Op] = set()

    def constant(self, op: p.Const, value: Value, at: Position) -> Buffer | Scalar:
        """The constant's buffer, or its element if that needs no memory."""
        if op not in self.constants:
            if (uniform := as_scalar(value)) is not None:
                self.constants[op] = scalars.literal(uniform, value.dtype)
            else:
                stored = Buffer("constant", value.dtype, value.size, np.ravel(op.array))
                stored.feeds_step = op in self.feeding_steps
                is_index = value.dtype == INT64 and 0 <= op.array.min() <= op.array.max() <= MAX_SIZE
                self.constants[op] = (is_index and spacing_of(value)) or stored
        known = self.constants[op]
        return known if isinstance(known, Buffer | Scalar) else scalars.index_value(known.at(at))


class Assembler:
    """Reads elements on behalf of one kernel: loads those that are stored, and computes the rest."""

    def __init__(self, fusion: Fusion, tables: Tables, group: Group) -> None:
        self.fusion, self.tables, self.group = fusion, tables, group
        self.computed: dict[tuple[Value, Position], Scalar] = {}

    def read(self, value: Value, at: Position, mask: Conditions = ()) -> Scalar:
        while value.size != 0 and (self.fusion.tangles.sees_through(value) or self._copies(value)):
            (value,), at = value.inputs, source_position(value, at)
        zero = scalars.literal(0, value.dtype)
        if value.size == 0 or scalars.simplified(mask) is None:
            return zero
        if isinstance(value.op, p.Const):
            known = self.tables.constant(value.op, value, at)
            if isinstance(known, Buffer):
                return scalars.load(known, flatten(at, value.shape), mask)
        elif value in self.fusion.source and self.fusion.home.get(value) is not self.group:
            place = self.fusion.source[value]
            return scalars.load(place.buffer, place.offset(at), mask)
        else:
            if (value, at) not in self.computed:
                self.computed[value, at] = elements.element(value, at, self)
            known = self.computed[value, at]
        return scalars.apply("where", scalars.holds(mask), known, zero)

    def _copies(self, value: Value) -> bool:
        return isinstance(value.op, p.View) and self.fusion.home.get(value) is self.group

    def fold_axes(self, extents: tuple[Dim, ...]) -> tuple[Var, ...]:
        return self.group.axes_for(extents)

    def check_number(self, check: p.Bounded) -> int:
        return self.tables.checks.setdefault(check, len(self.tables.checks))

    def stores(self, value: Scalar, at: Position, places: Sequence[Place]) -> list[Store]:
        guarded = [(place, scalars.simplified(place.when(at))) for place in places]
        return [
            Store(place.buffer, place.offset(at), value, when) for place, when in guarded if when is not None
        ]

    def kernel(self, stores: Sequence[Store] | None = None, serial: Sequence[Var] = ()) -> Kernel:
        """The group's kernel, with its own stores unless others are given."""
        if stores is None:
            stores = [
                s for x, at, places in self.group.stores for s in self.stores(self.read(x, at), at, places)
            ]
        values = [value for value, _ in self.computed] or [value for value, _, _ in self.group.stores]
        origins = dict.fromkeys(value.node.origin for value in values if value.node.origin)
        axes = tuple(axis for axis in self.group.axes if axis.extent != 1)
        return Kernel(axes, tuple(stores), tuple(origins), tuple(axis for axis in serial if axis.extent != 1))
