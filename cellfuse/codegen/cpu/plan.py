"""Schedules every kernel of a program, and adds the steps that the schedules need."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from cellfuse.codegen import scalars
from cellfuse.codegen.cpu.machine import Machine
from cellfuse.codegen.cpu.packing import pack
from cellfuse.codegen.cpu.schedule import Nest, Surroundings, likely, schedule
from cellfuse.codegen.kernels import Branch, Kernel, Loop, Prefix, Repeat, Sort, Step, all_steps, touched
from cellfuse.codegen.scalars import Buffer, Substitution
from cellfuse.ir.graph import INT64
from cellfuse.ir.scope import Scope
from cellfuse.ir.symbolic import Symbol, Var, bounds


@dataclass(frozen=True)
class Ragged:
    """A loop's kernels run over the first `active` rows in `order`, which has the longest first."""

    order: Buffer
    active: Symbol


@dataclass
class Plan:
    machine: Machine
    nests: dict[Kernel | Prefix, Nest] = field(default_factory=dict)
    ragged: dict[Loop, Ragged] = field(default_factory=dict)

    def steps(self, steps: Sequence[Step]) -> tuple[Step, ...]:
        return tuple(new for step in steps for new in self._step(step))

    def _step(self, step: Step) -> list[Step]:
        match step:
            case Kernel():
                return self._kernel(step, Surroundings())
            case Prefix():
                nest = schedule(replace(step.kernel, serial=(step.along,)), self.machine, Surroundings())
                self.nests[step] = nest
            case Loop():
                return self._loop(step)
            case Branch(flag, if_true, if_false):
                return [Branch(flag, self.steps(if_true), self.steps(if_false))]
            case Repeat(flag, body):
                return [Repeat(flag, self.steps(body))]
        return [step]

    def _kernel(self, kernel: Kernel, around: Surroundings) -> list[Step]:
        """The copies of its operands, then the kernel."""
        nest, copies = pack(schedule(kernel, self.machine, around), self.machine)
        self.nests[nest.kernel] = nest
        return [*self.steps([replace(copy, origins=kernel.origins) for copy in copies]), nest.kernel]

    def _loop(self, loop: Loop) -> list[Step]:
        before: list[Step] = []
        ragged = None
        if loop.lengths and loop.row:
            active = Scope().symbol("active", likely(loop.rows), high=bounds(loop.rows)[1])
            ragged = Ragged(Buffer("temporary", INT64, loop.rows), active)
            before.append(Sort(loop.lengths, ragged.order, 1, loop.rows, True, loop.origins))
            loop = _by_length(loop, ragged)
        written = frozenset([*touched([loop])[1], *loop.state])
        around = Surroundings(
            max(likely(loop.steps), 2), written, frozenset([loop.step, loop.time, loop.remaining])
        )
        body: list[Step] = []
        for step in loop.body:
            if isinstance(step, Kernel):
                *copies, kernel = self._kernel(step, around)
                before += copies
                body.append(kernel)
            else:
                body += self._step(step)
        loop = replace(loop, setup=self.steps(loop.setup), body=tuple(body))
        if ragged:
            loop = replace(loop, state=(*loop.state, ragged.order))
            self.ragged[loop] = ragged
        return [*before, loop]

    def cycles(self, steps: Sequence[Step]) -> float:
        total = 0.0
        for step in steps:
            if isinstance(step, Loop):
                total += self.cycles(step.setup) + likely(step.steps) * self.cycles(step.body)
            else:
                total += sum(
                    self.nests[x].cycles for x in all_steps([step]) if isinstance(x, Kernel | Prefix)
                )
        return total


def _by_length(loop: Loop, ragged: Ragged) -> Loop:
    assert loop.row and loop.lengths
    rank = Var("rank", ragged.active.expr)
    row = scalars.as_index(scalars.load(ragged.order, rank.expr), loop.rows)
    length = scalars.as_index(scalars.load(loop.lengths, row), loop.steps + 1)
    change = Substitution({loop.row: row, **loop.clock(length, loop.step.expr)})
    kernels = [step for step in loop.body if isinstance(step, Kernel)]
    return replace(loop, body=tuple(x.rewritten(change, (rank, *x.axes[1:])) for x in kernels))
