"""Emits a planned program's steps: their functions, loops and branches, and their hand-over to threads."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import takewhile

from cellfuse.codegen.cpu.emit.blocks import Share
from cellfuse.codegen.cpu.emit.builder import Val, constant
from cellfuse.codegen.cpu.emit.frame import ARGUMENTS, ERRORS, Frame
from cellfuse.codegen.cpu.emit.indices import Affine, difference, fixed
from cellfuse.codegen.cpu.emit.likeness import Likeness
from cellfuse.codegen.cpu.emit.nests import emit_kernel, emit_prefix
from cellfuse.codegen.cpu.emit.sorting import emit_sort
from cellfuse.codegen.cpu.emit.tile import Point, Tile
from cellfuse.codegen.cpu.schedule.loops import PART, PARTS, Rows, late_size
from cellfuse.codegen.cpu.schedule.program import Schedule
from cellfuse.codegen.kernels import Branch, Kernel, Loop, Prefix, Repeat, Sort, Step
from cellfuse.codegen.scalars import Buffer
from cellfuse.ir.graph import INT64
from cellfuse.ir.scope import Scope
from cellfuse.ir.symbolic import Atom, Dim, bounds, leaves

TICKS = Val("@ticks", "ptr")
THREADS = Scope().symbol("threads", 1, high=PARTS.high)  # that this call may use
POOL = Buffer("pool", INT64, 0)  # the threads' mailboxes, or null if the caller must do every part itself
_BACKWARDS = late_size("backwards", 0, 1)
_PART, _PARTS = Val("%part", "i64"), Val("%parts", "i64")


class Emitter:
    def __init__(self, schedule: Schedule, profile: bool) -> None:
        self.schedule, self.machine, self.profile = schedule, schedule.machine, profile
        self.declarations: dict[str, str] = {}
        self.functions: dict[str, str] = {}  # from text to name
        self._written: dict[Hashable, tuple[Val, list[Buffer | Atom | int]]] = {}  # by likeness
        self.timed: list[tuple[Step, str]] = []

    def call_each(self, frame: Frame, steps: Sequence[Step]) -> None:
        """Calls one function for each step, since LLVM's time grows faster than a function's size."""
        for step in steps:
            if isinstance(step, Branch | Repeat):
                self._choose(frame, step, self.call_each)
            else:
                with self._timing(frame, step):
                    self._call(frame, step, False)

    def _function(self, step: Step, in_loop: bool) -> tuple[Val, list[Buffer | Atom]]:
        """The step's function, and what it takes from its caller."""
        likeness = Likeness(step, self.schedule)
        if (key := (in_loop, likeness.key)) not in self._written:
            frame = Frame(self.machine, self.declarations)
            frame.atoms |= {
                x: frame.indices.of(value, x.low, x.high) for x, value in ((PART, _PART), (PARTS, _PARTS))
            }
            self._emit(frame, step, in_loop)
            frame.f.line("ret void")
            text = frame.f.text(f"internal void @step({ARGUMENTS}, {_PART}, {_PARTS}) #0")
            function = Val("@" + self.functions.setdefault(text, f"step{len(self.functions)}"), "ptr")
            self._written[key] = function, [likeness.numbers.get(x, x) for x in frame.captured]
        function, captured = self._written[key]
        return function, [likeness.items[x] if isinstance(x, int) else x for x in captured]

    def _call(self, caller: Frame, step: Step, in_loop: bool) -> None:
        (function, captured), ix = self._function(step, in_loop), caller.indices
        arguments = caller.f.passed(list(map(caller.word_for, captured)))
        if step in self.schedule.parts:
            parts = ix.binary("min", caller.index(self.schedule.parts[step]), caller.leaf(THREADS))
            parts = ix.binary("max", parts, fixed(1))
            caller.f.call(
                "cellfuse_share", "void", caller.pointer(POOL), function, arguments, ix.value(parts)
            )
        else:
            caller.f.call_pointer(function, "void", arguments, constant(0), constant(1))

    @contextmanager
    def _timing(self, frame: Frame, step: Step) -> Iterator[None]:
        if not self.profile:
            yield
            return
        f, position = frame.f, len(self.timed)
        self.timed.append((step, self.schedule.describe(step)))
        clock = "llvm.readcyclecounter" if self.machine.is_x86 else "llvm.readsteadycounter"
        start = f.call(clock, "i64")
        yield
        elapsed = f.op("sub", f.call(clock, "i64"), start)
        f.store(f.op("add", f.word(TICKS, position), elapsed), f.at(TICKS, position))

    def _inline(self, frame: Frame, steps: Sequence[Step], in_loop: bool = False) -> None:
        for step in steps:
            (self._call if step in self.schedule.parts else self._emit)(frame, step, in_loop)

    def _emit(self, frame: Frame, step: Step, in_loop: bool) -> None:
        match step:
            case Kernel():
                self._kernel(frame, step, in_loop)
            case Prefix():
                emit_prefix(frame, step, self.schedule.nests[step])
            case Sort():
                emit_sort(frame, step, self.schedule.sorted_counts.get(step, step.length))
            case Loop() if step in self.schedule.together:
                for number, loop in enumerate(step.body):
                    turn = difference(frame.index(number % PARTS.expr), frame.leaf(PART))
                    with frame.f.when(frame.f.op("icmp eq", frame.indices.value(turn), 0)):
                        self._call(frame, loop, False)
            case Loop():
                self._loop(frame, step)
            case _:
                self._choose(frame, step, self._inline)

    def _load_counts(self, frame: Frame, extents: Sequence[Dim]) -> None:
        for size, (scalar, _) in self.schedule.counts.items():
            if any(size in leaves(extent) for extent in extents):
                frame.atoms[size] = frame.indices.of(
                    Tile(frame).value(scalar, Point({})), size.low, size.high
                )

    def _kernel(self, frame: Frame, kernel: Kernel, in_loop: bool) -> None:
        nest, shared, backwards = self.schedule.nests[kernel], None, None
        self._load_counts(
            frame, [axis.extent for axes in (kernel.axes, *kernel.fold_groups()) for axis in axes]
        )
        if kernel in self.schedule.split:
            shared = self.schedule.split[kernel], Share(frame.leaf(PART), frame.leaf(PARTS))
        # Weights that overflow a cache are swept to and fro, so that their end is still there.
        if in_loop and nest.weight_bytes > self.machine.l1_bytes:
            backwards = frame.f.op("icmp ne", frame.indices.value(frame.leaf(_BACKWARDS)), 0)
        emit_kernel(frame, nest, shared, backwards)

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
        f, ix, rows = frame.f, frame.indices, self.schedule.rows.get(loop)
        if rows:
            frame.atoms[rows.active] = frame.index(rows.count)
        self._inline(frame, loop.setup)
        self._load_counts(frame, [loop.steps])
        named = self.schedule.named.get(loop.step, {})
        _work_out(frame, dict(takewhile(lambda item: loop.step not in leaves(item[1]), named.items())))
        steps, active = frame.index(loop.steps), []
        if rows and rows.length:
            steps, active = _data_index(frame, rows.length(0)), [ix.value(frame.leaf(rows.active))]
        elif loop.lengths:
            steps = ix.of(f.word(frame.pointer(loop.lengths), 0), 0, bounds(loop.steps)[1])
        buffers = [buffer for pair in loop.swaps for buffer in pair]
        outside, atoms = [frame.pointer(buffer) for buffer in buffers], dict(frame.atoms)
        with ix.loop(fixed(0), steps, 1, [*outside, *active]) as (step, region):
            remaining = difference(steps, step).plus(-1)
            frame.atoms |= {
                loop.step: step,
                loop.remaining: remaining,
                _BACKWARDS: ix.binary("mod", step, fixed(2)),
            }
            frame.atoms[loop.time] = remaining if loop.reverse else step
            _work_out(frame, named)
            frame.pointers.update(zip(buffers, region.values, strict=False))
            if rows and active:
                active = [_drop_ended(frame, rows, region.values[-1], step)]
                frame.atoms[rows.active] = ix.of(active[0], 1, rows.active.high)
            self._inline(frame, loop.body, True)
            region.values = [region.values[n ^ 1] for n in range(len(buffers))] + active
        frame.pointers.update(zip(buffers, outside, strict=True))
        frame.atoms |= atoms


def _work_out(frame: Frame, named: Mapping[Atom, Dim]) -> None:
    for symbol, formula in named.items():
        frame.atoms[symbol] = frame.indices.of(
            frame.indices.value(frame.index(formula)), symbol.low, symbol.high
        )


def _data_index(frame: Frame, value: Dim) -> Affine:
    return Tile(frame).index(value, Point({}))


def _drop_ended(frame: Frame, rows: Rows, active: Val, step: Affine) -> Val:
    """How many rows take this step. The longest does, so there is at least one."""
    assert rows.length
    f, ix = frame.f, frame.indices
    with f.repeat([active]) as dropping:
        last = f.op("sub", dropping.values[0], 1)
        frame.atoms[rows.active] = ix.of(last, 0, rows.active.high)
        length = _data_index(frame, rows.length(rows.active.expr))
        dropping.again, dropping.values = ix.holds([difference(step, length)]), [last]
    return f.op("add", dropping.values[0], 1)
