"""Evaluates scalar expressions at all points of a tile, computing once whatever the points share."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cellfuse.codegen import scalars as s
from cellfuse.codegen.cpu.emit import arithmetic, narrow, transposes
from cellfuse.codegen.cpu.emit.access import Access
from cellfuse.codegen.cpu.emit.blocks import Span
from cellfuse.codegen.cpu.emit.builder import NULL, Val, constant, suffix
from cellfuse.codegen.cpu.emit.frame import ERRORS, Frame
from cellfuse.codegen.cpu.emit.indices import Affine, combined
from cellfuse.codegen.cpu.machine import CACHE_LINE, SHUFFLED_STRIDE
from cellfuse.codegen.kernels import Store
from cellfuse.ir.graph import BOOL, FLOAT16, FLOAT32
from cellfuse.ir.narrow import RECODINGS
from cellfuse.ir.symbolic import Atom, Dim, Var


@dataclass(frozen=True)
class Point:
    """A value for each open axis. That of at most one is a vector."""

    at: Mapping[Any, Affine]
    vector: Span | None = None

    def moved(self, axis: Var, position: Span) -> Point:
        return Point({**self.at, axis: position.index}, position if position.index.lanes > 1 else self.vector)

    def key(self, scalar: s.Scalar) -> tuple[Any, ...]:
        return scalar, *map(self.at.get, scalar.leaves)


class Tile:
    """Holds the values known at one place in the code. A nested region works on a copy."""

    def __init__(self, frame: Frame, known: Mapping[Any, Val] | None = None) -> None:
        self.frame, self.f, self.indices = frame, frame.f, frame.indices
        self.known = dict(known or {})
        self.parked: dict[Any, tuple[Val, Val]] = {}

    def copy(self) -> Tile:
        return Tile(self.frame, self.known)

    def index(self, value: Dim, point: Point) -> Affine:
        def leaf(atom: Atom) -> Affine:
            if isinstance(atom, s.Lookup):
                return self.indices.of(self.value(atom.scalar, point), 0, atom.high)
            return point.at.get(atom) or self.frame.leaf(atom)

        return self.indices.evaluate(value, leaf)

    def conditions(self, conditions: Iterable[Dim], point: Point) -> tuple[Affine, ...] | None:
        return self.indices.undecided(self.index(condition, point) for condition in conditions)

    def value(self, scalar: s.Scalar, point: Point) -> Val:
        """The scalar's value at the point. The values of folds must be known already."""
        key = point.key(scalar)
        if key not in self.known:
            self.known[key] = self._compute(scalar, point)
        return self.known[key]

    def park(self, keys: Iterable[Any]) -> None:
        """Moves values to the stack until they are used. LLVM would rather spill in a later loop."""
        for key in keys:
            value = self.known.pop(key)
            self.parked[key] = self.f.stack(value.type), value
            self.f.store(value, self.parked[key][0])

    def _compute(self, scalar: s.Scalar, point: Point) -> Val:
        match scalar:
            case s.Load():
                return self._load(scalar, point)
            case s.Apply("cast", (x,), dtype) if x.dtype == FLOAT16 and self.frame.machine.widens_float16:
                return arithmetic.cast(
                    self.f, narrow.widen_float16(self.f, self.value(x, point)), FLOAT32, dtype
                )
            case s.Apply(function, arguments) if function in RECODINGS:
                return narrow.recode(self.f, function, [self.value(x, point) for x in arguments])
            case s.Apply("cast", (x,), dtype):
                return arithmetic.cast(self.f, self.value(x, point), x.dtype, dtype)
            case s.Apply(function, arguments):
                values = [self.value(x, point) for x in arguments]
                return arithmetic.apply(self.f, function, values, arguments[-1].dtype)
            case s.Fold():
                slot, like = self.parked[point.key(scalar)]
                return self.f.load(slot, like.element, like.lanes)
            case s.Literal():
                return arithmetic.literal_value(scalar.value, scalar.dtype)
            case s.Index(value):
                return self.indices.value(self.index(value, point))
            case s.Holds(conditions):
                open_ = self.conditions(conditions, point)
                return constant(False, "i1") if open_ is None else self.indices.holds(open_)
        assert isinstance(scalar, s.Checked), scalar
        return self._checked(scalar, point)

    def _access(self, buffer: s.Buffer, offset: Affine, conditions: Sequence[Affine], point: Point) -> Access:
        varies = any(index.lanes > 1 for index in (offset, *conditions))
        vector = point.vector if varies and point.vector else Span(offset)
        return Access(
            *(self.frame.pointer(buffer), arithmetic.stored_as(buffer.dtype), offset),
            *((*conditions, *vector.inside), vector.index.lanes, vector.count),
            has_slack=buffer.kind in ("constant", "temporary"),
        )

    def _load(self, load: s.Load, point: Point) -> Val:
        conditions = self.conditions(load.mask, point)
        if conditions is None:
            return arithmetic.literal_value(0, load.dtype)
        key = self._access(load.buffer, self.index(load.offset, point), conditions, point)
        if key not in self.known:
            self.known[key] = self.frame.memory.load(key)
        return self.f.op("icmp ne", self.known[key], 0) if load.dtype == BOOL else self.known[key]

    def load_blocks(self, loads: Iterable[s.Load], points: Sequence[Point]) -> None:
        """Loads ahead whatever is cheaper to load for several points at once."""
        for load in loads:
            accesses = (
                self._access(load.buffer, self.index(load.offset, point), (), point) for point in points
            )
            for run in transposes.blocks(self.frame.memory, accesses, SHUFFLED_STRIDE):
                self.known.update(zip(run, transposes.load_block(self.frame.memory, run), strict=True))

    def prefetch(self, buffer: s.Buffer, offset: Dim, point: Point, ahead: int = 0) -> None:
        """Prefetches `ahead` bytes past an element, unless that cache line has been asked for already."""
        size = buffer.dtype.itemsize
        index = self.index(offset, point).plus(ahead // size)
        line = (buffer, index.terms, index.constant * size // CACHE_LINE)
        if line not in self.known:
            self.known[line] = NULL
            self.frame.memory.prefetch(self._access(buffer, index, (), point))

    def in_use(self, vector: Span) -> Val:
        """The lanes that are not padding."""
        ramp = self.indices.ramp(vector.index.lanes)
        return self.indices.holds([combined((ramp, -1)).plus(vector.count - 1), *vector.inside])

    def _checked(self, checked: s.Checked, point: Point) -> Val:
        f, x = self.f, self.value(checked.value, point)
        low, high = (self.indices.value(self.index(limit, point)) for limit in (checked.low, checked.high))
        wrong = f.op("or", f.op("icmp slt", x, low), f.op("icmp sgt", x, high))
        failed, lanes = wrong, f"i{x.lanes}"
        if x.lanes > 1 and point.vector:
            counted = f.op("and", wrong, self.in_use(point.vector))
            bits = f.convert("zext", f.pure(f"bitcast {counted} to {lanes}", lanes, 1, counted), "i64")
            failed = f.op("icmp ne", bits, 0)
        with f.when(failed):
            errors, culprit = self.frame.pointer(ERRORS), x
            if x.lanes > 1:
                first = f.call(f"llvm.cttz.{suffix('i64', 1)}", "i64", bits, constant(False, "i1"))
                culprit = f.extract(x, first)
            # Threads may fail at once, and the two words must belong together.
            pair = f.here(
                f"cmpxchg {errors}, i64 0, i64 {checked.check + 1} monotonic monotonic", "{i64, i1}"
            )
            with f.when(f.here(f"extractvalue {pair}, 1", "i1")):
                f.store(culprit, f.at(errors, 1))
        return f.select(wrong, f.intrinsic("smax", low, 0), x)

    def store(self, writes: Iterable[tuple[Store, Point, Val]]) -> None:
        """Stores that depend on the same conditions share one branch."""
        groups: dict[tuple[Affine, ...], dict[Access, Val]] = {(): {}}
        for store, point, value in writes:
            conditions = self.conditions(store.when, point)
            if conditions is not None:
                varying = [condition for condition in conditions if condition.lanes > 1]
                access = self._access(store.buffer, self.index(store.offset, point), varying, point)
                value = self.f.convert("zext", value, "i8") if store.buffer.dtype == BOOL else value
                groups.setdefault(tuple(c for c in conditions if c.lanes == 1), {})[access] = value
        self._store_all(groups.pop(()))
        for conditions, group in groups.items():
            with self.f.when(self.indices.holds(conditions)):
                self._store_all(group)

    def _store_all(self, values: dict[Access, Val]) -> None:
        memory = self.frame.memory
        for run in transposes.blocks(memory, values, 1):
            transposes.store_block(memory, run, [values.pop(access) for access in run])
        for access, value in values.items():
            memory.store(access, value)
