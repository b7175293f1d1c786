"""One block takes one row through a loop's kernels, with the row's state in shared memory."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from cellfuse.codegen.arena import Arena, Block
from cellfuse.codegen.cuda.point import Point
from cellfuse.codegen.cuda.scan.clock import length_of_row, prefetch, set_clock
from cellfuse.codegen.cuda.scan.inlining import kernels_of, own_axes, within_row
from cellfuse.codegen.cuda.sizing import likely, power_of_two_above
from cellfuse.codegen.cuda.source import Function, Launch, c_type
from cellfuse.codegen.cuda.sweep import choose_sharing, sweep
from cellfuse.codegen.kernels import Kernel, Loop, Step, must_follow, touched
from cellfuse.codegen.scalars import Buffer
from cellfuse.ir.graph import INT64
from cellfuse.ir.symbolic import Dim, ceildiv

LEAST_ROOM, MOST_ROOM = 8 << 10, 32 << 10  # of shared memory, for a row's state
QUAD = 16  # bytes. Each array starts at a multiple of it


def stages(steps: Iterable[Step]) -> list[list[Kernel]]:
    """The kernels in runs that need no barrier within."""
    runs: list[list[Kernel]] = []
    for kernel in kernels_of(steps):
        if not runs or must_follow([kernel], runs[-1]):
            runs.append([])
        runs[-1].append(kernel)
    return runs


def row_layout(loop: Loop) -> tuple[dict[Buffer, Dim], Dim]:
    """Where a row's share of each buffer of the state starts, and the size of all, in bytes."""
    sizes = {x: ceildiv(x.size // loop.rows * x.dtype.itemsize, QUAD) * QUAD for x in loop.state}
    if not all(isinstance(size, int) for size in sizes.values()):
        ends = [0, *itertools.accumulate(sizes.values())]
        return dict(zip(sizes, ends, strict=False)), ends[-1]
    uses = [{x for side in touched(stage) for x in side} for stage in stages(loop.body)]
    lasting = {*touched(loop.setup)[1], *(x for pair in loop.swaps for x in pair)}
    blocks = []
    for buffer, size in sizes.items():
        times = [n for n, used in enumerate(uses) if buffer in used or buffer in lasting] or [0]
        blocks.append(Block(size, times[0], times[-1], "", ""))
    layout = Arena(tuple(blocks), (), QUAD).layout({})
    return dict(zip(sizes, layout.offsets, strict=True)), layout.size


class RowWriter:
    """Writes a row's steps. The loop's carries must be swapped ones, and `home` holds `row_layout`."""

    def __init__(self, function: Function, loop: Loop, threads: int, row: str, home: str) -> None:
        self.function, self.loop, self.threads = function, loop, threads
        self.arrays = {}
        for buffer, start in row_layout(loop)[0].items():
            kind = f"{c_type(buffer.dtype)}*"
            self.arrays[buffer] = function.define(kind, f"({kind})({home} + {function.index(start, True)})")
        self.point = Point(function)
        self.point.relocate = self._relocate
        if loop.row:
            self.point.bindings[loop.row] = row

    def _relocate(self, at: Point, buffer: Buffer, offset: Dim, storing: bool) -> str | None:
        array = self.arrays.get(buffer)
        return array and f"{array}[{at.index(within_row(self.loop, offset))}]"

    def enter(self, step: str, length: str) -> None:
        """Starts the body of the loop over steps."""
        set_clock(self.point, self.loop, step, length)
        for current, following in self.loop.swaps:
            even, odd, kind = self.arrays[current], self.arrays[following], f"{c_type(current.dtype)}*"
            self.arrays[current] = self.function.define(kind, f"{step} & 1 ? {odd} : {even}", "current")
            self.arrays[following] = self.function.define(kind, f"{step} & 1 ? {even} : {odd}", "next")

    def run(self, steps: Sequence[Step], write: Callable[[Kernel], None] | None = None) -> None:
        for stage in stages(steps):
            for kernel in stage:
                (write or self.sweep)(kernel)
            self.function.sync()

    def sweep(self, kernel: Kernel) -> None:
        own, start = replace(kernel, axes=own_axes(self.loop, kernel)), self.function.shared_bytes
        sharing = choose_sharing(own, likely(own.points), self.threads, self.threads)
        sweep(self.point, own, self.threads, sharing, enter=lambda at: prefetch(at, self.loop, own))
        self.function.shared_bytes = start  # a sweep is done with its shared memory at its last barrier


def block_kernel(function: Function, loop: Loop, threads: int) -> Launch:
    """The `block` schedule for a loop with no weights to keep. Its state may have any size."""
    writer = RowWriter(function, loop, threads, "(int)blockIdx.x", _home(function, loop))
    length = function.define("int", length_of_row(writer.point, loop), "length")
    writer.run(loop.setup)
    with function.loop("step", length, unroll=1) as step:
        writer.enter(step, length)
        writer.run(loop.body)
    return function.finish(loop.rows, threads)


def _home(function: Function, loop: Loop) -> str:
    """Shared memory if a row's state fits there, and otherwise a part of the scratch region."""
    size = row_layout(loop)[1]
    if isinstance(size, int) and size <= MOST_ROOM:
        return function.shared("char", size, "state")
    scratch = function.module.buffer("scratch", INT64, size // INT64.itemsize * loop.rows)
    room = min(max(power_of_two_above(4 * likely(size)), LEAST_ROOM), MOST_ROOM)
    near, needed = function.shared("char", room, "state"), function.index(size, wide=True)
    far = f"(char*){function.pointer(scratch)} + (long long)blockIdx.x * {needed}"
    return function.define("char*", f"{needed} <= {room} ? {near} : {far}", "state")
