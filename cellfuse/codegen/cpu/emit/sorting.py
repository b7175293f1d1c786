"""Heapsort of positions by their keys. It needs no scratch memory, and ties are broken by position.

NaN counts as the largest key. For a top-k the heap holds k items, and a vector of keys at a time is
compared with the worst of those, which most keys do not beat.
"""

from __future__ import annotations

from dataclasses import dataclass

from cellfuse.codegen.cpu.emit import arithmetic
from cellfuse.codegen.cpu.emit.builder import BITS, Function, Val, constant
from cellfuse.codegen.cpu.emit.frame import Frame
from cellfuse.codegen.kernels import Sort
from cellfuse.ir.symbolic import Dim

_POSITION = 2**32 - 1  # the bits of an item that hold its position


@dataclass(frozen=True)
class _Row:
    """One row's keys. An item is a position, with its key's rank in the high bits if that has room."""

    f: Function
    sort: Sort
    keys: Val

    @property
    def has_room(self) -> bool:
        return self.sort.keys.dtype.itemsize <= 4

    def rank(self, position: Val, lanes: int = 1) -> Val:
        """Signed integers that rise in the order that is wanted of the keys from this position on."""
        f, dtype, element = self.f, self.sort.keys.dtype, arithmetic.stored_as(self.sort.keys.dtype)
        key, top = f.load(f.at(self.keys, position, element), element, lanes), BITS[element] - 1
        if dtype.kind == "f":
            bits = f.convert("bitcast", f.op("fadd", key, 0), f"i{top + 1}")  # the sum makes -0.0 into 0.0
            ordered = f.op("xor", bits, f.op("lshr", f.op("ashr", bits, top), 1))
            key = f.select(f.op("fcmp uno", key, key), 2**top - 1, ordered)
        elif dtype.kind != "i":
            key = f.op("xor", key, 1 << top)
        return f.op("xor", key, -1) if self.sort.descending else key

    def item(self, position: Val) -> Val:
        if not self.has_room:
            return position
        return self.f.op(
            "or", self.f.op("shl", self.f.convert("sext", self.rank(position), "i64"), 32), position
        )

    def position(self, item: Val) -> Val:
        return self.f.op("and", item, _POSITION)

    def precedes(self, a: Val, b: Val) -> Val:
        f = self.f
        if self.has_room:
            return f.op("icmp slt", a, b)
        x, y = self.rank(a), self.rank(b)
        return f.select(f.op("icmp eq", x, y), f.op("icmp slt", a, b), f.op("icmp slt", x, y))


def emit_sort(frame: Frame, sort: Sort, needed: Dim) -> None:
    """Fills only the first `needed` places of each row."""
    f, element = frame.f, arithmetic.stored_as(sort.keys.dtype)
    rows, length, kept = (frame.indices.value(frame.index(size)) for size in (sort.rows, sort.length, needed))
    with f.loop(0, rows) as number:
        start = f.op("mul", number.index, length)
        row = _Row(f, sort, f.at(frame.pointer(sort.keys), start, element))
        heap = f.at(frame.pointer(sort.order), start)
        with f.loop(0, kept) as position:
            f.store(row.item(position.index), f.at(heap, position.index))
        parents = f.op("lshr", kept, 1)
        with f.loop(1, f.op("add", parents, 1)) as count:
            root = f.op("sub", parents, count.index)
            _sift_down(row, heap, f.word(heap, root), root, kept)
        if needed != sort.length:
            _offer_rest(row, heap, kept, length, frame.machine.vector_bytes // sort.keys.dtype.itemsize)
        with f.loop(0, kept) as count:
            size = f.op("sub", f.op("sub", kept, 1), count.index)
            last = f.word(heap, 0)
            with f.when(f.op("icmp sgt", size, 0)):
                _sift_down(row, heap, f.word(heap, size), constant(0), size)
            f.store(row.position(last), f.at(heap, size))


def _offer_rest(row: _Row, heap: Val, kept: Val, length: Val, lanes: int) -> None:
    """Lets each position from `kept` on take the place of the heap's last item, if it precedes that."""
    f, lanes = row.f, min(lanes, 32)

    def offer(position: Val) -> None:
        item = row.item(position)
        with f.when(row.precedes(item, f.word(heap, 0))):
            _sift_down(row, heap, item, constant(0), kept)

    with f.loop(kept, f.op("sub", length, lanes - 1), lanes) as block:
        beats = f.op("icmp slt", row.rank(block.index, lanes), row.rank(row.position(f.word(heap, 0))))
        found = f.convert("zext", f.pure(f"bitcast {beats} to i{lanes}", f"i{lanes}", 1, beats), "i64")
        with f.repeat([found], f.op("icmp ne", found, 0)) as each:
            (bits,) = each.values
            lane = f.call("llvm.cttz.i64", "i64", bits, constant(False, "i1"))
            offer(f.op("add", block.index, lane))
            each.values = [f.op("and", bits, f.op("sub", bits, 1))]
            each.again = f.op("icmp ne", each.values[0], 0)
    with f.loop(block.index, length) as position:
        offer(position.index)


def _sift_down(row: _Row, heap: Val, item: Val, hole: Val, size: Val) -> None:
    """Puts the item in the hole or below it, so that no item precedes one of its children."""
    f = row.f
    last = f.op("sub", size, 1)
    with f.repeat([hole, hole]) as descent:
        parent, _ = descent.values
        left = f.op("add", f.op("mul", parent, 2), 1)
        children = [f.intrinsic("smin", at, last) for at in (left, f.op("add", left, 1))]
        a, b = (f.word(heap, at) for at in children)
        takes_right = row.precedes(a, b)
        child = f.intrinsic("smax", a, b) if row.has_room else f.select(takes_right, b, a)
        descent.again = f.op("and", f.op("icmp sle", left, last), row.precedes(item, child))
        f.store(child, f.at(heap, parent))
        # A sum, since LLVM would turn a select into a branch that is mispredicted half of the time.
        descent.values = [f.op("add", left, f.convert("zext", takes_right, "i64")), parent]
    f.store(item, f.at(heap, descent.values[1]))
