"""Lays blocks out in one arena, so that those which are live together do not overlap.

No one layout suits all sizes, since the block that is largest for short inputs may be the smallest for
long ones. So it is made from numbers, when the sizes are known.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cellfuse.base.concurrency import Recent, cached_property
from cellfuse.base.memory_report import MAX_LISTED, BufferSize, MemoryReport
from cellfuse.ir.symbolic import Dim, Symbol, evaluate

_GOOD_ENOUGH = 1.1  # times the most bytes that are live at once, which no layout can beat
_ATTEMPTS = 8
_KEPT_LAYOUTS = 256  # or as many as there are blocks: a layout of few is soon made again


@dataclass(frozen=True)
class Block:
    size: Dim  # in bytes
    first: int  # step that needs it
    last: int
    node: str
    dtype: str


@dataclass(frozen=True)
class Layout:
    offsets: Sequence[int]
    size: int


@dataclass(frozen=True)
class Arena:
    blocks: tuple[Block, ...]
    outputs: tuple[Block, ...]  # they lie elsewhere, and are only reported
    alignment: int

    def layout(self, sizes: Mapping[Symbol, int]) -> Layout:
        distinct, known = self._aligned(sizes), self._layouts
        return known.get(distinct) or known.put(
            distinct, self._best([distinct[n] for n in self._size_numbers[1]])
        )

    def most_live(self, sizes: Mapping[Symbol, int]) -> int:
        return self._most_live(self._widths(sizes))

    def output_bytes(self, sizes: Mapping[Symbol, int]) -> int:
        return sum(evaluate(block.size, sizes) for block in self.outputs)

    def report(self, sizes: Mapping[Symbol, int], arena_bytes: int, weight_bytes: int) -> MemoryReport:
        temporaries, outputs = (
            [BufferSize(x.node, kind, x.dtype, evaluate(x.size, sizes)) for x in blocks]
            for kind, blocks in (("temporary", self.blocks), ("output", self.outputs))
        )
        largest = heapq.nlargest(MAX_LISTED, temporaries + outputs, key=lambda x: x.bytes)
        unplanned = sum(self._widths(sizes))
        return MemoryReport(arena_bytes, weight_bytes, unplanned, self.output_bytes(sizes), tuple(largest))

    @cached_property
    def _layouts(self) -> Recent[Layout]:
        return Recent(min(len(self.blocks), _KEPT_LAYOUTS))

    @cached_property
    def _size_numbers(self) -> tuple[list[Dim], list[int]]:
        """The distinct sizes, which are few, and which of them each block has."""
        numbers: dict[Dim, int] = {}
        of_blocks = [numbers.setdefault(block.size, len(numbers)) for block in self.blocks]
        return list(numbers), of_blocks

    def _aligned(self, sizes: Mapping[Symbol, int]) -> tuple[int, ...]:
        return tuple(
            [-(-evaluate(x, sizes) // self.alignment) * self.alignment for x in self._size_numbers[0]]
        )

    def _widths(self, sizes: Mapping[Symbol, int]) -> list[int]:
        distinct = self._aligned(sizes)
        return [distinct[n] for n in self._size_numbers[1]]

    @cached_property
    def _rivals(self) -> list[list[int]]:
        """For each block, the numbers of the blocks that are live at the same time."""
        blocks = self.blocks
        rivals: list[list[int]] = [[] for _ in blocks]
        live: list[int] = []
        for new in sorted(range(len(blocks)), key=lambda n: blocks[n].first):
            live = [n for n in live if blocks[n].last >= blocks[new].first]
            for n in live:
                rivals[n].append(new)
            rivals[new] += live
            live.append(new)
        return rivals

    def _most_live(self, widths: Sequence[int]) -> int:
        changes = [0] * (max((block.last for block in self.blocks), default=0) + 2)
        for block, width in zip(self.blocks, widths, strict=True):
            changes[block.first] += width
            changes[block.last + 1] -= width
        return max(itertools.accumulate(changes))

    def _best(self, widths: Sequence[int]) -> Layout:
        """The smallest of a few layouts: by size, then with what stuck out first, and last by time."""
        least, order = self._most_live(widths), sorted(range(len(widths)), key=lambda n: -widths[n])
        layouts = [self._lowest_gaps(order, widths)]
        while layouts[-1].size > _GOOD_ENOUGH * least and len(layouts) < _ATTEMPTS:
            order.sort(key=lambda n: layouts[-1].offsets[n] + widths[n] <= least)
            if len(layouts) == _ATTEMPTS - 1:
                order.sort(key=lambda n: self.blocks[n].first)
            layouts.append(self._lowest_gaps(order, widths))
        return min(layouts, key=lambda layout: layout.size)

    def _lowest_gaps(self, order: Sequence[int], widths: Sequence[int]) -> Layout:
        spans, rivals = [(0, 0)] * len(widths), self._rivals
        for n in order:
            start, width = 0, widths[n]
            for below, above in sorted(map(spans.__getitem__, rivals[n])):
                if above > start:
                    if below >= start + width:
                        break
                    start = above
            spans[n] = start, start + width
        return Layout([start for start, _ in spans], max((end for _, end in spans), default=0))
