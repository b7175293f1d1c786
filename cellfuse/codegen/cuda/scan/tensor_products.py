"""A product phase on tensor cores.

Each warp keeps the weights of some units for one slice of the terms. It halves its slice of the state in
registers, with a scale of its own for each row, and leaves its partial sums in shared memory. There, other
threads add them up and compute the gates.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cellfuse.codegen import scalars as s
from cellfuse.codegen.cuda.actions import PROBE
from cellfuse.codegen.cuda.halves import CHUNK, OCTET, Factor, Halves, multiplication, settled
from cellfuse.codegen.cuda.point import Point
from cellfuse.codegen.cuda.scan.cell import Product
from cellfuse.codegen.cuda.scan.geometry import Octet, TensorDivision
from cellfuse.codegen.cuda.scan.products import Item, ProductPhase, Sums
from cellfuse.codegen.cuda.scan.team import Turn
from cellfuse.codegen.cuda.scan.weights import Weights
from cellfuse.codegen.cuda.source import Function
from cellfuse.codegen.cuda.sweep import WARP
from cellfuse.ir.graph import FLOAT32
from cellfuse.ir.symbolic import Var, minimum


@dataclass(frozen=True, eq=False)
class _Fragments(Halves):
    """One product's share of a table [warp's units, pair, chunk, part, half of a chunk, thread, 4].

    The four words are in the order in which a tensor core takes them: they alternate between the two octets.
    """

    first_octet: int  # of this product, among those in a warp's pairs
    octets: int  # of this product in one warp
    all_octets: int  # of all products in one warp

    def write(self, function: Function, row: str, octet: str, part: int, value: str) -> None:
        number = function.define("int", f"{self.first_octet} + {row} / {OCTET} % {self.octets}")
        pair = f"({row} / {OCTET * self.octets} * {(self.all_octets + 1) // 2} + {number} / 2)"
        half = f"(({pair} * {self.length // CHUNK} + {octet} / 4) * {self.parts} + {part}) * 2"
        quad = function.define("int", f"{half} * {WARP} + {row} % {OCTET} * 4 + {octet} % 4")
        words = f"({function.pointer(self.values)} + 4 * {quad})"
        for n, member in enumerate("xyzw"):
            first = n // 2 * 4 * WARP + n % 2 * 2
            function.line(f"{words}[{first} + {number} % 2] = {value}.{member};")
            if self.all_octets % 2:  # the last has no partner
                function.line(f"if ({number} == {self.all_octets - 1}) {words}[{first + 1}] = 0;")


class TensorPhase(ProductPhase[TensorDivision]):
    def _lay_out(self, weights: Weights) -> list[Item]:
        function, d, g = self.function, self.division, self.team.geometry
        self.slice = function.define("int", f"threadIdx.x / {WARP} % {d.slices}", "slice")
        self.quarter = function.define("int", "threadIdx.x % 4", "quarter")
        self.eighth = function.define("int", f"threadIdx.x % {WARP} / 4", "eighth")
        self.first_unit = function.define(  # within the block, of those whose weights the thread holds
            "int", f"threadIdx.x / {WARP * d.slices} * {d.warp_units} + {self.eighth}", "first_unit"
        )
        self.partials = function.shared("float", d.partial_bytes, "partials")
        self.scales = function.shared("float", d.scale_bytes, "scales")
        self._place_weights(weights)
        self.own_unit = function.define("int", f"threadIdx.x % {d.block_units}", "own_unit")
        row = function.define("int", f"threadIdx.x % {d.finishers} / {d.block_units}")
        unit = function.define("int", f"{self.team.rank} * {d.block_units} + {self.own_unit}", "unit")
        rows = range(0, g.tile_rows, d.finishers // d.block_units)
        return [self._item((r, 0), f"({row} + {r})", unit) for r in rows]

    def _place_weights(self, weights: Weights) -> None:
        """Gives each fragment a home, and puts the scales in shared memory."""
        function, d, module, unit = self.function, self.division, self.function.module, self.phase.unit
        padded = Var("unit", d.width)  # units that only pad the last block repeat the last real one
        within = s.Substitution({unit: minimum(padded.expr, self.phase.units - 1)})
        factors = [Factor(within(x.weight), [padded], x.fold.axes) for x in self.phase.products]
        region = "packed" if all(factor.is_constant for factor in factors) else "scratch"
        group = f"({self.team.rank} * {d.block_units // d.warp_units} + threadIdx.x / {WARP * d.slices})"
        self.fragments: dict[tuple[tuple[Octet, ...], int], list[str]] = {}
        for product, pairs in d.sources:
            length, members = d.chunks(product) * d.round_terms, [n for pair in pairs for n, _ in pair]
            group_quads = len(pairs) * 2 * OCTET * d.parts * length // 8
            table = module.buffer(region, FLOAT32, 4 * group_quads * d.width // d.warp_units)
            for n in dict.fromkeys(members):
                own = module.buffer(region, FLOAT32, d.width)
                layout = members.index(n), d.warp_units // OCTET, len(members)
                weights.halving.append((factors[n], _Fragments(table, own, d.parts, length, *layout)))
                scale = f"{function.pointer(own)}[{self.team.rank} * {d.block_units} + threadIdx.x]"
                with function.block(f"if (threadIdx.x < {d.block_units})"):
                    function.line(f"{self._scale(n, 'threadIdx.x')} = frame.cap == {PROBE} ? 0 : {scale};")
            count = 2 * d.parts  # fragments of a pair and a chunk
            start = f"{group} * {group_quads} + {self.slice} * {count * WARP} + threadIdx.x % {WARP}"
            source = function.define(
                "const float4*", f"(float4*){function.pointer(table)} + {start}", "table"
            )
            for chunk, (n, pair) in itertools.product(range(d.chunks(product)), enumerate(pairs)):
                first = (n * length // CHUNK + chunk * d.slices) * count
                self.fragments[pair, chunk] = [
                    weights.home(f"{source}[{(first + k) * WARP}]") for k in range(count)
                ]

    def _scale(self, product: int, unit: str) -> str:
        return f"{self.scales}[{product * self.division.block_units} + {unit}]"

    def _partial(self, slice_: str, product: int, row: str, unit: str) -> str:
        d, rows = self.division, self.team.geometry.tile_rows
        line = f"({slice_} * {len(self.phase.products)} + {product}) * {rows} + {row}"
        return f"{self.partials}[({line}) * {d.partial_pitch} + {unit}]"

    def multiply(self, turn: Turn, look_ahead: Callable[[], None]) -> Sums:
        """Leaves the partial sums in shared memory, and so gives none."""
        function, d, team = self.function, self.division, self.team
        if team.geometry.kind == "cluster":  # whose exchange need not wait for those who read the last sums
            function.sync()
        call, firsts = multiplication(team.fit.limits.major), range(0, team.geometry.tile_rows, OCTET)
        for product, pairs in d.sources:
            state = {first: self._load(turn, product, first) for first in firsts}
            sums = {
                key: function.variable("float4", "{}", "sums") for key in itertools.product(pairs, firsts)
            }
            for chunk in range(d.chunks(product)):
                halved = {
                    first: function.define("cf_parts", f"cf_halved({values[chunk]}, {scale})", "state")
                    for first, (values, scale) in state.items()
                }
                if product is d.sources[-1][0] and chunk == d.chunks(product) // 2:
                    look_ahead()  # into the registers that the state has left by now
                for pair in pairs:
                    held = ", ".join(function.define("float4", x, "q") for x in self.fragments[pair, chunk])
                    for first in firsts:
                        function.line(f"{call}({sums[pair, first]}, {halved[first]}, {held});")
            self._leave(sums, {first: scale for first, (_, scale) in state.items()})
        return {}

    def _load(self, turn: Turn, product: Product, first_row: int) -> tuple[list[str], str]:
        """The thread's eight terms of each chunk of its row, and the scale of that slice of the row."""
        function, d, team = self.function, self.division, self.team
        variable = team.cell.variables[product.source]
        slot = f"{turn.tile} * {team.geometry.tile_rows} + {first_row} + {self.eighth}"
        row = team.row_start(variable, slot, turn.step, team.cell.reads_old(product.source, self.number))
        own = function.define("int", f"{self.slice} * {CHUNK} + {self.quarter} * 8", "own")
        source = function.define("const float*", f"{team.arrays[variable]} + {row} + {product.start} + {own}")
        span, chunks = function.variable("cf_span", "{}", "span"), []
        for first in range(0, product.length, d.round_terms):
            chunks.append(values := function.fresh("values"))
            function.line(f"float {values}[8];")
            function.line(f"cf_load_eight({values}, {source} + {first});")
            if first + d.round_terms > product.length and product.start + product.length < variable.size:
                with function.loop("n", 8, unroll="") as n:  # what follows there need not be finite
                    function.line(f"if ({first} + {own} + {n} >= {product.length}) {values}[{n}] = 0;")
            function.line(f"{span}.take({values});")
        return chunks, function.define("float", f"{span}.scale()", "scale")

    def _leave(self, sums: dict[tuple[tuple[Octet, ...], int], str], scales: dict[int, str]) -> None:
        """A thread ends with two rows of the state, which are not the one that it loaded, for two octets."""
        function, rows = self.function, [f"2 * {self.quarter} + {r}" for r in range(2)]
        own_scales = {
            (first, row): function.define("float", f"__shfl_sync(~0u, {scale}, 4 * ({row}))", "scale")
            for (first, scale), row in itertools.product(scales.items(), rows)
        }
        for (pair, first), name in sums.items():
            for (n, octet), members in zip(pair, ("xy", "zw"), strict=False):
                unit = f"{self.first_unit} + {octet}"
                other = function.define("float", self._scale(n, unit), "scale")
                for row, member in zip(rows, members, strict=True):
                    value = f"cf_unscaled({name}.{member}, {own_scales[first, row]}, {other})"
                    function.line(f"{self._partial(self.slice, n, f'{first} + {row}', unit)} = {value};")

    def finish(self, turn: Turn, sums: Sums, inputs: Sequence[dict[s.Scalar, str]]) -> None:
        self.function.sync()
        with self.function.block(f"if (threadIdx.x < {self.division.finishers})"):
            self._gates(turn, inputs, self._totals)

    def _totals(self, item: Item, point: Point) -> list[str]:
        totals = []
        for n in range(len(self.phase.products)):
            slices = range(self.division.slices)
            terms = [self._partial(str(k), n, item.row_in_tile, self.own_unit) for k in slices]
            total = f"({' + '.join(terms)}) * fabsf({self._scale(n, self.own_unit)})"
            totals.append(self.function.define("float", total))
        return [settled(point, x.fold, total) for x, total in zip(self.phase.products, totals, strict=True)]
