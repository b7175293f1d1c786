"""Integer algebra, shared by tensor sizes and kernel indices.

An `Expr` is a polynomial over atoms, kept in one canonical form, so `==` means "provably equal".
Whatever is constant collapses to a plain `int`.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from cellfuse.base.concurrency import cached_property
from cellfuse.limits import MAX_EXPRESSION, MAX_SIZE, exceeded

if TYPE_CHECKING:
    from cellfuse.ir.scope import Scope

Dim: TypeAlias = "int | Expr"
Monomial: TypeAlias = "tuple[Atom, ...]"

_serial = itertools.count()
_MAX_ATTEMPTS = 64  # in one proof


class Atom:
    """An integer that the algebra cannot take apart. `key` identifies and orders it."""

    key: str
    low: int
    high: int

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.key == other.key

    def __lt__(self, other: Atom) -> bool:
        return self.key < other.key

    @cached_property
    def expr(self) -> Dim:
        return self.low if self.low == self.high else Expr((((self,), 1),))

    @property
    def leaves(self) -> frozenset[Atom]:
        """The symbols and variables that the value depends on."""
        return frozenset((self,))

    def substitute(self, mapping: Mapping[Atom, Dim]) -> Dim:
        return mapping.get(self, self.expr)

    def evaluate(self, values: Mapping[Any, Any]) -> Any:
        return values[self]


class Symbol(Atom):
    """A size that is known only at the call. Empty axes are compiled for separately, hence `low=1`."""

    __hash__, __eq__ = object.__hash__, object.__eq__  # each has its own key, and these are much quicker

    def __init__(self, name: str, scope: Scope, low: int = 1, high: int = MAX_SIZE) -> None:
        self.name, self.scope, self.low, self.high = name, scope, low, high
        self.key = f"s{next(_serial):012}"

    def __repr__(self) -> str:
        return self.name if self.name.isprintable() else repr(self.name)  # it comes from the model


class Var(Atom):
    """A loop index, from 0 up to `extent`. With an extent of 1 its `expr` is simply 0."""

    __hash__, __eq__ = object.__hash__, object.__eq__

    def __init__(self, name: str, extent: Dim) -> None:
        self.name, self.extent = name, extent
        self.low, self.high = 0, max(bounds(extent)[1] - 1, 0)
        self.key = f"v{next(_serial):012}"

    def __repr__(self) -> str:
        return self.name


class Binary(Atom):
    """`div` and `mod` (both flooring, by a positive number), `min` or `max` of two expressions."""

    def __init__(self, function: str, left: Dim, right: Dim) -> None:
        self.function, self.left, self.right = function, left, right
        self.key = f"{function}({_key(left)},{_key(right)})"
        (left_low, left_high), (right_low, right_high) = bounds(left), bounds(right)
        if function == "div":
            corners = [a // max(b, 1) for a in (left_low, left_high) for b in (right_low, right_high)]
            self.low, self.high = min(corners), max(corners)
        elif function == "mod":
            self.low, self.high = 0, min(right_high - 1, left_high) if left_low >= 0 else right_high - 1
        else:
            pick = min if function == "min" else max
            self.low, self.high = pick(left_low, right_low), pick(left_high, right_high)

    @cached_property
    def leaves(self) -> frozenset[Atom]:
        return leaves(self.left) | leaves(self.right)

    def substitute(self, mapping: Mapping[Atom, Dim]) -> Dim:
        if self in mapping:
            return mapping[self]
        return self.over(substitute(self.left, mapping), substitute(self.right, mapping))

    def over(self, left: Dim, right: Dim) -> Dim:
        """The same function of other operands."""
        return _BUILDERS[self.function](left, right)

    def evaluate(self, values: Mapping[Any, Any]) -> Any:
        left, right = evaluate(self.left, values), evaluate(self.right, values)
        if isinstance(left, int) and isinstance(right, int):
            return _BUILDERS[self.function](left, right)
        return _ARRAY_FUNCTIONS[self.function](left, right)

    def __repr__(self) -> str:
        return f"{self.function}({self.left}, {self.right})"


class Expr:
    """A sum of integer multiples of products of atoms. Never constant."""

    def __init__(self, terms: tuple[tuple[Monomial, int], ...]) -> None:
        self.terms = terms
        self.key = "+".join([f"{factor}*{'*'.join([a.key for a in atoms])}" for atoms, factor in terms])
        if len(self.key) > MAX_EXPRESSION:
            fix = "pin the model's dynamic axes with shapes= (--shape, --dim)"
            raise exceeded("the formula for a size or an index", f"{MAX_EXPRESSION:,} characters", fix)

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.key == other.key

    def __bool__(self) -> bool:
        raise TypeError(f"the size {self} has no truth value: decide it with cellfuse.ir.scope")

    def __add__(self, other: Dim) -> Dim:
        if not isinstance(other, Expr | int | np.integer):
            return NotImplemented
        added = terms(other)
        return from_terms(self.terms + added) if added else self

    __radd__ = __add__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __mul__(self, other: Dim) -> Dim:
        if not isinstance(other, Expr | int | np.integer):
            return NotImplemented
        if not isinstance(other, Expr):
            if other == 1:
                return self
            return Expr(tuple([(atoms, factor * int(other)) for atoms, factor in self.terms])) if other else 0
        return from_terms((tuple(sorted(a + b)), x * y) for a, x in self.terms for b, y in terms(other))

    __rmul__ = __mul__

    def __floordiv__(self, other: Dim) -> Dim:
        return floordiv(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return floordiv(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return mod(self, other)

    def __rmod__(self, other: Dim) -> Dim:
        return mod(other, self)

    @cached_property
    def leaves(self) -> frozenset[Atom]:
        return frozenset().union(*(atom.leaves for atoms, _ in self.terms for atom in atoms))

    @cached_property
    def bounds(self) -> tuple[int, int]:
        total_low = total_high = 0
        for atoms, factor in self.terms:
            low = high = factor
            for atom in atoms:
                corners = (low * atom.low, low * atom.high, high * atom.low, high * atom.high)
                low, high = min(corners), max(corners)
            total_low, total_high = total_low + low, total_high + high
        return total_low, total_high

    def __repr__(self) -> str:
        parts = [
            "*".join(([] if factor == 1 and atoms else [str(factor)]) + [repr(atom) for atom in atoms])
            for atoms, factor in self.terms
        ]
        return " + ".join(parts).replace("+ -", "- ")


def _key(value: Dim) -> str:
    return value.key if isinstance(value, Expr) else str(value)


def terms(value: Dim) -> tuple[tuple[Monomial, int], ...]:
    """The (atoms, factor) pairs of the sum, highest degree first. The constant has no atoms."""
    if isinstance(value, Expr):
        return value.terms
    return (((), int(value)),) if value else ()


def from_terms(pairs: Iterable[tuple[Monomial, int]]) -> Dim:
    total: dict[Monomial, int] = {}
    for atoms, factor in pairs:
        total[atoms] = total.get(atoms, 0) + factor
    kept = [term for term in total.items() if term[1]]
    if len(kept) > 1:
        kept.sort(key=lambda term: (-len(term[0]), [atom.key for atom in term[0]]))
    return Expr(tuple(kept)) if kept and kept[0][0] else total.get((), 0)


def bounds(value: Dim) -> tuple[int, int]:
    return value.bounds if isinstance(value, Expr) else (value, value)


def leaves(value: Dim) -> frozenset[Atom]:
    return value.leaves if isinstance(value, Expr) else frozenset()


def atoms_of(value: Dim) -> Iterator[Atom]:
    """Every atom, those inside `div`, `mod`, `min` and `max` included."""
    for atoms, _ in terms(value):
        for atom in atoms:
            yield atom
            if isinstance(atom, Binary):
                yield from atoms_of(atom.left)
                yield from atoms_of(atom.right)


def total(values: Iterable[Dim]) -> Dim:
    return from_terms(term for value in values for term in terms(value))


def product(values: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for value in values:
        result = result * value
    return result


def volume(axes: Iterable[Var]) -> Dim:
    """How many points the loops over these axes visit."""
    return product(axis.extent for axis in axes)


def map_atoms(value: Dim, replace: Callable[[Atom], Dim]) -> Dim:
    return from_terms(
        [
            (new, x * factor)
            for atoms, factor in terms(value)
            for new, x in terms(product(map(replace, atoms)))
        ]
    )


def substitute(value: Dim, mapping: Mapping[Any, Dim]) -> Dim:
    """Replaces symbols or variables, and simplifies again."""
    if not isinstance(value, Expr) or value.leaves.isdisjoint(mapping):
        return value
    return map_atoms(value, lambda atom: atom.substitute(mapping))


def evaluate(value: Dim, values: Mapping[Any, Any]) -> Any:
    """The value, given an integer or an integer array for each symbol and variable."""
    if not isinstance(value, Expr):
        return value
    return sum(math.prod(atom.evaluate(values) for atom in atoms) * factor for atoms, factor in value.terms)


def stride(value: Dim, variable: Atom) -> Dim | None:
    """How far `value` moves for each step of `variable`, or None if that is not one fixed distance."""
    moving = []
    for atoms, factor in terms(value):
        dependent = [atom for atom in atoms if variable in atom.leaves]
        if dependent and dependent != [variable]:
            return None
        if dependent:
            moving.append((tuple(atom for atom in atoms if atom != variable), factor))
    return from_terms(moving)


def nonnegative(value: Dim) -> bool:
    """Whether `value >= 0` can be proved from the ranges of its atoms."""
    return _proves_nonnegative(value, set())


def lies_in(value: Dim, low: Dim, high: Dim) -> bool:
    """Whether `low <= value <= high` can be proved."""
    return nonnegative(value - low) and nonnegative(high - value)


def _proves_nonnegative(value: Dim, tried: set[Dim]) -> bool:
    """Atoms can be replaced in any order, so without `tried` a failure takes factorial time."""
    low, high = bounds(value)
    if low >= 0 or high < 0 or value in tried or len(tried) >= _MAX_ATTEMPTS:
        return low >= 0
    tried.add(value)
    for atoms, factor in terms(value):
        if factor < 0 and all(atom.low >= 0 for atom in atoms):
            for atom in atoms:
                others = list(atoms)
                others.remove(atom)
                rest = from_terms([(tuple(others), factor)])
                if any(
                    _proves_nonnegative(value + rest * (top - atom.expr), tried) for top in _ceilings(atom)
                ):
                    return True
    # Counting every atom from its lowest value shows, for one, that batch*time - time >= 0.
    shifted = map_atoms(value, lambda atom: atom.expr + atom.low)
    return all(factor >= 0 for _, factor in terms(shifted))


def _ceilings(atom: Atom) -> Sequence[Dim]:
    """Simpler expressions that the atom never exceeds."""
    if isinstance(atom, Var):
        return [atom.extent - 1]
    if isinstance(atom, Binary) and atom.function == "mod":
        return [atom.right - 1]
    if isinstance(atom, Binary) and atom.function == "min":
        return [atom.left, atom.right]
    return []


def _split_multiples(value: Dim, divisor: Dim) -> tuple[Dim, Dim]:
    """Long division: `value == quotient * divisor + rest`, with evident multiples in the quotient."""
    lead, lead_factor = terms(divisor)[0]
    needed = Counter(lead)
    quotient: Dim = 0
    while True:
        for atoms, factor in terms(value):
            whole = factor // lead_factor if not atoms or factor % lead_factor == 0 else 0
            if whole and needed <= Counter(atoms):
                part = from_terms([(tuple(sorted((Counter(atoms) - needed).elements())), whole)])
                quotient, value = quotient + part, value - part * divisor
                break
        else:
            return quotient, value


def _common_factor(value: Dim, divisor: Dim) -> tuple[int, Dim, Dim] | None:
    """Finds `value == high * factor + low`, where `0 <= low < factor` and `factor` divides `divisor`."""
    content = math.gcd(*(factor for _, factor in terms(divisor)))
    for factor in sorted({math.gcd(content, f) for atoms, f in terms(value) if atoms} - {1}, reverse=True):
        high, low = _split_multiples(value, factor)
        if lies_in(low, 0, factor - 1):
            return factor, high, low
    return None


def _only_atom(value: Dim, function: str) -> Binary | None:
    match terms(value):
        case [((Binary() as atom,), 1)] if atom.function == function:
            return atom
    return None


def floordiv(value: Dim, divisor: Dim) -> Dim:
    if not isinstance(value, Expr) and not isinstance(divisor, Expr):
        return value // divisor
    if bounds(divisor)[1] < 0:
        return floordiv(-value, -divisor)
    quotient, rest = _split_multiples(value, divisor)
    if lies_in(rest, 0, divisor - 1):
        return quotient
    if common := _common_factor(rest, divisor):
        return quotient + floordiv(common[1], floordiv(divisor, common[0]))
    if inner := _only_atom(rest, "div"):
        return quotient + floordiv(inner.left, inner.right * divisor)
    return quotient + Binary("div", rest, divisor).expr


def mod(value: Dim, divisor: Dim) -> Dim:
    if not isinstance(value, Expr) and not isinstance(divisor, Expr):
        return value % divisor
    if bounds(divisor)[1] < 0:
        return -mod(-value, -divisor)
    _, rest = _split_multiples(value, divisor)
    if lies_in(rest, 0, divisor - 1):
        return rest
    if common := _common_factor(rest, divisor):
        factor, high, low = common
        return mod(high, floordiv(divisor, factor)) * factor + low
    if (inner := _only_atom(rest, "mod")) and _split_multiples(inner.right, divisor)[1] == 0:
        return mod(inner.left, divisor)
    return Binary("mod", rest, divisor).expr


def ceildiv(value: Dim, divisor: Dim) -> Dim:
    return floordiv(value + divisor - 1, divisor)


def minimum(left: Dim, right: Dim) -> Dim:
    if nonnegative(right - left):
        return left
    return right if nonnegative(left - right) else Binary("min", *sorted((left, right), key=_key)).expr


def maximum(left: Dim, right: Dim) -> Dim:
    if nonnegative(left - right):
        return left
    return right if nonnegative(right - left) else Binary("max", *sorted((left, right), key=_key)).expr


_BUILDERS = {"div": floordiv, "mod": mod, "min": minimum, "max": maximum}
_ARRAY_FUNCTIONS: dict[str, np.ufunc] = {
    "div": np.floor_divide,
    "mod": np.mod,
    "min": np.minimum,
    "max": np.maximum,
}


def recombine(value: Dim) -> Dim:
    """Turns `(x // n) * n + x % n` back into `x`, as a reshape followed by its inverse leaves it."""

    def cost(candidate: Dim) -> int:
        return sum(isinstance(atom, Binary) for atom in atoms_of(candidate))

    for atoms, factor in terms(value):
        for atom in atoms:
            if isinstance(atom, Binary) and atom.function == "mod":
                scale = from_terms([(tuple(other for other in atoms if other is not atom), factor)])
                candidate = value + scale * (atom.left - atom.right * (atom.left // atom.right) - atom.expr)
                if atoms.count(atom) == 1 and cost(candidate) < cost(value):
                    return recombine(candidate)
    return value


def flatten(index: Sequence[Dim], shape: Sequence[Dim]) -> Dim:
    """The row-major position of `index` in `shape`."""
    position: Dim = 0
    for coordinate, size in zip(index, shape, strict=True):
        position = position * size + coordinate
    return recombine(position)


def unflatten(position: Dim, shape: Sequence[Dim]) -> tuple[Dim, ...]:
    """The inverse of `flatten`, for a position inside the shape."""
    index: list[Dim] = []
    for axis in reversed(range(len(shape))):
        outermost = all(size == 1 for size in shape[:axis])
        index.append(position if outermost and shape[axis] != 1 else position % shape[axis])
        position = 0 if outermost else position // shape[axis]
    return tuple(reversed(index))
