"""How the sizes in a graph follow the length of its input."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from cellfuse.ir.folding import expressions_in, mentions
from cellfuse.ir.graph import Graph, Value
from cellfuse.ir.primitives import Slice
from cellfuse.ir.scope import Guard
from cellfuse.ir.substitution import with_sizes
from cellfuse.ir.symbolic import (
    Atom,
    Binary,
    Dim,
    Symbol,
    atoms_of,
    evaluate,
    leaves,
    map_atoms,
    nonnegative,
    substitute,
    terms,
)


class NotStreamableError(Exception):
    """A node cannot be computed block by block. The arguments are its origin, once known, and the reason."""


class Lengths:
    """The sizes of a graph as functions of `time`. Each grows by a fixed amount for every `hop` steps.

    `graph` is the given one for inputs that are long enough. `guards` must hold for the whole length.
    """

    def __init__(self, graph: Graph, time: Symbol) -> None:
        self.time = time
        self.guards: list[Guard] = []
        sizes = (graph, *(guard.value for guard in time.scope.guards))
        atoms = dict.fromkeys(
            atom for size in dict.fromkeys(expressions_in(sizes)) for atom in atoms_of(size)
        )
        known = {x: value for x in atoms if (value := self._in_the_long_run(x)) != x.expr}
        known |= {time: time.expr} if known else {}
        self.graph = with_sizes(graph, known) if known else graph
        # The importer sets an empty slice apart, but a stream computes it like any other.
        filled = {n - 1 for x in self.graph.nodes if isinstance(x.op, Slice) for n in x.op.shape}
        for guard in time.scope.guards:
            value = substitute(guard.value, known)
            if mentions(value, time):
                may_be_empty = (
                    guard.relation == ">=" and value in filled and guard.value not in time.scope.choices
                )
                self.guards.append(replace(guard, value=value + may_be_empty))
        periodic = (self.graph, *(guard.value for guard in self.guards if guard.relation != "!="))
        self.hop = math.lcm(*map(self._period, set(expressions_in(periodic))))

    def varies(self, item: Any) -> bool:
        return mentions(item, self.time)

    def axis(self, x: Value) -> int | None:
        """The axis that is time, if there is one."""
        axes = [axis for axis, size in enumerate(x.shape) if self.varies(size)]
        if len(axes) > 1:
            raise NotStreamableError("it relates every step to every other, so it would need them all")
        return axes[0] if axes else None

    def growth(self, size: Dim) -> Dim:
        """What one hop adds to a size."""
        if self.varies(growth := self._rise(size, self.hop)):
            raise NotStreamableError(f"the size {size} does not grow evenly with time")
        return growth

    def fixed(self, size: Dim) -> int:
        """A number that does not grow with time. If it is periodic, it is taken at a whole count of hops."""
        if not isinstance(number := substitute(size, {self.time: self.hop}), int):
            raise NotStreamableError(
                f"it moves by {size} steps, which is not known until that size is pinned"
            )
        if self.growth(size) != 0:
            raise NotStreamableError("it counts from the end of the input, which is not known yet")
        if self.varies(size):
            self.guards.append(Guard(size - number, "=="))
        return number

    def shortfall(self, length: Dim) -> int:
        """By how many steps a sequence may end before those that whole hops of the input would make."""
        if leaves(length) != {self.time}:
            raise NotStreamableError(f"it has {length} steps, which is not known until that size is pinned")
        return -int(np.min(evaluate(length, {self.time: np.arange(self.hop)})))

    def longest(self) -> int | None:
        """The most steps that the graph takes, as with a table of positions. Refuses other upper limits."""
        limits, phases = [], np.arange(self.hop)
        for guard in self.guards:
            growth = 0 if guard.relation == "!=" else self.growth(guard.value)
            if growth == 0 or (guard.relation == ">=" and nonnegative(growth)):
                continue
            if guard.relation == "==" or leaves(guard.value) != {self.time}:
                raise NotStreamableError(f"it takes only lengths for which {guard.value} {guard.relation} 0")
            hops = evaluate(guard.value, {self.time: phases}) // -growth
            limits.append(int(np.max(hops * self.hop + phases)))
        return min(limits, default=None)

    def require_an_end(self) -> None:
        """Refuses a graph whose periodic guards fail at every length. No flush could end its stream."""
        can_end = np.ones(self.hop, bool)
        for guard in self.guards:
            if (
                guard.relation != "!="
                and leaves(guard.value) == {self.time}
                and self.growth(guard.value) == 0
            ):
                can_end &= guard.holds({self.time: np.arange(self.hop)})
        if not can_end.any():
            raise NotStreamableError("how it treats the end of its input is not known until that end")

    def _rise(self, size: Dim, steps: int) -> Dim:
        return substitute(size, {self.time: self.time.expr + steps}) - size

    def _period(self, size: Dim) -> int:
        """The fewest steps of time after which every division in a size has the same remainder."""
        periods = []
        for atom in {x for atoms, _ in terms(size) for x in atoms}:
            if isinstance(atom, Binary) and self.time in atom.leaves:
                period = math.lcm(self._period(atom.left), self._period(atom.right))
                if atom.function in ("div", "mod") and isinstance(atom.right, int):
                    factors = (factor for _, factor in terms(self._rise(atom.left, period)))
                    period *= atom.right // math.gcd(atom.right, *factors)
                periods.append(period)
        return math.lcm(*periods)

    def _in_the_long_run(self, atom: Atom) -> Dim:
        """The atom, with each `min` and `max` decided as it is for every long input."""
        if not isinstance(atom, Binary) or self.time not in atom.leaves:
            return atom.expr
        left, right = (map_atoms(side, self._in_the_long_run) for side in (atom.left, atom.right))
        rise = self._rise(left - right, self._period(left - right))
        if atom.function not in ("min", "max") or not isinstance(rise, int) or not rise:
            return atom.over(left, right)
        lesser, greater = (right, left) if rise > 0 else (left, right)
        self.guards.append(Guard(greater - lesser, ">="))
        return lesser if atom.function == "min" else greater
