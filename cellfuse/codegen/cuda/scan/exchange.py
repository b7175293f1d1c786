"""How the results of a product phase reach every thread of the team. The three schedules differ only here.

No exchange uses a cluster-wide or grid-wide barrier in a step: the data announces its own arrival.
"""

from __future__ import annotations

from contextlib import ExitStack

import numpy as np

from cellfuse.codegen.cuda.scan.cell import Variable
from cellfuse.codegen.cuda.scan.team import Team, Turn
from cellfuse.codegen.cuda.source import CAP
from cellfuse.ir.symbolic import minimum

PREFETCH_STEPS = 4


class BlockExchange:
    """One block has all the units: results are written to shared memory, and a barrier follows."""

    def __init__(self, team: Team) -> None:
        self.team, self.function, self.geometry = team, team.function, team.geometry
        self.channels = {n: sent for n in team.fit.divisions if (sent := team.cell.sent_by(n))}

    def open(self) -> None:
        """Prepares the exchange, once new rows have been set up."""

    def send(
        self, phase: int, variable: Variable, turn: Turn, row: str, unit: str, value: str, copy: str
    ) -> None:
        """Sends one result. `row` counts within the tile, and `copy` numbers the threads that hold it."""
        raise NotImplementedError

    def look_ahead(self, turn: Turn, following: Turn) -> None:
        """Starts to load the following turn's data late in this turn, when it may well have arrived."""

    def receive(self, phase: int, turn: Turn, when: str = "true") -> None:
        """Waits for the end of `phase` in `turn`, which `when` says has taken place."""
        self.function.sync()

    def close(self) -> None:
        """Ends the exchange, after the last step of the rows in flight."""

    def _place(self, variable: Variable, turn: Turn, row: str, unit: str) -> str:
        slot = f"{turn.tile} * {self.geometry.tile_rows} + {row}"
        return (
            f"{self.team.arrays[variable]} + {self.team.row_start(variable, slot, turn.step, False)} + {unit}"
        )


class ClusterExchange(BlockExchange):
    """Results are stored straight into the other blocks' shared memory, and counted by an inbox there.

    Two inboxes alternate, since a block can be at most one step ahead: it needs everyone's last results.
    """

    def __init__(self, team: Team) -> None:
        super().__init__(team)
        g = self.geometry
        self.inbox_count = 2 * g.tiles * len(self.channels)
        self.inboxes = self.function.shared("long long", 8 * self.inbox_count, "inboxes")

    def _inbox(self, phase: int, turn: Turn) -> str:
        first = 2 * self.geometry.tiles * list(self.channels).index(phase)
        return f"{self.inboxes} + {first} + 2 * {turn.tile} + (({turn.step}) & 1)"

    def open(self) -> None:
        self.function.line(
            f"if (threadIdx.x < {self.inbox_count}) cf_inbox_open({self.inboxes} + threadIdx.x);"
        )
        self.function.line("cf_cluster_sync();")

    def send(
        self, phase: int, variable: Variable, turn: Turn, row: str, unit: str, value: str, copy: str
    ) -> None:
        function, g, division = self.function, self.geometry, self.team.fit.divisions[phase]
        for first in range(0, g.blocks, division.copies):
            check = f"if ({first} + {copy} < {g.blocks}) " if first + division.copies > g.blocks else ""
            place = self._place(variable, turn, row, unit)
            function.line(
                f"{check}cf_inbox_send({self._inbox(phase, turn)}, {first} + {copy}, {place}, {value});"
            )

    def receive(self, phase: int, turn: Turn, when: str = "true") -> None:
        function = self.function
        if phase in self.channels:
            size = (
                4 * len(self.channels[phase]) * self.geometry.tile_rows * self.team.fit.divisions[phase].width
            )
            with function.block(f"if ({when})"):
                inbox = function.define("long long*", self._inbox(phase, turn), "inbox")
                function.line(f"if (threadIdx.x == 0) cf_inbox_expect({inbox}, {size});")
                function.line(f"cf_inbox_wait({inbox}, ({turn.step}) >> 1 & 1);")
        if len(self.team.cell.phases) > 1:
            function.sync()

    def close(self) -> None:
        function, last = self.function, len(self.team.cell.phases) - 1
        with function.loop("tile", self.geometry.tiles) as tile:
            steps = function.define("int", self.team.tile_steps(tile))
            self.receive(last, Turn(f"{steps} - 1", tile), f"{steps} > 0")
        function.line("cf_cluster_sync();")
        function.line(f"if (threadIdx.x < {self.inbox_count}) cf_inbox_close({self.inboxes} + threadIdx.x);")


class GridExchange(BlockExchange):
    """Blocks exchange results through the board, a buffer in global memory filled with a reserved NaN.

    Each word is written once, and never with that NaN (all bits set). A reader waits until the NaN is gone,
    so it needs no flag, and the writer needs no fence.
    """

    def __init__(self, team: Team) -> None:
        super().__init__(team)
        g, function = self.geometry, self.function
        rows = minimum(team.cell.loop.steps, CAP.expr) * team.all_tiles * g.tile_rows
        self.boards = {
            variable: function.module.buffer(
                "scratch", np.dtype(np.float32), rows * team.fit.divisions[n].width
            )
            for n, variables in self.channels.items()
            for variable in variables
        }
        self.last = len(team.cell.phases) - 1
        self.seen = {phase: function.fresh("seen") for phase in self.channels}
        for phase, name in self.seen.items():
            function.line(f"float4 {name}[{team.fit.polls(phase)}];")
        self.looked = function.variable("bool", "false", "looked")

    def open(self) -> None:
        self.function.line(f"{self.looked} = false;")

    def _tile_on_board(self, phase: int, variable: Variable, turn: Turn) -> str:
        team, function = self.team, self.function
        tile = f"({turn.step}) * {function.index(team.all_tiles)} + {team.tile_number(turn.tile)}"
        size = self.geometry.tile_rows * team.fit.divisions[phase].width
        return f"{function.pointer(self.boards[variable])} + (long long)({tile}) * {size}"

    def send(
        self, phase: int, variable: Variable, turn: Turn, row: str, unit: str, value: str, copy: str
    ) -> None:
        function = self.function
        within = f"({row}) * {self.team.fit.divisions[phase].width} + {unit}"
        steps = function.index(minimum(self.team.cell.loop.steps, CAP.expr))
        later = Turn(f"min({turn.step} + {PREFETCH_STEPS}, {steps} - 1)", turn.tile)
        with function.block(f"if ({copy} == 0)"):
            function.line(f"cf_publish({self._tile_on_board(phase, variable, turn)} + {within}, {value});")
            function.line(f"cf_prefetch({self._tile_on_board(phase, variable, later)} + {within});")

    def _polls(self, phase: int, turn: Turn) -> list[tuple[str, str, str, str]]:
        """One thread's loads from the board, each as its condition, register, source and destination."""
        g, row_quads = self.geometry, self.team.fit.divisions[phase].width // 4
        quads = g.tile_rows * row_quads
        polls: list[tuple[str, str, str, str]] = []
        for variable in self.channels[phase]:
            board = self.function.define(
                "float4*", f"(float4*)({self._tile_on_board(phase, variable, turn)})", "board"
            )
            for first in range(0, quads, g.threads):
                n = f"({first} + threadIdx.x)"
                gap = self.team.fit.pitch(variable) - 4 * row_quads
                place = self._place(variable, turn, "0", f"{n} * 4 + {n} / {row_quads} * {gap}")
                mine = f"{n} < {quads}" if first + g.threads > quads else "true"
                polls.append(
                    (mine, f"{self.seen[phase]}[{len(polls)}]", f"{board} + {n}", f"*(float4*)({place})")
                )
        return polls

    def _load(self, polls: list[tuple[str, str, str, str]]) -> None:
        for mine, register, source, _ in polls:
            self.function.line(f"if ({mine}) {register} = cf_poll({source});")

    def look_ahead(self, turn: Turn, following: Turn) -> None:
        if self.geometry.tiles > 1 and self.last in self.channels:
            self.function.line(f"{self.looked} = {following.tile} != {turn.tile} && {following.step} > 0;")
            with self.function.block(f"if ({self.looked})"):
                self._load(self._polls(self.last, Turn(f"{following.step} - 1", following.tile)))

    def receive(self, phase: int, turn: Turn, when: str = "true") -> None:
        function = self.function
        if phase in self.channels:
            with function.block(f"if ({when})"):
                polls = self._polls(phase, turn)
                with ExitStack() as stack:
                    if phase == self.last:
                        stack.enter_context(function.block(f"if (!{self.looked})"))
                    self._load(polls)
                highest = "0"
                for mine, register, _, _ in polls:
                    highest = f"cf_highest({highest}, {mine} ? {register} : float4{{}})"
                with function.block(f"while ({highest} == ~0u)"):
                    self._load(polls)
                if any(map(self.team.fit.replaces_in_place, self.channels[phase])):
                    function.sync()
                for mine, register, _, destination in polls:
                    function.line(f"if ({mine}) {destination} = {register};")
        function.sync()


EXCHANGES = {"block": BlockExchange, "cluster": ClusterExchange, "grid": GridExchange}
