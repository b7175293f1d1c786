"""Heapsort of positions by their keys. It needs no scratch memory, and ties are broken by position."""

from __future__ import annotations

from cellfuse.codegen.cpu.emit import arithmetic
from cellfuse.codegen.cpu.emit.builder import Val, constant
from cellfuse.codegen.cpu.emit.frame import Frame
from cellfuse.codegen.kernels import Sort
from cellfuse.ir.symbolic import Dim


def emit_sort(frame: Frame, sort: Sort, needed: Dim) -> None:
    """Fills only the first `needed` places of each row."""
    f, dtype, element = frame.f, sort.keys.dtype, arithmetic.stored_as(sort.keys.dtype)
    rows, length, kept = (frame.indices.value(frame.index(size)) for size in (sort.rows, sort.length, needed))
    with f.loop(0, rows) as row:
        start = f.op("mul", row.index, length)
        keys, order = f.at(frame.pointer(sort.keys), start, element), f.at(frame.pointer(sort.order), start)

        def less(x: Val, y: Val) -> Val:
            if dtype.kind == "f":
                return f.op("and", f.op("fcmp ult", x, y), f.op("fcmp ord", x, x))
            return arithmetic.apply(f, "lt", [x, y], dtype)

        def precedes(i: Val, j: Val) -> Val:
            x, y = (
                f.load(f.at(keys, at, element), element) for at in ((j, i) if sort.descending else (i, j))
            )
            return f.select(less(y, x), constant(False, "i1"), f.op("or", less(x, y), f.op("icmp slt", i, j)))

        def sift_down(item: Val, hole: Val, size: Val) -> None:
            last = f.op("sub", size, 1)
            with f.repeat([hole]) as descent:
                (parent,) = descent.values
                left = f.op("add", f.op("mul", parent, 2), 1)
                children = [f.intrinsic("smin", at, last) for at in (left, f.op("add", left, 1))]
                a, b = (f.word(order, at) for at in children)
                takes_right = precedes(a, b)
                child = f.select(takes_right, b, a)
                descent.again = f.op("and", f.op("icmp sle", left, last), precedes(item, child))
                f.store(f.select(descent.again, child, item), f.at(order, parent))
                descent.values = [f.select(takes_right, children[1], children[0])]

        with f.loop(0, kept) as position:
            f.store(position.index, f.at(order, position.index))
        parents = f.op("lshr", kept, 1)
        with f.loop(1, f.op("add", parents, 1)) as count:
            root = f.op("sub", parents, count.index)
            sift_down(f.word(order, root), root, kept)
        with f.loop(kept, length) as position, f.when(precedes(position.index, f.word(order, 0))):
            sift_down(position.index, constant(0), kept)
        with f.loop(1, kept) as count:
            size = f.op("sub", kept, count.index)
            item = f.word(order, size)
            f.store(f.word(order, 0), f.at(order, size))
            sift_down(item, constant(0), size)
