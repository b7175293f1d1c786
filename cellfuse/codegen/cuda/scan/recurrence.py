"""Loops with no weights to keep on the chip, and the schedules that suit them.

The cycle counts are estimates. They only have to keep hopeless candidates from the tuner.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from cellfuse.base.concurrency import cached_property
from cellfuse.codegen.cuda.actions import Limits
from cellfuse.codegen.cuda.scan import chunks, inlining
from cellfuse.codegen.cuda.scan.cell import Cell, is_plain
from cellfuse.codegen.cuda.scan.rowwise import block_kernel
from cellfuse.codegen.cuda.scan.strand import Strand, find_strand
from cellfuse.codegen.cuda.scan.threads import steps_at_once, terms_of_a_thread, thread_kernel
from cellfuse.codegen.cuda.sizing import likely, power_of_two_above
from cellfuse.codegen.cuda.source import Function, Launch
from cellfuse.codegen.cuda.sweep import WARP, fold_size
from cellfuse.codegen.kernels import Kernel, Loop, touched
from cellfuse.ir.symbolic import Dim, volume

LOAD_CYCLES = 600
CORES = 128  # of a multiprocessor
LONG = 1024  # steps that a loop of any length is taken to have
MAX_ROW_WORK = 1 << 20  # terms of a step, beyond which one block cannot keep up with separate launches


@dataclass(frozen=True)
class Schedule:
    label: str
    cycles: float  # for a step of all rows
    write: Callable[[Function, int], Launch]  # takes the registers to leave unused
    setup: tuple[Kernel, ...] = ()  # to be launched first

    @property
    def kind(self) -> str:
        return self.label.split()[0]


@dataclass(frozen=True, eq=False)
class Recurrence:
    loop: Loop
    swapped: Loop  # the same, with two buffers for every carry
    strand: Strand | None

    @staticmethod
    def of(loop: Loop, cell: Cell | None) -> Recurrence | None:
        """The loop as a recurrence, or None if its schedules as a cell suit it better, or none does."""
        if not is_plain(loop) or (cell and any(phase.products for phase in cell.phases)):
            return None
        reads, writes = touched([loop])
        if any(x in reads and x not in loop.state for x in writes):
            return None
        swapped = inlining.with_swapped_carries(loop)
        recurrence = Recurrence(loop, swapped, find_strand(swapped))
        return None if cell and recurrence.has_folds and not recurrence.strand else recurrence

    @property
    def has_folds(self) -> bool:
        return any(kernel.folds() for kernel in inlining.kernels_of(self.loop.body))

    @property
    def width(self) -> Dim:
        """How much a step has to do side by side: its strands, or else the points of its largest kernel."""
        if self.strand:
            return volume(self.strand.axes)
        return max((kernel.points for kernel in inlining.kernels_of(self.loop.body)), key=likely)

    @cached_property
    def _for_a_block(self) -> Loop:
        with suppress(inlining.EntangledError):
            if not self.has_folds:
                return inlining.without_intermediates(self.swapped)
        return self.swapped

    def schedules(self, width: int, limits: Limits) -> list[Schedule]:
        """Those that the device can hold, the likeliest to be fast first."""
        found = [*self._by_block(width, limits)]
        if self.strand:
            found += _by_strand(self.strand, width, limits)
        return sorted({x.label: x for x in found}.values(), key=lambda x: x.cycles)

    def _by_block(self, width: int, limits: Limits) -> Iterator[Schedule]:
        loop = self._for_a_block
        share, body = self.width // loop.rows, inlining.kernels_of(loop.body)
        rows = max(width // max(likely(share), 1), 1) if isinstance(share, int) else likely(loop.rows)
        growth = width / max(rows * likely(share), 1)
        work = [growth * likely(kernel.points // loop.rows) * fold_size(kernel) for kernel in body]
        if sum(work) > MAX_ROW_WORK:
            return
        for threads in (32, 64, 128, 256, 512, 1024):
            if threads <= min(limits.threads, max(2 * max(work, default=0), WARP)):
                issued = sum(n * 2 * len(kernel.scalars()) for n, kernel in zip(work, body, strict=True))
                waiting = sum(math.ceil(n / threads) * 100 + 250 for n in work) + threads / 8
                turns = math.ceil(rows / limits.multiprocessors)
                cycles = waiting * math.ceil(turns / min(1024 // threads, 8)) + turns * issued / CORES
                yield Schedule(f"block 1x{threads}", cycles, partial(_block, loop, threads))


def _block(loop: Loop, threads: int, function: Function, margin: int) -> Launch:
    return block_kernel(function, loop, threads)


def _lean(write: Callable[..., Launch], *sizes: object, depth: int) -> Callable[[Function, int], Launch]:
    """The steps that are loaded at once make way for the registers that must stay unused."""
    return lambda function, margin: write(function, *sizes, max(depth >> margin // 16, 1))


def _by_strand(strand: Strand, strands: int, limits: Limits) -> Iterator[Schedule]:
    steps, cores = likely(strand.loop.steps), limits.multiprocessors * CORES
    steps = max(steps, 1 if isinstance(strand.loop.steps, int) else LONG)
    widest = min(power_of_two_above(likely(strand.term.extent)), WARP)
    for slices in {widest, max(widest // 4, 1)}:
        items, lanes = terms_of_a_thread(strand, slices), strands * slices
        if items > 8:
            continue
        issued = 10 + 2 * items * len(strand.scalars) + 4 * len(strand.folds) * math.log2(slices)
        threads, depth = WARP if lanes < cores else CORES, steps_at_once(strand, slices, 16)
        cycles = LOAD_CYCLES / min(depth, steps) + issued * max(lanes / cores, 2)
        write = _lean(thread_kernel, strand, threads, slices, depth=depth)
        yield Schedule(f"thread {threads}/{slices}", cycles, write, strand.setup)
        if items > 1 or lanes > 2 * cores or chunks.affine_step(strand) is None:
            continue
        size, depth = len(strand.carries), steps_at_once(strand, slices, chunks.MAX_STEPS)
        for most, threads in itertools.product((2, 8, WARP), (128, 256 if size > 1 else 512)):
            across = max(min(most, power_of_two_above(lanes)), slices)
            count, blocks = threads // across, math.ceil(lanes / across)
            sectors = 4 * WARP // across * (len(strand.inputs) + len(strand.stores))  # that four warps touch
            one_round = depth * max(issued + 12 * size**3, sectors) + 30 * size**3 * math.log2(count)
            crowding = math.ceil(blocks / limits.multiprocessors) * threads / CORES
            waiting = LOAD_CYCLES + 50 * math.log2(4 * count)
            cycles = math.ceil(steps / (count * depth)) * (waiting + one_round * max(crowding, 2)) / steps
            if threads <= limits.threads:
                write = _lean(chunks.chunk_kernel, strand, across, count, slices, depth=depth)
                yield Schedule(f"chunks {count}x{across}/{slices}", cycles, write, strand.setup)
