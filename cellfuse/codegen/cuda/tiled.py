"""Products and convolutions as tiles in shared memory, with the rest of the kernel as their epilogue."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from cellfuse.codegen.cuda.point import Point, both
from cellfuse.codegen.cuda.sizing import likely
from cellfuse.codegen.cuda.source import Function, Launch
from cellfuse.codegen.cuda.sweep import distance, memory_order
from cellfuse.codegen.kernels import Kernel
from cellfuse.codegen.scalars import Conditions, Fold, Load, Scalar, walk
from cellfuse.ir.graph import FLOAT32
from cellfuse.ir.symbolic import Dim, Var, ceildiv, leaves, volume

SIDE = 16  # a block is SIDE x SIDE threads
THREADS = SIDE * SIDE
MIN_BLOCKS = 96  # fewer leave much of a large GPU idle
MAX_TOTALS = 64  # of one thread
MIN_WORK = 1 << 19  # multiplications below which a sweep is as quick


@dataclass
class Side:
    """The axes that only one side of the products depends on, and that side's distinct factors."""

    axes: list[Var]
    factors: list[Scalar]  # one for each fold
    per_thread: int = 8

    @property
    def size(self) -> Dim:
        return volume(self.axes)

    @property
    def tile(self) -> int:
        return SIDE * self.per_thread

    @property
    def tiles(self) -> Dim:
        return ceildiv(self.size, self.tile)

    def place(self, thread: str, n: str) -> str:
        """Where a thread's n-th point lies in a tile. It owns every SIDE-th point, so stores coalesce."""
        run = min(self.per_thread, 4)
        return f"({n}) / {run} * {SIDE * run} + ({thread}) * {run} + ({n}) % {run}"

    @property
    def distinct(self) -> list[Scalar]:
        return list(dict.fromkeys(self.factors))


@dataclass
class Tiling:
    folds: list[Fold]
    batch: list[Var]
    down: Side
    across: Side  # neighbouring threads differ along this side

    @property
    def blocks(self) -> Dim:
        return volume(self.batch) * self.down.tiles * self.across.tiles

    @property
    def thin_side(self) -> list[Var]:
        """The axes of a side too short to fill half a tile."""
        side = min(self.down, self.across, key=lambda side: likely(side.size))
        return side.axes if likely(side.size) < SIDE // 2 else []


def tiling_of(kernel: Kernel) -> Tiling | None:
    """The kernel's tiles, or None unless its folds are products of one shape that gain from reuse."""
    folds = kernel.folds()
    pairs = [fold.factors for fold in folds if fold.factors and fold.dtype == FLOAT32]
    if not folds or kernel.serial or len(pairs) < len(folds) or len({fold.axes for fold in folds}) > 1:
        return None
    left, right = ({leaf for pair in pairs for leaf in pair[n].leaves} for n in (0, 1))
    axes = memory_order(kernel.axes, kernel.stores[0].offset)
    down = Side([a for a in axes if a in left and a not in right], [pair[0] for pair in pairs])
    across = Side([a for a in axes if a in right and a not in left], [pair[1] for pair in pairs])
    inner = likely(volume(folds[0].axes))
    if min(likely(down.size), likely(across.size)) < 2 or inner < 8:
        return None
    if likely(kernel.points) * inner * len(folds) < MIN_WORK:
        return None
    if axes[-1] in down.axes:
        down, across = across, down
    tiling = Tiling(folds, [a for a in axes if a not in down.axes + across.axes], down, across)
    # The largest tiles leave no registers for masks and divisions, and unroll the epilogue too far.
    plain = all(isinstance(x, Load) and not x.mask for pair in pairs for x in pair)
    simple = (
        plain and len(folds[0].axes) == len(down.axes) == len(across.axes) == 1 and len(kernel.scalars()) < 24
    )
    for side in (down, across):
        while side.per_thread > 1 and (
            side.tile >= 2 * likely(side.size) or side.per_thread * len(side.distinct) > 8
        ):
            side.per_thread //= 2
    while (larger := max(down, across, key=lambda side: side.per_thread)).per_thread > 1 and (
        likely(tiling.blocks) < MIN_BLOCKS * (2 if larger.per_thread == 8 else 1)
        or down.per_thread * across.per_thread * len(folds) > (MAX_TOTALS if simple else MAX_TOTALS // 4)
    ):
        larger.per_thread //= 2
    return tiling


def tiled_kernel(function: Function, kernel: Kernel, tiling: Tiling, guard: Conditions = ()) -> Launch:
    down, across, folds = tiling.down, tiling.across, tiling.folds
    moved = sum(side.per_thread * len(side.distinct) for side in (down, across))
    depth = 8 if down.per_thread == across.per_thread == 8 else 16 if moved > 4 else 32
    block = Point(function)
    tile_axes = [Var("down", down.tiles), Var("across", across.tiles)]
    block.decode("blockIdx.x", [*tiling.batch, *tile_axes])
    starts = [
        f"{block.bindings[axis]} * {side.tile}" for axis, side in zip(tile_axes, (down, across), strict=True)
    ]
    own = [function.define("int", f"threadIdx.x {operator} {SIDE}", "own") for operator in "/%"]
    inner = block.index(volume(folds[0].axes))
    if guard:
        for side, start in zip((down, across), starts, strict=True):
            _leave_if_idle(block, side, start, tiling.batch, guard)
    stages = [
        {factor: _Stage(block, factor, side, start, folds[0].axes, depth) for factor in side.distinct}
        for side, start in zip((down, across), starts, strict=True)
    ]
    every_stage = [stage for side in stages for stage in side.values()]
    totals = function.fresh("total")
    function.line(f"float {totals}[{len(folds)}][{down.per_thread}][{across.per_thread}] = {{}};")
    for stage in every_stage:
        stage.fetch("0")
    with function.loop("base", inner, step=depth) as base:
        for stage in every_stage:
            stage.commit()
        function.sync()
        with function.block(f"if ({base} + {depth} < {inner})"):
            for stage in every_stage:
                stage.fetch(f"{base} + {depth}")
        with function.loop("k", depth, unroll="") as k, _own_points(function, tiling) as (i, j):
            for n, (a, b) in enumerate(zip(down.factors, across.factors, strict=True)):
                left, right = stages[0][a].at(k, own[0], i), stages[1][b].at(k, own[1], j)
                function.line(f"{totals}[{n}][{i}][{j}] += {left} * {right};")
        function.sync()
    with _own_points(function, tiling) as (i, j):
        at = [
            f"{start} + {first} + {n} * {SIDE}" for start, first, n in zip(starts, own, (i, j), strict=True)
        ]
        with function.block(
            f"if ({at[0]} < {block.index(down.size)} && {at[1]} < {block.index(across.size)})"
        ):
            point = block.child()
            point.decode(at[0], down.axes)
            point.decode(at[1], across.axes)
            if guard:
                function.line(f"if (!({point.condition(guard)})) continue;")
            point.known |= {fold: f"{totals}[{n}][{i}][{j}]" for n, fold in enumerate(folds)}
            point.store(kernel.stores)
    return function.finish(tiling.blocks, THREADS, resident=2 if depth == 8 else 0)


@contextmanager
def _own_points(function: Function, tiling: Tiling) -> Iterator[tuple[str, str]]:
    with (
        function.loop("i", tiling.down.per_thread, unroll="") as i,
        function.loop("j", tiling.across.per_thread, unroll="") as j,
    ):
        yield i, j


def _leave_if_idle(block: Point, side: Side, start: str, batch: Sequence[Var], guard: Conditions) -> None:
    """A tile whose rows have all ended does nothing."""
    needed = {leaf for condition in guard for leaf in leaves(condition) if isinstance(leaf, Var)}
    if all(leaf in block.bindings or leaf in (*side.axes, *batch) for leaf in needed):
        function = block.function
        with function.block():
            point = block.child()
            point.decode(
                f"min({start} + (int)threadIdx.x % {side.tile}, {block.index(side.size)} - 1)", side.axes
            )
            function.line(f"if (!__syncthreads_or({point.condition(guard)})) return;")


class _Stage:
    """One factor's tile on its way through registers to shared memory, a step ahead of its use."""

    def __init__(self, block: Point, factor: Scalar, side: Side, start: str, axes: Sequence[Var], depth: int):
        self.block, self.factor, self.side, self.start, self.axes = block, factor, side, start, axes
        function = block.function
        self.count, self.pitch = side.tile * depth // THREADS, side.tile + 4
        self.tile = function.shared("float", 4 * depth * self.pitch, "tile")
        self.held = function.fresh("held")
        function.line(f"float {self.held}[{self.count}];")
        offsets = [x.offset for x in walk([factor]) if isinstance(x, Load)]
        self.along_fold = not offsets or distance(offsets[-1], side.axes[-1]) != 1
        self.depth = depth

    def _slot(self, n: str) -> tuple[str, str]:
        """The depth and the place along the side of the n-th element that this thread moves."""
        slot = f"(threadIdx.x + {n} * {THREADS})"
        if self.along_fold:
            return f"{slot} % {self.depth}", f"{slot} / {self.depth}"
        return f"{slot} / {self.side.tile}", f"{slot} % {self.side.tile}"

    def fetch(self, base: str) -> None:
        function, block = self.block.function, self.block
        with function.loop("n", self.count, unroll="") as n:
            k, along = self._slot(n)
            k, along = f"{base} + (int)({k})", f"{self.start} + (int)({along})"
            inner = block.index(volume(self.axes))
            function.line(f"{self.held}[{n}] = 0;")
            with function.block(f"if ({both(f'{k} < {inner}', f'{along} < {block.index(self.side.size)}')})"):
                point = block.child()
                point.decode(k, self.axes)
                point.decode(along, self.side.axes)
                function.line(f"{self.held}[{n}] = {point.value(self.factor)};")

    def commit(self) -> None:
        with self.block.function.loop("n", self.count, unroll="") as n:
            k, along = self._slot(n)
            target = self.at(k, f"{along} % {SIDE}", f"{along} / {SIDE}")
            self.block.function.line(f"{target} = {self.held}[{n}];")

    def at(self, k: str, thread: str, n: str) -> str:
        return f"{self.tile}[{k} * {self.pitch} + {self.side.place(thread, n)}]"
