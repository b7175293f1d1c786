"""The loops of folds that share their axes, with an accumulator for each fold and point of a tile."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from cellfuse.codegen.cpu.emit import arithmetic, narrow
from cellfuse.codegen.cpu.emit.blocks import Span, cover
from cellfuse.codegen.cpu.emit.builder import Val
from cellfuse.codegen.cpu.emit.indices import Affine, combined, difference, fixed
from cellfuse.codegen.cpu.emit.tile import Point, Tile
from cellfuse.codegen.cpu.schedule.nest import Nest, Slide, lanes_for
from cellfuse.codegen.scalars import Apply, Conditions, Fold, Literal, Load, lookups, walk
from cellfuse.ir.functions import identity
from cellfuse.ir.graph import FLOAT32
from cellfuse.ir.narrow import TERMS
from cellfuse.ir.scope import estimate
from cellfuse.ir.symbolic import leaves, volume

CHAINS = 8  # independent accumulations that keep two units with a latency of four busy
LOOP_BODY = 8  # accumulations that make the cost of going round a loop negligible
UNROLLED_BODY = 80  # accumulations up to which a short axis gets no loop
WASM_BODIES = 4, 12  # those two for WebAssembly, whose engines allot the registers and spill in long bodies
PREFETCH_BYTES = 2048  # ahead in a stream of weights
RUN = 1 << 16  # terms that are summed apart, since a float32 total that has grown large drops their last bits


@dataclass(frozen=True)
class _Sum:
    fold: Fold
    point: Point


def accumulate(tile: Tile, folds: Sequence[Fold], points: Sequence[Point], nest: Nest) -> None:
    """Makes the folds' values known at the points."""
    sums = {point.key(fold): _Sum(fold, point) for point in points for fold in folds}
    tile.known.update(zip(sums, _Folding(tile, list(sums.values()), nest).results(), strict=True))


class _Folding:
    def __init__(self, tile: Tile, sums: list[_Sum], nest: Nest) -> None:
        lanes, across = nest.lanes, nest.across
        self.tile, self.sums, self.across, self.f = tile, sums, across, tile.f
        self.slide = slide = nest.slide
        self.axes = sorted(sums[0].fold.axes, key=lambda axis: slide is not None and axis is slide.tap)
        self.bodies = walk(list(dict.fromkeys(x.fold.body for x in sums)))
        self.cold = [
            x
            for x in self.bodies
            if nest.has_cold_weights
            and isinstance(x, Load)
            and x.buffer.kind == "constant"
            and not lookups([x.offset])
        ]
        self.lanes = [1] * len(self.axes)
        if across:
            self.lanes[-1] = lanes = lanes_for(
                self.axes[-1].extent, self.sums[0].fold.dtype, tile.frame.machine
            )
        self.widths = [lanes if across or _varies(x) else 1 for x in sums]
        self.unrolled, self.split = self._unrolling()
        self.turn = 0

    def _unrolling(self) -> tuple[list[int], int]:
        """The steps of each axis in one round of its loop, and the accumulators that each sum gets."""
        counts, body = [1] * len(self.axes), len(self.sums)
        if self.slide:
            return [*counts[1:], self.slide.taps], min(self.slide.taps, max(CHAINS // 2 // body, 1))
        looped, unrolled = WASM_BODIES if self.f.is_wasm else (LOOP_BODY, UNROLLED_BODY)
        for level in reversed(range(len(self.axes))):
            extent = self.axes[level].extent
            steps = -(-extent // self.lanes[level]) if isinstance(extent, int) else math.inf
            if steps > 16 or steps * body > unrolled:
                wanted = 1 << (-(-looped // body) - 1).bit_length()
                counts[level] = int(min(wanted, steps))
                return counts, min(math.prod(counts), -(-CHAINS // len(self.sums)))
            counts[level], body = int(steps), body * int(steps)
        # With no loop left, other tiles overlap this one unless it is the only one.
        return counts, max(1, min(math.prod(counts) // 4, CHAINS // len(self.sums)))

    def _starts(self) -> list[Val]:
        starts = []
        for x, width in zip(self.sums, self.widths, strict=True):
            start = arithmetic.literal_value(identity(x.fold.function, x.fold.dtype), x.fold.dtype)
            starts += [self.f.splat(start, width)] * self.split
        return starts

    def results(self) -> list[Val]:
        f, results = self.f, []
        totals = self._level(0, self.tile, [x.point for x in self.sums], self._starts())
        for n, x in enumerate(self.sums):
            parts = totals[n * self.split : (n + 1) * self.split]
            while len(parts) > 1:
                parts = [*parts[2:], arithmetic.apply(f, x.fold.function, parts[:2], x.fold.dtype)]
            whole = (
                arithmetic.reduce_lanes(f, x.fold.function, parts[0], x.fold.dtype)
                if self.across
                else parts[0]
            )
            results.append(whole)
        return results

    def _level(self, level: int, tile: Tile, points: list[Point], totals: list[Val]) -> list[Val]:
        if level == len(self.axes):
            self.turn += 1
            return self._step(tile, dict(enumerate(points)), totals, self.turn)
        ix, axis = tile.indices, self.axes[level]
        shared = self._shared_conditions(level, tile, points)
        if shared is None:
            return totals
        if shared:
            with self.f.when(ix.holds(shared), totals) as region, ix.assuming(shared):
                region.values = self._level(level, tile.copy(), points, totals)
            return region.values
        lanes, size, depth = self.lanes[level], self.unrolled[level] * self.lanes[level], self.f.depth
        if not isinstance(axis.extent, int) or axis.extent > size:
            self._hoist(level, tile, points)

        def body(start: Affine, positions: list[Span], values: list[Val]) -> list[Val]:
            inner = tile if self.f.depth == depth else tile.copy()
            if self.slide and axis is self.slide.tap:
                return self._sliding(self.slide, inner, points, positions, values)
            for position in positions:
                values = self._level(level + 1, inner, [p.moved(axis, position) for p in points], values)
            return values

        sizes = (size, 1) if lanes == 1 and size > 1 else (size,)
        extent, run = tile.index(axis.extent, points[0]), self._run(level, size)
        if run is None:
            return cover(ix, extent, sizes, lanes, body, totals)
        with ix.loop(fixed(0), extent, run, totals) as (first, region):

            def shifted(start: Affine, positions: list[Span], values: list[Val]) -> list[Val]:
                moved = [replace(x, index=combined((first, 1), (x.index, 1))) for x in positions]
                return body(start, moved, values)

            length = ix.binary("min", difference(extent, first), fixed(run))
            parts = cover(ix, length, sizes, lanes, shifted, self._starts())
            folds = [x.fold for x in self.sums for _ in range(self.split)]
            region.values = [
                arithmetic.apply(self.f, fold.function, [total, part], fold.dtype)
                for fold, total, part in zip(folds, region.values, parts, strict=True)
            ]
        return region.values

    def _sliding(
        self, slide: Slide, tile: Tile, points: list[Point], taps: list[Span], totals: list[Val]
    ) -> list[Val]:
        """Takes the steps in the order of what they load, so that each load is used up at once."""
        steps = itertools.product(range(len(points)), range(len(taps)))
        for n, tap in sorted(steps, key=lambda x: points[x[0]].at[slide.row].constant * slide.step + x[1]):
            totals = self._step(tile, {n: points[n].moved(slide.tap, taps[tap])}, totals, tap)
        return totals

    def _run(self, level: int, size: int) -> int | None:
        """The steps of this axis that make up a run, if the sum may be long enough to need several."""
        folds, extent = [x.fold for x in self.sums], self.axes[level].extent
        sums = [x for x in folds if x.function == "add" and x.dtype == FLOAT32]
        # A symbolic axis may be long in another call, for which the vectors would have lain along it.
        may_grow = not isinstance(extent, int)
        if not any(self.across or (may_grow and not x.factors) for x in sums):
            return None
        inner = max(estimate(volume(self.axes[level + 1 :])), 1)
        run = max(RUN // inner // size, 1) * size
        return run if may_grow or estimate(extent) > 2 * run else None

    def _hoist(self, level: int, tile: Tile, points: list[Point]) -> None:
        steady = [
            x for x in self.bodies if x.leaves.isdisjoint(self.axes[level:]) and not isinstance(x, Literal)
        ]
        for point in points if steady else ():
            for scalar in steady:
                tile.value(scalar, point)

    def _shared_conditions(self, level: int, tile: Tile, points: list[Point]) -> list[Affine] | None:
        """What must hold for the remaining axes to add anything, as for a tap in the padding.

        None if they never do.
        """
        shared: list[Affine] | None = None
        for x, point in zip(self.sums, points, strict=True):
            mask = [c for c in _mask_of(x.fold) if leaves(c).isdisjoint(self.axes[level:])]
            own = tile.conditions(mask, point)
            if own is not None:
                shared = [c for c in own if c.lanes == 1 and (shared is None or c in shared)]
                if not shared:
                    break
        return shared

    def _step(self, tile: Tile, points: dict[int, Point], totals: list[Val], turn: int) -> list[Val]:
        """Adds a term to each of the sums whose number is in `points`."""
        f, totals = self.f, list(totals)
        for load, point in itertools.product(self.cold, points.values()):
            tile.prefetch(load.buffer, load.offset, point, PREFETCH_BYTES)
        for n, point in points.items():
            fold, slot = self.sums[n].fold, n * self.split + turn % self.split
            if tile.conditions(_mask_of(fold), point) is None:
                continue
            if factors := fold.factors:
                left, right = (tile.value(factor, point) for factor in factors)
                if isinstance(fold.body, Apply) and (term := fold.body.function) in TERMS:
                    total = narrow.add_products(f, tile.frame.machine, term, left, right, totals[slot])
                else:
                    total = arithmetic.multiply_add(f, left, right, totals[slot])
            else:
                total = arithmetic.apply(
                    f, fold.function, [tile.value(fold.body, point), totals[slot]], fold.dtype
                )
            vector = point.vector
            if self.across and vector and (vector.inside or vector.count < total.lanes):
                total = f.select(tile.in_use(vector), total, totals[slot])
            totals[slot] = total
        return totals


def _varies(x: _Sum) -> bool:
    return any(index.lanes > 1 for axis, index in x.point.at.items() if axis in x.fold.leaves)


def _mask_of(fold: Fold) -> Conditions:
    """Conditions without which a step of the fold changes nothing."""
    sides = fold.factors or ((fold.body,) if fold.function == "add" else ())
    return tuple(condition for side in sides if isinstance(side, Load) for condition in side.mask)
