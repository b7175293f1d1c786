"""A product phase in a persistent kernel: weights that stay put, partial sums, and the gates."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeAlias, TypeVar, cast

from cellfuse.codegen import scalars as s
from cellfuse.codegen.cuda.point import Point, both, products_before_steps
from cellfuse.codegen.cuda.scan.exchange import BlockExchange
from cellfuse.codegen.cuda.scan.geometry import Division, PlainDivision
from cellfuse.codegen.cuda.scan.team import Row, Team, Turn
from cellfuse.codegen.cuda.scan.weights import Weights, packing_kernel
from cellfuse.codegen.cuda.source import c_type
from cellfuse.codegen.kernels import Store

PREFETCH_STEPS = 8  # inputs are called into the L2 cache this far ahead, and into registers one turn ahead
LONG_TURN = 384  # multiplications for a thread: one such turn is time enough to load from DRAM
MIN_CHAINS = 8  # independent sums that hide the latency of a multiply-add

D = TypeVar("D", bound=Division)
Sums: TypeAlias = dict[tuple[int, int, int], str]  # by row, unit and product


@dataclass
class Item:
    """A row and unit whose gates this thread computes."""

    sums: tuple[int, int]  # the thread's own numbers for them
    row_in_tile: str
    unit: str
    point: Point  # holds what never changes
    ahead: dict[s.Load, str]  # the next turn's inputs
    private: dict[s.Buffer, str]
    row: Row | None = None  # if there is only one tile


class ProductPhase(ABC, Generic[D]):
    """What is the same however the products are computed: the inputs, private state and the gates."""

    def __init__(self, team: Team, exchange: BlockExchange, weights: Weights, number: int) -> None:
        self.team, self.exchange, self.number, self.function = team, exchange, number, team.function
        self.division = cast(D, team.fit.divisions[number])
        self.phase = self.division.phase
        self.fixed, self.changing = team.cell.outside_loads(self.phase)
        self.copy = "0"  # numbers the threads that finish the same items
        self.items = self._lay_out(weights)

    @abstractmethod
    def _lay_out(self, weights: Weights) -> list[Item]:
        """Gives the thread its weights, and returns the items that it finishes."""

    @abstractmethod
    def multiply(self, turn: Turn, look_ahead: Callable[[], None]) -> Sums:
        """Writes the multiplications. It calls `look_ahead` once there are registers to spare for that."""

    @abstractmethod
    def finish(self, turn: Turn, sums: Sums, inputs: Sequence[dict[s.Scalar, str]]) -> None:
        """Completes the sums, and computes the gates."""

    def _item(self, sums: tuple[int, int], row_in_tile: str, unit: str) -> Item:
        function, g = self.function, self.team.geometry
        point = Point(function)
        padded = self.division.width > self.phase.units
        point.bindings[self.phase.unit] = (
            function.define("int", f"min({unit}, {self.phase.units - 1})") if padded else unit
        )
        point.real = f"{unit} < {self.phase.units}" if padded else "true"
        for load in self.fixed:
            point.value(load)
        ahead = {load: function.variable(c_type(load.dtype), "0", "ahead") for load in self.changing}
        private = {}
        for buffer, variable in self.team.cell.variables.items():
            if variable.private_start is not None and variable.writers == [self.number]:
                kind, size = c_type(variable.dtype), g.tiles * g.threads * variable.dtype.itemsize
                private[buffer] = (
                    function.shared(kind, size, "own") if g.tiles > 1 else function.variable(kind, "0", "own")
                )
        return Item(sums, row_in_tile, unit, point, ahead, private)

    def _private(self, item: Item, buffer: s.Buffer, tile: str) -> str:
        g = self.team.geometry
        return (
            f"{item.private[buffer]}[{tile} * {g.threads} + threadIdx.x]"
            if g.tiles > 1
            else item.private[buffer]
        )

    def _points(self, turn: Turn) -> Iterator[tuple[Item, Point]]:
        for item in self.items:
            point = item.point.child()
            self.team.enter(
                point, item.row or self.team.row(turn.tile, item.row_in_tile), turn.step, self.number
            )
            yield item, point

    def start_rows(self) -> None:
        """Sets the thread's private state and loads its first inputs, before new rows take a step."""
        function = self.function
        for item in self.items:
            item.row = self.team.row("0", item.row_in_tile) if self.team.geometry.tiles == 1 else None
        with function.loop("tile", self.team.geometry.tiles) as tile:
            for item, point in self._points(Turn("0", tile)):
                for buffer in item.private:
                    start = self.team.cell.variables[buffer].private_start
                    assert start is not None
                    function.line(f"{self._private(item, buffer, tile)} = {point.value(start)};")
        self._fetch(Turn("0", "0"))

    def _fetch(self, turn: Turn) -> None:
        for item, point in self._points(turn):
            for load, register in item.ahead.items():
                self.function.line(f"{register} = {point.value(load)};")

    def take_inputs(self, turn: Turn, following: Turn) -> list[dict[s.Scalar, str]]:
        """This turn's inputs, for each item. The loads of the following turn's are then started."""
        function = self.function
        taken = [
            {x: function.define(c_type(x.dtype), name) for x, name in item.ahead.items()}
            for item in self.items
        ]
        self._fetch(following)
        if 4 * self.division.quads * self.team.geometry.tile_rows < LONG_TURN:
            for _, point in self._points(Turn(f"{turn.step} + {PREFETCH_STEPS}", turn.tile)):
                for load in self.changing:
                    if not load.mask and self.team.cell.loop.time in load.leaves:
                        function.line(f"cf_prefetch(&{point.element(load.buffer, load.offset)});")
        return [dict(inputs.items()) for inputs in taken]

    def _gates(
        self, turn: Turn, inputs: Sequence[dict[s.Scalar, str]], totals: Callable[[Item, Point], list[str]]
    ) -> None:
        """Computes the gates from each item's totals, and passes the results on, the urgent ones first."""
        function, cell, folds = self.function, self.team.cell, [x.fold for x in self.phase.products]
        stores, points = self.phase.kernel.stores, list(self._points(turn))
        for (item, point), taken in zip(points, inputs, strict=True):
            point.unfused |= products_before_steps([store.value for store in stores])
            point.known |= taken | dict(zip(folds, totals(item, point), strict=True))
            for load in self.phase.kernel.loads():
                if load.buffer in item.private:
                    point.known[load] = function.define(
                        c_type(load.dtype), self._private(item, load.buffer, turn.tile)
                    )
            for store in stores:
                point.value(store.value)
        for item, point in points:
            for store in stores:
                if store.buffer in item.private:
                    function.line(
                        f"{self._private(item, store.buffer, turn.tile)} = {point.value(store.value)};"
                    )
                elif store.buffer in cell.variables:
                    self._pass_on(store, item, point, turn)
        for _, point in points:
            point.real = both(point.real, f"{self.copy} == 0")
            point.store([store for store in stores if store.buffer not in cell.variables])

    def _pass_on(self, store: Store, item: Item, point: Point, turn: Turn) -> None:
        if self.team.geometry.kind == "block":
            point.store([store], lambda _: both(item.point.real, f"{self.copy} == 0"))
        else:  # padding units send zeros, so that every thread takes part and the counts are fixed
            value = self.function.define("float", f"{item.point.real} ? {point.value(store.value)} : 0.0f")
            variable = self.team.cell.variables[store.buffer]
            self.exchange.send(self.number, variable, turn, item.row_in_tile, item.unit, value, self.copy)


class PlainPhase(ProductPhase[PlainDivision]):
    """Multiplies in float32.

    A thread numbers its rows and units from those that it will finish, by an exclusive or with its place
    among its neighbours. So in every exchange of partial sums each thread keeps its lower half and gives its
    upper half, with no selection.
    """

    def _lay_out(self, weights: Weights) -> list[Item]:
        function, team, d = self.function, self.team, self.division
        self.slice = function.define("int", f"threadIdx.x % {d.slices}", "slice")
        self.copy = function.define("int", f"{self.slice} % {d.copies}", "copy")
        self.first_row = function.define("int", f"{self.slice} / {d.slices // d.row_parts} * {d.kept_rows}")
        own_units = f"{self.slice} / {d.copies} % {d.unit_parts} * {d.kept_units}"
        first_unit = (
            f"{team.rank} * {d.block_units} + (int)threadIdx.x / {d.slices} * {d.units} + {own_units}"
        )
        self.quads = self._place_weights(weights)
        return [
            self._item(
                (r, u), f"({self.first_row} + {r})", function.define("int", f"{first_unit} + {u}", "unit")
            )
            for r, u in itertools.product(range(d.kept_rows), range(d.kept_units))
        ]

    def _place_weights(self, weights: Weights) -> dict[tuple[int, int, int], str]:
        """The home of each (product, chunk, unit)."""
        d, g, function = self.division, self.team.geometry, self.function
        tables = []
        for product in self.phase.products:
            weights.packing.append(packing_kernel(function, g, d, product))
            buffer = weights.packing[-1].stores[0].buffer
            first = f"{self.team.rank} * {buffer.size // (4 * g.blocks)} + threadIdx.x"
            tables.append(
                function.define("const float4*", f"(float4*){function.pointer(buffer)} + {first}", "table")
            )
        return {
            (n, chunk, u): weights.home(f"{tables[n]}[{(chunk * d.units + u) * g.threads}]")
            for chunk, n in self._terms()
            for u in range(d.units)
        }

    def _terms(self) -> list[tuple[int, int]]:
        return sorted(
            (c, n) for n, x in enumerate(self.phase.products) for c in range(self.division.chunks(x))
        )

    def multiply(self, turn: Turn, look_ahead: Callable[[], None]) -> Sums:
        """This thread's partial sum for each (row, unit, product)."""
        function, d, team = self.function, self.division, self.team
        rows, products = range(team.geometry.tile_rows), self.phase.products
        chains = min(max(MIN_CHAINS // d.sums, 1), 4)
        keys = list(itertools.product(rows, range(d.units), range(len(products))))
        sums: dict[tuple[int, int, int, int], str] = {}
        starts: dict[tuple[s.Buffer, int, int], str] = {}
        for x, r in itertools.product(products, rows):
            if (x.source, x.start, r) not in starts:
                variable = team.cell.variables[x.source]
                slot = f"{turn.tile} * {len(rows)} + ({self.first_row} ^ {r})"
                start = team.row_start(variable, slot, turn.step, team.cell.reads_old(x.source, self.number))
                address = f"(const float4*)({team.arrays[variable]} + {start} + {x.start}) + {self.slice}"
                starts[x.source, x.start, r] = function.define("const float4*", address, "source")
        loaded: dict[tuple[str, int], str] = {}
        for chunk, n in self._terms():
            quads = [function.define("float4", self.quads[n, chunk, u], "q") for u in range(d.units)]
            for r in rows:
                start = starts[products[n].source, products[n].start, r]
                if (start, chunk) not in loaded:
                    loaded[start, chunk] = function.define("float4", f"{start}[{chunk * d.slices}]", "a")
                for (lane, part), (u, quad) in itertools.product(enumerate("xyzw"), enumerate(quads)):
                    key, a, w = (r, u, n, lane % chains), f"{loaded[start, chunk]}.{part}", f"{quad}.{part}"
                    if key in sums:
                        function.line(f"{sums[key]} = fmaf({a}, {w}, {sums[key]});")
                    else:
                        sums[key] = function.variable("float", f"{a} * {w}", "sum")
        totals = {
            key: function.define("float", " + ".join(sums[*key, c] for c in range(chains))) for key in keys
        }
        look_ahead()
        return totals

    def _total(self, sums: Sums) -> Sums:
        d = self.division
        rows, units, mask = self.team.geometry.tile_rows, d.units, d.slices
        while mask := mask // 2:
            row_half = rows // 2 if rows > d.kept_rows else 0
            unit_half = units // 2 if not row_half and units > d.kept_units else 0
            rows, units = rows - row_half, units - unit_half
            sums = {
                (r, u, n): self.function.define(
                    "float", f"{own} + __shfl_xor_sync(~0u, {sums[r + row_half, u + unit_half, n]}, {mask})"
                )
                for (r, u, n), own in sums.items()
                if r < rows and u < units
            }
        return sums

    def finish(self, turn: Turn, sums: Sums, inputs: Sequence[dict[s.Scalar, str]]) -> None:
        totals, products = self._total(sums), range(len(self.phase.products))
        self._gates(turn, inputs, lambda item, _: [totals[*item.sums, n] for n in products])
