"""What all parts of a persistent kernel share: the block's place in its team, its rows and their state."""

from __future__ import annotations

from dataclasses import dataclass

from cellfuse.codegen.cuda.point import Point, both
from cellfuse.codegen.cuda.scan.cell import Variable
from cellfuse.codegen.cuda.scan.clock import set_clock
from cellfuse.codegen.cuda.scan.geometry import Fit
from cellfuse.codegen.cuda.source import Function, c_type
from cellfuse.codegen.scalars import Buffer
from cellfuse.ir.symbolic import Dim, Var, ceildiv


@dataclass(frozen=True)
class Turn:
    """One step of one tile, as C expressions."""

    step: str
    tile: str


@dataclass(frozen=True)
class Row:
    """A row in flight, as C expressions: its place in shared memory, its number in the batch, its steps."""

    slot: str
    number: str
    length: str


class Team:
    def __init__(self, function: Function, fit: Fit) -> None:
        self.function, self.fit, self.cell, self.geometry = function, fit, fit.cell, fit.geometry
        g = self.geometry
        self.rank = function.define("int", f"blockIdx.x % {g.blocks}", "rank")
        self.number = function.define("int", f"blockIdx.x / {g.blocks}", "team")
        self.count = function.define("int", f"gridDim.x / {g.blocks}", "teams")
        self.all_tiles = ceildiv(self.cell.loop.rows, g.tile_rows)
        self.first_tile = ""  # of the tiles in flight
        self.slot_count = g.tile_rows * g.tiles
        self.row_numbers = function.shared("int", 4 * self.slot_count, "rows")
        self.lengths = function.shared("int", 4 * self.slot_count, "lengths")
        self.arrays: dict[Variable, str] = {}
        start = function.shared_bytes
        for v in self.cell.shared_variables:
            size = fit.slots(v) * self.held_rows * fit.pitch(v) * v.dtype.itemsize
            self.arrays[v] = function.shared(c_type(v.dtype), size, "state")
        with function.loop("i", function.shared_bytes // 4, f"{start // 4} + threadIdx.x", g.threads) as i:
            function.line(f"((int*)cf_shared())[{i}] = 0;")
        self.slot = Var("slot", self.slot_count + 1)  # a key for a point's bindings

    @property
    def held_rows(self) -> int:
        """How many rows' state a block holds."""
        return self.slot_count

    def row_start(self, variable: Variable, slot: str, step: str, old: bool) -> str:
        """The position in the variable's array of a row's first element."""
        if self.fit.slots(variable) == 2:
            slot = f"({step if old else f'~({step})'} & 1) * {self.slot_count} + {slot}"
        return f"({slot}) * {self.fit.pitch(variable)}"

    def row(self, tile: str, within: str) -> Row:
        slot = self.function.define("int", f"{tile} * {self.geometry.tile_rows} + {within}", "slot")
        number = self.function.define("int", f"{self.row_numbers}[{slot}]", "row")
        return Row(slot, number, self.function.define("int", f"{self.lengths}[{slot}]", "length"))

    def tile_number(self, tile: str) -> str:
        """A tile's number in the batch. Ragged ones go to the teams back and forth, to even out steps."""
        turn_back = f" + (({tile}) & 1) * ({self.count} - 1 - 2 * {self.number})"
        ragged = self.cell.loop.lengths is not None and self.geometry.tiles > 1
        return f"({self.first_tile} + ({tile}) * {self.count}{turn_back if ragged else ''})"

    def tile_steps(self, tile: str) -> str:
        """How many steps a tile takes: as many as its first row, which is its longest."""
        return f"{self.lengths}[{tile} * {self.geometry.tile_rows}]"

    def enter(self, point: Point, row: Row, step: str, phase: int) -> None:
        """Puts the point at a row and step."""
        loop = self.cell.loop
        set_clock(point, loop, step, row.length)
        point.bindings[self.slot] = row.slot
        if loop.row:
            point.bindings[loop.row] = row.number
        point.real = both(point.real, f"{row.length} >= 0" if phase < 0 else f"{step} < {row.length}")

        def relocate(at: Point, buffer: Buffer, offset: Dim, storing: bool) -> str | None:
            variable = self.cell.variables.get(buffer)
            if variable is None:
                return None
            old = phase < 0 or (not storing and self.cell.reads_old(buffer, phase))
            start = self.row_start(variable, at.bindings[self.slot], step, old)
            return f"{self.arrays[variable]}[{start} + {at.index(self.cell.within_row(offset))}]"

        point.relocate = relocate
