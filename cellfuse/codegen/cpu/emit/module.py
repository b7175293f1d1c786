"""A whole program as one LLVM module, whose function `run` is the model."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from cellfuse.base.long_work import report_stage
from cellfuse.codegen.arena import Arena
from cellfuse.codegen.cpu.emit.access import ZEROS, ZEROS_BYTES
from cellfuse.codegen.cpu.emit.builder import Val
from cellfuse.codegen.cpu.emit.convention import ARENA, CONSTANTS, SLACK, THREAD_COUNT, flushing_denormals
from cellfuse.codegen.cpu.emit.frame import ARGUMENTS, ERRORS, Frame
from cellfuse.codegen.cpu.emit.indices import Affine
from cellfuse.codegen.cpu.emit.steps import POOL, THREADS, TICKS, Emitter
from cellfuse.codegen.cpu.machine import CACHE_LINE, Machine
from cellfuse.codegen.cpu.schedule.packing import Panels
from cellfuse.codegen.cpu.schedule.program import THREADED_CALL, Schedule, code_price
from cellfuse.codegen.kernels import Program, Step, touched
from cellfuse.codegen.memory import MemoryPlan, plan_memory
from cellfuse.codegen.scalars import Buffer
from cellfuse.ir.symbolic import Atom, Dim, bounds, evaluate

_PART_CHARACTERS = 300_000  # which LLVM takes a fraction of a second for


@dataclass(frozen=True)
class Module:
    source: str
    rest: str  # the source without the parts that were taken
    arena: Arena  # a call needs its layout's size, and `SLACK`
    takes_offsets: bool  # those of the layout follow the symbols in the argument, as they are not fixed
    work: Dim  # see `Schedule.work`
    shared_work: Dim
    is_threaded: bool  # whether it calls cellfuse_open, cellfuse_share and cellfuse_close
    timed: tuple[tuple[Step, str], ...]  # when profiling, the steps timed in the global `ticks`, described


def generate(
    program: Program,
    machine: Machine,
    threads: int = 1,
    profile: bool = False,
    take_part: Callable[[str], None] | None = None,
    allocate: Callable[[int], np.ndarray] = lambda size: np.empty(size, np.uint8),
) -> tuple[Module, np.ndarray]:
    """The module, and the bytes of its constants.

    If there is much code, `take_part` is given modules of finished functions, which `Module.rest` then lacks.
    """
    report_stage("choosing schedules")
    constants = [buffer.data for buffer in touched(program.steps)[0] if buffer.data is not None]
    schedule = Schedule(machine, threads, sum(data.nbytes for data in constants), code_price(program))
    steps = schedule.steps(program.steps, is_top=True)
    if schedule.parts and bounds(schedule.shared_work(steps))[1] < THREADED_CALL:
        # Fixed sizes make better tiles than shares do.
        return generate(program, machine, 1, profile, take_part, allocate)
    is_threaded = bool(schedule.parts)
    emitter = Emitter(schedule, profile)
    top = _Top(program, plan_memory(list(schedule.uses(steps)), CACHE_LINE), machine, emitter.declarations)
    taken = 0  # of the functions
    with flushing_denormals(top.f, machine):
        if is_threaded:
            top.pointers[POOL] = top.f.call("cellfuse_open", "ptr", top.argument(THREAD_COUNT, "i64"))
        for number, step in enumerate(steps, 1):
            report_stage(f"writing kernel {number} of {len(steps)}")
            emitter.call_each(top, [step])
            waiting = list(itertools.islice(emitter.functions.items(), taken, None))
            if take_part and sum(len(text) for text, _ in waiting) > _PART_CHARACTERS:
                own = [_named(*x).replace("internal", "hidden", 1) for x in waiting]
                take_part(_source(emitter, [*_declared(emitter, taken), *own]))
                taken += len(waiting)
        if is_threaded:
            top.f.call("cellfuse_close", "void", top.pointers[POOL])
    top.f.line("ret void")
    last = [
        f"{TICKS.name} = global [{len(emitter.timed)} x i64] zeroinitializer\n" * profile,
        # LLVM's time for so many calls in a row grows faster than their number, and they cost little.
        top.f.text(f"void @run({ARGUMENTS}) #0" + " optnone" * bool(schedule.code_price)),
    ]
    functions = list(itertools.starmap(_named, emitter.functions.items()))
    elsewhere = _declared(emitter, taken)
    sources = _source(emitter, [*functions, *last]), _source(emitter, [*elsewhere, *functions[taken:], *last])
    memory, timed = top.memory_plan, tuple(emitter.timed)
    work = schedule.work(steps), schedule.shared_work(steps)
    module = Module(*sources, memory.arena, bool(memory.symbols), *work, is_threaded, timed)
    return module, top.constants(allocate)


def _declared(emitter: Emitter, taken: int) -> list[str]:
    """The functions of earlier parts, which a later loop may call."""
    return [f"declare void @{name}(ptr, i64, i64)" for name in list(emitter.functions.values())[:taken]]


def _named(text: str, name: str) -> str:
    return text.replace("@step", f"@{name}", 1)


def _source(emitter: Emitter, definitions: Sequence[str]) -> str:
    parts = [
        f"{ZEROS.name} = internal global [{ZEROS_BYTES} x i8] zeroinitializer, align {CACHE_LINE}\n",
        *definitions,
        *emitter.declarations.values(),
        'attributes #0 = { noinline nounwind "min-legal-vector-width"="512" }\n',
    ]
    return "\n".join(parts)


def _bytes_of(constant: Buffer) -> np.ndarray:
    return np.ascontiguousarray(constant.data).view(np.uint8)


def _byte_count(constant: Buffer) -> int:
    return int(evaluate(constant.size, {})) * constant.dtype.itemsize


class _Top(Frame):
    """The frame of `run`, which knows where everything is."""

    def __init__(
        self, program: Program, memory_plan: MemoryPlan, machine: Machine, declarations: dict[str, str]
    ) -> None:
        super().__init__(machine, declarations)
        self.memory_plan = memory_plan
        self.tables: dict[Hashable, tuple[int, Buffer]] = {}  # each distinct constant, with its start
        self.starts: dict[Buffer, int] = {}
        self.constant_bytes = 0
        arrays = (THREADS, ERRORS, *program.inputs, *program.outputs)
        numbers = (*program.symbols, *self.memory_plan.symbols)
        self.slots = {item: n for n, item in enumerate([*arrays, *numbers], THREAD_COUNT)}

    def pointer(self, buffer: Buffer) -> Val:
        if buffer in self.pointers:
            return self.pointers[buffer]
        if buffer in self.slots:
            return self.f.word(ARGUMENTS, self.slots[buffer], "ptr")
        if buffer.kind != "constant":
            offset = self.index(self.memory_plan.offsets.get(buffer, 0))
            return self.indices.address(self.argument(ARENA, "ptr"), offset, "i8")
        if buffer not in self.starts:
            key = (
                buffer.key if isinstance(buffer, Panels) else hashlib.sha256(_bytes_of(buffer).data).digest()
            )
            if key not in self.tables:
                self.tables[key] = self.constant_bytes, buffer
                self.constant_bytes += -(-_byte_count(buffer) // CACHE_LINE) * CACHE_LINE
            self.starts[buffer] = self.tables[key][0]
        return self.f.at(self.argument(CONSTANTS, "ptr"), self.starts[buffer], "i8")

    def leaf(self, atom: Atom) -> Affine:
        return self.indices.of(self.argument(self.slots[atom], "i64"), atom.low, atom.high)

    def constants(self, allocate: Callable[[int], np.ndarray]) -> np.ndarray:
        """The bytes of all constants, in order of first use so that the prefetcher runs on into the next."""
        blob, end = allocate(self.constant_bytes + SLACK)[: self.constant_bytes + SLACK], 0
        for start, buffer in self.tables.values():
            blob[end:start], end = 0, start + _byte_count(buffer)
            if isinstance(buffer, Panels):
                buffer.write(blob[start:end])
            else:
                blob[start:end] = _bytes_of(buffer)
        blob[end:] = 0
        return blob
