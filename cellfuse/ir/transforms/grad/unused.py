"""Finds the steps of a scan whose new carry nothing uses, as is common for the last step.

Such a carry has no cotangent. One of zeros would not do, since 0 times an infinite derivative is NaN.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import NamedTuple

from cellfuse.ir import ops
from cellfuse.ir import primitives as p
from cellfuse.ir.folding import const
from cellfuse.ir.graph import Value
from cellfuse.ir.passes.loops import Loop
from cellfuse.ir.walks import reached_from

_MAX_PATTERN = 256  # steps that are followed before every carry counts as used
_KEEP_ZEROS = {p.Elementwise(function) for function in ("add", "sub", "neg", "where")}


class Usage(NamedTuple):
    """Whether a step's new carry is used, by the number of later steps. It repeats from `restart` on."""

    pattern: list[bool]
    restart: int

    def at(self, later_steps: Value) -> Value:
        period = len(self.pattern) - self.restart
        repeated = self.restart + ops.elementwise("rem", later_steps - self.restart, period)
        position = ops.where(later_steps < self.restart, ops.maximum(later_steps, 0), repeated)
        return ops.gather(const(self.pattern), [position])


def _behind(values: Iterable[Value], active: Collection[Value]) -> set[Value]:
    return reached_from(values, lambda x: x.inputs if x in active else ()).intersection(active)


def _keeps_zeros(value: Value) -> bool:
    """Whether its gradient rule gives zeros for zeros, whatever its operands hold."""
    moves = isinstance(value.op, p.Parameter | p.View | p.Concat | p.Pad | p.Gather | p.Cast)
    return moves or value.op in _KEEP_ZEROS


def partly_unused(
    loop: Loop, finals: Iterable[Value], ys: Collection[Value], active: Collection[Value]
) -> dict[Value, Usage]:
    """The carries for which it matters. `finals` and `ys` are those that have cotangents."""
    carries = [x for x in loop.carries if x in active]
    steps: list[set[Value]] = []
    found: set[Value] = set()
    used = set(finals)
    while used not in steps:
        steps.append(used)
        reached = _behind([*ys, *(loop.next[x] for x in used)], active)
        for x in set(carries) - used - found:
            if not all(map(_keeps_zeros, _behind([loop.next[x]], active) - reached)):
                found.add(x)
        used = reached.intersection(carries)
        if len(steps) == _MAX_PATTERN:
            steps.append(used := set(carries))
    return {x: Usage([x in step for step in steps], steps.index(used)) for x in carries if x in found}
