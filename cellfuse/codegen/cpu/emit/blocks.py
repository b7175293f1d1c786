"""Covers an axis with blocks: a loop over whole ones, then smaller ones for what is left."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cellfuse.codegen.cpu.emit.builder import Val
from cellfuse.codegen.cpu.emit.indices import Affine, Indices, combined, difference, fixed


@dataclass(frozen=True)
class Span:
    """One scalar or vector along an axis."""

    index: Affine
    count: int = 1  # lanes in use
    inside: tuple[Affine, ...] = ()  # which of those exist, where the extent is known only at run time


@dataclass(frozen=True)
class Share:
    """One of several equal parts of an axis, for one thread."""

    part: Affine
    parts: Affine


Body = Callable[[Affine, list[Span], list[Val]], list[Val]]  # start, positions, carried values


def cover(
    ix: Indices,
    extent: Affine,
    sizes: Sequence[int],
    lanes: int,
    body: Body,
    carried: Sequence[Val] = (),
    share: Share | None = None,
    backwards: Val | None = None,
) -> list[Val]:
    """Runs `body` on blocks of `sizes[0]` elements, and of the other sizes where the extent is symbolic.

    Where `backwards` is true at run time, the whole blocks are taken last first.
    """

    def block(start: Affine, size: int, values: list[Val], ragged: bool = False) -> list[Val]:
        first = combined((start, 1), (ix.ramp(lanes), 1))
        inside = (difference(extent, first).plus(-1),) if ragged else ()
        offsets = range(0, size, lanes)
        return body(start, [Span(first.plus(n), min(lanes, size - n), inside) for n in offsets], values)

    def remainder(start: Affine, values: list[Val]) -> list[Val]:
        if not extent.terms:
            return block(start, extent.constant - start.constant, values)
        for size, ragged in [(size, False) for size in sizes[1:]] + [(lanes, True)] * (lanes > 1):
            with ix.loop(start, extent if ragged else extent.plus(1 - size), size, values) as (at, region):
                region.values = block(at, size, region.values, ragged)
            start, values = ix.of(region.index, 0, ix.bounds(extent)[1]), region.values
        return values

    size, values = sizes[0], list(carried)
    whole = ix.binary("div", extent, fixed(size))
    if whole != fixed(0):
        begin, end = fixed(0), whole
        if share:
            # Rounded up, since the last part also takes the remainder.
            limits = (combined((ix.product(whole, share.part.plus(n)), 1), (share.parts, 1)) for n in (0, 1))
            begin, end = (ix.binary("div", limit.plus(-1), share.parts) for limit in limits)
            begin, end = (ix.of(ix.value(limit), 0, ix.bounds(whole)[1]) for limit in (begin, end))
        with ix.loop(begin, end, 1, values) as (number, region):
            if backwards and number.terms:
                mirrored = combined((begin, 1), (end, 1), (number, -1)).plus(-1)
                number = ix.of(
                    ix.f.select(backwards, ix.value(mirrored), ix.value(number)), *ix.bounds(number)
                )
            start = combined((number, size))
            with ix.assuming([difference(extent, start).plus(-size)] if extent.terms else []):
                region.values = block(start, size, region.values)
        values = region.values
    done = combined((whole, size))
    if done == extent:
        return values
    if not share:
        return remainder(done, values)
    with ix.f.when(ix.holds([difference(share.part, share.parts).plus(1)]), values) as region:
        region.values = remainder(done, values)
    return region.values
