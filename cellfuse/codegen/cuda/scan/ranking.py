"""Lists the geometries that a device can hold, the likeliest to be fast first.

The cycle counts are a fit to measurements on an H100. They only have to put the good geometries near the
top: the tuner times those.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from cellfuse.codegen.cuda.actions import Limits
from cellfuse.codegen.cuda.scan.cell import Cell
from cellfuse.codegen.cuda.scan.geometry import Fit, Geometry, ceil_div
from cellfuse.codegen.cuda.sizing import likely
from cellfuse.codegen.cuda.sweep import WARP, fold_size

EXCHANGE_CYCLES = {"block": 0, "cluster": 120, "grid": 780}


def ranked_geometries(cells: Sequence[Cell], rows: int, limits: Limits) -> list[tuple[float, Geometry]]:
    """The possible geometries, fastest first, each with its estimated cycles for a step of all rows."""
    costs = []
    for geometry in _geometries(cells[0], len(cells), rows, limits):
        fits = [Fit(cell, geometry, limits) for cell in cells]
        if all(fit.is_possible() for fit in fits):
            costs.append((_step_cycles(fits[0], rows) * len(cells) / geometry.lanes, geometry))
    return sorted(costs, key=lambda pair: pair[0])


def _geometries(cell: Cell, lanes: int, rows: int, limits: Limits) -> Iterator[Geometry]:
    widest = max(phase.units for phase in cell.phases)
    longest = max((x.length for phase in cell.phases for x in phase.products), default=1)
    for threads, slices in itertools.product((32, 64, 128, 256, 512), (1, 2, 4, 8, 16, 32)):
        if threads > limits.threads or (slices > 1 and 2 * slices >= longest):
            continue
        counts = {ceil_div(widest, threads // slices * units) for units in (1, 2, 3, 4, 8)}
        for blocks in sorted(counts | {1}) if cell.can_be_divided else [1]:
            kinds = ["block"] if blocks == 1 else ["cluster", "grid"]
            for kind, tile_rows, tiles in itertools.product(kinds, (1, 2, 4, 8), (1, 2, 4)):
                if (tiles == 1 or blocks > 1) and tile_rows * tiles < 2 * rows:
                    for side_by_side in sorted({1, lanes}):
                        yield Geometry(kind, blocks, threads, slices, tile_rows, tiles, side_by_side)


def _step_cycles(fit: Fit, rows: int) -> float:
    g = fit.geometry
    streamed = fit.quads - fit.register_quads - fit.shared_quads
    turn = g.threads / WARP * (3.5 * fit.shared_quads + 11 * streamed) + 220 * (g.tiles > 1)
    for number, phase in enumerate(fit.cell.phases):
        if number in fit.divisions:
            turn += _product_cycles(fit, number)
        else:
            amount = g.tile_rows * likely(phase.kernel.points) * fold_size(phase.kernel)
            turn += 150 + 150 * bool(phase.kernel.folds()) + 30 * amount / g.threads
    # Only the last exchange of a turn hides behind the other tiles' work.
    exchange = EXCHANGE_CYCLES[g.kind]
    turn += exchange * max(len(fit.divisions) - 1, 0)
    tiles = ceil_div(ceil_div(rows, g.tile_rows), fit.teams(rows))
    return tiles * turn + ceil_div(tiles, g.tiles) * max(exchange - (g.tiles - 1) * turn, 0)


def _product_cycles(fit: Fit, number: int) -> float:
    g, d = fit.geometry, fit.divisions[number]
    gates = len(d.phase.products)
    shuffles = d.sums + d.items * gates * (math.log2(d.copies) - 1)
    issued = 3 * g.tile_rows * d.quads + 4 * shuffles + d.items * (80 + 34 * gates)
    loads = g.threads / WARP * g.tile_rows * d.quads / (d.units * gates)
    sent = len(fit.cell.sent_by(number)) * g.tile_rows * d.width
    traffic = {"block": 0, "cluster": sent / 2, "grid": sent / 4 + 130}[g.kind]
    return ceil_div(g.threads, 4 * WARP) * issued + 1.5 * loads + 80 + 11 * math.log2(g.slices) + traffic
