"""Schedules every kernel of a program, adds the steps that the schedules need, and shares out the work."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from cellfuse.codegen.cpu.machine import LEAST_PART, Machine
from cellfuse.codegen.cpu.schedule import loops
from cellfuse.codegen.cpu.schedule.chunks import Chunker, without_tails
from cellfuse.codegen.cpu.schedule.long_sums import in_pieces
from cellfuse.codegen.cpu.schedule.nest import Nest, Surroundings, has_long_lines
from cellfuse.codegen.cpu.schedule.packing import pack
from cellfuse.codegen.cpu.schedule.padding import Counts, without_padding
from cellfuse.codegen.cpu.schedule.tiling import choose_nest, compact_nest
from cellfuse.codegen.cpu.schedule.winograd import Winograd
from cellfuse.codegen.kernels import (
    Branch,
    Kernel,
    Loop,
    Prefix,
    Program,
    Repeat,
    Sort,
    Step,
    all_steps,
    nested,
    touched,
    with_nested,
)
from cellfuse.codegen.memory import buffers_of, in_turn
from cellfuse.codegen.scalars import Buffer
from cellfuse.ir.graph import INT64
from cellfuse.ir.scope import estimate
from cellfuse.ir.symbolic import (
    Atom,
    Dim,
    Var,
    bounds,
    leaves,
    maximum,
    minimum,
    product,
    stride,
    substitute,
    total,
)

CYCLE = 256  # units of work, which is counted in integers
THREADED_CALL = 600_000 * CYCLE  # of shared work: less does not make up for waking a thread
_PART = LEAST_PART * CYCLE
_PART_OF_A_STEP = 5_000 * CYCLE  # less, since each thread keeps its weights from step to step
_LATENCY_BOUND = 16 << 10  # bytes of weights up to which a step mostly waits for its own results
_ROWS_A_THREAD = 4
_STRIP = 8  # vectors of running sums that advance together
_MANY_KERNELS, _MANY_CYCLES = 200, 1e8  # of a program that takes seconds to compile, and is no quick stream
_SHARE_AN_INSTRUCTION = 1.5e-6  # of such a program's time, which makes a few percent in all


def code_price(program: Program) -> float:
    """The cycles that an instruction must save, if the program is so long that compiling it matters."""
    kernels = [step for step in program.steps if isinstance(step, Kernel)]
    if len(kernels) <= _MANY_KERNELS:
        return 0
    cycles = sum(estimate(x.points) * (estimate(x.fold_terms) + 8) for x in kernels) / 32
    return cycles * _SHARE_AN_INSTRUCTION if cycles > _MANY_CYCLES else 0


@dataclass
class Schedule:
    """How a program runs on one machine: each kernel's loop nest, and which steps threads share."""

    machine: Machine
    threads: int
    constant_bytes: int  # of the whole program
    code_price: float = 0
    nests: dict[Kernel | Prefix, Nest] = field(default_factory=dict)
    rows: dict[Loop, loops.Rows] = field(default_factory=dict)
    counts: Counts = field(default_factory=dict)
    guesses: dict[Atom, Dim] = field(default_factory=lambda: {loops.PART: 0, loops.PARTS: 1})
    parts: dict[Step, Dim] = field(default_factory=dict)  # the most threads that a step can keep busy
    split: dict[Kernel, Var] = field(default_factory=dict)
    sorted_counts: dict[Sort, Dim] = field(default_factory=dict)  # where only the first are read
    together: set[Loop] = field(default_factory=set)  # of one step, whose body is loops for a thread each
    rings: set[Buffer] = field(default_factory=set)  # see `Chunker`
    named: dict[Var, dict[Atom, Dim]] = field(default_factory=dict)  # likewise
    compact: set[Kernel] = field(default_factory=set)  # see `compact_nest`

    def steps(self, steps: Sequence[Step], shared: bool = True, is_top: bool = False) -> tuple[Step, ...]:
        """The steps as they will run, with copies and sorts added. Threads take part only if `shared`."""
        shared &= self.threads > 1
        sorts = [step for step in all_steps(steps) if is_top and isinstance(step, Sort)]
        self.sorted_counts |= {sort: _sorted_count(sort, steps) for sort in sorts}
        steps = without_padding(without_tails(steps) if is_top else steps, self.counts)
        self.guesses |= {symbol: guess for symbol, (_, guess) in self.counts.items()}
        chunker = Chunker(steps if is_top else (), self.machine, self.threads, self.guesses)
        steps = _interleaved(chunker.before_loops(steps) if is_top else steps)
        groups = loops.side_by_side(steps, lambda group, new: shared and self._can_pair([*group, new]))
        planned: list[Step] = []
        for are_kernels, run in itertools.groupby(
            groups, lambda group: is_top and isinstance(group[0], Kernel)
        ):
            if are_kernels:
                kernels = [group[0] for group in run if isinstance(group[0], Kernel)]
                run = ([step] for step in self._of_kernels(kernels, chunker))
            self.named |= chunker.named
            for group in run:
                if len(group) > 1:
                    planned += self._side_by_side([self._step(loop, False) for loop in group])
                elif group[0] in chunker.chains:
                    planned += self._step(group[0], False)
                    self._share(planned[-1], self.work(planned[-1:]) // _PART if shared else 1)
                else:
                    planned += self._step(group[0], shared)
        self.rings |= chunker.rings
        return tuple(planned)

    def _of_kernels(self, kernels: Sequence[Kernel], chunker: Chunker) -> list[Step]:
        """Kernels of the top level in pieces, and their convolutions with fewer multiplications."""
        winograd, steps = Winograd(self.machine, self.threads, self.counts), chunker.between_kernels(kernels)
        for n, step in enumerate(steps):
            if isinstance(step, Loop):
                is_dealt = step in chunker.chains
                body = winograd.rewritten(
                    step.body, chunker.rings.__contains__, "part" if is_dealt else "piece"
                )
                steps[n] = loop = replace(step, body=tuple(body))
                chunker.chains |= {loop} if is_dealt else set()
        steps = winograd.rewritten(steps, lambda buffer: chunker.stays_within(buffer, kernels), "top")
        self.guesses |= winograd.guesses
        self.named |= winograd.named
        self.compact |= winograd.compact
        chunker.chains |= winograd.dealt
        return steps

    def uses(self, steps: Sequence[Step]) -> Iterator[dict[Buffer, str]]:
        """The buffers that must exist at each moment. Rings take turns, unless threads share the pieces."""
        for step in in_turn(steps, list):
            buffers = buffers_of(step)
            if isinstance(step, Loop) and step not in self.parts and not self.rings.isdisjoint(buffers):
                lasting = {buffer: node for buffer, node in buffers.items() if buffer not in self.rings}
                yield from (buffers_of(inner) | lasting for inner in step.body)
            else:
                yield buffers

    def _step(self, step: Step, shared: bool) -> list[Step]:
        match step:
            case Kernel() if pieces := in_pieces(step, self.machine):
                self.guesses |= {loop.step: 0 for loop in pieces if isinstance(loop, Loop)}
                return [planned for piece in pieces for planned in self._step(piece, shared)]
            case Kernel():
                return self._kernel(step, Surroundings(code_price=self.code_price), _PART if shared else None)
            case Prefix():
                self.nests[step] = _prefix_nest(step, self.machine)
            case Loop():
                return self._loop(step, shared)
        return [with_nested(step, lambda inner: self.steps(inner, shared))]

    def _kernel(self, kernel: Kernel, around: Surroundings, part: int | None) -> list[Step]:
        """The copies of its operands, then the kernel. `part` is the least work for a thread."""
        choose = compact_nest if kernel in self.compact else choose_nest
        nest, copies = pack(choose(kernel, self.machine, around), self.machine)
        rivals = nest.weight_bytes // 2 if around.repeats > 1 else self.constant_bytes  # for the cache
        nest = replace(
            nest,
            has_cold_weights=rivals > self.machine.l2_bytes and nest.weight_bytes > self.machine.l1_bytes,
        )
        self.nests[nest.kernel] = nest
        blocks = {
            a: estimate(a.extent) // sizes[0] for a, sizes in nest.blocks.items() if a not in kernel.serial
        }
        if part and blocks:
            enough = (a for a, n in blocks.items() if n % self.threads == 0 < n or n >= 4 * self.threads)
            axis = next(enough, max(blocks, key=blocks.__getitem__))
            most = substitute(axis.extent, self.guesses) // nest.blocks[axis][0]
            if self._share(nest.kernel, minimum(self.work([nest.kernel]) // part, most)):
                self.split[nest.kernel] = axis
        before = self.steps([replace(copy, origins=kernel.origins) for copy in copies], bool(part))
        return [*before, nest.kernel]

    def _share(self, step: Step, parts: Dim) -> bool:
        if not isinstance(parts, int) or parts > 1:
            self.parts[step] = parts
        return step in self.parts

    def _loop(self, loop: Loop, shared: bool) -> list[Step]:
        before: list[Step] = []
        by_rows = shared and self._shares_rows(loop)
        order = rows = None
        if loop.lengths and loop.row:
            order = Buffer("temporary", INT64, loop.rows)
            before.append(Sort(loop.lengths, order, 1, loop.rows, True, loop.origins))
        if order or by_rows:
            loop, rows = loops.by_rank(loop, order, self.threads if by_rows else 1)
            self.guesses[rows.active] = loop.rows
        written = frozenset([*touched([loop])[1], *loop.state])
        clock = frozenset([loop.step, loop.time, loop.remaining, loops.PART, *self.named.get(loop.step, ())])
        around = Surroundings(max(estimate(loop.steps), 2), written, clock, self.code_price)
        body: list[Step] = []
        for step in _interleaved(loop.body):
            if isinstance(step, Kernel):
                *copies, kernel = self._kernel(
                    step, around, _PART_OF_A_STEP if shared and not by_rows else None
                )
                before += copies
                body.append(kernel)
            else:
                body += self._step(step, shared)
        state = (*loop.state, order) if order else loop.state
        loop = replace(loop, setup=self.steps(loop.setup, False), body=tuple(body), state=state)
        if rows:
            self.rows[loop] = rows
        if by_rows:
            self.parts[loop] = minimum(self.work([loop]) // _PART, loop.rows // 2)
        return [*before, loop]

    def _shares_rows(self, loop: Loop) -> bool:
        """Whether threads should divide the rows. They then never wait, but each reads all the weights."""
        weights, rows = _weight_bytes(loop), estimate(loop.rows)
        if not loop.row or (isinstance(loop.rows, int) and rows < 4):
            return False
        many = rows >= _ROWS_A_THREAD * self.threads and weights < self.machine.l2_bytes * 3 // 4
        return many or weights < 4 * self.machine.l1_bytes

    def _can_pair(self, group: Sequence[Loop]) -> bool:
        """Whether each loop should get one thread. Not if rows or units can keep more threads busy."""
        for outer in group:
            loop = next((x for x in outer.body if isinstance(x, Loop)), outer)  # if it runs in pieces
            weights = _weight_bytes(loop)
            by_units = weights > self.machine.l2_bytes * 3 // 4 / (self.threads // 2)
            if by_units or (self._shares_rows(loop) and estimate(loop.rows) >= 2 * _ROWS_A_THREAD):
                return False
        return len(group) <= self.threads

    def _side_by_side(self, planned: Sequence[Sequence[Step]]) -> list[Step]:
        body = [steps[-1] for steps in planned]
        origins = dict.fromkeys(origin for step in body if isinstance(step, Loop) for origin in step.origins)
        both = loops.over_pieces(Var("once", 1), body, tuple(origins))
        self.together.add(both)
        self.parts[both] = minimum(self.work(body) // _PART, len(body))
        return [*(step for steps in planned for step in steps[:-1]), both]

    def work(self, steps: Sequence[Step]) -> Dim:
        """A rough count of cycles, times `CYCLE`."""
        return total(map(self._work, steps))

    def shared_work(self, steps: Sequence[Step]) -> Dim:
        """The part of `work` that more threads would shorten."""
        amounts = []
        for step in steps:
            if step in self.parts:
                amounts.append(self._work(step) * minimum(maximum(self.parts[step] - 1, 0), 1))
            else:
                repeats = substitute(step.steps, self.guesses) if isinstance(step, Loop) else 1
                amounts.append(repeats * self.shared_work(nested(step)))
        return total(amounts)

    def _work(self, step: Step) -> Dim:
        match step:
            case Loop():
                return self.work(step.setup) + substitute(step.steps, self.guesses) * self.work(step.body)
            case Branch():
                return self.work(step.if_true + step.if_false)
            case Repeat():
                return self.work(step.body) + THREADED_CALL  # nobody knows, but it may be long
            case Sort():
                return step.rows * step.length * 100 * CYCLE
        nest = self.nests[step]
        size = nest.kernel.points * (nest.kernel.fold_terms + 1)
        if isinstance(size, int):
            return int(nest.cycles * CYCLE)
        return substitute(size, self.guesses) * math.ceil(nest.cycles * CYCLE / max(estimate(size), 1))

    def describe(self, step: Step) -> str:
        """A step's sizes and schedule in one line."""
        if isinstance(step, Loop):
            inside = "; ".join(map(self.describe, step.body))
            text = inside if step in self.together else f"{step.steps} steps of {inside}"
        else:
            text = str(self.nests[step]) if isinstance(step, Kernel | Prefix) else type(step).__name__.lower()
        return "shared " * (step in self.parts) + text


def _prefix_nest(prefix: Prefix, machine: Machine) -> Nest:
    serial = prefix.kernel.axes if has_long_lines(prefix) else (prefix.along,)
    nest = choose_nest(replace(prefix.kernel, serial=serial), machine, Surroundings())
    if nest.lane and isinstance(nest.lane.extent, int) and stride(prefix.store.offset, nest.lane) == 1:
        # A narrow strip would use a few cache lines of each row, too few for the prefetcher to follow.
        return replace(nest, blocks={**nest.blocks, nest.lane: (nest.lanes * _STRIP,)})
    return nest


def _sorted_count(sort: Sort, program: Sequence[Step]) -> Dim:
    """How many entries at the start of each sorted row are read. For a top-k, they are few."""
    most: Dim = 1
    for step in all_steps(program):
        reader = step.kernel if isinstance(step, Prefix) else step
        if isinstance(reader, Kernel):
            for at in (load.offset for load in reader.loads() if load.buffer is sort.order):
                ends = (
                    x.extent for x in leaves(at) if isinstance(x, Var) and (at - x.expr) % sort.length == 0
                )
                most = maximum(most, next(ends, bounds(at % sort.length)[1] + 1))
        elif sort.order in (getattr(reader, "keys", None), getattr(reader, "lengths", None)):
            return sort.length
    return minimum(most, sort.length) if sort.order.kind == "temporary" else sort.length


def _weight_bytes(loop: Loop) -> int:
    """About how many bytes the folds of one row read in one step."""
    kernels = [step for step in loop.body if isinstance(step, Kernel)]
    return sum(
        estimate(product(axis.extent for axis in (*kernel.axes, *fold.axes) if axis is not loop.row))
        * fold.dtype.itemsize
        for kernel in kernels
        for fold in kernel.folds()
    )


def _interleaved(steps: Sequence[Step]) -> list[Step]:
    return [
        loops.interleaved([x for x in group if isinstance(x, Loop)]) if len(group) > 1 else group[0]
        for group in loops.side_by_side(steps, _can_interleave)
    ]


def _can_interleave(group: Sequence[Loop], new: Loop) -> bool:
    every = [*group, new]
    if all(loop.step is new.step for loop in every):  # over the same pieces
        inner = [step for loop in every for step in loop.body if isinstance(step, Loop)]
        return _can_interleave(inner[:-1], inner[-1])
    return sum(_weight_bytes(loop) * estimate(loop.rows) for loop in every) <= 2 * _LATENCY_BOUND and all(
        loop.steps == new.steps and not loop.lengths and all(isinstance(step, Kernel) for step in loop.body)
        for loop in every
    )
