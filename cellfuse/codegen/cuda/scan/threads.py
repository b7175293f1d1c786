"""The `thread` schedule: each strand stays in the registers of one thread, or of a few that share its folds.

No thread waits for another warp. The inputs of several steps are loaded at once, to share their latency.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from cellfuse.codegen import scalars as s
from cellfuse.codegen.cuda.point import Point, format_function, format_literal, products_before_steps
from cellfuse.codegen.cuda.scan.clock import length_of_row, set_clock
from cellfuse.codegen.cuda.scan.strand import Strand
from cellfuse.codegen.cuda.source import Function, Launch, c_type
from cellfuse.codegen.cuda.sweep import WARP
from cellfuse.ir.functions import identity
from cellfuse.ir.symbolic import bounds, ceildiv, volume

LOADS_AHEAD = 32  # by one thread
MAX_SCALARS = 1024  # in the steps that are written out together

State = dict[s.Scalar, str]  # a variable for each carry


def terms_of_a_thread(strand: Strand, slices: int) -> int:
    return bounds(ceildiv(strand.term.extent, slices))[1]


def steps_at_once(strand: Strand, slices: int, most: int) -> int:
    items = terms_of_a_thread(strand, slices)
    loads = sum(items if strand.term in x.leaves else 1 for x in strand.inputs if strand.changes(x))
    return max(min(LOADS_AHEAD // max(loads, 1), MAX_SCALARS // (items * len(strand.scalars) + 1), most), 1)


class StrandWriter:
    """Writes a thread's part of a strand. It has a point and a state for each of its terms."""

    def __init__(self, function: Function, strand: Strand, slices: int, lane: str) -> None:
        """`lane` numbers the threads that take different parts of the state, over the whole grid."""
        self.function, self.strand, self.slices = function, strand, slices
        point, count = Point(function), function.index(volume(strand.axes))
        number = function.define("int", f"({lane}) / {slices}", "strand")
        point.decode(f"min({number}, {count} - 1)", strand.axes)
        point.unfused |= products_before_steps([*strand.carries.values(), *(x.value for x in strand.stores)])
        point.real = f"{number} < {count}"
        self.length = function.define("int", f"{point.real} ? {length_of_row(point, strand.loop)} : 0")
        # All threads of a warp take the same steps, since they meet in shuffles.
        self.longest = function.variable("int", self.length, "longest")
        self._across(WARP, self.longest, lambda other: f"max({self.longest}, {other})", "int")
        self.points, self.states, self.is_term = [], list[State](), []
        terms = strand.term.extent
        for first in range(0, terms_of_a_thread(strand, slices) * slices, slices):
            term = function.define("int", f"{first} + (int)threadIdx.x % {slices}", "term")
            self.is_term.append("true" if bounds(terms)[1] >= first + slices else f"{term} < {terms}")
            own = point.child({strand.term: f"min({term}, {terms - 1})"}, self.is_term[-1])
            starts = own.child()
            self.states.append(
                {
                    x: function.variable(c_type(x.dtype), starts.value(y), "h")
                    for x, y in strand.starts.items()
                }
            )
            for load in strand.inputs:
                if not strand.changes(load):
                    own.value(load)
            self.points.append(own)

    def _across(self, lanes: int, total: str, combined: Callable[[str], str], kind: str) -> None:
        for bit in range(lanes.bit_length() - 1):
            other = self.function.define(kind, f"__shfl_xor_sync(~0u, {total}, {1 << bit})")
            self.function.line(f"{total} = {combined(other)};")

    def load(self, step: str, end: str) -> list[Point]:
        """The thread's points at a step, with their inputs loaded. They are real before the step `end`."""
        step, points = self.function.define("int", step, "step"), []
        for own in self.points:
            points.append(own.child(real=f"{step} < {end}"))
            set_clock(points[-1], self.strand.loop, step, self.length)
            for load in self.strand.inputs:
                points[-1].value(load)
        return points

    def advance(self, points: Sequence[Point], states: Sequence[State]) -> None:
        """Takes one step: stores its results, and updates the states."""
        function, strand = self.function, self.strand
        points = [point.child() for point in points]
        for point, state in zip(points, states, strict=True):
            point.known |= {x: function.define(c_type(x.dtype), name) for x, name in state.items()}
        for fold in strand.folds:
            self._fold(fold, points)
        for point, state in zip(points, states, strict=True):
            point.store([x for x in strand.stores if point is points[0] or -strand.term.expr not in x.when])
            for carry, name in state.items():
                function.line(f"if ({point.real}) {name} = {point.value(strand.carries[carry])};")

    def _fold(self, fold: s.Fold, points: Sequence[Point]) -> None:
        function, kind = self.function, c_type(fold.dtype)
        total = function.variable(
            kind, format_literal(identity(fold.function, fold.dtype), fold.dtype), "sum"
        )

        def combined(value: str) -> str:
            return format_function(fold.function, [total, value], fold.dtype)

        for point, is_term in zip(points, self.is_term, strict=True):
            function.line(f"if ({is_term}) {total} = {combined(point.value(fold.body))};")
            point.known[fold] = total
        self._across(self.slices, total, combined, kind)


def thread_kernel(function: Function, strand: Strand, threads: int, slices: int, depth: int) -> Launch:
    """`slices` threads share a strand, and load `depth` steps at once."""
    writer = StrandWriter(function, strand, slices, f"blockIdx.x * {threads}u + threadIdx.x")
    with function.loop("base", writer.longest, step=depth, unroll=1) as base:
        for points in [writer.load(f"{base} + {n}", writer.length) for n in range(depth)]:
            writer.advance(points, writer.states)
    return function.finish(ceildiv(volume(strand.axes), threads // slices), threads)
