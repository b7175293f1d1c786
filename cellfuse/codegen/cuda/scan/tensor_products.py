"""A product phase on tensor cores.

Each warp keeps the weights of some units for one slice of the terms. It halves its slice of the state in
registers, with a scale of its own for each row, and leaves its partial sums in shared memory. There, other
threads add them up and compute the gates.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from cellfuse.codegen import scalars as s
from cellfuse.codegen.cuda.actions import PROBE
from cellfuse.codegen.cuda.halves import CHUNK, OCTET, Factor, multiplication, settled
from cellfuse.codegen.cuda.point import Point
from cellfuse.codegen.cuda.scan.geometry import Octet, TensorDivision
from cellfuse.codegen.cuda.scan.products import Item, ProductPhase, Sums
from cellfuse.codegen.cuda.scan.team import Turn
from cellfuse.codegen.cuda.scan.weights import Weights
from cellfuse.codegen.cuda.sweep import WARP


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
        self._place_weights(weights)
        self.own_unit = function.define("int", f"threadIdx.x % {d.block_units}", "own_unit")
        row = function.define("int", f"threadIdx.x % {d.finishers} / {d.block_units}")
        unit = function.define("int", f"{self.team.rank} * {d.block_units} + {self.own_unit}", "unit")
        scales = [f"fabsf({function.pointer(x.scales)}[{self._unit(self.own_unit)}])" for x in self.halves]
        self.scales = [function.define("float", f"frame.cap == {PROBE} ? 0 : {x}", "scale") for x in scales]
        rows = range(0, g.tile_rows, d.finishers // d.block_units)
        return [self._item((r, 0), f"({row} + {r})", unit) for r in rows]

    def _unit(self, within_block: str) -> str:
        """Units that only pad the last block repeat the last real one."""
        return f"min({self.team.rank} * {self.division.block_units} + {within_block}, {self.phase.units - 1})"

    def _place_weights(self, weights: Weights) -> None:
        function, d = self.function, self.division
        self.halves = [
            weights.halved(Factor(x.weight, [self.phase.unit], x.fold.axes), d.parts, CHUNK * d.slices)
            for x in self.phase.products
        ]
        starts, signs = {}, []
        for (n, halves), first in itertools.product(enumerate(self.halves), range(0, d.warp_units, OCTET)):
            unit = function.define("int", self._unit(f"{self.first_unit} + {first}"), "unit")
            signs.append(f"{function.pointer(halves.scales)}[{unit}] < 0")
            for part in range(d.parts):
                start = f"{halves.octet(function, unit, part)} + {self.slice} * 4 + {self.quarter}"
                starts[(n, first), part] = function.define("const float4*", start, "table")
        self.loses_bits = function.define("bool", " | ".join(f"({x})" for x in signs), "loses_bits")
        self.fragments: dict[tuple[tuple[Octet, ...], int], list[str]] = {}
        for product, pairs in d.sources:
            for chunk, pair in itertools.product(range(d.chunks(product)), pairs):
                homes = self.fragments[pair, chunk] = []
                for part, half in itertools.product(range(d.parts), range(2)):
                    rows = [f"{starts[octet, part]}[{chunk * d.slices * 4}]" for octet in pair]
                    homes.append(weights.home(f"cf_woven({rows[0]}, {rows[-1]}, {half})"))

    def _partial(self, slice_: str, product: int, row: str, unit: str) -> str:
        d, rows = self.division, self.team.geometry.tile_rows
        line = f"({slice_} * {len(self.phase.products)} + {product}) * {rows} + {row}"
        return f"{self.partials}[({line}) * {d.partial_pitch} + {unit}]"

    def multiply(self, turn: Turn) -> Sums:
        """Leaves the partial sums in shared memory, and so gives none."""
        function, d, team = self.function, self.division, self.team
        if team.geometry.kind == "cluster":  # whose exchange need not wait for those who read the last sums
            function.sync()
        for product, pairs in d.sources:
            variable, old = (
                team.cell.variables[product.source],
                team.cell.reads_old(product.source, self.number),
            )
            tiles, chunks = range(0, team.geometry.tile_rows, OCTET), range(d.chunks(product))
            values, scales = {}, {}
            for first in tiles:
                slot = f"{turn.tile} * {team.geometry.tile_rows} + {first} + {self.eighth}"
                start = f"{team.row_start(variable, slot, turn.step, old)} + {product.start}"
                own = f"{team.arrays[variable]} + {start} + {self.slice} * {CHUNK} + {self.quarter} * 8"
                source = function.define("const float*", own, "source")
                span = function.variable("cf_span", "{}", "span")
                for chunk in chunks:
                    name = values[first, chunk] = function.fresh("values")
                    function.line(f"float {name}[8];")
                    function.line(f"cf_load_eight({name}, {source} + {chunk * d.slices * CHUNK});")
                    function.line(f"{span}.take({name});")
                scales[first] = function.define("float", f"{span}.scale()", "scale")
            sums = {key: function.variable("float4", "{}", "sums") for key in itertools.product(pairs, tiles)}
            for chunk in chunks:
                state = {
                    first: function.define("cf_parts", f"cf_halved({values[first, chunk]}, {scales[first]})")
                    for first in tiles
                }
                for pair in pairs:
                    held = ", ".join(function.define("float4", x, "q") for x in self.fragments[pair, chunk])
                    for first in tiles:
                        call = multiplication(team.fit.limits.major)
                        function.line(f"{call}({sums[pair, first]}, {state[first]}, {held});")
            for first, r in itertools.product(tiles, range(2)):
                row = f"2 * {self.quarter} + {r}"
                scale = function.define("float", f"__shfl_sync(~0u, {scales[first]}, 4 * ({row}))", "scale")
                for pair in pairs:
                    for (n, unit), names in zip(pair, ("xy", "zw"), strict=False):
                        place = self._partial(
                            self.slice, n, f"{first} + {row}", f"{self.first_unit} + {unit}"
                        )
                        value = f"cf_unscaled({sums[pair, first]}.{names[r]}, {scale}, {self.loses_bits})"
                        function.line(f"{place} = {value};")
        return {}

    def finish(self, turn: Turn, sums: Sums, inputs: Sequence[dict[s.Scalar, str]]) -> None:
        self.function.sync()
        with self.function.block(f"if (threadIdx.x < {self.division.finishers})"):
            self._gates(turn, inputs, self._totals)

    def _totals(self, item: Item, point: Point) -> list[str]:
        totals = []
        for n, scale in enumerate(self.scales):
            slices = range(self.division.slices)
            terms = [self._partial(str(k), n, item.row_in_tile, self.own_unit) for k in slices]
            totals.append(self.function.define("float", f"({' + '.join(terms)}) * {scale}"))
        return [settled(point, x.fold, total) for x, total in zip(self.phase.products, totals, strict=True)]
