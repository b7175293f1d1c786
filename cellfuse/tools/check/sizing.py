"""Sizes for dynamic axes: each its own and above 1, as far as the graph's conditions on them allow."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from cellfuse.ir import primitives as p
from cellfuse.ir.graph import Graph, Value
from cellfuse.ir.scope import Guard, forced_sizes
from cellfuse.ir.symbolic import Atom, Symbol, evaluate, leaves

FIRST_SIZE = 5  # any dynamic axis may be time, so each gets several steps, and a size of its own
_CANDIDATES = np.arange(1, 1 << 18)


def opposite(guard: Guard) -> Guard:
    if guard.relation == ">=":
        return Guard(-guard.value - 1, ">=")
    return Guard(guard.value, "!=" if guard.relation == "==" else "==")


def guards_on(symbols: Collection[Symbol], guards: Sequence[Guard]) -> list[Guard]:
    """Gives the guards that concern only these symbols, and so no size that is computed from data."""
    return [guard for guard in guards if leaves(guard.value).issubset(symbols)]


def solve(
    symbols: Sequence[Symbol], guards: Sequence[Guard], least: Collection[Symbol] = ()
) -> dict[Symbol, int] | None:
    """Finds sizes that meet the guards, changing one at a time. Those in `least` get their smallest."""
    forced = forced_sizes(guards, symbols)
    free: dict[Atom, Any] = dict(zip((s for s in symbols if s not in forced), itertools.count(FIRST_SIZE)))

    def sizes(free: Mapping[Atom, Any]) -> dict[Any, Any]:
        return {**free} | {symbol: evaluate(value, free) for symbol, value in forced.items()}

    def roots(guard: Guard) -> list[Atom]:
        return sorted({root for s in leaves(guard.value) for root in leaves(forced.get(s, s.expr))})

    def allowed(root: Atom, among: Sequence[Guard]) -> np.ndarray:
        trial, fits = sizes(free | {root: _CANDIDATES}), np.ones(len(_CANDIDATES), bool)
        with np.errstate(all="ignore"):
            for guard in among:
                fits &= guard.holds(trial) if root in roots(guard) else True
        return _CANDIDATES[fits]

    for count, guard in enumerate(guards, 1):
        if guard.holds(sizes(free)):
            continue
        for root in roots(guard)[::-1]:
            if len(valid := allowed(root, guards[:count])):
                # The least that a window allows would make one step of what follows it.
                roomy = valid[valid <= valid[0] * FIRST_SIZE]
                distinct = np.setdiff1d(roomy, list(free.values()))
                free[root] = int((distinct if len(distinct) else roomy)[-1])
                break
        else:
            return None
    for root in free.keys() & least:
        free[root] = int(allowed(root, guards)[0])
    return sizes(free)


def read_at_fixed_positions(graph: Graph, symbols: Collection[Symbol]) -> list[Symbol]:
    """Gives the axes of which the graph reads only some fixed elements, as a traced Python loop does."""

    def sized_by(values: Sequence[Value]) -> set[Atom]:
        return {leaf for x in values for size in x.shape for leaf in leaves(size)}

    followed, sliced = sized_by(graph.results), set()
    for node in graph.nodes:
        ended = sized_by(node.inputs) - sized_by(node.outputs)
        match node.op:
            case p.Slice(starts):
                followed.update(leaf for start in starts for leaf in leaves(start))
                sliced |= ended
            case p.Gather() if all(isinstance(x.op, p.Const) for x in node.inputs[1:]):
                sliced |= ended
            case p.Sizes(values):
                followed.update(leaf for value in values for leaf in leaves(value))
            case op:
                followed |= sized_by(node.inputs) if op.bodies else ended
    return [symbol for symbol in symbols if symbol in sliced - followed]
