"""Lists the geometries that a device can hold, the likeliest to be fast first.

The cycle counts are a fit to measurements on an H100. They only have to put the good geometries near the
top: the tuner times those. The counts for tensor cores follow from the instructions, and are not fitted.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

from cellfuse.codegen.cuda.actions import Limits
from cellfuse.codegen.cuda.halves import CHUNK, OCTET
from cellfuse.codegen.cuda.scan.cell import Cell
from cellfuse.codegen.cuda.scan.geometry import Fit, Geometry, PlainDivision, TensorDivision, ceil_div
from cellfuse.codegen.cuda.scan.inlining import own_axes
from cellfuse.codegen.cuda.sizing import likely
from cellfuse.codegen.cuda.sweep import WARP, fold_size
from cellfuse.codegen.kernels import Kernel
from cellfuse.ir.symbolic import volume

EXCHANGE_CYCLES = {"block": 0, "cluster": 120, "grid": 780}
MMA_CYCLES = {9: 7, 10: 7}  # by compute capability, for 16 x 8 x 16 multiplications. Other GPUs take about 16


def ranked_geometries(cells: Sequence[Cell], rows: int, limits: Limits) -> list[tuple[float, Geometry]]:
    """The possible geometries, fastest first, each with its estimated cycles for a step of all rows."""
    costs = []
    for geometry in geometries(cells[0], len(cells), rows, limits):
        fits = [Fit(cell, geometry, limits) for cell in cells]
        if all(fit.is_possible() for fit in fits):
            costs.append((_step_cycles(fits[0], rows) * len(cells) / geometry.lanes, geometry))
    return sorted(costs, key=lambda pair: pair[0])


def _teams(cell: Cell, block_units: Iterable[int]) -> Iterator[tuple[str, int]]:
    """The kinds and sizes of teams whose blocks each take one of these numbers of units, or all units."""
    yield "block", 1
    widest = max(phase.units for phase in cell.phases)
    for blocks in sorted({ceil_div(widest, units) for units in block_units} - {0, 1}):
        if cell.can_be_divided:
            yield from (("cluster", blocks), ("grid", blocks))


def geometries(cell: Cell, lanes: int, rows: int, limits: Limits) -> Iterator[Geometry]:
    longest = max((x.length for phase in cell.phases for x in phase.products), default=1)
    for threads, slices in itertools.product((32, 64, 128, 256, 512), (1, 2, 4, 8, 16, 32)):
        if threads > limits.threads or (slices > 1 and 2 * slices >= longest):
            continue
        for kind, blocks in _teams(cell, (threads // slices * units for units in (1, 2, 3, 4, 8))):
            for tile_rows, tiles in itertools.product((1, 2, 4, 8), (1, 2, 4)):
                if (tiles == 1 or blocks > 1) and tile_rows * tiles < 2 * rows:
                    for side_by_side in sorted({1, lanes}):
                        yield Geometry(kind, blocks, threads, slices, tile_rows, tiles, side_by_side)
    for warps, slices in itertools.product((4, 8), (1, 2, 4, 8)):
        if slices > warps or WARP * warps > limits.threads or CHUNK * slices >= 2 * longest:
            continue
        for kind, blocks in _teams(cell, (warps // slices * OCTET * octets for octets in (1, 2, 3, 4, 8))):
            for tile_rows, tiles in itertools.product((OCTET, 2 * OCTET), (1, 2, 4)):
                if (tiles == 1 or blocks > 1) and tile_rows * tiles < 2 * max(rows, OCTET):
                    for side_by_side in sorted({1, lanes}):
                        yield Geometry(
                            kind, blocks, WARP * warps, slices, tile_rows, tiles, side_by_side, True
                        )


def _step_cycles(fit: Fit, rows: int) -> float:
    g = fit.geometry
    turn = weight_cycles(fit) + 220 * (g.tiles > 1)
    for number, phase in enumerate(fit.cell.phases):
        if number in fit.divisions:
            turn += _product_cycles(fit, number)
        else:
            turn += repeated_cycles(fit.cell, phase.kernel, g.tile_rows, g.threads)
    # Only the last exchange of a turn hides behind the other tiles' work.
    exchange = EXCHANGE_CYCLES[g.kind]
    turn += exchange * max(len(fit.divisions) - 1, 0)
    tiles = ceil_div(ceil_div(rows, g.tile_rows), fit.teams(rows))
    return tiles * turn + ceil_div(tiles, g.tiles) * max(exchange - (g.tiles - 1) * turn, 0)


def weight_cycles(fit: Fit) -> float:
    streamed = fit.quads - fit.register_quads - fit.shared_quads
    from_shared = 1.5 if fit.geometry.tensor else 3.5  # tensor cores multiply meanwhile
    return fit.geometry.threads / WARP * (from_shared * fit.shared_quads + 11 * streamed)


def repeated_cycles(cell: Cell, kernel: Kernel, rows: int, threads: int) -> float:
    """For a phase that one block does in full. It waits for the inputs of its step."""
    points = rows * likely(volume(own_axes(cell.loop, kernel)))
    waits = any(cell.loop.time in load.leaves for load in kernel.loads()) * ceil_div(points, 4 * threads)
    return 150 + 150 * bool(kernel.folds()) + 30 * points * fold_size(kernel) / threads + 250 * waits


def _product_cycles(fit: Fit, number: int) -> float:
    g, d = fit.geometry, fit.divisions[number]
    sent = len(fit.cell.sent_by(number)) * g.tile_rows * d.width
    traffic = {"block": 0, "cluster": sent / 2, "grid": sent / 4 + 130}[g.kind]
    work = arithmetic_cycles(fit, number)
    is_hidden = isinstance(d, TensorDivision) and g.kind == "grid" and d.looks_ahead
    return work + traffic - min(work / 2, traffic) * is_hidden


def arithmetic_cycles(fit: Fit, number: int) -> float:
    d = fit.divisions[number]
    return _tensor_cycles(fit, d) if isinstance(d, TensorDivision) else _plain_cycles(fit.geometry, d)


def _tensor_cycles(fit: Fit, d: TensorDivision) -> float:
    g, gates = fit.geometry, len(d.phase.products)
    instructions = d.quads // d.parts * (2 * d.parts - 1) * g.tile_rows // OCTET
    halving = sum(d.chunks(x) for x, _ in d.sources) * g.tile_rows * (3 + 3 * d.parts)
    issued = instructions * MMA_CYCLES.get(fit.limits.major, 16) + halving + 8 * d.sums * len(d.sources)
    finishing = ceil_div(d.finishers, 4 * WARP) * d.items * (80 + (38 + 2 * d.slices) * gates)
    return ceil_div(g.threads, 4 * WARP) * issued + finishing + 300 + 100 * len(d.sources)


def _plain_cycles(g: Geometry, d: PlainDivision) -> float:
    gates = len(d.phase.products)
    shuffles = d.sums + d.items * gates * (math.log2(d.copies) - 1)
    issued = 3 * g.tile_rows * d.quads + 4 * shuffles + d.items * (80 + 34 * gates)
    loads = g.threads / WARP * g.tile_rows * d.quads / (d.units * gates)
    return ceil_div(g.threads, 4 * WARP) * issued + 1.5 * loads + 80 + 11 * math.log2(g.slices)
