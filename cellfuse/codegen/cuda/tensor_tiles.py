"""Products of halved operands as tiles on tensor cores, with the rest of the kernel as their epilogue."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from cellfuse.codegen.cuda.halves import CHUNK, OCTET, RowMajorHalves, multiplication, settled
from cellfuse.codegen.cuda.point import Point
from cellfuse.codegen.cuda.ragged import LiveRows
from cellfuse.codegen.cuda.source import Function, Launch
from cellfuse.codegen.cuda.sweep import WARP
from cellfuse.codegen.cuda.tiled import Tiling
from cellfuse.codegen.kernels import Kernel
from cellfuse.codegen.scalars import Fold
from cellfuse.ir.symbolic import Dim, Var, ceildiv, volume

WARPS_DOWN, WARPS_ACROSS = 4, 2
THREADS = WARP * WARPS_DOWN * WARPS_ACROSS
PLANES = 2  # of an operand in one stage: the two parts of a chunk, or two chunks of one part


@dataclass(frozen=True)
class Operand:
    halves: RowMajorHalves
    first_row: Dim  # of one item of the batch, in terms of the batch's axes

    def scale(self, point: Point, row: str) -> str:
        scales = point.function.pointer(self.halves.scales)
        return point.function.define("float", f"{scales}[{point.index(self.first_row)} + {row}]", "scale")


@dataclass(frozen=True)
class HalvedProducts:
    """A kernel, and the two operands of each of its folds."""

    kernel: Kernel
    tiling: Tiling
    down: Sequence[Operand]
    across: Sequence[Operand]
    live: LiveRows | None  # if the operands down the side hold only these rows


@dataclass(frozen=True)
class TileShape:
    down: int
    across: int
    stages: int  # in shared memory: one is multiplied while the others arrive

    @property
    def pitch(self) -> int:
        """Of the finished sums in shared memory."""
        return self.across + 8

    def shared_bytes(self, tiling: Tiling) -> int:
        rows = self.down * len(tiling.down.distinct) + self.across * len(tiling.across.distinct)
        return max(self.stages * rows * PLANES * 2 * CHUNK, 4 * len(tiling.folds) * self.down * self.pitch)


def unscaled(point: Point, fold: Fold, total: str, scales: Sequence[str]) -> str:
    """A fold's value, from the product of its halved operands and their two scales."""
    return settled(point, fold, f"cf_unscaled({total}, {scales[0]}, {scales[1]}) * fabsf({scales[1]})")


def tensor_kernel(function: Function, products: HalvedProducts, shape: TileShape, major: int) -> Launch:
    tiling = products.tiling
    counts = [ceildiv(tiling.down.size, shape.down), ceildiv(tiling.across.size, shape.across)]
    tiles = _Tiles(function, products, shape, counts)
    tiles.finish(tiles.multiply(major))
    return function.finish(volume(tiling.batch) * counts[0] * counts[1], THREADS, resident=1)


def _in_plane(row: str, quarter: str) -> str:
    """Where a plane holds eight terms of a row. They are shuffled so that eight rows use all banks."""
    return f"(({row}) * 4 + (({quarter}) ^ ({row}) / 2 % 4))"


class _Tiles:
    """Writes one block's work. Each pair here is for the side down, and then for the side across."""

    def __init__(
        self, function: Function, products: HalvedProducts, shape: TileShape, counts: Sequence[Dim]
    ) -> None:
        self.function, self.products, self.shape, tiling = function, products, shape, products.tiling
        self.block, self.sizes = Point(function), (shape.down, shape.across)
        numbers = [Var("down", counts[0]), Var("across", counts[1])]
        self.block.decode("blockIdx.x", [*tiling.batch, *numbers])
        self.starts = [f"{self.block.bindings[x]} * {n}" for x, n in zip(numbers, self.sizes, strict=True)]
        rows = products.live.count(function) if products.live else function.index(tiling.down.size)
        self.ends = [function.define("int", x, "end") for x in (rows, function.index(tiling.across.size))]
        function.line(f"if ({self.starts[0]} >= {self.ends[0]}) return;")
        self.memory = function.shared("float4", shape.shared_bytes(tiling), "stages")
        self.planes: dict[tuple[int, Operand, int], int] = {}
        self.stage_size = 0
        for side, operands in enumerate((products.down, products.across)):
            for operand, plane in itertools.product(dict.fromkeys(operands), range(PLANES)):
                self.planes[side, operand, plane] = self.stage_size
                self.stage_size += 4 * self.sizes[side]
        self.parts, self.length = products.down[0].halves.parts, products.down[0].halves.length
        self.rounds = function.index(self.length // (CHUNK * PLANES // self.parts))
        self.warp_sizes = shape.down // WARPS_DOWN, shape.across // WARPS_ACROSS
        self.warp_starts = [
            function.define("int", f"threadIdx.x / {WARP} {operator} {WARPS_ACROSS} * {size}", "warp_start")
            for operator, size in zip("/%", self.warp_sizes, strict=True)
        ]

    def _fetch(self, round_: str) -> None:
        """Starts the copies of one round. Rows past the end repeat the last one."""
        function = self.function
        with function.block(f"if ({round_} < {self.rounds})"):
            stage = f"{self.memory} + ({round_}) % {self.shape.stages} * {self.stage_size}"
            to = function.define(
                "float4*", f"{stage} + {_in_plane('threadIdx.x / 4', 'threadIdx.x % 4')}", "to"
            )
            for (side, operand, plane), place in self.planes.items():
                chunk = f"({round_}) * {PLANES // self.parts} + {plane // self.parts}"
                for first in range(0, self.sizes[side], THREADS // 4):
                    row = f"min({self.starts[side]} + {first} + (int)threadIdx.x / 4, {self.ends[side]} - 1)"
                    row = f"{self.block.index(operand.first_row)} + {row}"
                    source = f"{operand.halves.octet(function, row, plane % self.parts)} + threadIdx.x % 4"
                    mine = f"if (threadIdx.x < {4 * self.sizes[side]}) " * (4 * self.sizes[side] < THREADS)
                    function.line(f"{mine}cf_copy({to} + {place + 4 * first}, {source} + 4 * ({chunk}));")
        function.line("cf_end_batch();")

    def multiply(self, major: int) -> dict[tuple[int, int, int], str]:
        """The warp's sums, by their fold and their first row and column."""
        function, products, stages = self.function, self.products, self.shape.stages
        rows, columns = range(0, self.warp_sizes[0], 2 * OCTET), range(0, self.warp_sizes[1], OCTET)
        keys = itertools.product(range(len(products.down)), rows, columns)
        sums = {key: function.variable("float4", "{}", "sums") for key in keys}
        down, across = self.warp_starts
        own_left = [
            function.define(
                "int", _in_plane(f"{down} + threadIdx.x % 16", f"threadIdx.x / 16 % 2 + {n}"), "own"
            )
            for n in (0, 2)
        ]
        own_right = function.define(
            "int", _in_plane(f"{across} + threadIdx.x % 8", "threadIdx.x / 8 % 4"), "own"
        )
        for early in range(stages - 1):
            self._fetch(str(early))
        with function.loop("round", self.rounds, unroll=1) as round_:
            function.line(f"cf_copies_done<{stages - 2}>();")
            function.sync()
            self._fetch(f"{round_} + {stages - 1}")
            stage = function.define(
                "const float4*", f"{self.memory} + {round_} % {stages} * {self.stage_size}"
            )

            def load(side: int, operand: Operand, plane: int, first: int, own: str) -> str:
                place = self.planes[side, operand, plane] + 4 * first
                return function.define("float4", f"cf_load_matrices({stage} + {own} + {place})")

            for first, n in itertools.product(range(0, PLANES, self.parts), range(len(products.down))):
                planes = range(first, first + self.parts)
                left = {
                    row: ", ".join(load(0, products.down[n], x, row, own) for x in planes for own in own_left)
                    for row in rows
                }
                for column in columns:
                    parts = ", ".join(load(1, products.across[n], x, column, own_right) for x in planes)
                    right = function.define("cf_parts", f"{{{{{parts}}}}}", "right")
                    for row in rows:
                        function.line(
                            f"{multiplication(major)}({sums[n, row, column]}, {right}, {left[row]});"
                        )
        return sums

    def finish(self, sums: dict[tuple[int, int, int], str]) -> None:
        """The sums pass through shared memory, so that the epilogue is a loop whose stores coalesce."""
        function, products, shape, tiling = self.function, self.products, self.shape, self.products.tiling

        def place(fold: int, row: str, column: str) -> str:
            return f"((float*){self.memory})[({fold * shape.down} + {row}) * {shape.pitch} + {column}]"

        function.sync()
        own_row = function.define("int", f"{self.warp_starts[0]} + threadIdx.x % {WARP} / 4", "row")
        own_column = function.define("int", f"{self.warp_starts[1]} + threadIdx.x % 4 * 2", "column")
        for ((n, i, j), name), (k, member) in itertools.product(sums.items(), enumerate("xyzw")):
            to = place(n, f"{own_row} + {i + k // 2 * OCTET}", f"{own_column} + {j + k % 2}")
            function.line(f"{to} = {name}.{member};")
        function.sync()
        within = function.define("int", f"threadIdx.x % {shape.across}", "within")
        column = function.define("int", f"{self.starts[1]} + {within}", "column")
        function.line(f"if ({column} >= {self.ends[1]}) return;")
        self.block.decode(column, tiling.across.axes)
        across = [operand.scale(self.block, column) for operand in products.across]
        height = function.define("int", f"min({self.ends[0]} - {self.starts[0]}, {shape.down})", "height")
        first, apart = f"threadIdx.x / {shape.across}", THREADS // shape.across
        with function.loop("row", height, first, apart, unroll=2) as row:
            point, at = self.block.child(), function.define("int", f"{self.starts[0]} + {row}", "at")
            point.decode(products.live.nth(function, at) if products.live else at, tiling.down.axes)
            for n, fold in enumerate(tiling.folds):
                scales = products.down[n].scale(point, at), across[n]
                point.known[fold] = unscaled(point, fold, place(n, row, within), scales)
            point.store(products.kernel.stores)
