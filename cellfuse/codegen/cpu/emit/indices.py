"""Index expressions as sums of SSA values, so that a tile's addresses differ by visible constants."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from cellfuse.codegen.cpu.emit.builder import Function, Region, Val, constant, vector
from cellfuse.ir.symbolic import Atom, Binary, Dim

Terms = tuple[tuple[Val, int], ...]
_UNBOUNDED = (-(2**63), 2**63 - 1)


class Affine(NamedTuple):
    """`constant + sum(value * factor)`, with the values of outer regions first. Some may be vectors."""

    terms: Terms
    constant: int

    def plus(self, amount: int) -> Affine:
        return Affine(self.terms, self.constant + amount)

    @property
    def lanes(self) -> int:
        for value, _ in self.terms:
            if value.lanes > 1:
                return value.lanes
        return 1

    @property
    def uniform(self) -> Affine:
        """The part of the index that is the same in every lane."""
        return Affine(tuple(term for term in self.terms if term[0].lanes == 1), self.constant)


def fixed(number: int) -> Affine:
    return Affine((), number)


def combined(*parts: tuple[Affine, int]) -> Affine:
    """The sum of multiples."""
    if len(parts) == 1 and parts[0][1] == 1:
        return parts[0][0]
    factors: dict[Val, int] = {}
    total = 0
    for part, scale in parts:
        total += part.constant * scale
        for value, factor in part.terms:
            factors[value] = factors.get(value, 0) + factor * scale
    kept = [term for term in factors.items() if term[1]]
    if len(kept) > 1:
        kept.sort(key=lambda term: (term[0].depth, term[0].name))
    return Affine(tuple(kept), total)


def difference(left: Affine, right: Affine) -> Affine:
    return combined((left, 1), (right, -1))


class Indices:
    """Index arithmetic in one function, with what is known about each value's range."""

    def __init__(self, function: Function) -> None:
        self.f = function
        self._ranges: dict[Val, tuple[int, int]] = {}
        self._ramps: dict[int, Val] = {}
        self._strides: dict[Val, Affine] = {}  # of vectors that are the lane's number times something
        self._facts: list[Affine] = []  # at least 0 here

    def of(self, value: Val, low: int, high: int) -> Affine:
        self._ranges[value] = (low, high)
        return Affine(((value, 1),), 0)

    def ramp(self, lanes: int) -> Affine:
        """0, 1, 2, ... across the lanes."""
        if lanes == 1:
            return fixed(0)
        if lanes not in self._ramps:
            self._ramps[lanes] = vector(range(lanes), "i64")
            self._strides[self._ramps[lanes]] = fixed(1)
        return self.of(self._ramps[lanes], 0, lanes - 1)

    def stride(self, index: Affine) -> Affine | None:
        """The distance from each lane to the next, if it is always the same."""
        varying = [term for term in index.terms if term[0].lanes > 1]
        if any(value not in self._strides for value, _ in varying):
            return None
        return combined(*((self._strides[value], factor) for value, factor in varying))

    def bounds(self, index: Affine) -> tuple[int, int]:
        low = high = index.constant
        for value, factor in index.terms:
            a, b = self._ranges.get(value, _UNBOUNDED)
            low, high = low + min(a * factor, b * factor), high + max(a * factor, b * factor)
        return low, high

    def decided(self, condition: Affine) -> bool | None:
        """Whether `condition >= 0`, if that is known."""
        low, high = self.bounds(condition)
        if low >= 0 or high < 0:
            return low >= 0
        return any(self.bounds(difference(condition, fact))[0] >= 0 for fact in self._facts) or None

    def undecided(self, conditions: Iterable[Affine]) -> tuple[Affine, ...] | None:
        """The conditions that need a test at run time, or None if one is known to fail."""
        outcomes = {condition: self.decided(condition) for condition in conditions}
        return None if False in outcomes.values() else tuple(c for c in outcomes if outcomes[c] is None)

    @contextmanager
    def assuming(self, facts: Iterable[Affine]) -> Iterator[None]:
        before = self._facts
        self._facts = [*before, *facts]
        yield
        self._facts = before

    def evaluate(self, value: Dim, leaf: Callable[[Atom], Affine]) -> Affine:
        if isinstance(value, int):
            return fixed(value)
        parts = []
        for atoms, factor in value.terms:
            part = None
            for atom in atoms:
                if isinstance(atom, Binary):
                    operands = self.evaluate(atom.left, leaf), self.evaluate(atom.right, leaf)
                    following = self.binary(atom.function, *operands)
                else:
                    following = leaf(atom)
                part = following if part is None else self.product(part, following)
            parts.append((part or fixed(1), factor))
        return combined(*parts)

    def product(self, left: Affine, right: Affine) -> Affine:
        parts = [(left, right.constant), (Affine(right.terms, 0), left.constant)]
        for a, x in left.terms:
            for b, y in right.terms:
                wide, other = sorted((a, b), key=lambda value: (-value.lanes, value.name))
                value = self.f.op("mul", wide, other)
                if wide in self._strides and other.lanes == 1:
                    self._strides[value] = self.product(self._strides[wide], Affine(((other, 1),), 0))
                ranges = [self._ranges.get(operand, _UNBOUNDED) for operand in (a, b)]
                corners = [p * q for p in ranges[0] for q in ranges[1]]
                parts.append((self.of(value, min(corners), max(corners)), x * y))
        return combined(*parts)

    def binary(self, function: str, left: Affine, right: Affine) -> Affine:
        if function in ("min", "max"):
            ordered = self.decided(difference(right, left))
            if ordered is not None:
                return left if ordered == (function == "min") else right
            ranges = zip(self.bounds(left), self.bounds(right), strict=True)
            value = self.f.intrinsic(f"s{function}", self.value(left), self.value(right))
            return self.of(value, *map(min if function == "min" else max, ranges))
        quotient = self._quotient(left, right)
        if function == "div":
            return quotient
        rest = difference(left, self.product(quotient, right))
        low, high = self.bounds(rest)
        top = self.bounds(right)[1] - 1
        return rest if low >= 0 and high <= top else self.of(self.value(rest), 0, top)

    def _quotient(self, left: Affine, right: Affine) -> Affine:
        f, whole = self.f, fixed(0)
        if not right.terms:
            n = max(right.constant, 1)
            whole = Affine(tuple((v, x // n) for v, x in left.terms if x % n == 0), left.constant // n)
            left = combined((left, 1), (whole, -n))
        (low, high), (least, most) = self.bounds(left), self.bounds(right)
        corners = [a // max(b, 1) for a in (low, high) for b in (least, most)]
        if min(corners) == max(corners):
            return whole.plus(corners[0])
        # The division may be moved out of a loop that never runs, where the divisor is 0.
        divisor = self.value(right) if least > 0 else f.intrinsic("smax", self.value(right), 1)
        x = self.value(left)
        sign = f.op("ashr", x, 63) if low < 0 else None
        x = f.op("xor", x, sign) if sign else x
        if max(high, -low, most) < 2**31:
            narrow = f.op("udiv", f.convert("trunc", x, "i32"), f.convert("trunc", divisor, "i32"))
            x = f.convert("zext", narrow, "i64")
        else:
            x = f.op("udiv", x, divisor)
        x = f.op("xor", x, sign) if sign else x
        return combined((whole, 1), (self.of(x, min(corners), max(corners)), 1))

    def value(self, index: Affine) -> Val:
        total = None
        for value, factor in index.terms:
            term = value if factor == 1 else self.f.op("mul", value, factor)
            total = term if total is None else self.f.op("add", total, term)
        if total is None:
            return constant(index.constant)
        return self.f.op("add", total, index.constant) if index.constant else total

    def limit(self, index: Affine) -> Val | int:
        return self.value(index) if index.terms else index.constant

    def holds(self, conditions: Iterable[Affine]) -> Val:
        """Whether all are at least 0."""
        result = None
        for condition in conditions:
            test = self._test(condition)
            result = test if result is None else self.f.op("and", result, test)
        return result or constant(True, "i1")

    def _test(self, condition: Affine) -> Val:
        f, lanes, stride = self.f, condition.lanes, self.stride(condition)
        if lanes == 1 or stride is None or stride.terms or abs(stride.constant) > 2**20:
            return f.op("icmp sge", self.value(Affine(condition.terms, 0)), -condition.constant)
        steps, base = [stride.constant * lane for lane in range(lanes)], condition.uniform
        if not base.terms:
            return vector([base.constant + step >= 0 for step in steps], "i1")
        near = self.binary("max", self.binary("min", base, fixed(2**30)), fixed(-(2**30)))
        return f.op(
            "icmp sge", f.convert("trunc", self.value(near), "i32"), vector([-s for s in steps], "i32")
        )

    def address(self, pointer: Val, index: Affine, element: str) -> Val:
        for depth in sorted({value.depth for value, _ in index.terms}):
            part = Affine(tuple(term for term in index.terms if term[0].depth == depth), 0)
            pointer = self.f.at(pointer, self.value(part), element)
        return self.f.at(pointer, index.constant, element)

    @contextmanager
    def loop(
        self, start: Affine, stop: Affine, step: int = 1, carried: Iterable[Val] = ()
    ) -> Iterator[tuple[Affine, Region]]:
        """A counted loop and its index. One that runs exactly once leaves no trace.

        Afterwards the region's `index` is where the loop stopped.
        """
        span = difference(stop, start)
        if not span.terms and 0 < span.constant <= step:
            yield start, Region(list(carried), self.value(start.plus(step)))
            return
        low, high = self.bounds(start)[0], self.bounds(stop)[1] - 1
        high -= 0 if start.terms else (high - low) % step
        with self.f.loop(self.limit(start), self.limit(stop), step, list(carried)) as region:
            index = self.of(region.index, low, max(low, high))
            with self.assuming([difference(stop, index).plus(-1)] if stop.terms else []):
                yield index, region
