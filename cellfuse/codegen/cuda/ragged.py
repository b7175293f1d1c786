"""Finds the rows of a product that only pad a ragged loop's input, so that they can be skipped."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

from cellfuse.codegen.cuda.point import Point
from cellfuse.codegen.cuda.source import Function, Launch, Module
from cellfuse.codegen.cuda.sweep import THREADS
from cellfuse.codegen.kernels import Kernel, Loop, Step, must_follow, touched
from cellfuse.codegen.scalars import Buffer, Conditions, Load
from cellfuse.ir.graph import INT32
from cellfuse.ir.symbolic import Dim, Var, ceildiv, lies_in, maximum, stride, volume


def after_lengths(steps: Sequence[Step], is_large: Callable[[Kernel], bool]) -> list[Step]:
    """Delays each large kernel until the lengths of the first loop that reads it are known, if it can."""
    steps = list(steps)
    if not any(isinstance(step, Loop) and step.lengths for step in steps):
        return steps
    for kernel in [step for step in steps if isinstance(step, Kernel) and is_large(step)]:
        start = steps.index(kernel)
        end = next((n for n in range(start + 1, len(steps)) if must_follow([steps[n]], [kernel])), start)
        if isinstance(loop := steps[end], Loop) and loop.lengths in touched(steps[start:end])[1]:
            steps.insert(end - 1, steps.pop(start))
    return steps


def where_needed(kernel: Kernel, steps: Sequence[Step]) -> Conditions:
    """What holds at each point of a kernel whose result is read. `steps` are the program's outermost ones.

    There is a condition only if all readers are ragged loops, and their lengths are known in time.
    """
    if len(kernel.stores) > 1 or kernel not in steps or kernel.stores[0].buffer.kind != "temporary":
        return ()
    (store,), later, margins = kernel.stores, steps[steps.index(kernel) :], []
    for step in later:
        if store.buffer not in touched([step])[0]:
            continue
        if not isinstance(step, Loop) or not step.lengths or step.lengths in touched(later)[1]:
            return ()
        body = [x for x in step.body if isinstance(x, Kernel)]
        if len(body) < len(step.body) or store.buffer in touched(step.setup)[0]:
            return ()
        for load in (x for inner in body for x in inner.loads() if x.buffer is store.buffer):
            if (margin := _margin(step, load, store.offset)) is None:
                return ()
            margins.append(margin)
    return (reduce(maximum, dict.fromkeys(margins)),) if margins else ()


def _margin(loop: Loop, load: Load, offset: Dim) -> Dim | None:
    """The steps that the row which reads this offset has left, if the buffer is [time, row, ...]."""
    apart = stride(load.offset, loop.time)
    if apart is None or apart * loop.steps != load.buffer.size or not isinstance(apart // loop.rows, int):
        return None
    width, row = apart // loop.rows, loop.row.expr if loop.row else 0
    if width * loop.rows != apart or not lies_in(
        load.offset - apart * loop.time.expr - width * row, 0, width - 1
    ):
        return None
    return loop.length_of(offset // width % loop.rows) - 1 - offset // width // loop.rows


@dataclass(frozen=True)
class LiveRows:
    """A count, and then the numbers of that many rows. Their order varies, but no result depends on it."""

    buffer: Buffer

    def count(self, function: Function) -> str:
        return f"*{function.pointer(self.buffer)}"

    def nth(self, function: Function, n: str) -> str:
        return f"{function.pointer(self.buffer)}[1 + {n}]"


def live_rows(module: Module, axes: Sequence[Var], needed: Conditions) -> tuple[LiveRows, list[Launch]]:
    """The positions in `axes` at which the conditions hold, and the launches that list them."""
    rows = volume(axes)
    live, function = LiveRows(module.buffer("scratch", INT32, rows + 1)), Function(module, "restart")
    function.line(f"{live.count(function)} = 0;")
    restart, function = function.finish(1, 1), Function(module, "live")
    row, point = function.define("int", f"blockIdx.x * {THREADS} + threadIdx.x", "row"), Point(function)
    function.line(f"if ({row} >= {function.index(rows)}) return;")
    point.decode(row, axes)
    place = f"atomicAdd({function.pointer(live.buffer)}, 1)"
    function.line(f"if ({point.condition(needed)}) {live.nth(function, place)} = {row};")
    return live, [restart, function.finish(ceildiv(rows, THREADS), THREADS)]
