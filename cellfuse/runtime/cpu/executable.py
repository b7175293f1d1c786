"""A graph as one native function."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

from cellfuse.codegen.cpu.convention import SLACK
from cellfuse.codegen.cpu.machine import Machine
from cellfuse.codegen.cpu.module import generate
from cellfuse.codegen.cpu.plan import CYCLE, THREADED_CALL
from cellfuse.codegen.kernels import Step
from cellfuse.codegen.lower import Policy, lower
from cellfuse.ir.graph import Graph
from cellfuse.ir.symbolic import Symbol, evaluate
from cellfuse.memory_report import MemoryReport
from cellfuse.options import Options
from cellfuse.runtime.cpu import jit, threads
from cellfuse.runtime.cpu.native import NativeExecutable, Setting
from cellfuse.runtime.executable import Sizes

_SHORT_CALL = 10_000 * CYCLE  # below which other threads gain less than giving up the GIL costs


class CpuExecutable(NativeExecutable):
    def __init__(
        self,
        graph: Graph,
        symbols: Sequence[Symbol],
        options: Options,
        machine: Machine | None = None,
        profile: bool = False,
    ) -> None:
        machine = machine or jit.host()
        self.threads = threads.allowed(options.threads)
        self.program = lower(graph, symbols, Policy(channels_last=True))
        self.module, constants = generate(self.program, machine, self.threads, profile)
        code = jit.object_code(self.module.source, machine)
        super().__init__(code, constants, self.module.is_threaded, ["ticks"] * profile)

    def sources(self) -> dict[str, str]:
        return {"model.ll": self.module.source}

    def setting(self, sizes: Sizes) -> Setting:
        program, work = self.program, evaluate(self.module.work, sizes)
        dtypes = (output.dtype.name for output in program.outputs)
        layout = self.module.arena.layout(sizes)
        offsets = layout.offsets if self.module.takes_offsets else ()
        return Setting(
            inputs=len(program.inputs),
            outputs=list(zip(dtypes, program.output_shapes(sizes), strict=True)),
            symbols=[*(sizes[symbol] for symbol in program.symbols), *offsets],
            checks=[
                (evaluate(x.low, sizes), evaluate(x.high, sizes), x.subject, x.fix) for x in program.checks
            ],
            arena_bytes=layout.size + SLACK,
            threads=self.threads if evaluate(self.module.shared_work, sizes) >= THREADED_CALL else 1,
            releases_gil=work >= _SHORT_CALL,
        )

    def memory(self, sizes: Sizes) -> MemoryReport:
        arena = self.module.arena
        return arena.report(sizes, arena.layout(sizes).size, len(self.constants) - SLACK)

    def profile(self) -> list[tuple[Step, str, int]]:
        """If compiled to profile: each step, its schedule, and the clock ticks in it since the last look."""
        ticks = (ctypes.c_int64 * len(self.module.timed)).from_address(self.library["ticks"])
        rows = [(*timed, count) for timed, count in zip(self.module.timed, ticks, strict=True)]
        ctypes.memset(ticks, 0, ctypes.sizeof(ticks))
        return rows
