"""Decisions about symbolic sizes: proved where possible, otherwise taken from the call and guarded."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from cellfuse.ir import symbolic
from cellfuse.ir.symbolic import MAX_SIZE, Atom, Dim, Symbol, Var, bounds, evaluate, leaves, substitute, terms

TYPICAL_SIZE = 64  # stands in for a size that no call has shown yet, in cost estimates only
_SAMPLE_SIZES = np.r_[1:16, np.geomspace(16, 2**22, 512).round()]  # floats, which cannot overflow
_LEAST_USUAL_SIZE = 16

Relation = Literal["==", "!=", ">="]


class UndecidedError(Exception):
    """A decision needs the value of these symbols, and there is no call to take it from."""

    def __init__(self, symbols: Sequence[Symbol]) -> None:
        super().__init__(f"the value of {', '.join(symbol.name for symbol in symbols)} is needed")
        self.symbols = symbols


class VaryingError(Exception):
    """What must be fixed while a loop or branch is traced changes from step to step, or with the branch."""


@dataclass(frozen=True)
class Guard:
    """`value <relation> 0`, which must hold for the compiled code to be valid."""

    value: Dim
    relation: Relation
    is_needed: bool = True  # if not, other sizes only call for other code

    def holds(self, sizes: Mapping[Symbol, Any]) -> Any:
        """Whether the guard holds, element by element where some sizes are arrays of candidates."""
        number = evaluate(self.value, sizes)
        return {"==": number == 0, "!=": number != 0, ">=": number >= 0}[self.relation]


@dataclass(eq=False)
class Scope:
    """The symbols of one variant of a model, their values in the call at hand, and the guards on them."""

    symbols: list[Symbol] = field(default_factory=list)
    hints: dict[Symbol, int] = field(default_factory=dict)
    guards: list[Guard] = field(default_factory=list)
    choices: set[Dim] = field(default_factory=set)  # values of guards under whose opposite the model runs too
    has_guessed: bool = False  # whether the sizes rest on an answer of `guess_at_least` that may be wrong

    def symbol(self, name: str, hint: int | None = None, low: int = 1, high: int = MAX_SIZE) -> Symbol:
        symbol = Symbol(name, self, low, high)
        self.symbols.append(symbol)
        if hint is not None:
            self.hints[symbol] = hint
        return symbol


def forced_sizes(guards: Iterable[Guard], symbols: Collection[Atom]) -> dict[Atom, Dim]:
    """Those of `symbols` that the guards tie to a number, or to another of them."""
    known: dict[Atom, Dim] = {}
    for guard in guards:
        solved: dict[Atom, Dim] = {}
        match terms(substitute(guard.value, known)) if guard.relation == "==" else ():
            case [((kept,), a), ((merged,), b)] if a == -b and kept in symbols and merged in symbols:
                solved = {merged: kept.expr}
            case [((symbol,), a), ((), b)] if symbol in symbols and b % a == 0 and -b // a > 0:
                solved = {symbol: -b // a}
        known = {symbol: substitute(value, solved) for symbol, value in known.items()} | solved
    return known


def _symbols(value: Dim) -> list[Symbol]:
    return sorted(leaf for leaf in leaves(value) if isinstance(leaf, Symbol))


def counters(value: Dim) -> list[Var]:
    """The step counters that the value depends on. They exist only while a counted loop is traced."""
    return sorted(leaf for leaf in leaves(value) if isinstance(leaf, Var))


def _decide(guard: Guard, opposite: Guard, assume: bool) -> bool:
    if counters(guard.value):
        raise VaryingError
    symbols = _symbols(guard.value)
    scope = symbols[0].scope
    if guard in scope.guards or opposite in scope.guards:
        return guard in scope.guards
    missing = [symbol for symbol in symbols if symbol not in scope.hints]
    if missing and not assume:
        raise UndecidedError(missing)
    outcome = bool(missing or guard.holds(scope.hints))
    scope.guards.append(guard if outcome else opposite)
    return outcome


def equal(left: Dim, right: Dim, *, assume: bool = False) -> bool:
    """Whether two sizes are equal. With `assume`, they are unless something shows otherwise."""
    if left == right:
        return True
    difference = left - right
    low, high = bounds(difference)
    if difference == 0 or low > 0 or high < 0:
        return difference == 0
    if terms(difference)[0][1] < 0:
        difference = -difference
    return _decide(Guard(difference, "=="), Guard(difference, "!="), assume)


def at_least(left: Dim, right: Dim, *, assume: bool = False) -> bool:
    """Whether `left >= right`. With `assume`, it is unless something shows otherwise."""
    difference = left - right
    if symbolic.nonnegative(difference):
        return True
    if symbolic.nonnegative(-difference - 1):
        return False
    for counter in counters(difference)[-1:] if assume else ():
        # Something linear in the step holds throughout if it holds at the worse end.
        if isinstance(slope := symbolic.stride(difference, counter), int):
            worst = substitute(difference, {counter: 0 if slope > 0 else counter.extent - 1})
            if at_least(worst, 0, assume=True):
                return True
    return _decide(Guard(difference, ">="), Guard(-difference - 1, ">="), assume)


def guess_at_least(left: Dim, right: Dim, *, tie_serves_both: bool = False) -> bool:
    """Whether `left >= right`, where the model is valid either way.

    With no call to go by, it is, unless `left` exceeds `right` at none of many sample sizes.
    If a `tie_serves_both` answers, the guard of a no passes it too. Otherwise tiny sizes do not count.
    """
    difference = left - right
    symbols = _symbols(difference)
    if not symbols or counters(difference) or symbolic.nonnegative(difference):
        return at_least(left, right, assume=True)
    scope, margin = symbols[0].scope, int(not tie_serves_both)
    scope.choices |= {difference, -difference - 1, -difference - margin}
    if all(x in scope.hints for x in symbols):
        return at_least(left, right)
    samples = _samples(difference, 1)
    usual = samples if tie_serves_both else _samples(difference, _LEAST_USUAL_SIZE)
    if usual.size and usual.max() <= 0 and usual.min() < 0:
        scope.has_guessed |= bool(samples.max() > -margin)
        return not at_least(-difference, margin, assume=True)
    scope.has_guessed |= bool(not samples.size or samples.min() < 0)
    return at_least(left, right, assume=True)


def _samples(value: Dim, least: int) -> np.ndarray:
    """The value at sizes that pass the guards so far. Its symbols are equal in one half of them."""
    pool = _SAMPLE_SIZES[least <= _SAMPLE_SIZES]
    sizes = {
        x: x.scope.hints.get(x, np.concatenate([pool, np.roll(pool, 197 * n)]))
        for n, x in enumerate(_symbols(value))
    }
    with np.errstate(all="ignore"):
        samples = evaluate(value, sizes)
        is_possible = np.isfinite(samples)
        for guard in next(iter(sizes)).scope.guards:
            if leaves(guard.value) <= sizes.keys():
                is_possible &= guard.holds(sizes)
    return np.asarray(samples[is_possible])


def favours(left: Dim, right: Dim) -> bool:
    """Whether `left >= right`, where either answer gives right code. With no call to go by, it is not."""
    difference = left - right
    if symbolic.nonnegative(difference) or symbolic.nonnegative(-difference - 1):
        return symbolic.nonnegative(difference)
    symbols = _symbols(difference)
    if counters(difference) or any(symbol not in symbol.scope.hints for symbol in symbols):
        return False
    outcome = estimate(difference) >= 0
    symbols[0].scope.guards.append(Guard(difference if outcome else -difference - 1, ">=", is_needed=False))
    return outcome


def same_shape(left: Sequence[Dim], right: Sequence[Dim]) -> bool:
    """Whether two shapes are equal. They must be for the model to be valid, so that is assumed."""
    return len(left) == len(right) and all(equal(a, b, assume=True) for a, b in zip(left, right, strict=True))


def specialise(value: Dim) -> int:
    """The size's value in this call. The compiled code is then valid for that value alone."""
    if isinstance(value, int):
        return value
    if counters(value):
        raise VaryingError
    if missing := [symbol for symbol in _symbols(value) if symbol not in symbol.scope.hints]:
        raise UndecidedError(missing)
    number = estimate(value)
    equal(value, number)
    return number


def estimate(value: Dim, least: int = 0, most: int = 2**63) -> int:
    """A likely value, for choosing between equally correct alternatives. Records no guard.

    Each symbol counts as its size in the call at hand, kept within `least..most`. A loop index counts as 0.
    """
    if isinstance(value, int):
        return value
    hints = {x: x.scope.hints.get(x, TYPICAL_SIZE) for x in _symbols(value)}
    sizes = {x: min(max(hint, least), most) for x, hint in hints.items()}
    return int(evaluate(value, dict.fromkeys(leaves(value), 0) | sizes))
