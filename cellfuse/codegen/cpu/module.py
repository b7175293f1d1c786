"""A whole program as one LLVM module, whose function `run` is the model."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from cellfuse.codegen.cpu.access import ZEROS, ZEROS_BYTES
from cellfuse.codegen.cpu.builder import Function, Val, constant
from cellfuse.codegen.cpu.frame import ARGUMENTS, ERRORS, Frame
from cellfuse.codegen.cpu.indices import Affine, difference, fixed
from cellfuse.codegen.cpu.machine import CACHE_LINE, Machine
from cellfuse.codegen.cpu.nests import emit_kernel, emit_prefix
from cellfuse.codegen.cpu.plan import Plan
from cellfuse.codegen.cpu.sorting import emit_sort
from cellfuse.codegen.kernels import Branch, Kernel, Loop, Prefix, Program, Repeat, Sort, Step
from cellfuse.codegen.memory import buffers_of, plan_memory
from cellfuse.codegen.scalars import Buffer
from cellfuse.ir.symbolic import Atom, Dim, bounds

# `run` takes a table of words: these, then a pointer for each input and output, then each symbol's value.
ARENA, CONSTANTS, ERROR_WORDS, FIRST_ARRAY = range(4)
SLACK = 1024  # bytes past the arena and the constants that a vector load may touch


@dataclass(frozen=True)
class Module:
    source: str
    constants: np.ndarray  # bytes
    arena_bytes: Dim
    cycles: float  # a rough estimate for the likely sizes
    timed: tuple[Step, ...]  # when profiling, the steps whose cycle counts follow the error words


def generate(program: Program, machine: Machine, profile: bool = False) -> Module:
    plan = Plan(machine)
    steps = plan.steps(program.steps)
    emitter = _Emitter(plan, profile)
    top = _Top(program, steps, machine, emitter.declarations)
    with flushing_denormals(top.f, machine):
        emitter.call_each(top, steps)
    top.f.line("ret void")
    parts = [
        f"{ZEROS.name} = internal global [{ZEROS_BYTES} x i8] zeroinitializer, align {CACHE_LINE}\n",
        *(text.replace("@step", f"@{name}", 1) for text, name in emitter.functions.items()),
        top.f.text(f"void @run({ARGUMENTS}) #0"),
        *(line for line in emitter.declarations.values() if line),
        'attributes #0 = { noinline nounwind "min-legal-vector-width"="512" }\n',
    ]
    arena = top.memory_plan.size + SLACK
    return Module("\n".join(parts), top.constants(), arena, plan.cycles(steps), tuple(emitter.timed))


@contextmanager
def flushing_denormals(f: Function, machine: Machine) -> Iterator[None]:
    """State decays in silence, and many processors take a hundred cycles over each denormal."""
    if machine.is_x86:
        saved, changed = f.stack("i32"), f.stack("i32")
        f.call("llvm.x86.sse.stmxcsr", "void", saved)
        f.store(f.op("or", f.op("and", f.load(saved, "i32"), 0x3F), 0x9FC0), changed)
        f.call("llvm.x86.sse.ldmxcsr", "void", changed)
        yield
        f.call("llvm.x86.sse.ldmxcsr", "void", saved)
    elif machine.is_arm:
        saved = f.call("llvm.aarch64.get.fpcr", "i64")
        f.call("llvm.aarch64.set.fpcr", "void", constant(1 << 24))
        yield
        f.call("llvm.aarch64.set.fpcr", "void", saved)
    else:
        yield


class _Top(Frame):
    """The frame of `run`, which knows where everything is."""

    def __init__(
        self, program: Program, steps: Sequence[Step], machine: Machine, declarations: dict[str, str]
    ) -> None:
        super().__init__(machine, declarations)
        self.memory_plan = plan_memory([buffers_of(step) for step in steps], CACHE_LINE)
        self.tables: dict[bytes, int] = {}
        self.constant_bytes = 0
        arrays = (ERRORS, *program.inputs, *program.outputs)
        self.slots = {item: n for n, item in enumerate([*arrays, *program.symbols], ERROR_WORDS)}

    def pointer(self, buffer: Buffer) -> Val:
        if buffer in self.slots:
            return self.f.word(ARGUMENTS, self.slots[buffer], "ptr")
        if buffer.data is None:
            offset = self.index(self.memory_plan.offsets.get(buffer, 0))
            return self.indices.address(self.argument(ARENA, "ptr"), offset, "i8")
        contents = buffer.data.tobytes()
        if contents not in self.tables:
            self.tables[contents] = self.constant_bytes
            self.constant_bytes += -(-len(contents) // CACHE_LINE) * CACHE_LINE
        return self.f.at(self.argument(CONSTANTS, "ptr"), self.tables[contents], "i8")

    def leaf(self, atom: Atom) -> Affine:
        return self.indices.of(self.argument(self.slots[atom], "i64"), atom.low, atom.high)

    def constants(self) -> np.ndarray:
        """In the order of their first use, so that the processor's prefetcher runs on into the next."""
        blob = np.zeros(self.constant_bytes + SLACK, np.uint8)
        for contents, start in self.tables.items():
            blob[start : start + len(contents)] = np.frombuffer(contents, np.uint8)
        return blob


class _Emitter:
    def __init__(self, plan: Plan, profile: bool) -> None:
        self.plan, self.machine, self.profile = plan, plan.machine, profile
        self.declarations: dict[str, str] = {}
        self.functions: dict[str, str] = {}  # from text to name
        self.timed: list[Step] = []

    def call_each(self, frame: Frame, steps: Sequence[Step]) -> None:
        """Each step is a function of its own: LLVM's time grows faster than a function's size."""
        for step in steps:
            if isinstance(step, Branch | Repeat):
                self._choose(frame, step, self.call_each)
            else:
                with self._timing(frame, step):
                    frame.f.call_pointer(*self._function_of(frame, step))

    def _function_of(self, caller: Frame, step: Step) -> tuple[Val, str, Val]:
        frame = Frame(self.machine, self.declarations)
        self.inline(frame, [step])
        frame.f.line("ret void")
        text = frame.f.text(f"internal void @step({ARGUMENTS}) #0")
        name = self.functions.setdefault(text, f"step{len(self.functions)}")
        return Val(f"@{name}", "ptr"), "void", caller.f.table([find(caller) for find in frame.captured])

    @contextmanager
    def _timing(self, frame: Frame, step: Step) -> Iterator[None]:
        if not self.profile:
            yield
            return
        f, position = frame.f, 2 + len(self.timed)
        self.timed.append(step)
        start = f.call("llvm.readcyclecounter", "i64")
        yield
        elapsed, counter = f.op("sub", f.call("llvm.readcyclecounter", "i64"), start), frame.pointer(ERRORS)
        f.store(f.op("add", f.word(counter, position), elapsed), f.at(counter, position))

    def inline(self, frame: Frame, steps: Sequence[Step], backwards: Val | None = None) -> None:
        for step in steps:
            match step:
                case Kernel():
                    nest = self.plan.nests[step]
                    # Weights that overflow a cache are swept to and fro, so that their end is still there.
                    emit_kernel(
                        frame, nest, None, backwards if nest.weight_bytes > self.machine.l1_bytes else None
                    )
                case Prefix():
                    emit_prefix(frame, step, self.plan.nests[step])
                case Sort():
                    emit_sort(frame, step)
                case Loop():
                    self._loop(frame, step)
                case _:
                    self._choose(frame, step, self.inline)

    def _choose(
        self, frame: Frame, step: Branch | Repeat, emit: Callable[[Frame, Sequence[Step]], None]
    ) -> None:
        f = frame.f

        def flag() -> Val:
            return f.op("icmp ne", f.load(frame.pointer(step.flag), "i8"), 0)

        if isinstance(step, Branch):
            chosen = flag()
            for condition, side in ((chosen, step.if_true), (f.op("xor", chosen, True), step.if_false)):
                with f.when(condition):
                    emit(frame, side)
            return
        with f.repeat(enter=flag()) as region:
            emit(frame, step.body)
            # After a failed check, the values that would end the loop mean nothing.
            region.again = f.op("and", flag(), f.op("icmp eq", f.word(frame.pointer(ERRORS), 0), 0))

    def _loop(self, frame: Frame, loop: Loop) -> None:
        f, ix, ragged = frame.f, frame.indices, self.plan.ragged.get(loop)
        self.inline(frame, loop.setup)

        def length_at(rank: Val | int) -> Val:
            assert loop.lengths
            return f.word(
                frame.pointer(loop.lengths), f.word(frame.pointer(ragged.order), rank) if ragged else 0
            )

        steps = ix.of(length_at(0), 0, bounds(loop.steps)[1]) if loop.lengths else frame.index(loop.steps)
        buffers = [buffer for pair in loop.swaps for buffer in pair]
        outside = [frame.pointer(buffer) for buffer in buffers]
        rows = [ix.value(frame.index(loop.rows))] if ragged else []
        with ix.loop(fixed(0), steps, 1, [*outside, *rows]) as (step, region):
            remaining = difference(steps, step).plus(-1)
            frame.atoms |= {
                loop.step: step,
                loop.remaining: remaining,
                loop.time: remaining if loop.reverse else step,
            }
            frame.pointers.update(zip(buffers, region.values, strict=False))
            if ragged:
                with f.repeat(region.values[-1:]) as dropping:
                    last = f.op("sub", dropping.values[0], 1)
                    dropping.again, dropping.values = (
                        f.op("icmp sle", length_at(last), ix.value(step)),
                        [last],
                    )
                rows = [f.op("add", dropping.values[0], 1)]
                frame.atoms[ragged.active] = ix.of(rows[0], 1, ragged.active.high)
            self.inline(frame, loop.body, f.convert("trunc", ix.value(step), "i1"))
            region.values = [region.values[n ^ 1] for n in range(len(buffers))] + rows
        frame.pointers.update(zip(buffers, outside, strict=True))
