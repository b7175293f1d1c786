"""The schedule that suits any kernel: a thread for each point, or several that share its folds."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from cellfuse.codegen.cuda.point import Point, both, format_function, format_literal
from cellfuse.codegen.cuda.sizing import likely, power_of_two_above
from cellfuse.codegen.cuda.source import Function, Launch, c_type
from cellfuse.codegen.kernels import Kernel, Store
from cellfuse.codegen.scalars import Apply, Conditions, Fold, Load, Scalar, Substitution, simplified, walk
from cellfuse.ir.functions import identity
from cellfuse.ir.graph import INT64
from cellfuse.ir.symbolic import Dim, Symbol, Var, ceildiv, leaves, minimum, product, stride, volume

WARP = 32
THREADS = 256
MAX_ROWS, MAX_TOTALS = 8, 32  # in one thread's registers
BUSY_THREADS = 1 << 17  # about enough to occupy a large GPU


@dataclass(frozen=True)
class Sharing:
    """How many threads work on the folds of one point, and whether they are neighbours."""

    slices: int = 1
    adjacent: bool = True


def fold_size(kernel: Kernel) -> int:
    return max((likely(volume(fold.axes)) for fold in kernel.folds()), default=1)


def distance(offset: Dim, axis: Var) -> int:
    """Roughly how far apart in memory neighbours along the axis are."""
    step = stride(offset, axis)
    regular = step is not None and all(isinstance(leaf, Symbol) for leaf in leaves(step))
    return abs(likely(step)) if step is not None and regular else 2


def memory_order(axes: Sequence[Var], *offsets: Dim) -> list[Var]:
    """Outermost first. An axis that the first offset does not depend on goes outside."""
    return sorted(axes, key=lambda axis: [-(distance(offset, axis) or 1 << 40) for offset in offsets])


def _traffic(kernel: Kernel, axis: Var) -> float:
    """Roughly the memory transactions for one point, if neighbouring threads differ along this axis."""
    folded = {x for fold in kernel.folds() for x in walk([fold.body])}
    accesses = [(x.offset, fold_size(kernel) if x in folded else 1) for x in kernel.loads()]
    accesses += [(store.offset, 1) for store in kernel.stores]
    lanes = min(max(likely(axis.extent), 1), 8)
    return sum(count * min(max(distance(offset, axis), 8 / lanes), 8) for offset, count in accesses)


def thread_order(kernel: Kernel) -> list[Var]:
    axes = memory_order([axis for axis in kernel.axes if axis not in kernel.serial], kernel.stores[0].offset)
    innermost = min(reversed(axes), key=lambda axis: _traffic(kernel, axis), default=None)
    return sorted(axes, key=lambda axis: axis is innermost)


def choose_sharing(kernel: Kernel, points: int, threads: int, available: int) -> Sharing:
    """How many threads share a point's folds, given `available` threads in blocks of `threads`."""
    size = fold_size(kernel)
    if size < 16 or kernel.serial:
        return Sharing()
    along = min(_traffic(kernel, axis) for fold in kernel.folds() for axis in fold.axes)
    across = min((_traffic(kernel, axis) for axis in kernel.axes), default=math.inf)
    useful = min(power_of_two_above(size // 4), max(available // power_of_two_above(points), 1))
    if across <= along:
        return Sharing(min(useful, threads // 8, WARP), adjacent=False)
    return Sharing(min(max(useful, min(power_of_two_above(size // 4), 8)), threads))


def sweep(
    outer: Point,
    kernel: Kernel,
    threads: int,
    sharing: Sharing,
    *,
    whole_grid: bool = False,
    leading: Sequence[Var] = (),
    enter: Callable[[Point], None] = lambda point: None,
    allowed: Callable[[Store], str] | None = None,
    adds: bool = False,
) -> None:
    """Covers the kernel's points with one block, or with the whole grid.

    `leading` axes come on top of the kernel's own. `enter` may then bind more variables, and narrow `real`.
    """
    function, slices = outer.function, sharing.slices
    axes = [*leading, *thread_order(kernel)]
    points, width = outer.index(volume(axes)), threads // slices
    lane, part = f"(int)threadIdx.x / {slices}", f"(int)threadIdx.x % {slices}"
    if not sharing.adjacent or slices == 1:
        lane, part = f"(int)threadIdx.x % {width}", f"(int)threadIdx.x / {width}"
    with ExitStack() as stack:
        if whole_grid:
            stack.enter_context(function.block())
            first = f"(int)blockIdx.x * {width}"
        else:
            first = stack.enter_context(
                function.loop("first", points, step=width, unroll=4 if slices == 1 else 1)
            )
        position = function.define("int", f"{first} + {lane}", "position")
        if slices == 1:
            stack.enter_context(function.block(f"if ({position} < {points})"))
            point = outer.child()
            point.decode(position, axes)
        else:  # every thread must reach the shuffles, so those past the end repeat the last point
            point = outer.child(real=f"{position} < {points}")
            point.decode(f"min({position}, {points} - 1)", axes)
        for axis in kernel.serial:
            point.bindings[axis] = stack.enter_context(function.loop("serial", point.index(axis.extent)))
        enter(point)
        for folds in kernel.fold_groups().values():
            _accumulate(point, folds, part, slices)
        if slices > 1:
            _combine(point, kernel.folds(), threads, sharing)
        if (finishes := both(f"{part} == 0" if slices > 1 else "true", point.real)) != "true":
            stack.enter_context(function.block(f"if ({finishes})"))
        point.real = "true"
        point.store(kernel.stores, allowed, adds)


def _accumulate(point: Point, folds: Sequence[Fold], part: str, slices: int) -> None:
    function = point.function
    for fold in folds:
        start = format_literal(identity(fold.function, fold.dtype), fold.dtype)
        point.known[fold] = function.variable(c_type(fold.dtype), start, "total")
    offsets = [x.offset for x in walk([folds[0].body]) if isinstance(x, Load)]
    axes = memory_order(folds[0].axes, *offsets[:1])
    with ExitStack() as stack:
        if point.real != "true":
            stack.enter_context(function.block(f"if ({point.real})"))
        inner = point.child()
        if slices == 1:
            for axis in axes:
                loop = function.loop("k", point.index(axis.extent), unroll=4 if axis is axes[-1] else 1)
                inner.bindings[axis] = stack.enter_context(loop)
        else:
            size = point.index(volume(axes))
            inner.decode(stack.enter_context(function.loop("k", size, part, slices, unroll=4)), axes)
        for fold in folds:
            _update(function, fold, point.known[fold], inner.value(fold.body))


def _update(function: Function, fold: Fold, total: str, value: str) -> None:
    function.line(f"{total} = {format_function(fold.function, [total, value], fold.dtype)};")


def _combine(point: Point, folds: Sequence[Fold], threads: int, sharing: Sharing) -> None:
    """Leaves each fold's whole result with the thread of its first slice."""
    function, slices = point.function, sharing.slices
    apart = 1 if sharing.adjacent else threads // slices  # from one slice's thread to the next
    in_warp = min(slices, max(WARP // apart, 1))
    for fold in folds:
        for bit in range(in_warp.bit_length() - 1):
            other = function.define(
                c_type(fold.dtype), f"__shfl_xor_sync(~0u, {point.known[fold]}, {apart << bit})"
            )
            _update(function, fold, point.known[fold], other)
    if in_warp == slices:
        return
    spacing = max(apart, WARP)
    boards = [function.shared(c_type(fold.dtype), threads * fold.dtype.itemsize, "partial") for fold in folds]
    for fold, board in zip(folds, boards, strict=True):
        function.line(f"{board}[threadIdx.x] = {point.known[fold]};")
    function.sync()
    first = f"threadIdx.x % {slices} == 0" if sharing.adjacent else f"threadIdx.x < {apart}"
    with function.block(f"if ({first})"), function.loop("part", slices // in_warp, 1, unroll=4) as part:
        for fold, board in zip(folds, boards, strict=True):
            _update(function, fold, point.known[fold], f"{board}[threadIdx.x + {part} * {spacing}]")
    function.sync()


def with_rows_in_registers(kernel: Kernel, row: Var) -> Kernel:
    """Gives each point several values of `row`, so that what their folds share is loaded once."""
    count = min(likely(row.extent), MAX_ROWS, max(MAX_TOTALS // len(kernel.folds()), 1))
    outer = Var(row.name, ceildiv(row.extent, count))
    stores = []
    for n in range(count):
        at = outer.expr * count + n
        past_the_end = simplified([row.extent - 1 - at])
        for store in kernel.rewritten(Substitution({row: minimum(at, row.extent - 1)})).stores:
            stores += [] if past_the_end is None else [replace(store, when=store.when + past_the_end)]
    axes = [outer if axis is row else axis for axis in kernel.axes]
    return replace(kernel, axes=tuple(axis for axis in axes if axis.extent != 1), stores=tuple(stores))


def count_step(kernel: Kernel) -> Scalar | None:
    """What a scatter adds, if that is an int64. Any order then gives the same sum, so atomics may do it."""
    match kernel.stores:
        case [Store(buffer, offset, Apply("add", (Load() as old, step)))] if (
            kernel.serial and buffer.dtype == INT64
        ):
            reads_itself = any(isinstance(x, Load) and x.buffer is buffer for x in walk([step], [offset]))
            return step if (old.buffer, old.offset) == (buffer, offset) and not reads_itself else None
    return None


def swept_kernel(function: Function, kernel: Kernel, guard: Conditions = ()) -> Launch:
    """One kernel over the whole grid. Points where `guard` fails take no part."""
    if (step := count_step(kernel)) is not None:
        kernel = replace(kernel, stores=(replace(kernel.stores[0], value=step),), serial=())
    points = product(axis.extent for axis in kernel.axes if axis not in kernel.serial)
    sharing = choose_sharing(kernel, likely(points), THREADS, BUSY_THREADS)

    def enter(point: Point) -> None:
        point.real = both(point.real, point.condition(guard))

    sweep(Point(function), kernel, THREADS, sharing, whole_grid=True, enter=enter, adds=step is not None)
    return function.finish(ceildiv(points, THREADS // sharing.slices), THREADS)
