"""How the results of a product phase reach every thread of the team. The three schedules differ only here.

No exchange uses a cluster-wide or grid-wide barrier in a step: the data announces its own arrival.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from cellfuse.codegen.cuda.scan.cell import Variable
from cellfuse.codegen.cuda.scan.team import Team, Turn
from cellfuse.codegen.cuda.source import CAP
from cellfuse.codegen.scalars import Buffer
from cellfuse.ir.graph import FLOAT32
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


class Poll(NamedTuple):
    """One thread's load of four words from a board, as C expressions."""

    condition: str
    source: str
    destination: str


class BoardExchange(BlockExchange):
    """Blocks exchange results through boards, buffers in global memory filled with a reserved NaN.

    Each word is written once, and never with that NaN (all bits set). A reader waits until the NaN is gone,
    so it needs no flag, and the writer needs no fence.
    """

    def __init__(self, team: Team) -> None:
        super().__init__(team)
        self.boards: dict[Variable, Buffer] = {}
        self.widths: dict[Variable, int] = {}
        for phase, variables in self.channels.items():
            for variable in variables:
                self.add_board(variable, team.fit.divisions[phase].width)

    def add_board(self, variable: Variable, width: int) -> None:
        rows = minimum(self.team.cell.loop.steps, CAP.expr) * self.team.all_tiles * self.geometry.tile_rows
        self.boards[variable] = self.function.module.buffer("scratch", FLOAT32, rows * width)
        self.widths[variable] = width

    def tile_on_board(self, variable: Variable, turn: Turn) -> str:
        team, function = self.team, self.function
        tile = f"({turn.step}) * {function.index(team.all_tiles)} + {team.tile_number(turn.tile)}"
        size = self.geometry.tile_rows * self.widths[variable]
        return f"{function.pointer(self.boards[variable])} + (long long)({tile}) * {size}"

    def send(
        self, phase: int, variable: Variable, turn: Turn, row: str, unit: str, value: str, copy: str
    ) -> None:
        function = self.function
        within = f"({row}) * {self.widths[variable]} + {unit}"
        steps = function.index(minimum(self.team.cell.loop.steps, CAP.expr))
        later = Turn(f"min({turn.step} + {PREFETCH_STEPS}, {steps} - 1)", turn.tile)
        with function.block(f"if ({copy} == 0)"):
            function.line(f"cf_publish({self.tile_on_board(variable, turn)} + {within}, {value});")
            function.line(f"cf_prefetch({self.tile_on_board(variable, later)} + {within});")

    def polls(self, board: str, array: str, rows: int, width: int, pitch: int) -> list[Poll]:
        """One thread's part in copying rows from a board to an array in shared memory."""
        threads, quads, polls = self.geometry.threads, rows * width // 4, []
        board = self.function.define("float4*", f"(float4*)({board})", "board")
        for first in range(0, quads, threads):
            n = f"({first} + threadIdx.x)"
            place = f"{array} + {n} * 4 + {n} / {width // 4} * {pitch - width}"
            mine = f"{n} < {quads}" if first + threads > quads else "true"
            polls.append(Poll(mine, f"{board} + {n}", f"*(float4*)({place})"))
        return polls

    def start(self, polls: Sequence[Poll], seen: str) -> None:
        """Loads into the array of registers `seen`."""
        for n, poll in enumerate(polls):
            self.function.line(f"if ({poll.condition}) {seen}[{n}] = cf_poll({poll.source});")

    def wait(self, polls: Sequence[Poll], seen: str) -> None:
        highest = "0"
        for n, poll in enumerate(polls):
            highest = f"cf_highest({highest}, {poll.condition} ? {seen}[{n}] : float4{{}})"
        with self.function.block(f"while ({highest} == ~0u)"):
            self.start(polls, seen)

    def deliver(self, polls: Sequence[Poll], seen: str) -> None:
        for n, poll in enumerate(polls):
            self.function.line(f"if ({poll.condition}) {poll.destination} = {seen}[{n}];")


class GridExchange(BoardExchange):
    """Every block collects all results from the boards."""

    def __init__(self, team: Team) -> None:
        super().__init__(team)
        function, self.last = self.function, len(team.cell.phases) - 1
        self.seen = {phase: function.fresh("seen") for phase in self.channels}
        for phase, name in self.seen.items():
            function.line(f"float4 {name}[{team.fit.polls(phase)}];")
        self.looked = function.variable("bool", "false", "looked")

    def open(self) -> None:
        self.function.line(f"{self.looked} = false;")

    def _polls(self, phase: int, turn: Turn) -> list[Poll]:
        polls, rows = [], self.geometry.tile_rows
        for x in self.channels[phase]:
            board, array = self.tile_on_board(x, turn), self._place(x, turn, "0", "0")
            polls += self.polls(board, array, rows, self.widths[x], self.team.fit.pitch(x))
        return polls

    def look_ahead(self, turn: Turn, following: Turn) -> None:
        if self.geometry.tiles > 1 and self.last in self.channels:
            self.function.line(f"{self.looked} = {following.tile} != {turn.tile} && {following.step} > 0;")
            with self.function.block(f"if ({self.looked})"):
                polls = self._polls(self.last, Turn(f"{following.step} - 1", following.tile))
                self.start(polls, self.seen[self.last])

    def receive(self, phase: int, turn: Turn, when: str = "true") -> None:
        function = self.function
        if phase in self.channels:
            with function.block(f"if ({when})"):
                polls, seen = self._polls(phase, turn), self.seen[phase]
                with function.block(f"if (!{self.looked})" if phase == self.last else ""):
                    self.start(polls, seen)
                self.wait(polls, seen)
                if any(map(self.team.fit.replaces_in_place, self.channels[phase])):
                    function.sync()
                self.deliver(polls, seen)
        function.sync()


EXCHANGES = {"block": BlockExchange, "cluster": ClusterExchange, "grid": GridExchange}
