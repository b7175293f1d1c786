"""How a cell is laid over the chip, what that needs, and which layouts are worth timing.

A *team* of blocks holds one copy of the weights and takes rows in *tiles*. A team is one block, a cluster,
or a share of a cooperative grid. With several tiles in flight, one tile's exchange hides behind the next
one's arithmetic. Within a block, `slices` neighbouring threads share the sums of a few units.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from cellfuse.codegen.cuda.actions import Limits
from cellfuse.codegen.cuda.scan.cell import Cell, Phase, Product, Variable
from cellfuse.codegen.cuda.sweep import WARP, fold_size
from cellfuse.ir.scope import estimate

MAX_QUADS = 256  # groups of four weights for one thread: its multiplications are written out in full
MAX_MULTIPLIES = 2048  # for one thread and tile, for the same reason


def _ceil(a: int, b: int) -> int:
    return -(-a // b)


@dataclass(frozen=True)
class Geometry:
    kind: str  # "block", "cluster" or "grid"
    blocks: int  # in a team
    threads: int
    slices: int
    tile_rows: int
    tiles: int  # in flight in a team
    lanes: int = 1  # loops that run side by side

    @property
    def family(self) -> str:
        return f"{self.kind} {self.blocks} {self.tiles > 1}"

    def __str__(self) -> str:
        lanes = " side by side" if self.lanes > 1 else ""
        team = f"{self.kind} {self.blocks}x{self.threads}/{self.slices}"
        return f"{team} rows {self.tile_rows}x{self.tiles}{lanes}"


class Division:
    """One product phase over the threads of a team.

    A thread starts with partial sums for `tile_rows` x `units` items. Each exchange with a neighbour halves
    the items that it is responsible for; once no more can be halved, `copies` threads end with the same ones.
    """

    def __init__(self, phase: Phase, geometry: Geometry) -> None:
        self.phase, self.slices = phase, geometry.slices
        groups = geometry.threads // geometry.slices
        self.units = _ceil(phase.units, geometry.blocks * groups)  # of one thread
        self.block_units = groups * self.units
        self.width = geometry.blocks * self.block_units
        self.row_parts = min(geometry.tile_rows, geometry.slices)
        halvable = self.units if self.units.bit_count() == 1 else 1
        self.unit_parts = min(halvable, geometry.slices // self.row_parts)
        self.copies = geometry.slices // (self.row_parts * self.unit_parts)
        self.kept_rows, self.kept_units = geometry.tile_rows // self.row_parts, self.units // self.unit_parts
        self.items = self.kept_rows * self.kept_units
        self.sums = geometry.tile_rows * self.units * len(phase.products)
        self.quads = self.units * sum(map(self.chunks, phase.products))

    def chunks(self, product: Product) -> int:
        """How many groups of four terms of this product fall to one thread."""
        return _ceil(product.length, 4 * self.slices)


class Fit:
    """A cell in a geometry: where its weights go, and how long a step might take."""

    def __init__(self, cell: Cell, geometry: Geometry, limits: Limits, margin: int = 0) -> None:
        """`margin` is a number of registers to leave free, beyond the estimate of what the work needs."""
        self.cell, self.geometry, self.limits, self.margin = cell, geometry, limits, margin
        self.divisions = {n: Division(p, geometry) for n, p in enumerate(cell.phases) if p.products}
        self.quads = sum(division.quads for division in self.divisions.values())

    def slots(self, variable: Variable) -> int:
        """Two copies, for even and odd steps, where the next value may arrive while this one is in use."""
        g, sent = self.geometry, any(writer in self.divisions for writer in variable.writers)
        if sent and self.replaces_in_place(variable):
            return 1
        return 2 if variable.writers and (variable.carried or (sent and g.kind == "cluster")) else 1

    def replaces_in_place(self, variable: Variable) -> bool:
        """A grid's blocks fetch results themselves. With many rows, room is worth one more barrier."""
        g = self.geometry
        return g.kind == "grid" and variable.carried and g.tile_rows * g.tiles >= 8

    def pitch(self, variable: Variable) -> int:
        """Elements from one row to the next in shared memory. What lies past its size is zero."""
        reach = [variable.size] + [d.width for n, d in self.divisions.items() if n in variable.writers]
        for division in self.divisions.values():
            sources = [x for x in division.phase.products if self.cell.variables[x.source] is variable]
            reach += [x.start + 4 * division.slices * division.chunks(x) for x in sources]
        return _ceil(max(reach), WARP) * WARP

    def polls(self, number: int) -> int:
        """The float4 loads with which a thread of a grid collects one phase's results for a tile."""
        g = self.geometry
        quads = g.tile_rows * self.divisions[number].width // 4
        return len(self.cell.sent_by(number)) * _ceil(quads, g.threads) if g.kind == "grid" else 0

    @cached_property
    def state_bytes(self) -> int:
        g, cell = self.geometry, self.cell
        rows = g.tile_rows * g.tiles
        total = sum(self.slots(v) * rows * self.pitch(v) * v.dtype.itemsize for v in cell.shared_variables)
        for variable in cell.variables.values():
            if variable.private_start is not None and g.tiles > 1:
                total += (
                    g.tiles * self.divisions[variable.writers[0]].items * g.threads * variable.dtype.itemsize
                )
        partials = sum(8 * g.threads * len(p.kernel.folds()) for p in cell.phases if not p.products)
        return total + partials + 8 * rows + 16 * g.tiles * len(cell.phases) + 256

    @cached_property
    def working_registers(self) -> int:
        g, kept, busiest = self.geometry, 0, 16
        for number, division in self.divisions.items():
            fixed, changing = self.cell.outside_loads(division.phase)
            stores = len(division.phase.kernel.stores)
            kept += division.items * (len(fixed) + 2 * len(changing) + 2 * stores) + 6
            busiest = max(busiest, division.sums + 5 * g.tile_rows + 4 * self.polls(number))
        repeated = len(self.cell.phases) - len(self.divisions)
        return 30 + kept + busiest + 10 * (g.tiles > 1) + 8 * (g.kind != "block") + min(8 * repeated, 40)

    @cached_property
    def spare_registers(self) -> int:
        return (
            min(self.limits.registers // max(self.geometry.threads, 128), 255)
            - self.working_registers
            - self.margin
        )

    @cached_property
    def register_quads(self) -> int:
        if 4 * self.quads <= self.spare_registers:
            return self.quads
        # Some are always on their way from memory.
        passing = max(
            d.units * (4 + 2 * len(d.phase.products)) + d.sums // 4 for d in self.divisions.values()
        )
        return max(self.spare_registers - passing - 8, 0) // 4

    @cached_property
    def shared_quads(self) -> int:
        room = (self.limits.shared_bytes - self.state_bytes) // (16 * self.geometry.threads)
        return min(self.quads - self.register_quads, room)

    @cached_property
    def resident_teams(self) -> int:
        """For each lane, with a multiprocessor for each block."""
        g = self.geometry
        if g.kind == "cluster":
            return next((count for size, count in self.limits.clusters if size >= g.blocks), 0) // g.lanes
        return self.limits.multiprocessors // (g.blocks * g.lanes)

    def is_possible(self) -> bool:
        g, cell = self.geometry, self.cell
        if self.quads > MAX_QUADS or 4 * self.quads * g.tile_rows > MAX_MULTIPLIES or self.resident_teams < 1:
            return False
        for division in self.divisions.values():
            if g.kind == "grid" and division.width % 4:
                return False
            for x in division.phase.products:  # padding terms must read zeros, not a neighbour's infinity
                if x.length % (4 * g.slices) and x.start + x.length != cell.variables[x.source].size:
                    return False
        return self.spare_registers >= 0 and self.state_bytes <= self.limits.shared_bytes

    def teams(self, rows: int) -> int:
        return min(self.resident_teams, _ceil(rows, self.geometry.tile_rows * self.geometry.tiles))

    def cycles(self, rows: int) -> float:
        """A rough figure for one step of all rows. It only has to put the good layouts near the top."""
        g = self.geometry
        work = wait = 0.0
        for number, phase in enumerate(self.cell.phases):
            if number in self.divisions:
                work += self._product_cycles(number)
                wait += EXCHANGE_CYCLES[g.kind]
            else:
                amount = g.tile_rows * estimate(phase.kernel.points) * fold_size(phase.kernel)
                work += 150 + 150 * bool(phase.kernel.folds()) + 30 * amount / g.threads
        streamed = self.quads - self.register_quads - self.shared_quads
        work += g.threads / WARP * (4 * self.shared_quads + 16 * streamed)
        tiles = _ceil(_ceil(rows, g.tile_rows), self.teams(rows))
        rounds = _ceil(tiles, g.tiles)
        exposed = wait / max(len(self.divisions), 1)  # only the last phase's exchange overlaps the next tile
        return tiles * (work + wait - exposed + 60 * (g.tiles > 1)) + rounds * max(
            exposed - (g.tiles - 1) * work, 0
        )

    def _product_cycles(self, number: int) -> float:
        g, d = self.geometry, self.divisions[number]
        warps, gates = g.threads / WARP, len(d.phase.products)
        shuffles = d.sums - d.items * gates + d.items * gates * math.log2(d.copies)
        loads = g.tile_rows * d.quads / (d.units * gates)
        issue = 4 * g.tile_rows * d.quads + loads + 2 * shuffles + d.items * (25 + 22 * gates) + 20
        memory = warps * (loads * (4 if g.slices > 4 else 2) + shuffles)
        sent = len(self.cell.sent_by(number)) * g.tile_rows * d.width
        traffic = {"block": 0, "cluster": sent, "grid": sent / 8}[g.kind]
        latency = 100 + 25 * gates + 30 * math.log2(g.slices)
        return max(_ceil(g.threads, 4 * WARP) * issue, memory) + 0.3 * memory + latency + traffic


EXCHANGE_CYCLES = {"block": 40, "cluster": 400, "grid": 1400}


def _geometries(cell: Cell, lanes: int, rows: int, limits: Limits) -> Iterator[Geometry]:
    widest = max(phase.units for phase in cell.phases)
    longest = max((x.length for phase in cell.phases for x in phase.products), default=1)
    for threads, slices in itertools.product((32, 64, 128, 256, 512), (1, 2, 4, 8, 16, 32)):
        if threads > limits.threads or (slices > 1 and 2 * slices >= longest):
            continue
        counts = {_ceil(widest, threads // slices * units) for units in (1, 2, 3, 4, 8)}
        for blocks in sorted(counts | {1}) if cell.can_be_divided else [1]:
            kinds = ["block"] if blocks == 1 else ["cluster", "grid"]
            for kind, tile_rows, tiles in itertools.product(kinds, (1, 2, 4, 8), (1, 2, 4)):
                if (tiles == 1 or blocks > 1) and tile_rows * tiles < 2 * rows:
                    for side_by_side in sorted({1, lanes}):
                        yield Geometry(kind, blocks, threads, slices, tile_rows, tiles, side_by_side)


def ranked_geometries(cells: Sequence[Cell], rows: int, limits: Limits) -> list[tuple[float, Geometry]]:
    """Every geometry that the device can hold, with its cost, the most promising first."""
    fits = [Fit(cells[0], geometry, limits) for geometry in _geometries(cells[0], len(cells), rows, limits)]
    possible = [
        fit
        for fit in fits
        if fit.is_possible() and all(Fit(cell, fit.geometry, limits).is_possible() for cell in cells[1:])
    ]
    costs = [(fit.cycles(rows) * len(cells) / fit.geometry.lanes, fit.geometry) for fit in possible]
    return sorted(costs, key=lambda pair: pair[0])
