"""The `chunks` schedule: a strand whose step is linear in its state is divided along time.

The threads of a block take a few steps each. Each composes its steps into one affine map, and a scan over
those maps predicts every chunk's first state. The chunks then take their real steps from there.

A prediction is never trusted. A product of many factors may overflow or vanish where the state does not,
and zero times infinity is NaN. So each chunk's first state must agree, within rounding, with the last state
of the chunk before it. If not, it takes that state and runs again. At worst the chunks run one by one.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from cellfuse.codegen import scalars as s
from cellfuse.codegen.cuda.point import Point, format_function, format_literal, is_step
from cellfuse.codegen.cuda.scan.strand import Strand
from cellfuse.codegen.cuda.scan.threads import State, StrandWriter
from cellfuse.codegen.cuda.source import Function, Launch, c_type
from cellfuse.ir.graph import FLOAT32, FLOAT64
from cellfuse.ir.symbolic import ceildiv, volume

MAX_CARRIES = 4  # composing two maps takes the cube of this
MAX_STEPS = 8  # of one chunk
ROUNDINGS = 4  # units in the last place, for each step of a chunk, by which a prediction may be off

Affine: TypeAlias = "dict[s.Scalar | None, s.Scalar]"  # a factor for each carry, and under None the rest


def affine_step(strand: Strand) -> list[list[s.Scalar]] | None:
    """The step as a map, if it is affine in the state and may be rounded differently."""
    types = {x.dtype for x in strand.carries}
    if len(strand.carries) > MAX_CARRIES or types not in ({FLOAT32}, {FLOAT64}):
        return None
    # A chunk may run from a wrong state first, so that must decide no error and no place of a store.
    deciding = s.lookups(index for x in strand.stores for index in (x.offset, *x.when))
    deciding += [x for x in strand.scalars if isinstance(x, s.Checked) or is_step(x, comparisons=False)]
    if not strand.sequential.isdisjoint(deciding):
        return None
    (dtype,) = types
    forms: dict[s.Scalar, Affine] = {x: {x: s.literal(1, dtype)} for x in strand.carries}
    for x in s.walk(list(strand.carries.values())):
        if x not in strand.sequential:
            forms[x] = {None: x}
        elif x not in forms:
            if not isinstance(x, s.Apply) or (form := _affine(x, [forms[y] for y in x.arguments])) is None:
                return None
            forms[x] = form
    zero = s.literal(0, dtype)
    return [[forms[x].get(key, zero) for key in (*strand.carries, None)] for x in strand.carries.values()]


def _affine(scalar: s.Apply, operands: Sequence[Affine]) -> Affine | None:
    function, zero = scalar.function, s.literal(0, scalar.dtype)
    is_fixed = [list(operand) == [None] for operand in operands]
    match function, is_fixed:
        case ("add" | "sub" | "neg", _):
            scaling = None
        case ("mul", [True, False]) | ("where", [True, _, _]):
            scaling = 0
        case ("mul" | "div", [False, True]):
            scaling = 1
        case _:
            return None
    keys = dict.fromkeys(key for n, operand in enumerate(operands) if n != scaling for key in operand)
    return {
        key: s.apply(
            function, *(x[None] if n == scaling else x.get(key, zero) for n, x in enumerate(operands))
        )
        for key in keys
    }


def chunk_kernel(
    function: Function, strand: Strand, lanes: int, chunks: int, slices: int, depth: int
) -> Launch:
    """A block takes `lanes // slices` strands through rounds of `chunks` chunks of up to `depth` steps."""
    _Chunks(function, strand, lanes, chunks, slices).write(depth)
    return function.finish(ceildiv(volume(strand.axes), lanes // slices), lanes * chunks)


class _Chunks:
    def __init__(self, function: Function, strand: Strand, lanes: int, chunks: int, slices: int) -> None:
        step = affine_step(strand)
        assert step is not None
        self.function, self.step, self.lanes, self.chunks = function, step, lanes, chunks
        self.writer = StrandWriter(function, strand, slices, f"blockIdx.x * {lanes}u + threadIdx.x % {lanes}")
        (self.state,) = self.writer.states
        self.dtype, self.size = step[0][0].dtype, len(step)
        self.kind = c_type(self.dtype)
        self.chunk = function.define("int", f"threadIdx.x / {lanes}", "chunk")

    def _number(self, value: float) -> str:
        return format_literal(value, self.dtype)

    def _call(self, name: str, *arguments: str) -> str:
        return format_function(name, arguments, self.dtype)

    def _shared(self, values: Sequence[str]) -> list[str]:
        """Puts each thread's values in new arrays of shared memory."""
        size = self.lanes * self.chunks * self.dtype.itemsize
        arrays = [self.function.shared(self.kind, size, "board") for _ in values]
        self._assign([f"{array}[threadIdx.x]" for array in arrays], values)
        return arrays

    def _assign(self, targets: Sequence[str], values: Sequence[str], when: str = "true") -> None:
        values = [self.function.define(self.kind, value) for value in values]
        for target, value in zip(targets, values, strict=True):
            self.function.line(f"if ({when}) {target} = {value};")

    def _earlier(self, arrays: Sequence[str], by: int) -> list[str]:
        """What the thread of an earlier chunk has put there. With no such chunk, the thread's own."""
        at = f"threadIdx.x - ({self.chunk} >= {by}) * {by * self.lanes}"
        return [self.function.define(self.kind, f"{array}[{at}]") for array in arrays]

    def _composed(self, later: Sequence[str], earlier: Sequence[str]) -> list[str]:
        """One map after another. Each has a row for each carry: its factors, and then the rest."""
        n, columns = self.size, len(earlier) // self.size
        return [
            " + ".join(
                [f"{later[i * (n + 1) + k]} * {earlier[k * columns + j]}" for k in range(n)]
                + [later[i * (n + 1) + n]] * (j == columns - 1)
            )
            for i in range(n)
            for j in range(columns)
        ]

    def write(self, depth: int) -> None:
        function, writer = self.function, self.writer
        # Short rows still use every chunk, and so does the tuner's check.
        span = function.define("int", f"min(({writer.longest} - 1) / {self.chunks} + 1, {depth})", "span")
        with function.loop("base", writer.longest, step=f"{self.chunks} * {span}", unroll=1) as base:
            first = function.define("int", f"{base} + {self.chunk} * {span}", "first")
            end = function.define("int", f"min({first} + {span}, {writer.length})", "end")
            points = [writer.load(f"{first} + {n}", end)[0] for n in range(depth)]
            starts = self._predicted(points)
            with function.block("for (;;)"):
                self._run(points, starts, f"{self.chunk} > 0 && {first} < {end}")

    def _predicted(self, points: Sequence[Point]) -> list[str]:
        function, n = self.function, self.size
        unit = [self._number(i == j) for i in range(n) for j in range(n + 1)]
        total = [function.variable(self.kind, value, "map") for value in unit]
        for point in points:
            step = [point.value(x) for row in self.step for x in row]
            self._assign(total, self._composed(step, total), point.real)
        start = function.shared_bytes
        for level in range(self.chunks.bit_length()):
            if level % 2 == 0:  # two boards take turns, so one barrier is enough for each level
                function.shared_bytes = start
            boards = self._shared(total)
            function.sync()
            if (by := 1 << level) < self.chunks:
                self._assign(total, self._composed(total, self._earlier(boards, by)), f"{self.chunk} >= {by}")
        function.shared_bytes = function.most_shared_bytes
        known = list(self.state.values())
        guesses = self._composed(self._earlier(boards, 1), known)
        return [
            function.variable(self.kind, f"{self.chunk} ? {guess} : {first}", "start")
            for guess, first in zip(guesses, known, strict=True)
        ]

    def _run(self, points: Sequence[Point], starts: Sequence[str], is_checked: str) -> None:
        """Takes the real steps, and leaves the loop unless some chunk has started from a wrong state."""
        function, kind, n = self.function, self.kind, self.size
        state: State = {x: function.variable(kind, y, "h") for x, y in zip(self.state, starts, strict=True)}
        # What rounding errors are relative to: the states so far, each as far as the factors have kept it.
        weight = self._number(1 / (2 * MAX_STEPS))
        sizes = [f"{self._call('abs', x)} * {weight}" for x in state.values()]
        scales = [function.variable(kind, size, "scale") for size in sizes]
        for point in points:
            self.writer.advance([point], [state])
            grown = []
            for row, size in zip(self.step, sizes, strict=True):
                kept = self._number(0)
                for factor, scale in zip(row, scales, strict=False):
                    damping = self._call("min", self._call("abs", point.value(factor)), self._number(1))
                    kept = self._call("max", kept, f"{damping} * {scale}")
                grown.append(f"{kept} + {size}")
            self._assign(scales, grown, point.real)
        boards = self._shared([*state.values(), *scales])
        function.sync()
        before = self._earlier(boards, 1)
        strictness = self._number(1 / (2 * MAX_STEPS * ROUNDINGS * float(np.finfo(self.dtype).eps)))
        agreeing = []
        for a, b, scale in zip(starts, before[:n], before[n:], strict=True):
            is_near = f"{self._call('abs', f'{a} - {b}')} * {strictness} < {scale}"
            agreeing.append(f"({a} == {b} || ({a} != {a} && {b} != {b}) || {is_near})")
        wrong = function.define("bool", f"{is_checked} && !({' && '.join(agreeing)})", "wrong")
        self._assign(starts, before[:n], wrong)
        last = f"{(self.chunks - 1) * self.lanes} + threadIdx.x % {self.lanes}"
        self._assign(list(self.state.values()), [f"{board}[{last}]" for board in boards[:n]])
        function.line(f"if (!__syncthreads_or({wrong})) break;")
