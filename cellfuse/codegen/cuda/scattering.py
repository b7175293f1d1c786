"""Scatters of many rows that may collide, such as an embedding's gradient, in parallel and yet in order.

A hash of its target gives each update to one block. Every block reads all the indices, lists its own updates
in their order, and applies them with a thread for each column. So the result is that of a serial scatter.
"""

from __future__ import annotations

from cellfuse.codegen.cuda.ordered import block_prefix
from cellfuse.codegen.cuda.point import Point, products_before_steps
from cellfuse.codegen.cuda.sizing import likely
from cellfuse.codegen.cuda.source import Function, Launch, c_type
from cellfuse.codegen.cuda.sweep import THREADS, count_step, thread_order
from cellfuse.codegen.kernels import Kernel
from cellfuse.codegen.scalars import Load, lookups
from cellfuse.ir.graph import INT32
from cellfuse.ir.symbolic import Dim, ceildiv, leaves, minimum, substitute, volume

FEW_UPDATES = 64
MANY_COLUMNS = 1 << 15  # that keep the GPU busy as they are
BLOCKS = 512
LISTED = 8  # indices that a thread looks at in one round
TOGETHER = 16  # updates whose loads are under way at once


def scatter_key(kernel: Kernel) -> Dim | None:
    """The part of the target's offset that an update decides, if the kernel suits this schedule."""
    columns = [axis for axis in kernel.axes if axis not in kernel.serial]
    if likely(volume(kernel.serial)) < FEW_UPDATES or likely(volume(columns)) >= MANY_COLUMNS:
        return None
    (store, *others) = kernel.stores
    if others or store.when or kernel.folds() or count_step(kernel) is not None:
        return None
    if any(x.buffer is store.buffer and (x.offset != store.offset or x.mask) for x in kernel.loads()):
        return None
    key = substitute(store.offset, dict.fromkeys(columns, 0))
    is_by_column = any(not x.leaves.isdisjoint(columns) for x in lookups([store.offset]))
    return None if is_by_column or not leaves(store.offset - key).isdisjoint(kernel.serial) else key


def scatter_kernel(function: Function, kernel: Kernel, key: Dim) -> Launch:
    updates, columns = volume(kernel.serial), thread_order(kernel)
    groups = ceildiv(volume(columns), THREADS)
    owners = minimum(ceildiv(updates, TOGETHER), ceildiv(BLOCKS, likely(groups)))
    outer = Point(function)
    outer.unfused |= products_before_steps([kernel.stores[0].value])
    count, hashes, width = (outer.index(x) for x in (updates, owners, volume(columns)))
    column = function.define("int", f"blockIdx.x / {hashes} * {THREADS} + threadIdx.x", "column")
    outer.decode(f"min({column}, {width} - 1)", columns)
    numbers, keys = (function.shared("int", 4 * THREADS * LISTED, stem) for stem in ("numbers", "keys"))
    with function.loop("base", count, step=THREADS * LISTED, unroll=1) as base:
        found = []
        for n in range(LISTED):
            number = function.define("int", f"{base} + threadIdx.x * {LISTED} + {n}", "number")
            point = outer.child()
            point.decode(f"min({number}, {count} - 1)", kernel.serial)
            target = function.define("int", point.index(key), "key")
            is_own = f"({target} * 2654435761u >> 16) % {hashes} == blockIdx.x % {hashes}"
            found.append((number, target, function.define("int", f"{number} < {count} && {is_own}")))
        listed, own = function.variable("int", "0", "listed"), " + ".join(x for *_, x in found)
        place = block_prefix(function, THREADS, INT32, own, listed, "{} + {}".format)
        for number, target, is_own in found:
            function.line(f"if ({is_own}) {numbers}[{place}] = {number}, {keys}[{place}++] = {target};")
        function.sync()
        with (
            function.block(f"if ({column} < {width})"),
            function.loop("first", listed, step=TOGETHER, unroll=1) as first,
        ):
            entries = [f"min({first} + {n}, {listed} - 1)" for n in range(TOGETHER)]
            pairs = [(f"{numbers}[{x}]", function.define("int", f"{keys}[{x}]", "key")) for x in entries]
            _apply(outer, kernel, key, pairs, f"{listed} - {first}")
    return function.finish(owners * groups, THREADS)


def _apply(outer: Point, kernel: Kernel, key: Dim, updates: list[tuple[str, str]], count: str) -> None:
    """Makes the first `count` of these updates, each given as its number and its key.

    All loads come first. An update takes the old value from an earlier one with its key, if there is one.
    """
    function, (store,) = outer.function, kernel.stores
    kind, old = c_type(store.buffer.dtype), Load(store.buffer, store.offset, ())
    made: list[tuple[str, str, str]] = []
    for number, target in updates:
        point = outer.child()
        point.decode(number, kernel.serial)
        place = f"{function.pointer(store.buffer)}[{target} + {point.index(store.offset - key)}]"
        if old in kernel.loads():
            point.known[old] = function.variable(kind, place, "old")
            for earlier, _, value in made:
                function.line(f"if ({earlier} == {target}) {point.known[old]} = {value};")
        made.append((target, place, point.value(store.value)))
    for n, (_, place, value) in enumerate(made):
        function.line(f"if ({n} < {count}) {place} = {value};")
