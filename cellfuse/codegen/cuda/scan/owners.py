"""A grid in which each row has an owner: one block that holds its state, and does all but its products.

So a layer norm is computed once, and those of different rows at the same time. For a product, the owners
put their operands on a board. Every block multiplies all of them by its share of the weights, and puts the
results on another board, from which each owner collects its row.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from cellfuse.base.concurrency import cached_property
from cellfuse.codegen import scalars as s
from cellfuse.codegen.cuda.actions import Limits
from cellfuse.codegen.cuda.scan import ranking
from cellfuse.codegen.cuda.scan.cell import Cell, Phase, Variable
from cellfuse.codegen.cuda.scan.exchange import BoardExchange, Poll
from cellfuse.codegen.cuda.scan.geometry import Fit, Geometry, ceil_div
from cellfuse.codegen.cuda.scan.inlining import kernels_of, with_swapped_carries
from cellfuse.codegen.cuda.scan.persistent import Lane
from cellfuse.codegen.cuda.scan.rowwise import RowWriter, row_layout
from cellfuse.codegen.cuda.scan.team import Team, Turn
from cellfuse.codegen.kernels import Kernel, Store
from cellfuse.ir.graph import FLOAT32

POLLS = 8  # that a thread has under way
OWNER_REGISTERS = 24  # that last from step to step
TILE_CYCLES = 450  # to collect a tile's operands


class OwnedCell(Cell):
    """A cell's bare products. `whole` is its loop, with those as kernels of their own, for the owners."""

    def __init__(self, cell: Cell) -> None:
        loop = with_swapped_carries(cell.loop)
        swapped = Cell.of(loop)
        assert swapped
        self.row = loop.row.expr if loop.row else 0
        self.numbers: dict[Kernel, int] = {}  # of the products among the kernels of `whole`
        self.operands: list[dict[s.Buffer, tuple[s.Buffer, int]]] = []  # each phase's: where an owner has it
        body, bare = list[Kernel](), list[Kernel]()
        for kernel, phase in zip(kernels_of(loop.body), swapped.phases, strict=True):
            if phase.products:
                product, kernel = self._split(kernel, phase, loop.state)
                self.numbers[product] = len(bare)
                bare.append(self._on_copies(product, phase))
                body.append(product)
            body += [kernel] if kernel.stores else []
        results = [store.buffer for kernel in bare for store in kernel.stores]
        self.whole = replace(loop, body=tuple(body), state=tuple(dict.fromkeys([*loop.state, *results])))
        self.layout_bytes = row_layout(self.whole)[1]
        state = [*results, *(copy for copies in self.operands for copy in copies)]
        sizes = {x: size for x in state if isinstance(size := x.size // loop.rows, int)}
        super().__init__(replace(loop, swaps=()), [], bare, sizes)

    def _split(self, kernel: Kernel, phase: Phase, state: Sequence[s.Buffer]) -> tuple[Kernel, Kernel]:
        """A kernel that only stores the products, and one for the rest."""
        own, size = self.row * phase.units + phase.unit.expr, kernel.points
        whole = [x for x in kernel.stores if x.buffer in state and x.buffer.size == size]
        direct = {x.value: x for x in whole if x.offset == own and not x.when}
        stores = [
            direct.get(x.fold) or Store(s.Buffer("temporary", FLOAT32, size), own, x.fold)
            for x in phase.products
        ]
        rest = replace(kernel, stores=tuple(x for x in kernel.stores if x not in stores))
        loads = s.Substitution({}, {x.value: s.load(x.buffer, own) for x in stores})
        return replace(kernel, stores=tuple(stores)), rest.rewritten(loads)

    def _on_copies(self, kernel: Kernel, phase: Phase) -> Kernel:
        """The products, reading copies of just the stretches of state that they need."""
        rows, copies, loads = kernel.points // phase.units, dict[tuple[s.Buffer, int, int], s.Buffer](), {}
        for x in phase.products:
            copy = copies.setdefault(
                (x.source, x.start, x.length), s.Buffer("temporary", FLOAT32, rows * x.length)
            )
            loads[x.operand] = s.load(copy, self.row * x.length + x.fold.axes[0].expr)
        self.operands.append({copy: (source, start) for (source, start, _), copy in copies.items()})
        return kernel.rewritten(s.Substitution({}, loads))


class OwnedFit(Fit):
    cell: OwnedCell

    def slots(self, variable: Variable) -> int:
        return 0 if variable.writers else 1  # results go straight to their owner

    def polls(self, number: int) -> int:
        return 0  # none is under way during a product

    @cached_property
    def state_bytes(self) -> int:
        g, cell = self.geometry, self.cell
        assert isinstance(cell.layout_bytes, int)
        operands = sum(4 * self.slots(x) * g.tile_rows * self.pitch(x) for x in cell.shared_variables)
        folds = max(len(x.folds()) for x in kernels_of(cell.whole.setup + cell.whole.body))
        partials = 8 * g.threads * folds + sum(x.shared_bytes for x in self.divisions.values())
        return cell.layout_bytes + operands + partials + 8 * g.tile_rows * g.tiles + 256

    @cached_property
    def working_registers(self) -> int:
        multiplying = max(x.registers(0) + 2 * x.items for x in self.divisions.values())
        return 44 + OWNER_REGISTERS + 6 * len(self.divisions) + max(multiplying, 5 * POLLS)


def ranked_for_owners(
    cells: Sequence[OwnedCell], rows: int, limits: Limits
) -> Iterator[tuple[float, Geometry]]:
    """The possible geometries, each with its estimated cycles for a step of all rows."""
    for single in ranking.geometries(cells[0], len(cells), rows, limits):
        if single.kind != "grid" or single.tiles > 1 or single.tile_rows > single.blocks:
            continue
        teams = max(limits.multiprocessors // (single.blocks * single.lanes), 1)
        tiles = ceil_div(ceil_div(rows, single.tile_rows), teams)
        rounds = ceil_div(tiles, single.blocks // single.tile_rows)
        geometry = replace(single, tiles=ceil_div(tiles, rounds))
        fits = [OwnedFit(cell, geometry, limits) for cell in cells]
        if all(fit.is_possible() for fit in fits):
            yield rounds * _round_cycles(fits[0]) * len(cells) / geometry.lanes, geometry


def _round_cycles(fit: OwnedFit) -> float:
    g, cell = fit.geometry, fit.cell
    others = [x for x in kernels_of(cell.whole.body) if x not in cell.numbers]
    cycles = sum(ranking.repeated_cycles(cell, x, 1, g.threads) for x in others)
    cycles += g.tiles * ranking.weight_cycles(fit)
    for number, operands in enumerate(cell.operands):
        words = g.tile_rows * sum(cell.variables[x].size for x in operands)
        tile = TILE_CYCLES + words / 8 + ranking.arithmetic_cycles(fit, number)
        cycles += 2 * ranking.EXCHANGE_CYCLES["grid"] + g.tiles * tile
    return cycles


class _OwnersTeam(Team):
    """Holds the operands of one tile at a time."""

    @property
    def held_rows(self) -> int:
        return self.geometry.tile_rows

    def row_start(self, variable: Variable, slot: str, step: str, old: bool) -> str:
        return f"(unsigned)({slot}) % {self.held_rows} * {self.fit.pitch(variable)}"


class OwnersLane(Lane):
    cell: OwnedCell
    exchange: BoardExchange

    def _connect(self, fit: Fit) -> tuple[Team, BoardExchange]:
        team = _OwnersTeam(self.function, fit)
        exchange = BoardExchange(team)
        for variable in self.cell.shared_variables:
            if not variable.writers:
                exchange.add_board(variable, 4 * ceil_div(variable.size, 4))
        return team, exchange

    def _steps(self) -> None:
        function, team, g, loop = self.function, self.team, self.geometry, self.cell.whole
        slot = function.define("int", f"min({team.rank}, {team.slot_count - 1})", "slot")
        self.tile, self.within = (function.define("int", f"{slot} {x} {g.tile_rows}") for x in "/%")
        row, owns = team.row(self.tile, self.within), f"{team.rank} < {team.slot_count}"
        length = function.define("int", f"{owns} ? {row.length} : -1", "length")
        tile_steps = function.define("int", f"{owns} ? {team.tile_steps(self.tile)} : -1", "tile_steps")
        assert isinstance(self.cell.layout_bytes, int)
        home = function.shared("char", self.cell.layout_bytes, "state")
        self.owner = RowWriter(function, loop, g.threads, row.number, home)
        with function.block(f"if ({length} >= 0)"):
            self.owner.run(loop.setup)
        with function.loop("step", function.define("int", team.tile_steps("0"), "steps"), unroll=1) as step:
            self.owner.enter(step, length)
            is_running = function.define("bool", f"{step} < {length}", "running")

            def write(kernel: Kernel) -> None:
                if (number := self.cell.numbers.get(kernel)) is not None:
                    with function.block(f"if ({step} < {tile_steps})"):
                        self._offer(number, step, is_running)
                    self._multiply(number, step)
                with function.block(f"if ({is_running})"):
                    self.owner.sweep(kernel) if number is None else self._collect(kernel, step)

            self.owner.run(loop.body, write)

    def _offer(self, number: int, step: str, is_running: str) -> None:
        """A row that has ended offers zeros, for as long as its tile goes on."""
        for copy, (source, start) in self.cell.operands[number].items():
            variable = self.cell.variables[copy]
            width, turn = self.exchange.widths[variable], Turn(step, self.tile)
            with self.function.loop("i", width, "threadIdx.x", self.geometry.threads, unroll=4) as i:
                element = f"{self.owner.arrays[source]}[{start} + {i}]"
                value = f"{is_running} && {i} < {variable.size} ? {element} : 0"
                self.exchange.send(number, variable, turn, self.within, i, value, "0")

    def _multiply(self, number: int, step: str) -> None:
        function, team, product = self.function, self.team, self.products[number]
        with function.loop("tile", self.geometry.tiles, unroll=1) as tile:
            function.line(f"if ({step} >= {team.tile_steps(tile)}) break;")
            turn = Turn(step, tile)
            function.sync()
            for variable in map(self.cell.variables.__getitem__, self.cell.operands[number]):
                board, width = self.exchange.tile_on_board(variable, turn), self.exchange.widths[variable]
                rows, pitch = self.geometry.tile_rows, team.fit.pitch(variable)
                self._copy(self.exchange.polls(board, team.arrays[variable], rows, width, pitch))
            function.sync()
            product.finish(turn, product.multiply(turn, lambda: None), [{} for _ in product.items])

    def _collect(self, kernel: Kernel, step: str) -> None:
        polls = []
        for store in kernel.stores:
            variable = self.cell.variables[store.buffer]
            tile, width = (
                self.exchange.tile_on_board(variable, Turn(step, self.tile)),
                4 * ceil_div(variable.size, 4),
            )
            board = f"{tile} + {self.within} * {self.exchange.widths[variable]}"
            polls += self.exchange.polls(board, self.owner.arrays[store.buffer], 1, width, width)
        self._copy(polls)

    def _copy(self, polls: Sequence[Poll]) -> None:
        for first in range(0, len(polls), POLLS):
            some, seen = polls[first : first + POLLS], self.function.fresh("seen")
            self.function.line(f"float4 {seen}[{len(some)}];")
            self.exchange.start(some, seen)
            self.exchange.wait(some, seen)
            self.exchange.deliver(some, seen)
