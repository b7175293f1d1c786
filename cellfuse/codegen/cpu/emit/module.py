"""A whole program as one LLVM module, whose function `run` is the model."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass

import numpy as np

from cellfuse.codegen.arena import Arena
from cellfuse.codegen.cpu.emit.access import ZEROS, ZEROS_BYTES
from cellfuse.codegen.cpu.emit.builder import Val
from cellfuse.codegen.cpu.emit.convention import ARENA, CONSTANTS, SLACK, THREAD_COUNT, flushing_denormals
from cellfuse.codegen.cpu.emit.frame import ARGUMENTS, ERRORS, Frame
from cellfuse.codegen.cpu.emit.indices import Affine
from cellfuse.codegen.cpu.emit.steps import POOL, THREADS, TICKS, Emitter
from cellfuse.codegen.cpu.machine import CACHE_LINE, Machine
from cellfuse.codegen.cpu.schedule.program import THREADED_CALL, Schedule
from cellfuse.codegen.kernels import Program, Step, touched
from cellfuse.codegen.memory import MemoryPlan, plan_memory
from cellfuse.codegen.scalars import Buffer
from cellfuse.ir.symbolic import Atom, Dim, bounds


@dataclass(frozen=True)
class Module:
    source: str
    arena: Arena  # a call needs its layout's size, and `SLACK`
    takes_offsets: bool  # those of the layout follow the symbols in the argument, as they are not fixed
    work: Dim  # see `Schedule.work`
    shared_work: Dim
    is_threaded: bool  # whether it calls cellfuse_open, cellfuse_share and cellfuse_close
    timed: tuple[tuple[Step, str], ...]  # when profiling, the steps timed in the global `ticks`, described


def generate(
    program: Program, machine: Machine, threads: int = 1, profile: bool = False
) -> tuple[Module, np.ndarray]:
    """The module, and the bytes of its constants."""
    constants = [buffer.data for buffer in touched(program.steps)[0] if buffer.data is not None]
    schedule = Schedule(machine, threads, sum(data.nbytes for data in constants))
    steps = schedule.steps(program.steps, is_top=True)
    if schedule.parts and bounds(schedule.shared_work(steps))[1] < THREADED_CALL:
        return generate(program, machine, 1, profile)  # fixed sizes make better tiles than shares do
    is_threaded = bool(schedule.parts)
    emitter = Emitter(schedule, profile)
    top = _Top(program, plan_memory(list(schedule.uses(steps)), CACHE_LINE), machine, emitter.declarations)
    with flushing_denormals(top.f, machine):
        if is_threaded:
            top.pointers[POOL] = top.f.call("cellfuse_open", "ptr", top.argument(THREAD_COUNT, "i64"))
        emitter.call_each(top, steps)
        if is_threaded:
            top.f.call("cellfuse_close", "void", top.pointers[POOL])
    top.f.line("ret void")
    parts = [
        f"{ZEROS.name} = internal global [{ZEROS_BYTES} x i8] zeroinitializer, align {CACHE_LINE}\n",
        f"{TICKS.name} = global [{len(emitter.timed)} x i64] zeroinitializer\n" * profile,
        *(text.replace("@step", f"@{name}", 1) for text, name in emitter.functions.items()),
        top.f.text(f"void @run({ARGUMENTS}) #0"),
        *emitter.declarations.values(),
        'attributes #0 = { noinline nounwind "min-legal-vector-width"="512" }\n',
    ]
    memory, timed = top.memory_plan, tuple(emitter.timed)
    work = schedule.work(steps), schedule.shared_work(steps)
    module = Module("\n".join(parts), memory.arena, bool(memory.symbols), *work, is_threaded, timed)
    return module, top.constants()


class _Top(Frame):
    """The frame of `run`, which knows where everything is."""

    def __init__(
        self, program: Program, memory_plan: MemoryPlan, machine: Machine, declarations: dict[str, str]
    ) -> None:
        super().__init__(machine, declarations)
        self.memory_plan = memory_plan
        self.tables: dict[bytes, tuple[int, np.ndarray]] = {}  # by digest: the start and the bytes
        self.constant_bytes = 0
        arrays = (THREADS, ERRORS, *program.inputs, *program.outputs)
        numbers = (*program.symbols, *self.memory_plan.symbols)
        self.slots = {item: n for n, item in enumerate([*arrays, *numbers], THREAD_COUNT)}

    def pointer(self, buffer: Buffer) -> Val:
        if buffer in self.pointers:
            return self.pointers[buffer]
        if buffer in self.slots:
            return self.f.word(ARGUMENTS, self.slots[buffer], "ptr")
        if buffer.data is None:
            offset = self.index(self.memory_plan.offsets.get(buffer, 0))
            return self.indices.address(self.argument(ARENA, "ptr"), offset, "i8")
        contents = np.ascontiguousarray(buffer.data).view(np.uint8)
        key = hashlib.sha256(contents.data).digest()
        if key not in self.tables:
            self.tables[key] = self.constant_bytes, contents
            self.constant_bytes += -(-len(contents) // CACHE_LINE) * CACHE_LINE
        return self.f.at(self.argument(CONSTANTS, "ptr"), self.tables[key][0], "i8")

    def leaf(self, atom: Atom) -> Affine:
        return self.indices.of(self.argument(self.slots[atom], "i64"), atom.low, atom.high)

    def constants(self) -> np.ndarray:
        """The bytes of all constants, in order of first use so that the prefetcher runs on into the next."""
        blob = np.zeros(self.constant_bytes + SLACK, np.uint8)
        for start, contents in self.tables.values():
            blob[start : start + len(contents)] = contents
        return blob
