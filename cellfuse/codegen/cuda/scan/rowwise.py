"""The `block` schedule for a loop with no weights to keep: a block for each row, of any size."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from cellfuse.codegen.cuda.point import Point
from cellfuse.codegen.cuda.scan.clock import length_of_row, prefetch, set_clock
from cellfuse.codegen.cuda.scan.inlining import kernels_of, own_axes, within_row
from cellfuse.codegen.cuda.sizing import likely, power_of_two_above
from cellfuse.codegen.cuda.source import Function, Launch, c_type
from cellfuse.codegen.cuda.sweep import choose_sharing, sweep
from cellfuse.codegen.kernels import Kernel, Loop, touched
from cellfuse.codegen.scalars import Buffer
from cellfuse.ir.graph import INT64
from cellfuse.ir.symbolic import Dim, ceildiv

LEAST_ROOM, MOST_ROOM = 8 << 10, 32 << 10  # of shared memory, for a row's state


def block_kernel(function: Function, loop: Loop, threads: int) -> Launch:
    """The loop's carries must be swapped ones."""
    arrays, outer = _arrays(function, loop), Point(function)
    if loop.row:
        outer.bindings[loop.row] = "(int)blockIdx.x"
    length = function.define("int", length_of_row(outer, loop), "length")

    def relocate(at: Point, buffer: Buffer, offset: Dim, storing: bool) -> str | None:
        return f"{arrays[buffer]}[{at.index(within_row(loop, offset))}]" if buffer in arrays else None

    def run(kernels: Sequence[Kernel], point: Point) -> None:
        written, start = set[Buffer](), function.shared_bytes
        for kernel in kernels:
            reads, writes = touched([kernel])
            if not written.isdisjoint(reads):
                function.sync()
                written.clear()
            written.update(writes)
            own = replace(kernel, axes=own_axes(loop, kernel))
            sharing = choose_sharing(own, likely(own.points), threads, threads)
            sweep(point, own, threads, sharing, enter=lambda at: prefetch(at, loop, own))  # noqa: B023
            function.shared_bytes = start  # a sweep is done with its shared memory at its last barrier
        function.sync()

    outer.relocate = relocate
    run(kernels_of(loop.setup), outer)
    with function.loop("step", length, unroll=1) as step:
        point = outer.child()
        set_clock(point, loop, step, length)
        for current, following in loop.swaps:
            even, odd, kind = arrays[current], arrays[following], f"{c_type(current.dtype)}*"
            arrays[current] = function.define(kind, f"{step} & 1 ? {odd} : {even}", "current")
            arrays[following] = function.define(kind, f"{step} & 1 ? {even} : {odd}", "next")
        run(kernels_of(loop.body), point)
    return function.finish(loop.rows, threads)


def _arrays(function: Function, loop: Loop) -> dict[Buffer, str]:
    """The row's share of each buffer of the state: in shared memory if all fit, and otherwise in scratch."""
    starts: dict[Buffer, Dim] = {}
    words: Dim = 0
    for buffer in loop.state:
        starts[buffer] = words
        words += ceildiv(buffer.size // loop.rows * buffer.dtype.itemsize, INT64.itemsize)
    size, count = words * INT64.itemsize, function.index(words, wide=True)
    if isinstance(size, int) and size <= MOST_ROOM:
        home = function.shared("long long", size, "state")
    else:
        function.module.reuse_scratch()
        scratch = function.pointer(function.module.buffer("scratch", INT64, words * loop.rows))
        room = min(max(power_of_two_above(4 * likely(size)), LEAST_ROOM), MOST_ROOM)
        near = function.shared("long long", room, "state")
        choice = f"{count} <= {room // INT64.itemsize} ? {near} : {scratch} + (long long)blockIdx.x * {count}"
        home = function.define("long long*", choice, "state")
    return {
        x: function.define(
            f"{c_type(x.dtype)}*", f"({c_type(x.dtype)}*)({home} + {function.index(at, True)})"
        )
        for x, at in starts.items()
    }
