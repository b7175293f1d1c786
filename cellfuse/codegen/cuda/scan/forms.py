"""The ways to cast a group of cells as persistent kernels. Each offers geometries of its own to the tuner."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from cellfuse.codegen.cuda.actions import Limits
from cellfuse.codegen.cuda.scan.cell import Cell
from cellfuse.codegen.cuda.scan.geometry import Fit, Geometry
from cellfuse.codegen.cuda.scan.owners import OwnedCell, OwnedFit, OwnersLane, ranked_for_owners
from cellfuse.codegen.cuda.scan.persistent import Lane
from cellfuse.codegen.cuda.scan.ranking import ranked_geometries
from cellfuse.codegen.cuda.scan.rotation import rotated
from cellfuse.codegen.kernels import Kernel
from cellfuse.codegen.scalars import Conditions

MANY_ROWS = 8  # with fewer, two exchanges a step cannot beat a rotated cell's one


@dataclass(frozen=True)
class Form:
    suffix: str  # of its labels
    cells: Sequence[Cell]
    tails: Sequence[tuple[Kernel, Conditions]] = ()  # they run after the loops, where their conditions hold
    fit: type[Fit] = Fit
    lane: type[Lane] = Lane
    ranked: Callable[[Any, int, Limits], Iterable[tuple[float, Geometry]]] = ranked_geometries


def forms_of(cells: Sequence[Cell], rows: int) -> Iterator[Form]:
    yield Form("", cells)
    turned = [x for cell in cells if (x := rotated(cell))]
    if len(turned) == len(cells) and len({x.cell.outline for x in turned}) == 1:
        yield Form(" rotated", [x.cell for x in turned], [(x.tail, x.guard) for x in turned if x.tail.stores])
    if rows > (MANY_ROWS if turned else 1) and {bool(phase.products) for phase in cells[0].phases} == {
        False,
        True,
    }:
        yield Form(" owned", [OwnedCell(cell) for cell in cells], (), OwnedFit, OwnersLane, ranked_for_owners)
