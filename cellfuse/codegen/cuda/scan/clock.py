"""A loop's counters, in a kernel that takes all its steps."""

from __future__ import annotations

from cellfuse.codegen.cuda.point import Point
from cellfuse.codegen.kernels import Kernel, Loop
from cellfuse.codegen.scalars import Load, lookups, walk

PREFETCH_STEPS = 8


def length_of_row(point: Point, loop: Loop) -> str:
    """How many steps the point's row takes."""
    return f"min({point.index(loop.length_of(loop.row.expr if loop.row else 0))}, frame.cap)"


def set_clock(point: Point, loop: Loop, step: str, length: str) -> None:
    """Puts the point at a step. A row that has ended keeps to times that are safe to load."""
    remaining = f"({length} - 1 - ({step}))"
    time = f"max({remaining}, 0)" if loop.reverse else f"min({step}, {point.index(loop.steps - 1)})"
    point.bindings |= {loop.step: f"({step})", loop.remaining: remaining}
    point.bindings[loop.time] = point.function.define("int", time, "time")


def prefetch(point: Point, loop: Loop, kernel: Kernel) -> None:
    """Calls into the L2 cache what the kernel will load at this point some steps later."""
    scalars = walk([store.value for store in kernel.stores], into_folds=False)
    loads = [x for x in scalars if isinstance(x, Load) and loop.time in x.leaves and not lookups(x.indices)]
    if not loads:
        return
    now, last = point.bindings[loop.time], point.index(loop.steps - 1)
    time = f"max({now} - {PREFETCH_STEPS}, 0)" if loop.reverse else f"min({now} + {PREFETCH_STEPS}, {last})"
    later = point.child({loop.time: time})
    for load in loads:
        if load.buffer not in loop.state:
            element = later.element(load.buffer, load.offset)
            point.function.line(f"if ({later.condition(load.mask)}) cf_prefetch(&{element});")
