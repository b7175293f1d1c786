"""Scalar expressions: the value that a kernel computes at one point.

Scalars are interned, so equal expressions are one object and sharing needs no pass.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from cellfuse.base.concurrency import cached_property, fork_safe_lock
from cellfuse.ir import symbolic
from cellfuse.ir.functions import FUNCTIONS
from cellfuse.ir.graph import BOOL, INT64
from cellfuse.ir.narrow import RESULT_TYPES, TERMS
from cellfuse.ir.symbolic import Atom, Binary, Dim, Var

Conditions: TypeAlias = "tuple[Dim, ...]"  # they hold where every one is at least 0


@dataclass(eq=False)
class Buffer:
    """A flat array. No two buffers overlap while both are in use."""

    kind: str  # "input", "output", "constant" or "temporary"
    dtype: np.dtype
    size: Dim  # in elements
    data: np.ndarray | None = None  # a constant's contents, flat
    origin: str = ""
    overwritten: bool = False  # some element is stored twice, so the order of its writers matters
    feeds_step: bool = False  # a constant that a step function depends on: see `ir.passes.step_functions`


class _Interned(type):
    instances: ClassVar[WeakValueDictionary[tuple[Any, ...], Any]] = WeakValueDictionary()
    lock = fork_safe_lock()
    serials = itertools.count()

    def __call__(cls, *fields: Any) -> Any:
        key = (cls, *fields)
        with _Interned.lock:
            instance = _Interned.instances.get(key)
            if instance is None:
                instance = super().__call__(*fields)
                instance.__dict__["serial"] = next(_Interned.serials)
                _Interned.instances[key] = instance
        return instance


class Scalar(metaclass=_Interned):
    """A value at one point. Pass all its fields, by position. Halves are only moved, selected or cast."""

    serial: int
    dtype: np.dtype

    @property
    def operands(self) -> tuple[Scalar, ...]:
        return ()

    @property
    def indices(self) -> tuple[Dim, ...]:
        return ()

    @cached_property
    def leaves(self) -> frozenset[Atom]:
        """The variables and symbols that the value depends on."""
        return frozenset().union(*(x.leaves for x in self.operands), *map(symbolic.leaves, self.indices))


@dataclass(frozen=True, eq=False)
class Literal(Scalar):
    bits: bytes
    dtype: np.dtype

    @property
    def value(self) -> Any:
        return np.frombuffer(self.bits, self.dtype)[0]


@dataclass(frozen=True, eq=False)
class Index(Scalar):
    """An index expression, as int64 data."""

    value: Dim
    dtype = INT64

    @property
    def indices(self) -> tuple[Dim, ...]:
        return (self.value,)


@dataclass(frozen=True, eq=False)
class Holds(Scalar):
    """Whether the conditions hold, as bool data."""

    conditions: Conditions
    dtype = BOOL

    @property
    def indices(self) -> tuple[Dim, ...]:
        return self.conditions


@dataclass(frozen=True, eq=False)
class Load(Scalar):
    """`buffer[offset]`. Where `mask` does not hold it is zero, and memory must not be touched."""

    buffer: Buffer
    offset: Dim
    mask: Conditions

    @property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        return self.buffer.dtype

    @property
    def indices(self) -> tuple[Dim, ...]:
        return (self.offset, *self.mask)


@dataclass(frozen=True, eq=False)
class Apply(Scalar):
    """A function of `ir.functions.FUNCTIONS`, of `ir.narrow.RESULT_TYPES`, or "cast"."""

    function: str
    arguments: tuple[Scalar, ...]
    dtype: np.dtype

    @property
    def operands(self) -> tuple[Scalar, ...]:
        return self.arguments


@dataclass(frozen=True, eq=False)
class Checked(Scalar):
    """An int64 `value` if it lies in `low..high`.

    Otherwise it is `max(low, 0)`, which is safe to use, and the call's error words are set to `check + 1`
    and the value, unless they are set already. Lanes that only pad a vector must not report.
    """

    value: Scalar
    low: Dim
    high: Dim
    check: int
    dtype = INT64

    @property
    def operands(self) -> tuple[Scalar, ...]:
        return (self.value,)

    @property
    def indices(self) -> tuple[Dim, ...]:
        return (self.low, self.high)


@dataclass(frozen=True, eq=False)
class Fold(Scalar):
    """`body` reduced over `axes` by add, mul, max or min, in any order.

    Folds never nest. Those of one kernel that have the same `axes` can share a loop.
    """

    function: str
    axes: tuple[Var, ...]
    body: Scalar

    @property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        return self.body.dtype

    @property
    def operands(self) -> tuple[Scalar, ...]:
        return (self.body,)

    @property
    def indices(self) -> tuple[Dim, ...]:
        return tuple(axis.extent for axis in self.axes)

    @cached_property
    def leaves(self) -> frozenset[Atom]:
        return self.body.leaves.union(*map(symbolic.leaves, self.indices)).difference(self.axes)

    @property
    def factors(self) -> tuple[Scalar, Scalar] | None:
        """The two sides, if this is a sum of products."""
        match self.body:
            case Apply(function, (left, right)) if self.function == "add" and function in ("mul", *TERMS):
                return left, right
        return None


class Lookup(Atom):
    """int64 data used as an index, known to lie in `0..high`."""

    def __init__(self, scalar: Scalar, high: int) -> None:
        self.scalar, self.low, self.high = scalar, 0, high
        self.key = f"w{scalar.serial:012}"

    @property
    def leaves(self) -> frozenset[Atom]:
        return self.scalar.leaves | {self}

    def substitute(self, mapping: Mapping[Atom, Dim]) -> Dim:
        return Substitution(mapping).index(self.expr)

    def __repr__(self) -> str:
        return f"lookup({self.scalar.serial})"


def literal(value: Any, dtype: np.dtype) -> Scalar:
    return Literal(np.asarray(value, dtype).tobytes(), dtype)


def index_value(value: Dim) -> Scalar:
    return literal(value, INT64) if isinstance(value, int) else Index(value)


def as_index(scalar: Scalar, size: Dim) -> Dim:
    """int64 data that lies within an axis of `size`, as an index."""
    match scalar:
        case Literal():
            return int(scalar.value)
        case Index(value):
            return value
    # A range of one value would fold the lookup to 0, and lose the check inside it.
    return Lookup(scalar, max(symbolic.bounds(size)[1] - 1, 1)).expr


def simplified(conditions: Iterable[Dim]) -> Conditions | None:
    """The conditions without those that always hold, or None if one never does."""
    kept = tuple(dict.fromkeys(c for c in conditions if not symbolic.nonnegative(c)))
    return None if any(symbolic.bounds(c)[1] < 0 for c in kept) else kept


def holds(conditions: Iterable[Dim]) -> Scalar:
    kept = simplified(conditions)
    return Holds(kept) if kept else literal(kept is not None, BOOL)


def load(buffer: Buffer, offset: Dim, mask: Iterable[Dim] = ()) -> Scalar:
    kept = simplified(mask)
    if kept is None or buffer.size == 0:
        return literal(0, buffer.dtype)
    if buffer.data is not None and isinstance(offset, int) and not kept and 0 <= offset < buffer.data.size:
        return literal(buffer.data[offset], buffer.dtype)
    return Load(buffer, offset, kept)


def apply(function: str, *arguments: Scalar) -> Scalar:
    if function == "where" and isinstance(arguments[0], Literal):
        return arguments[1] if arguments[0].value else arguments[2]
    if function in RESULT_TYPES:
        return Apply(function, arguments, RESULT_TYPES[function])
    return Apply(function, arguments, BOOL if FUNCTIONS[function].compares else arguments[-1].dtype)


def cast(value: Scalar, dtype: np.dtype) -> Scalar:
    return value if value.dtype == dtype else Apply("cast", (value,), dtype)


def lookups(indices: Iterable[Dim]) -> list[Scalar]:
    return [atom.scalar for index in indices for atom in symbolic.atoms_of(index) if isinstance(atom, Lookup)]


def walk(roots: Sequence[Scalar], indices: Sequence[Dim] = (), *, into_folds: bool = True) -> list[Scalar]:
    """Every scalar behind the roots and the indices once, operands first."""
    order: dict[Scalar, None] = {}

    def visit(scalar: Scalar) -> None:
        if scalar not in order:
            if into_folds or not isinstance(scalar, Fold):
                for operand in (*lookups(scalar.indices), *scalar.operands):
                    visit(operand)
            order[scalar] = None

    for root in (*lookups(indices), *roots):
        visit(root)
    return list(order)


class Substitution:
    """Rebuilds scalars with variables replaced by indices, and whole scalars and buffers by others.

    Subclasses may override `access` to move loads and stores, and `fold_axes` to reshape folds.
    """

    def __init__(
        self,
        variables: Mapping[Any, Dim],
        scalars: Mapping[Any, Scalar] | None = None,
        buffers: Mapping[Buffer, Buffer] | None = None,
    ) -> None:
        self.variables, self.buffers = variables, buffers or {}
        self.done: dict[Scalar, Scalar] = dict(scalars or {})

    def index(self, value: Dim) -> Dim:
        if not any(isinstance(leaf, Lookup) for leaf in symbolic.leaves(value)):
            return symbolic.substitute(value, self.variables)
        return symbolic.map_atoms(value, self._atom)

    def _atom(self, atom: Atom) -> Dim:
        if atom in self.variables:
            return self.variables[atom]
        if isinstance(atom, Lookup):
            return as_index(self(atom.scalar), atom.high + 1)
        if isinstance(atom, Binary):
            return atom.over(self.index(atom.left), self.index(atom.right))
        return atom.expr

    def conditions(self, conditions: Conditions) -> Conditions | None:
        return simplified(map(self.index, conditions))

    def access(self, buffer: Buffer, offset: Dim) -> tuple[Buffer, Dim]:
        return self.buffers.get(buffer, buffer), self.index(offset)

    def fold_axes(self, axes: tuple[Var, ...]) -> tuple[Var, ...]:
        return axes

    def __call__(self, scalar: Scalar) -> Scalar:
        if scalar not in self.done:
            self.done[scalar] = self._rebuild(scalar)
        return self.done[scalar]

    def _rebuild(self, scalar: Scalar) -> Scalar:
        match scalar:
            case Index(value):
                return index_value(self.index(value))
            case Holds(conditions):
                return holds(map(self.index, conditions))
            case Load(buffer, offset, mask):
                return load(*self.access(buffer, offset), map(self.index, mask))
            case Apply("cast", (value,), dtype):
                return cast(self(value), dtype)
            case Apply(function, arguments):
                return apply(function, *map(self, arguments))
            case Checked(value, low, high, check):
                return Checked(self(value), self.index(low), self.index(high), check)
            case Fold(function, axes, body):
                return Fold(function, self.fold_axes(axes), self(body))
        return scalar
