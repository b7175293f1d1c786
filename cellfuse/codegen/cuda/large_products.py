"""The ways to put a large product outside loops on the tensor cores, as a choice for the tuner.

Each way first halves the operands. Our own tiles then take any kernel, and cuBLAS takes a plain product.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from cellfuse.codegen import scalars as s
from cellfuse.codegen.axes import row_major
from cellfuse.codegen.cuda.actions import PROBE, Action, Candidate, Choice, Gemm, Limits, Matrix
from cellfuse.codegen.cuda.halves import CHUNK, LOW_WEIGHT, Factor, halving_kernel, parts_for, tolerance_for
from cellfuse.codegen.cuda.point import Point
from cellfuse.codegen.cuda.ragged import live_rows
from cellfuse.codegen.cuda.sizing import likely, power_of_two_above
from cellfuse.codegen.cuda.source import CAP, Addresses, Function, Launch, Module
from cellfuse.codegen.cuda.splitting import split_products
from cellfuse.codegen.cuda.sweep import THREADS, swept_kernel
from cellfuse.codegen.cuda.tensor_tiles import (
    PLANES,
    HalvedProducts,
    Operand,
    TileShape,
    tensor_kernel,
    unscaled,
)
from cellfuse.codegen.cuda.tiled import Side, Tiling, tiled_kernel, tiling_of
from cellfuse.codegen.kernels import Kernel, touched
from cellfuse.ir.graph import FLOAT32, INT64
from cellfuse.ir.symbolic import Dim, Var, ceildiv, leaves, stride, volume

MIN_WORK = 1 << 28  # multiplications, below which the extra launches cost more than they save
MIN_USES = 64  # of each element that is halved
MAX_GROWTH = 5  # of the halves over what the kernel reads and writes, since windows overlap
_MOST_EXACT = 2**23  # of the whole numbers that two float16 parts hold
TILES = ((128, 128), (128, 64), (64, 64))
# cuBLAS keeps its sums in the tensor cores, which truncate. Past this many terms that is worse than float32.
LIBRARY_TERMS, MAX_LIBRARY_CALLS = 256, 8


def is_large(kernel: Kernel) -> bool:
    return likely(kernel.points * kernel.fold_terms) >= MIN_WORK


def product_choice(
    kernel: Kernel,
    addresses: Addresses,
    limits: Callable[[], Limits],
    plain: Callable[[Module], Sequence[Action]],
    where_needed: Callable[[], s.Conditions],
) -> Choice | None:
    """The choice for a kernel that may gain from tensor cores. `plain` writes it without them."""
    work = kernel.points * kernel.fold_terms
    if not is_large(kernel) or not (tiling := tiling_of(kernel)) or not _gains(kernel, tiling):
        return None
    needed = where_needed()
    if tiling.batch or any(axis in leaves(x) for x in needed for axis in tiling.across.axes):
        needed = ()
    ways = _Ways(_with_noise(kernel), needed)

    def candidate(
        label: str, write: Callable[[Module], Sequence[Action]], rank: int | None = None
    ) -> Candidate:
        def build(margin: int) -> tuple[Module, Sequence[Action]]:
            module = Module(addresses)
            return module, write(module)

        if rank is None:
            return Candidate(label, build)
        return Candidate(label, build, cost=1 + rank / 100, tolerance=tolerance_for(tiling.folds))

    def candidates(multiplications: int) -> list[Candidate]:
        found: list[tuple[str, Callable[[Module], Sequence[Action]]]] = [
            (f"tiles {x.down}x{x.across} tensor", partial(ways.in_tiles, x, limits().major))
            for x in _shapes(tiling, limits())
        ]
        if ways.library_result():  # it cannot skip padding
            found.insert(len(found) if needed else 0, ("cuBLAS tensor", ways.by_library))
        return [candidate(*x, rank) for rank, x in enumerate(found) if multiplications >= MIN_WORK]

    writes, on_noise = tuple(touched([kernel])[1]), candidate("on noise", ways.on_noise)
    return Choice(candidate("float32", plain), candidates, work, writes, kernel.origins, on_noise)


def _gains(kernel: Kernel, tiling: Tiling) -> bool:
    if any(isinstance(x, s.Checked) for x in kernel.scalars()):
        return False  # noise could fail the check
    tables = (x.buffer.data for x in kernel.loads() if x.buffer.feeds_step and x.dtype == FLOAT32)
    if any(table is not None and abs(table).max() > _MOST_EXACT for table in tables):
        return False  # an identifier that is looked up by a product would lose its last bit
    terms = likely(volume(tiling.folds[0].axes))
    halved = terms * sum(likely(volume(x.rows)) for side in _factors(tiling) for x in side.values())
    elements = sum(likely(buffer.size) for buffers in touched([kernel]) for buffer in buffers)
    uses = min(likely(x.size) * len(tiling.folds) // len(y.distinct) for x, y in _both_ways(tiling))
    return terms >= CHUNK and uses >= MIN_USES and halved <= MAX_GROWTH * elements


def _both_ways(tiling: Tiling) -> list[tuple[Side, Side]]:
    return [(tiling.down, tiling.across), (tiling.across, tiling.down)]


def _factors(tiling: Tiling) -> list[dict[s.Scalar, Factor]]:
    """Those of the side down, and those of the side across."""
    return [
        {
            x: Factor(x, [*(a for a in tiling.batch if a in x.leaves), *side.axes], tiling.folds[0].axes)
            for x in side.distinct
        }
        for side in (tiling.down, tiling.across)
    ]


def _shapes(tiling: Tiling, limits: Limits) -> list[TileShape]:
    shapes = []
    for down, across in TILES:
        across //= power_of_two_above(len(tiling.folds))
        deepest_first = [TileShape(down, across, stages) for stages in (3, 2) if across >= 16]
        shapes += [x for x in deepest_first if x.shared_bytes(tiling) <= limits.shared_bytes][:1]
    return shapes


def _with_noise(kernel: Kernel) -> Kernel:
    """The kernel, but at the cap `PROBE` each factor that is no constant gives numbers in -0.5..0.5."""

    def noisy(factor: s.Scalar, axes: Sequence[Var]) -> s.Scalar:
        own = [axis for axis in axes if axis in factor.leaves]
        if Factor(factor, own, ()).is_constant:
            return factor
        bits = s.index_value(sum(axis.expr * (40503 << 2 * n | 1) for n, axis in enumerate(own)) + 1)
        for _ in range(2):
            bits = s.apply("mul", bits, s.apply("xor", bits, s.literal(0x1E3779B97F4A7C15, INT64)))
        high = s.cast(s.apply("shr", bits, s.literal(40, INT64)), FLOAT32)
        noise = s.apply("mul", high, s.literal(2.0**-24, FLOAT32))
        return s.apply("where", s.holds([PROBE - CAP.expr]), noise, factor)

    changed = {}
    for fold in kernel.folds():
        assert isinstance(fold.body, s.Apply)
        factors = [noisy(x, [*kernel.axes, *fold.axes]) for x in fold.body.arguments]
        changed[fold] = s.Fold("add", fold.axes, s.apply(fold.body.function, *factors))
    return kernel.rewritten(s.Substitution({}, changed))


class _Ways:
    """Each way writes the kernel to a module, at least where `needed` holds, and gives its actions."""

    def __init__(self, kernel: Kernel, needed: s.Conditions) -> None:
        tiling = tiling_of(kernel)
        assert tiling
        self.kernel, self.tiling, self.needed, self.parts = kernel, tiling, needed, parts_for(tiling.folds)

    def _function(self, module: Module, kind: str) -> Function:
        return Function(module, kind, origins=self.kernel.origins)

    def on_noise(self, module: Module) -> list[Action]:
        return [tiled_kernel(self._function(module, "tiled"), self.kernel, self.tiling, self.needed)]

    def _halved(
        self, module: Module, kernel: Kernel, tiling: Tiling, needed: s.Conditions
    ) -> tuple[HalvedProducts, list[Launch]]:
        live, launches = live_rows(module, tiling.down.axes, needed) if needed else (None, [])
        sides = []
        for side, factors in zip((tiling.down, tiling.across), _factors(tiling), strict=True):
            operands, chosen = {}, live if side is tiling.down else None
            for value, factor in factors.items():
                once = factor.is_constant and not chosen
                halves = factor.room(
                    module, once, self.parts, CHUNK * PLANES // self.parts, side is tiling.down
                )
                launch = halving_kernel(self._function(module, "halve"), factor, halves, chosen)
                (module.on_load if once else launches).append(launch)
                batch = factor.rows[: -len(side.axes)]
                operands[value] = Operand(halves, row_major(batch) * side.size)
            sides.append([operands[value] for value in side.factors])
        return HalvedProducts(kernel, tiling, sides[0], sides[1], live), launches

    def in_tiles(self, shape: TileShape, major: int, module: Module) -> list[Action]:
        kernel, tiling, last = self.kernel, self.tiling, []
        stages = None if self.needed else split_products(module, kernel)
        if stages and (partial_tiling := tiling_of(stages[0])):
            kernel, tiling = stages[0], partial_tiling
            last = [swept_kernel(self._function(module, "sweep"), stages[1])]
        products, launches = self._halved(module, kernel, tiling, self.needed)
        return [*launches, tensor_kernel(self._function(module, "tensor"), products, shape, major), *last]

    def library_result(self) -> Matrix | None:
        """Where cuBLAS would write, if the kernel only stores one product, as a dense array."""
        tiling, store = self.tiling, self.kernel.stores[0]
        if (
            len(self.kernel.stores) > 1
            or store.when
            or store.value is not tiling.folds[0]
            or len(tiling.batch) > 1
        ):
            return None
        terms = volume(tiling.folds[0].axes)
        if self.parts > 1 and not (isinstance(terms, int) and terms <= LIBRARY_TERMS * MAX_LIBRARY_CALLS):
            return None
        start = store.offset - row_major([*tiling.batch, *tiling.down.axes, *tiling.across.axes])
        if not isinstance(start, int):
            return None
        return Matrix(store.buffer, start, tiling.down.size * tiling.across.size, tiling.across.size, 1)

    def by_library(self, module: Module) -> list[Action]:
        tiling, result = self.tiling, self.library_result()
        products, launches = self._halved(module, self.kernel, tiling, ())
        (down,), (across,) = products.down, products.across
        length = down.halves.length
        pitch = self.parts * length
        apart = [sum((stride(x.first_row, a) or 0) * pitch for a in tiling.batch) for x in (down, across)]

        def gemm(down_start: Dim, across_start: Dim, terms: Dim) -> Gemm:
            assert result
            left = Matrix(down.halves.values, down_start, apart[0], pitch, 1)
            right = Matrix(across.halves.values, across_start, apart[1], 1, pitch)
            return Gemm(
                left, right, result, volume(tiling.batch), tiling.down.size, tiling.across.size, terms, module
            )

        gemms = [gemm(0, 0, pitch)]
        if self.parts > 1:  # one side is [low, high] and the other [high, low], so that gave both corrections
            assert isinstance(length, int)
            gemms = [replace(gemms[0], factor=LOW_WEIGHT)]
            for first in range(0, length, LIBRARY_TERMS):
                gemms.append(
                    replace(gemm(length + first, first, min(LIBRARY_TERMS, length - first)), adds=True)
                )
        return [*launches, *gemms, self._unscale_in_place(module, down, across)]

    def _unscale_in_place(self, module: Module, down: Operand, across: Operand) -> Launch:
        function, tiling, (store,), each = (
            self._function(module, "unscale"),
            self.tiling,
            self.kernel.stores,
            4,
        )
        with function.loop("n", each, unroll="") as n:
            at = function.define("int", f"(blockIdx.x * {each} + {n}) * {THREADS} + threadIdx.x", "at")
            function.line(f"if ({at} >= {function.index(self.kernel.points)}) return;")
            point = Point(function)
            point.decode(at, [*tiling.batch, *tiling.down.axes, *tiling.across.axes])
            point.real = point.condition(self.needed)
            rows = [point.index(row_major(side.axes)) for side in (tiling.down, tiling.across)]
            scales, place = (
                [down.scale(point, rows[0]), across.scale(point, rows[1])],
                point.element(store.buffer, store.offset),
            )
            total = unscaled(point, tiling.folds[0], place, scales)
            function.line(f"{place} = {point.real} ? {total} : 0;")
        return function.finish(ceildiv(self.kernel.points, each * THREADS), THREADS)
