"""Runs of kernels that need only a block's own barrier between them, as one launch.

That covers softmax, normalisation and losses, where each row's statistics feed only that row, and chains of
kernels so small that one block does them faster than several launches.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from cellfuse.codegen.cuda.point import Point, both
from cellfuse.codegen.cuda.scattering import scatter_key
from cellfuse.codegen.cuda.sizing import likely, power_of_two_above
from cellfuse.codegen.cuda.source import Function, Launch
from cellfuse.codegen.cuda.sweep import THREADS, choose_sharing, fold_size, sweep
from cellfuse.codegen.kernels import Kernel, stays_in_share, touched
from cellfuse.codegen.scalars import Buffer, Conditions, Lookup, Substitution
from cellfuse.ir.symbolic import Dim, Var, ceildiv, map_atoms, volume

MAX_KERNELS = 24
SMALL_WORK = 8192  # points times fold length that one block gets through in about the time of a launch
ROW_WORK = 1 << 16
SMALL_THREADS = 512


@dataclass(frozen=True)
class RowRun:
    kernels: tuple[Kernel, ...]
    row: Var | None  # an axis of every kernel; None if one block does everything


def _work(kernel: Kernel) -> int:
    return likely(kernel.points) * fold_size(kernel) * max(len(kernel.folds()), 1)


def _is_small(kernel: Kernel) -> bool:
    sizes = [kernel.points, *(axis.extent for fold in kernel.folds() for axis in fold.axes)]
    is_fixed = all(isinstance(size, int) for size in sizes)
    return is_fixed and _work(kernel) <= SMALL_WORK and scatter_key(kernel) is None


def _stays_in_row(buffer: Buffer, offset: Dim, conditions: Conditions, row: Var) -> bool:
    """Whether each row touches only its own share of the buffer. An index from data stays in one row."""
    unpicked = map_atoms(offset, lambda atom: 0 if isinstance(atom, Lookup) else atom.expr)
    return stays_in_share(buffer, unpicked, conditions, row)


def _on_rows(kernel: Kernel, row: Var, earlier: Sequence[Kernel]) -> Kernel | None:
    """The kernel with `row` as one of its axes, if each row then reads only what the same row wrote."""
    rows, work = likely(row.extent), _work(kernel)
    reuses = any(fold.factors and fold.factors[0].leaves != fold.factors[1].leaves for fold in kernel.folds())
    if kernel.serial or work > rows * (SMALL_WORK if reuses or rows < 32 else ROW_WORK):
        return None
    for axis in kernel.axes:
        if axis.extent == row.extent:
            axes = [row if other is axis else other for other in kernel.axes]
            moved = kernel.rewritten(Substitution({axis: row.expr}), axes)
            run = [*earlier, moved]
            reads, writes = touched(run)
            accesses = [access for k in run for access in k.accesses()]
            passed = [
                (b, at, when) for b, at, when in accesses if b in writes and (b in reads or b.overwritten)
            ]
            if all(_stays_in_row(*access, row) for access in passed):
                return moved
    return None


def longest_run(kernels: Sequence[Kernel]) -> RowRun:
    """The longest run that starts with the first kernel. It may be that kernel alone."""
    small = next((n for n, kernel in enumerate(kernels) if not _is_small(kernel)), len(kernels))
    best = RowRun(tuple(kernels[: max(small, 1)]), None)
    for axis in kernels[0].axes:
        row = Var("row", axis.extent)
        run: list[Kernel] = []
        for kernel in kernels:
            if (moved := _on_rows(kernel, row, run)) is None:
                break
            run.append(moved)
        if len(run) > len(best.kernels):
            best = RowRun(tuple(run), row)
    return best


def row_kernel(function: Function, run: RowRun) -> Launch:
    row, threads = run.row, SMALL_THREADS if run.row is None else THREADS
    rows: Dim = row.extent if row else 1
    widest = max(map(_work, run.kernels)) // likely(rows)
    block_rows = max(min(4 * threads // power_of_two_above(widest), likely(rows) // 128), 1)
    local = Var("local", block_rows)

    def enter(point: Point) -> None:
        if row:
            position = function.define(
                "int", f"(int)blockIdx.x * {block_rows} + {point.bindings[local]}", "row"
            )
            point.bindings[row] = function.define("int", f"min({position}, {point.index(rows)} - 1)", "row")
            point.real = both(point.real, f"{position} < {point.index(rows)}")

    written: set[object] = set()
    for kernel in run.kernels:
        reads, writes = touched([kernel])
        if written.intersection([*reads, *(buffer for buffer in writes if buffer.overwritten)]):
            function.sync()
            written.clear()
        written.update(writes, (buffer for buffer in reads if buffer.overwritten))
        own = replace(kernel, axes=tuple(axis for axis in kernel.axes if axis is not row))
        points = block_rows * likely(volume(own.axes))
        sharing = choose_sharing(own, points, threads, threads)
        function.shared_bytes = 0  # a sweep is done with its shared memory at its last barrier
        sweep(Point(function), own, threads, sharing, leading=[local], enter=enter)
    return function.finish(ceildiv(rows, block_rows), threads)
