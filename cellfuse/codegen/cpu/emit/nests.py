"""Emits a scheduled kernel: its loops, and inside them one tile."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from cellfuse.codegen.cpu.emit import arithmetic
from cellfuse.codegen.cpu.emit.blocks import Share, Span, cover
from cellfuse.codegen.cpu.emit.builder import Val
from cellfuse.codegen.cpu.emit.folds import accumulate
from cellfuse.codegen.cpu.emit.frame import Frame
from cellfuse.codegen.cpu.emit.indices import Affine, fixed
from cellfuse.codegen.cpu.emit.tile import Point, Tile
from cellfuse.codegen.cpu.machine import Machine
from cellfuse.codegen.cpu.schedule.nest import Nest, has_long_lines
from cellfuse.codegen.kernels import Prefix
from cellfuse.codegen.scalars import Checked, Fold, Load, Scalar, walk
from cellfuse.ir.functions import identity
from cellfuse.ir.graph import FLOAT32, FLOAT64
from cellfuse.ir.scope import estimate
from cellfuse.ir.symbolic import Var

Shared = tuple[Var, Share]
_HIDES_A_MISS = 32  # steps of a fold


def emit_kernel(frame: Frame, nest: Nest, shared: Shared | None = None, backwards: Val | None = None) -> None:
    """Emits a kernel's loops. Where `backwards` is true at run time, the vector axis runs in reverse."""
    stores = nest.kernel.stores
    groups = nest.kernel.fold_groups()
    values = walk([store.value for store in stores], into_folds=False)
    distant = _distant(nest, values, frame.machine)

    def tile_at(points: list[Point]) -> None:
        tile = Tile(frame)
        for load, point in itertools.product(distant, points):
            tile.prefetch(load.buffer, load.offset, point)
        sums = [dict.fromkeys(p.key(fold) for p in points for fold in folds) for folds in groups.values()]
        for number, folds in enumerate(groups.values()):
            accumulate(tile, folds, points, nest)
            if number + 1 < len(sums) and sum(map(len, sums)) > frame.machine.registers // 2:
                tile.park(sums[number])
        tile.load_blocks(nest.turned, points)
        # A few points advance together: enough to overlap their latencies, too few to spill.
        for first in range(0, len(points), 4):
            for scalar in values:
                for point in points[first : first + 4]:
                    tile.value(scalar, point)
        tile.store([(x, point, tile.value(x.value, point)) for point in points for x in stores])

    _loops(frame, nest, list(nest.blocks), [Point({})], tile_at, shared, backwards)


def _distant(nest: Nest, values: Sequence[Scalar], machine: Machine) -> list[Load]:
    """The loads from large buffers that follow a fold, and can be fetched while that runs."""
    depth = estimate(nest.kernel.fold_terms)
    return [
        x
        for x in values
        if isinstance(x, Load)
        and depth >= _HIDES_A_MISS
        and estimate(x.buffer.size) * x.dtype.itemsize > machine.l2_bytes
        and not any(isinstance(scalar, Fold | Checked) for scalar in walk([], [x.offset]))
    ]


def emit_prefix(frame: Frame, prefix: Prefix, nest: Nest) -> None:
    store, f = prefix.store, frame.f
    # A long sum is kept in float64, so that it does not drift.
    is_widened = has_long_lines(prefix) and prefix.function == "add" and store.value.dtype == FLOAT32
    dtype = FLOAT64 if is_widened else store.value.dtype

    def run_along(points: list[Point]) -> None:
        start = f.splat(arithmetic.literal_value(identity(prefix.function, dtype), dtype), nest.lanes)
        extent = frame.index(prefix.along.extent)
        with frame.indices.loop(fixed(0), extent, 1, [start] * len(points)) as (index, region):
            tile, before = Tile(frame), region.values
            moved = [point.moved(prefix.along, Span(index)) for point in points]
            terms = [tile.value(store.value, point) for point in moved]
            if is_widened:
                terms = [f.convert("fpext", term, "double") for term in terms]
            region.values = [
                arithmetic.apply(f, prefix.function, [total, term], dtype)
                for total, term in zip(before, terms, strict=True)
            ]
            results = before if prefix.exclusive else region.values
            if is_widened:
                results = [f.convert("fptrunc", total, "float") for total in results]
            tile.store([(store, point, value) for point, value in zip(moved, results, strict=True)])

    # Terms are added in order, so that a sum of probabilities never falls and adding zero changes nothing.
    axes = [axis for axis in nest.blocks if axis is not prefix.along]
    _loops(frame, nest, axes, [Point({})], run_along)


def _loops(
    frame: Frame,
    nest: Nest,
    axes: Sequence[Var],
    points: list[Point],
    innermost: Callable[[list[Point]], None],
    shared: Shared | None = None,
    backwards: Val | None = None,
) -> None:
    if not axes:
        innermost(points)
        return
    axis, is_lane = axes[0], axes[0] is nest.lane

    def body(start: Affine, positions: list[Span], carried: list[Val]) -> list[Val]:
        outer = [Point({**p.at, nest.panel: start}, p.vector) for p in points] if is_lane else points
        # Vectors vary fastest, so that a row's scalar is used up before the next is loaded.
        if is_lane:
            inner = [point.moved(axis, position) for point in outer for position in positions]
        else:
            inner = [point.moved(axis, position) for position in positions for point in outer]
        _loops(frame, nest, axes[1:], inner, innermost, shared, backwards)
        return carried

    cover(
        *(frame.indices, frame.index(axis.extent), nest.blocks[axis], nest.lanes if is_lane else 1, body),
        share=shared[1] if shared and shared[0] is axis else None,
        backwards=backwards if is_lane else None,
    )
