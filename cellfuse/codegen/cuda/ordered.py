"""Running sums and sorts."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from cellfuse.codegen.cuda.point import Point, format_function, format_literal
from cellfuse.codegen.cuda.sizing import likely, power_of_two_above
from cellfuse.codegen.cuda.source import Function, Launch, c_type
from cellfuse.codegen.cuda.sweep import THREADS, WARP, distance, memory_order
from cellfuse.codegen.kernels import Prefix, Sort
from cellfuse.ir.functions import identity
from cellfuse.ir.symbolic import ceildiv, volume


def prefix_kernel(function: Function, step: Prefix) -> Launch:
    """A running sum, with a thread for each line if lines are many or short, and otherwise a block."""
    lines, dtype = volume(step.axes), step.store.value.dtype
    length, kind = likely(step.along.extent), c_type(dtype)
    by_thread = length <= 16 or (distance(step.store.offset, step.along) != 1 and likely(lines) >= 2048)
    threads = THREADS if by_thread else min(max(power_of_two_above(length), WARP), THREADS)
    nothing = format_literal(identity(step.function, dtype), dtype)

    def combined(a: str, b: str) -> str:
        return f"({kind})({format_function(step.function, [a, b], dtype)})"

    line = Point(function)
    position = f"(int)blockIdx.x * {threads} + (int)threadIdx.x" if by_thread else "(int)blockIdx.x"
    function.line(f"if ({position} >= {line.index(lines)}) return;")
    line.decode(position, memory_order(step.axes, step.store.offset))
    carried = function.variable(kind, line.value(step.start) if step.start else nothing, "carried")
    end = line.index(step.along.extent)
    with function.loop("base", end, step=1 if by_thread else threads) as base:
        at = base if by_thread else function.define("int", f"{base} + (int)threadIdx.x")
        point = line.child({step.along: f"min({at}, {end} - 1)"}, real=f"{at} < {end}")
        own = function.define(kind, f"{at} < {end} ? {point.value(step.store.value)} : {nothing}")
        if by_thread:
            before = function.define(kind, carried)
            function.line(f"{carried} = {combined(carried, own)};")
        else:
            before = block_prefix(function, threads, dtype, own, carried, combined)
        target = point.element(step.store.buffer, step.store.offset)
        result = before if step.exclusive else combined(before, own)
        function.line(f"if ({point.real} && {point.condition(step.store.when)}) {target} = {result};")
    return function.finish(ceildiv(lines, threads) if by_thread else lines, threads)


def block_prefix(
    function: Function,
    threads: int,
    dtype: np.dtype,
    own: str,
    carried: str,
    combined: Callable[[str, str], str],
) -> str:
    """The variable `carried` combined with the lower threads' values. It then takes in those of all."""
    kind = c_type(dtype)
    running = function.variable(kind, own, "running")
    for bit in range(5):
        lower = function.define(kind, f"__shfl_up_sync(~0u, {running}, {1 << bit})")
        function.line(f"if (threadIdx.x % 32 >= {1 << bit}) {running} = {combined(lower, running)};")
    lower = function.define(kind, f"__shfl_up_sync(~0u, {running}, 1)")
    warps = function.shared(kind, dtype.itemsize * threads // WARP, "warps")
    function.line(f"if (threadIdx.x % 32 == 31) {warps}[threadIdx.x / 32] = {running};")
    function.sync()
    before = function.variable(kind, carried, "before")
    with function.loop("warp", threads // WARP, unroll="") as warp:
        function.line(f"{carried} = {combined(carried, f'{warps}[{warp}]')};")
        function.line(f"if ({warp} < threadIdx.x / 32) {before} = {carried};")
    function.line(f"if (threadIdx.x % 32) {before} = {combined(before, lower)};")
    function.sync()
    return before


def sort_kernel(function: Function, step: Sort) -> Launch:
    """A bitonic network, a block for each row. Every comparator points one way, so any length works."""
    threads = min(max(power_of_two_above(likely(step.length)) // 2, WARP), 1024)
    length, kind = function.index(step.length), c_type(step.keys.dtype)
    keys = function.define(f"{kind}*", f"{function.pointer(step.keys)} + (int)blockIdx.x * {length}", "keys")
    order = function.define(
        "long long*", f"{function.pointer(step.order)} + (int)blockIdx.x * {length}", "order"
    )
    first, second = ("x", "y") if step.descending else ("y", "x")
    with function.loop("i", length, "threadIdx.x", threads) as i:
        function.line(f"{order}[{i}] = {i};")
    with (
        function.block(f"for (unsigned span = 1; span < {length}; span *= 2)"),
        function.block("for (unsigned gap = span; gap > 0; gap /= 2)"),
    ):
        function.sync()
        with function.loop("i", length, "threadIdx.x", threads) as i:
            function.line(f"const unsigned partner = {i} ^ (gap == span ? 2 * span - 1 : gap);")
            with function.block(f"if (partner > {i} && partner < {length})"):
                function.line(f"const long long a = {order}[{i}], b = {order}[partner];")
                function.line(f"const {kind} x = {keys}[a], y = {keys}[b];")
                function.line("const bool tied = x == y || (x != x && y != y);")
                wrong = f"tied ? a > b : {first} < {second} || {second} != {second}"
                function.line(f"if ({wrong}) {order}[{i}] = b, {order}[partner] = a;")
    return function.finish(step.rows, threads)
