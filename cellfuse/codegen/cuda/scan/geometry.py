"""How a cell is laid over the chip, and what that needs.

A *team* of blocks holds one copy of the weights and takes rows in *tiles*. A team is one block, a cluster,
or a share of a cooperative grid. With several tiles in flight, one tile's exchange hides behind the next
one's arithmetic. Within a block, `slices` neighbouring threads share the sums of a few units.
On tensor cores, `slices` warps do.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import TypeAlias

from cellfuse.base.concurrency import cached_property
from cellfuse.codegen.cuda.actions import Limits
from cellfuse.codegen.cuda.halves import CHUNK, OCTET, parts_for
from cellfuse.codegen.cuda.scan.cell import Cell, Phase, Product, Variable
from cellfuse.codegen.cuda.sweep import WARP

MAX_QUADS = 256  # groups of four weights for one thread: its multiplications are written out in full
MAX_MULTIPLIES = 2048  # for one thread and tile, for the same reason
MAX_TENSOR_SUMS = 64  # of one thread

Octet: TypeAlias = tuple[int, int]  # a product, and the first of eight units among those of a warp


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
    tensor: bool = False  # whether products go to the tensor cores

    @property
    def family(self) -> str:
        return f"{self.kind} {self.blocks} {self.tiles > 1} {self.tensor}"

    def __str__(self) -> str:
        lanes = " side by side" if self.lanes > 1 else ""
        team = f"{self.kind} {self.blocks}x{self.threads}/{self.slices}"
        return f"{team} rows {self.tile_rows}x{self.tiles}{' tensor' * self.tensor}{lanes}"


class PlainDivision:
    """One product phase over the threads of a team.

    A thread starts with partial sums for `tile_rows` x `units` items. Each exchange with a neighbour halves
    the items that it is responsible for; once no more can be halved, `copies` threads end with the same ones.
    """

    def __init__(self, phase: Phase, geometry: Geometry) -> None:
        self.phase, self.slices, self.tile_rows = phase, geometry.slices, geometry.tile_rows
        self.round_terms = 4 * self.slices  # that all slices take at a time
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
        self.shared_bytes = 0
        self.passing_registers = self.units * (4 + 2 * len(phase.products)) + self.sums // 4

    def registers(self, polled: int) -> int:
        """Those that multiplying takes, while `polled` more wait for the next state."""
        return self.sums + 5 * self.tile_rows + polled

    def chunks(self, product: Product) -> int:
        """How many groups of four terms of this product fall to one thread."""
        return ceil_div(product.length, self.round_terms)


class TensorDivision:
    """One product phase over the warps of a team.

    A tensor core takes the weights of two octets at a time, and eight rows of the state.
    """

    copies = 1
    passing_registers = 16

    def __init__(self, phase: Phase, geometry: Geometry) -> None:
        self.phase, self.slices, self.tile_rows = phase, geometry.slices, geometry.tile_rows
        self.parts = parts_for([x.fold for x in phase.products])
        groups = geometry.threads // (WARP * geometry.slices)
        self.warp_units = OCTET * ceil_div(phase.units, geometry.blocks * groups * OCTET)
        self.block_units = groups * self.warp_units
        self.width = geometry.blocks * self.block_units
        # The threads that compute gates each keep to one unit, and have equally many rows.
        rows = min(1 << max((geometry.threads // self.block_units).bit_length() - 1, 0), self.tile_rows)
        self.finishers, self.items = rows * self.block_units, self.tile_rows // rows
        self.round_terms = CHUNK * self.slices
        self.partial_pitch = self.block_units + 4  # so that a warp writes to all banks
        self.partial_bytes = 4 * self.slices * len(phase.products) * self.tile_rows * self.partial_pitch
        self.scale_bytes = 4 * len(phase.products) * self.block_units
        self.shared_bytes = self.partial_bytes + self.scale_bytes
        self.looks_ahead = geometry.tiles > 1
        self.quads = sum(2 * self.parts * self.chunks(x) * len(pairs) for x, pairs in self.sources)
        self.sums = max(len(pairs) for _, pairs in self.sources) * self.tile_rows // 2

    @cached_property
    def sources(self) -> list[tuple[Product, list[tuple[Octet, ...]]]]:
        """One product for each stretch of state that some read, with the octets of all of those in pairs."""
        alike: dict[object, list[Octet]] = {}
        for (n, x), unit in itertools.product(
            enumerate(self.phase.products), range(0, self.warp_units, OCTET)
        ):
            alike.setdefault((x.source, x.start, x.length), []).append((n, unit))
        return [
            (self.phase.products[octets[0][0]], [tuple(octets[n : n + 2]) for n in range(0, len(octets), 2)])
            for octets in alike.values()
        ]

    def chunks(self, product: Product) -> int:
        """How many chunks of this product's terms fall to one warp."""
        return ceil_div(product.length, self.round_terms)

    def registers(self, polled: int) -> int:
        state = self.tile_rows * max(map(self.chunks, self.phase.products))
        loaded = max(state, state // 2 + polled * self.looks_ahead)
        return max(self.sums + loaded + self.tile_rows, polled) + 20


Division: TypeAlias = PlainDivision | TensorDivision


class Fit:
    """A cell in a geometry: where its weights and state go, and whether they fit."""

    def __init__(self, cell: Cell, geometry: Geometry, limits: Limits, margin: int = 0) -> None:
        """`margin` is a number of registers to leave free, beyond the estimate of what the work needs."""
        self.cell, self.geometry, self.limits, self.margin = cell, geometry, limits, margin
        divided = TensorDivision if geometry.tensor else PlainDivision
        self.divisions: dict[int, Division] = {
            n: divided(phase, geometry) for n, phase in enumerate(cell.phases) if phase.products
        }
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
            reach += [x.start + division.round_terms * division.chunks(x) for x in sources]
        return ceil_div(max(reach), WARP) * WARP + 4 * self.geometry.tensor  # whose warps read eight rows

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
        partials += sum(division.shared_bytes for division in self.divisions.values())
        return total + partials + 8 * rows + 16 * g.tiles * len(cell.phases) + 256

    @cached_property
    def working_registers(self) -> int:
        g, kept, busiest = self.geometry, 0, 16
        for number, division in self.divisions.items():
            fixed, changing = self.cell.outside_loads(division.phase)
            stores = len(division.phase.kernel.stores)
            kept += division.items * (len(fixed) + 2 * len(changing) + 2 * stores) + 6
            busiest = max(busiest, division.registers(4 * self.polls(number)))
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
        held = max(self.spare_registers - self._passing_registers, 0) // 4
        return held if self.quads - held <= self._shared_room else max(held - 4, 0)

    @property
    def _passing_registers(self) -> int:
        """Those for the weights that are on their way from memory, unless all stay in registers."""
        return max(d.passing_registers for d in self.divisions.values()) + 8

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
        if self.quads > MAX_QUADS or self.resident_teams < 1:
            return False
        if not g.tensor and 4 * self.quads * g.tile_rows > MAX_MULTIPLIES:
            return False
        for division in self.divisions.values():
            if isinstance(division, TensorDivision):
                if division.block_units > g.threads or division.sums > MAX_TENSOR_SUMS:
                    return False
                continue
            if g.kind == "grid" and division.width % 4:
                return False
            for x in division.phase.products:  # padding terms must read zeros, not a neighbour's infinity
                if x.length % (4 * g.slices) and x.start + x.length != cell.variables[x.source].size:
                    return False
        least = min(4 * self.quads, self._passing_registers) if g.tensor else 0
        return self.spare_registers >= least and self.state_bytes <= self.limits.shared_bytes

    def teams(self, rows: int) -> int:
        return min(self.resident_teams, ceil_div(rows, self.geometry.tile_rows * self.geometry.tiles))
