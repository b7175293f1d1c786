"""A whole loop as one kernel, or several loops side by side in one launch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from cellfuse.codegen.cuda.actions import Action
from cellfuse.codegen.cuda.ordered import sort_kernel
from cellfuse.codegen.cuda.point import Point
from cellfuse.codegen.cuda.scan.clock import prefetch
from cellfuse.codegen.cuda.scan.exchange import EXCHANGES, BlockExchange, BoardExchange
from cellfuse.codegen.cuda.scan.geometry import Fit
from cellfuse.codegen.cuda.scan.products import PlainPhase
from cellfuse.codegen.cuda.scan.team import Team, Turn
from cellfuse.codegen.cuda.scan.tensor_products import TensorPhase
from cellfuse.codegen.cuda.scan.weights import Weights
from cellfuse.codegen.cuda.sizing import likely
from cellfuse.codegen.cuda.source import Function, HostLoop, Module
from cellfuse.codegen.cuda.sweep import THREADS, choose_sharing, sweep
from cellfuse.codegen.kernels import Kernel, Sort
from cellfuse.codegen.scalars import Buffer
from cellfuse.ir.graph import INT64
from cellfuse.ir.symbolic import Var, ceildiv, minimum


def persistent_actions(
    module: Module, fits: Sequence[Fit], enclosing: Sequence[HostLoop], lane_type: type[Lane]
) -> list[Action]:
    """One launch for the cells of `fits`, which share a geometry, after those that prepare for it."""
    g, loop = fits[0].geometry, fits[0].cell.loop
    function = Function(
        module, g.kind, enclosing, [origin for fit in fits for origin in fit.cell.loop.origins]
    )
    module.reuse_scratch()
    lanes = []
    for number, fit in enumerate(fits):
        function.shared_bytes = 0
        with function.block(f"if (blockIdx.y == {number})" if len(fits) > 1 else ""):
            lanes.append(lane_type(function, fit))
    teams = minimum(ceildiv(loop.rows, g.tile_rows * g.tiles), fits[0].resident_teams)
    cluster = g.blocks if g.kind == "cluster" else 1
    launch = function.finish(
        teams * g.blocks,
        g.threads,
        resident=1,
        lanes=len(fits),
        cluster=cluster,
        cooperative=g.kind == "grid",
    )
    before: list[Action] = []
    for lane in lanes:
        if lane.sort:
            before.append(sort_kernel(Function(module, "order", enclosing), lane.sort))
        before += lane.weights.launches(enclosing)
    boards = [
        b for lane in lanes if isinstance(lane.exchange, BoardExchange) for b in lane.exchange.boards.values()
    ]
    if boards:
        before.append(_clear(Function(module, "clear"), boards))
    return [*before, launch]


def _clear(function: Function, boards: Sequence[Buffer]) -> Action:
    blocks = 512
    function.line("const float ones = __uint_as_float(~0u);")
    for board in boards:
        end = f"{function.index(board.size, wide=True)} / 4"
        with function.block(
            f"for (long long i = blockIdx.x * {THREADS} + threadIdx.x; i < {end}; i += {blocks * THREADS})"
        ):
            function.line(f"((float4*){function.pointer(board)})[i] = float4{{ones, ones, ones, ones}};")
    return function.finish(blocks, THREADS)


class Lane:
    """Writes one loop's part of the kernel."""

    def __init__(self, function: Function, fit: Fit) -> None:
        self.function, self.cell, self.geometry = function, fit.cell, fit.geometry
        loop, g = self.cell.loop, fit.geometry
        self.team, self.exchange = self._connect(fit)
        team = self.team
        self.weights = Weights(team)
        phase = TensorPhase if g.tensor else PlainPhase
        self.products = {n: phase(team, self.exchange, self.weights, n) for n in fit.divisions}
        self.sort = None
        if loop.lengths and team.slot_count > 1:  # longest first, so that rows that share a tile end together
            self.sort = Sort(
                loop.lengths, function.module.buffer("scratch", INT64, loop.rows), 1, loop.rows, True
            )
        with function.loop(
            "first", function.index(team.all_tiles), team.number, f"{team.count} * {g.tiles}"
        ) as first:
            team.first_tile = first
            self._start_rows()
            self._steps()
            self.exchange.close()

    def _connect(self, fit: Fit) -> tuple[Team, BlockExchange]:
        team = Team(self.function, fit)
        return team, EXCHANGES[self.geometry.kind](team)

    def _start_rows(self) -> None:
        function, team, g, loop = self.function, self.team, self.geometry, self.cell.loop
        function.sync()
        with function.loop("slot", team.slot_count, "threadIdx.x", g.threads) as slot:
            tile = team.tile_number(f"{slot} / {g.tile_rows}")
            place = function.define("int", f"({tile}) * {g.tile_rows} + {slot} % {g.tile_rows}")
            real = function.define("bool", f"{place} < {function.index(loop.rows)}")
            ordered = f"{function.pointer(self.sort.order)}[{place}]" if self.sort else place
            row = function.define("int", f"{real} ? {ordered} : 0", "row")
            length = (
                f"(int){function.pointer(loop.lengths)}[{row}]"
                if loop.lengths
                else function.index(loop.steps)
            )
            function.line(f"{team.row_numbers}[{slot}] = {row};")
            function.line(f"{team.lengths}[{slot}] = {real} ? min({length}, frame.cap) : -1;")
        function.sync()
        for kernel in self.cell.setup:
            kept = [
                store
                for store in kernel.stores
                if store.buffer not in self.cell.variables or self.cell.variables[store.buffer] in team.arrays
            ]
            if kept:
                self._repeat(replace(kernel, stores=tuple(kept)), -1, Turn("0", "0"), team.slot_count)
        for phase in self.products.values():
            phase.start_rows()
        self.exchange.open()

    def _repeat(self, kernel: Kernel, phase: int, turn: Turn, rows: int) -> None:
        """A phase that each block does in full. Only the team's first writes to global memory."""
        team, threads, within = self.team, self.geometry.threads, Var("within", rows)

        def enter(point: Point) -> None:
            team.enter(point, team.row(turn.tile, point.bindings[within]), turn.step, phase)
            prefetch(point, self.cell.loop, kernel)

        sweep(
            Point(self.function),
            kernel,
            threads,
            choose_sharing(kernel, rows * likely(kernel.points), threads, threads),
            leading=[within],
            enter=enter,
            allowed=lambda store: "true" if store.buffer in self.cell.variables else f"{team.rank} == 0",
        )

    def _steps(self) -> None:
        function, team, g = self.function, self.team, self.geometry
        steps = function.define("int", team.tile_steps("0"), "steps")
        turn = Turn(
            function.variable("int", "0", "step"),
            function.variable("int", "0", "tile") if g.tiles > 1 else "0",
        )
        function.line("#pragma unroll 1")
        with function.block(f"while ({turn.step} < {steps})"):
            following = Turn(f"{turn.step} + 1", "0")
            if g.tiles > 1:
                more = f"{turn.tile} + 1 < {g.tiles} && {turn.step} < {team.tile_steps(f'({turn.tile} + 1)')}"
                tile = function.define("int", f"{more} ? {turn.tile} + 1 : 0", "next_tile")
                following = Turn(function.define("int", f"{turn.step} + ({tile} == 0)", "next_step"), tile)
            for number in range(len(self.cell.phases)):
                self._phase(number, turn, following)
            function.line(f"{turn.step} = {following.step};")
            if g.tiles > 1:
                function.line(f"{turn.tile} = {following.tile};")

    def _phase(self, number: int, turn: Turn, following: Turn) -> None:
        exchange, last = self.exchange, len(self.cell.phases) - 1
        product = self.products.get(number)
        idles = self.geometry.blocks > 1 and self.geometry.tiles == 1  # it has time to spare before the wait
        early = product.take_inputs(turn, following) if product and idles else None
        if number == 0:
            exchange.receive(last, Turn(f"{turn.step} - 1", turn.tile), f"{turn.step} > 0")
        else:
            exchange.receive(number - 1, turn)
        if product is None:
            self._repeat(self.cell.phases[number].kernel, number, turn, self.geometry.tile_rows)
            return
        inputs = early or product.take_inputs(turn, following)
        sums = product.multiply(
            turn, lambda: exchange.look_ahead(turn, following) if number == last else None
        )
        product.finish(turn, sums, inputs)
