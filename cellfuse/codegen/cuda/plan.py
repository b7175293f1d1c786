"""From a program to CUDA modules and the plan that launches them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial

from cellfuse.base.memory_report import MemoryReport
from cellfuse.codegen import kernels
from cellfuse.codegen.cuda import library
from cellfuse.codegen.cuda.actions import Action, Candidate, Choice, Limits, Select, Steps, Until
from cellfuse.codegen.cuda.grouping import LoopGroup, Unit, group, spread, steps_of
from cellfuse.codegen.cuda.halves import tolerance_for
from cellfuse.codegen.cuda.large_products import is_large, product_choice
from cellfuse.codegen.cuda.ordered import prefix_kernel, sort_kernel
from cellfuse.codegen.cuda.ragged import after_lengths, where_needed
from cellfuse.codegen.cuda.rows import RowRun, row_kernel
from cellfuse.codegen.cuda.scan.cell import Cell
from cellfuse.codegen.cuda.scan.forms import Form, forms_of
from cellfuse.codegen.cuda.scan.geometry import Geometry
from cellfuse.codegen.cuda.scan.persistent import persistent_actions
from cellfuse.codegen.cuda.scan.recurrence import Recurrence, Schedule
from cellfuse.codegen.cuda.scattering import scatter_kernel, scatter_key
from cellfuse.codegen.cuda.source import ALIGNMENT, CAP, Addresses, Function, HostLoop, Launch, Module
from cellfuse.codegen.cuda.splitting import split_products
from cellfuse.codegen.cuda.sweep import swept_kernel, with_rows_in_registers
from cellfuse.codegen.cuda.tiled import tiled_kernel, tiling_of
from cellfuse.codegen.kernels import Branch, Kernel, Loop, Prefix, Program, Repeat, Sort, Step
from cellfuse.codegen.memory import buffers_of, in_turn, plan_memory
from cellfuse.codegen.scalars import Buffer, Conditions, Substitution
from cellfuse.ir.graph import INT32
from cellfuse.ir.symbolic import Dim, Symbol, evaluate, maximum, minimum

STEPS_IN_A_GRAPH = 64

Enclosing = tuple[HostLoop, ...]
Offers = Callable[[int], Sequence[Candidate]]


class LaunchPlan:
    """A program's CUDA module, where its buffers lie, and the actions that the host takes in one call."""

    def __init__(self, program: Program, limits: Limits) -> None:
        self.limits = limits  # read only when a loop's candidates are listed: the rest suits any GPU
        self.program = program
        steps = spread(after_lengths(self.program.steps, is_large))
        grouped = cache(group)
        self.steps = [
            step for unit in grouped(steps) for step in steps_of(unit)
        ]  # in the order that they run
        self.counters = {
            s: Buffer("temporary", INT32, 1) for s in kernels.all_steps(steps) if isinstance(s, Loop)
        }
        uses = [self._buffers(unit) for unit in in_turn(steps, grouped)]
        self.buffers = list(dict.fromkeys(buffer for buffers in uses for buffer in buffers))
        self.memory = plan_memory(uses, ALIGNMENT)
        constants = [buffer for buffer in self.buffers if buffer.kind == "constant"]
        self.addresses = Addresses(self.program, constants, self.memory.offsets)
        self.module = Module(self.addresses)
        self.entry = self.module.add_entry()
        self.actions = self._actions(self.module, grouped(steps), ())

    def memory_report(self, sizes: Mapping[Symbol, int]) -> MemoryReport:
        arena, weight_bytes = self.memory.arena, evaluate(self.addresses.constant_bytes, {})
        return arena.report(sizes, arena.layout(sizes).size, weight_bytes)

    def _buffers(self, unit: Unit) -> dict[Buffer, str]:
        loops = [step for step in kernels.all_steps(steps_of(unit)) if isinstance(step, Loop)]
        counters = {self.counters[loop]: "".join(loop.origins[-1:]) for loop in loops}
        return {
            buffer: node for step in steps_of(unit) for buffer, node in buffers_of(step).items()
        } | counters

    def _actions(self, module: Module, units: Sequence[Unit], enclosing: Enclosing) -> list[Action]:
        def nested(steps: Sequence[Step]) -> list[Action]:
            return self._actions(module, group(steps), enclosing)

        actions: list[Action] = []
        for unit in units:
            origins = list(dict.fromkeys(o for step in steps_of(unit) for o in getattr(step, "origins", ())))
            match unit:
                case Kernel():
                    actions += self._kernel(module, unit, enclosing)
                case RowRun():
                    actions.append(row_kernel(Function(module, "rows", enclosing, origins), unit))
                case Prefix():
                    actions.append(prefix_kernel(Function(module, "prefix", enclosing, origins), unit))
                case Sort():
                    actions.append(sort_kernel(Function(module, "sort", enclosing, origins), unit))
                case Branch():
                    actions.append(Select(unit.flag, nested(unit.if_true), nested(unit.if_false)))
                case Repeat():
                    actions.append(Until(unit.flag, nested(unit.body)))
                case Loop():
                    actions += self._stepwise(module, unit, enclosing, capped=False)
                case LoopGroup(cells):
                    offers = partial(self._for_cells, cells, enclosing)
                    actions.append(
                        self._choice([x.loop for x in cells], enclosing, offers, cells[0].loop.rows)
                    )
                case Recurrence(loop):
                    offers = partial(self._for_recurrence, unit, enclosing)
                    actions.append(self._choice([loop], enclosing, offers, unit.width))
        return actions

    def _kernel(self, module: Module, kernel: Kernel, enclosing: Enclosing) -> Sequence[Action]:
        def plain(module: Module) -> Sequence[Action]:
            gemm = None if enclosing else library.as_gemm(kernel)
            return [gemm] if gemm else _launches(module, kernel, enclosing)

        if enclosing or module is not self.module:
            return plain(module)
        needed = partial(where_needed, kernel, self.steps)
        choice = product_choice(kernel, self.addresses, lambda: self.limits, plain, needed)
        return [choice] if choice else plain(module)

    def _stepwise(self, module: Module, loop: Loop, enclosing: Enclosing, capped: bool) -> list[Action]:
        """The schedule that suits any loop: its body's launches, once for each step."""
        steps = minimum(loop.steps, CAP.expr) if capped else loop.steps
        ticks = all(isinstance(step, Kernel | Prefix | Sort) for step in loop.body)
        inside = (*enclosing, HostLoop(loop, self.counters[loop], ticks, steps))
        body: list[Action] = []
        if loop.lengths is None:
            body = self._actions(module, group(loop.body), inside)
        else:
            length = loop.length_of(loop.row.expr if loop.row else 0)
            clock = loop.clock(minimum(length, steps), loop.step.expr)
            by_row = Substitution(clock | {loop.time: maximum(clock[loop.time], 0)})
            for kernel in loop.body:
                assert isinstance(kernel, Kernel)
                body += _launches(module, kernel.rewritten(by_row), inside, (clock[loop.remaining],))
        counting = []
        for kind, change in (("restart", "= 0"), ("advance", "+= frame.tick")):
            function = Function(module, kind)
            function.line(f"*{function.pointer(self.counters[loop])} {change};")
            counting.append(function.finish(1, 1))
        setup = self._actions(module, group(loop.setup), enclosing)
        return [*setup, counting[0], Steps(steps, body, counting[1], STEPS_IN_A_GRAPH if ticks else 1)]

    def _choice(self, loops: Sequence[Loop], enclosing: Enclosing, offers: Offers, rows: Dim) -> Choice:
        def plain(margin: int) -> tuple[Module, Sequence[Action]]:
            module = Module(self.addresses)
            return module, [a for loop in loops for a in self._stepwise(module, loop, enclosing, capped=True)]

        state = {buffer for loop in loops for buffer in loop.state}
        writes = tuple(buffer for buffer in kernels.touched(loops)[1] if buffer not in state)
        origins = tuple(dict.fromkeys(origin for loop in loops for origin in loop.origins))
        return Choice(Candidate("stepwise", plain), offers, rows, writes, origins)

    def _for_cells(self, cells: Sequence[Cell], enclosing: Enclosing, rows: int) -> list[Candidate]:
        def persistent(form: Form, geometry: Geometry, margin: int) -> tuple[Module, Sequence[Action]]:
            module = Module(self.addresses)
            fits = [form.fit(cell, geometry, self.limits, margin) for cell in form.cells]
            launches = [fits] if geometry.lanes > 1 else [[fit] for fit in fits]
            actions = [a for x in launches for a in persistent_actions(module, x, enclosing, form.lane)]
            return module, actions + [
                a for x, guard in form.tails for a in _launches(module, x, enclosing, guard)
            ]

        tolerance = tolerance_for(x.fold for cell in cells for phase in cell.phases for x in phase.products)
        candidates = [
            Candidate(
                f"{g}{form.suffix}",
                partial(persistent, form, g),
                g.family + form.suffix,
                cost,
                tolerance if g.tensor else None,
            )
            for form in forms_of(cells, rows)
            for cost, g in form.ranked(form.cells, rows, self.limits)
        ]
        return sorted(candidates, key=lambda candidate: candidate.cost)

    def _for_recurrence(self, recurrence: Recurrence, enclosing: Enclosing, width: int) -> list[Candidate]:
        def build(schedule: Schedule, margin: int) -> tuple[Module, Sequence[Action]]:
            module = Module(self.addresses)
            setup = [launch for kernel in schedule.setup for launch in _launches(module, kernel, enclosing)]
            function = Function(module, schedule.kind, enclosing, recurrence.loop.origins)
            return module, [*setup, schedule.write(function, margin)]

        return [
            Candidate(x.label, partial(build, x), x.kind, x.cycles)
            for x in recurrence.schedules(width, self.limits)
        ]


def _launches(module: Module, kernel: Kernel, enclosing: Enclosing, guard: Conditions = ()) -> list[Launch]:
    """One kernel, at the points where `guard` holds."""

    def named(kind: str) -> Function:
        return Function(module, kind, enclosing, kernel.origins)

    if not guard and (key := scatter_key(kernel)) is not None:
        return [scatter_kernel(named("scatter"), kernel, key)]
    tiling = tiling_of(kernel)
    if tiling is None or (tiling.thin_side and guard):
        return [swept_kernel(named("sweep"), kernel, guard)]
    if tiling.thin_side:
        return [swept_kernel(named("sweep"), with_rows_in_registers(kernel, tiling.thin_side[-1]))]
    if (stages := split_products(module, kernel)) and (partial_tiling := tiling_of(stages[0])):
        partials = tiled_kernel(named("tiled"), stages[0], partial_tiling, guard)
        return [partials, swept_kernel(named("sweep"), stages[1], guard)]
    return [tiled_kernel(named("tiled"), kernel, tiling, guard)]


def choices(actions: Sequence[Action]) -> Iterator[Choice]:
    for action in actions:
        match action:
            case Choice():
                yield action
            case Select(_, if_true, if_false):
                yield from choices([*if_true, *if_false])
            case Steps(body=body) | Until(body=body):
                yield from choices(body)
