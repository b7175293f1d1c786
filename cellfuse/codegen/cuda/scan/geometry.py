"""How a cell is laid over the chip, and what that needs.

A *team* of blocks holds one copy of the weights and takes rows in *tiles*. A team is one block, a cluster,
or a share of a cooperative grid. With several tiles in flight, one tile's exchange hides behind the next
one's arithmetic. Within a block, `slices` neighbouring threads share the sums of a few units.
"""

from __future__ import annotations

from dataclasses import dataclass

from cellfuse.base.concurrency import cached_property
from cellfuse.codegen.cuda.actions import Limits
from cellfuse.codegen.cuda.scan.cell import Cell, Phase, Product, Variable
from cellfuse.codegen.cuda.sweep import WARP

MAX_QUADS = 256  # groups of four weights for one thread: its multiplications are written out in full
MAX_MULTIPLIES = 2048  # for one thread and tile, for the same reason


def ceil_div(a: int, b: int) -> int:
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
        self.units = ceil_div(phase.units, geometry.blocks * groups)  # of one thread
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
        return ceil_div(product.length, 4 * self.slices)


class Fit:
    """A cell in a geometry: where its weights and state go, and whether they fit."""

    def __init__(self, cell: Cell, geometry: Geometry, limits: Limits, margin: int = 0) -> None:
        """`margin` is a number of registers to leave free, beyond the estimate of what the work needs."""
        self.cell, self.geometry, self.limits, self.margin = cell, geometry, limits, margin
        self.divisions = {n: Division(p, geometry) for n, p in enumerate(cell.phases) if p.products}
        self.quads = sum(division.quads for division in self.divisions.values())

    def slots(self, variable: Variable) -> int:
        """How many copies a variable needs: two if its next value may arrive while this one is in use."""
        g, sent = self.geometry, any(writer in self.divisions for writer in variable.writers)
        if sent and self.replaces_in_place(variable):
            return 1
        return 2 if variable.writers and (variable.carried or (sent and g.kind == "cluster")) else 1

    def replaces_in_place(self, variable: Variable) -> bool:
        """Whether a new value overwrites the old. A grid with many rows saves room so, for one barrier."""
        g = self.geometry
        return g.kind == "grid" and variable.carried and g.tile_rows * g.tiles >= 8

    def pitch(self, variable: Variable) -> int:
        """Elements from one row to the next in shared memory. What lies past its size is zero."""
        reach = [variable.size] + [d.width for n, d in self.divisions.items() if n in variable.writers]
        for division in self.divisions.values():
            sources = [x for x in division.phase.products if self.cell.variables[x.source] is variable]
            reach += [x.start + 4 * division.slices * division.chunks(x) for x in sources]
        return ceil_div(max(reach), WARP) * WARP

    def polls(self, number: int) -> int:
        """The float4 loads with which a thread of a grid collects one phase's results for a tile."""
        g = self.geometry
        quads = g.tile_rows * self.divisions[number].width // 4
        return len(self.cell.sent_by(number)) * ceil_div(quads, g.threads) if g.kind == "grid" else 0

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
        held = max(self.spare_registers - passing - 8, 0) // 4
        return held if self.quads - held <= self._shared_room else max(held - 4, 0)

    @property
    def _shared_room(self) -> int:
        return (self.limits.shared_bytes - self.state_bytes) // (16 * self.geometry.threads)

    @cached_property
    def shared_quads(self) -> int:
        return min(self.quads - self.register_quads, self._shared_room)

    @cached_property
    def resident_teams(self) -> int:
        """How many teams of one loop can run at once, with a multiprocessor for each block."""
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
        return min(self.resident_teams, ceil_div(rows, self.geometry.tile_rows * self.geometry.tiles))
