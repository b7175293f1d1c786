"""A program as one native function."""

from __future__ import annotations

import ctypes

from cellfuse.base.options import Options
from cellfuse.codegen.cpu.emit.module import generate
from cellfuse.codegen.cpu.machine import Machine
from cellfuse.codegen.cpu.schedule.program import CYCLE, THREADED_CALL
from cellfuse.codegen.kernels import Program, Step
from cellfuse.runtime.cpu import jit, pages, threads
from cellfuse.runtime.cpu.native import NativeExecutable, Outline
from cellfuse.runtime.cpu.parts import Parts

_SHORT_CALL = 10_000 * CYCLE  # below which other threads gain less than giving up the GIL costs


class CpuExecutable(NativeExecutable):
    def __init__(
        self, program: Program, options: Options, machine: Machine | None = None, profile: bool = False
    ) -> None:
        machine = machine or jit.host()
        self.threads = threads.allowed(options.threads)
        self.program = program
        with Parts(machine) as parts:
            take_part = parts.add if jit.LINKS_PARTS else None
            self.module, constants = generate(
                program, machine, self.threads, profile, take_part, pages.allocate
            )
            code = parts.finish(self.module.rest)
        module = self.module
        outline = Outline(
            inputs=len(program.inputs),
            outputs=[(x.dtype.name, x.shape) for x in program.output_types],
            symbols=program.symbols,
            checks=[(x.low, x.high, x.subject, x.fix) for x in program.checks],
            arena=module.arena,
            takes_offsets=module.takes_offsets,
            threads=self.threads,
            is_threaded=module.is_threaded,
            worth_threads=module.shared_work - THREADED_CALL,
            worth_releasing_gil=module.work - _SHORT_CALL,
        )
        super().__init__(code, constants, outline, ["ticks"] * profile)

    def sources(self) -> dict[str, str]:
        return {"model.ll": self.module.source}

    def profile(self) -> list[tuple[Step, str, int]]:
        """If compiled to profile: each step, its schedule, and the clock ticks in it since the last look."""
        ticks = (ctypes.c_int64 * len(self.module.timed)).from_address(self.library["ticks"])
        rows = [(*timed, count) for timed, count in zip(self.module.timed, ticks, strict=True)]
        ctypes.memset(ticks, 0, ctypes.sizeof(ticks))
        return rows
