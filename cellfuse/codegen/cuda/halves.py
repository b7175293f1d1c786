"""Float32 operands as the float16 numbers that tensor cores multiply, at any magnitude.

Each row is divided by a power of two, its *scale*, that puts its largest magnitude just under 2^15. An
element is then `high + low / 2048`, with both *parts* in float16. Three products of parts give float32's
accuracy, and a product that may be rounded takes only the high parts.

An element more than 2^28 times smaller than its row's largest loses bits. Such a row has a negative scale.
If one of its sums is so small that those bits count, or any sum overflows, the sum becomes infinite, and
`settled` computes it again in plain float32.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from cellfuse.codegen.cuda.actions import PROBE
from cellfuse.codegen.cuda.point import Point
from cellfuse.codegen.cuda.ragged import LiveRows
from cellfuse.codegen.cuda.sizing import likely
from cellfuse.codegen.cuda.source import CAP, NO_CAP, Function, Launch, Module
from cellfuse.codegen.cuda.sweep import WARP
from cellfuse.codegen.scalars import Apply, Buffer, Fold, Load, Scalar, Substitution, walk
from cellfuse.ir.graph import FLOAT16, FLOAT32
from cellfuse.ir.narrow import ROUNDABLE
from cellfuse.ir.symbolic import Dim, Var, ceildiv, volume

CHUNK = 32  # terms that a warp multiplies at a time. Each of four neighbouring threads holds eight
OCTET = 8  # rows that a warp holds together, one for every four threads
LONG_ROW = 512  # chunks. Such rows are often too few to fill the GPU with small blocks
LOW_WEIGHT = 1 / 2048


def parts_for(folds: Sequence[Fold]) -> int:
    """How many parts the operands of these products need."""
    return 1 if all(isinstance(x.body, Apply) and x.body.function == ROUNDABLE.term for x in folds) else 2


def tolerance_for(folds: Iterable[Fold]) -> float:
    """How far a result may lie from the plain kernel's, as a share of the largest one."""
    return 1e-2 if any(parts_for([fold]) == 1 for fold in folds) else 3e-5


def multiplication(major: int) -> str:
    """The device function that multiplies a chunk, on a GPU of this compute capability."""
    return f"cf_multiply<{16 if major >= 8 else 8}>"


@dataclass(frozen=True, eq=False)
class Halves(ABC):
    """An operand in memory, with zeros after its last term."""

    values: Buffer
    scales: Buffer
    parts: int
    length: Dim  # of a part

    @abstractmethod
    def write(self, function: Function, row: str, octet: str, part: int, value: str) -> None:
        """Stores a float4 that holds the terms `8 * octet` onwards of a row's part."""


@dataclass(frozen=True, eq=False)
class RowMajorHalves(Halves):
    """Laid out as [row, part, term]."""

    low_first: bool

    def write(self, function: Function, row: str, octet: str, part: int, value: str) -> None:
        function.line(f"{self.octet(function, row, part)}[{octet}] = {value};")

    def octet(self, function: Function, row: str, part: int) -> str:
        """A pointer to the first eight terms of a row's part. Part 0 is the high one."""
        within = (self.parts - 1 - part if self.low_first else part) * self.length
        start = f"(long long)({row}) * {function.index(self.parts * self.length // 8)}"
        return f"((float4*){function.pointer(self.values)} + {start} + {function.index(within // 8)})"


@dataclass(frozen=True)
class Factor:
    """One side of a product."""

    value: Scalar
    rows: Sequence[Var]
    terms: Sequence[Var]

    @property
    def is_constant(self) -> bool:
        axes = [*self.rows, *self.terms]
        loads = [x for x in walk([self.value]) if isinstance(x, Load)]
        fixed = isinstance(volume(axes), int) and self.value.leaves.issubset(axes)
        return fixed and all(x.buffer.kind == "constant" for x in loads)

    def room(self, module: Module, once: bool, parts: int, multiple: int, low_first: bool) -> RowMajorHalves:
        """Memory for it, which lasts if it is filled only `once`. A part's length has this `multiple`."""
        region, rows = "packed" if once else "scratch", volume(self.rows)
        length = ceildiv(volume(self.terms), multiple) * multiple
        values = module.buffer(region, FLOAT16, rows * parts * length)
        return RowMajorHalves(values, module.buffer(region, FLOAT32, rows), parts, length, low_first)


def halving_kernel(
    function: Function,
    factor: Factor,
    halves: Halves,
    live: LiveRows | None = None,
) -> Launch:
    """Fills `halves`. A block takes eight rows twice: to find their scales, and to write their parts.

    With `live`, it holds only those rows, in their order.
    """
    rows = volume(factor.rows)
    count = function.define("int", live.count(function) if live else function.index(rows), "count")
    chunks = likely(halves.length) // CHUNK
    warps = 32 if chunks >= LONG_ROW else min(max(chunks // 2, 1), 8)
    function.line(f"if ((int)blockIdx.x * {OCTET} >= {count}) return;")
    place = function.define("int", f"(int)blockIdx.x * {OCTET} + (int)threadIdx.x % {WARP} / 4", "place")
    point = Point(function)
    row = f"min({place}, {count} - 1)"
    point.decode(function.define("int", live.nth(function, row) if live else row, "row"), factor.rows)
    first = f"(int)threadIdx.x / {WARP} * 4 + (int)threadIdx.x % 4"
    octets, terms = function.index(halves.length // 8), function.index(volume(factor.terms))
    cases = [("", factor.value)]
    if CAP in factor.value.leaves:  # a branch, so that the tuner's noise costs a call nothing
        noise, own = (Substitution({CAP: cap})(factor.value) for cap in (PROBE, NO_CAP))
        cases = [(f"if (frame.cap == {PROBE})", noise), ("else", own)]

    def eight(octet: str) -> str:
        values = function.fresh("values")
        function.line(f"float {values}[8] = {{}};")
        for head, value in cases:
            with (
                function.block(head),
                function.loop("n", 8, unroll="") as n,
                function.block(f"if (8 * {octet} + {n} < {terms})"),
            ):
                term = point.child()
                term.decode(f"8 * {octet} + {n}", factor.terms)
                function.line(f"{values}[{n}] = {term.value(value)};")
        return values

    span = function.variable("cf_span", "{}", "span")
    with function.loop("octet", octets, first, 4 * warps) as octet:
        function.line(f"{span}.take({eight(octet)});")
    if warps > 1:
        spans = function.shared("cf_span", 8 * WARP * warps, "spans")
        function.line(f"{spans}[threadIdx.x] = {span};")
        function.sync()
        with function.loop("warp", warps) as warp:
            function.line(f"{span}.join({spans}[{warp} * {WARP} + threadIdx.x % {WARP}]);")
    scale = function.define("float", f"{span}.scale()", "scale")
    function.line(f"if ({place} >= {count}) return;")
    function.line(f"if ({first} == 0) {function.pointer(halves.scales)}[{place}] = {scale};")
    with function.loop("octet", octets, first, 4 * warps) as octet:
        split = function.define("cf_parts", f"cf_halved({eight(octet)}, {scale})", "parts")
        for part in range(halves.parts):
            halves.write(function, place, octet, part, f"{split}.part[{part}]")
    return function.finish(ceildiv(rows, OCTET), WARP * warps)


def settled(point: Point, fold: Fold, estimate: str) -> str:
    """The fold's value, given what the tensor cores made of it."""
    function = point.function
    total = function.variable("float", estimate, "total")
    with function.block(f"if (fabsf({total}) == __uint_as_float(0x7f800000u) && {point.real})"):
        function.line(f"{total} = 0;")
        with function.loop("k", point.index(volume(fold.axes)), unroll=4) as k:
            term = point.child()
            term.decode(k, fold.axes)
            function.line(f"{total} += {term.value(fold.body)};")
    return total
