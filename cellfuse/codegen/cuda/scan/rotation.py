"""Turns a cell that ends in its product into one that starts with it.

A backward scan computes its gates first, and then multiplies them by the weights. Every block of a team would
repeat those gates. If the product is put off until the next step, they become its epilogue, as they are in a
forward cell: each thread computes its own, from inputs that it has loaded ahead. The last step's product is
left for a kernel after the loop.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial, reduce

from cellfuse.codegen import scalars as s
from cellfuse.codegen.cuda.scan.cell import Cell, Product
from cellfuse.codegen.cuda.scan.inlining import EntangledError, Inliner, kernels_of, with_swapped_carries
from cellfuse.codegen.cuda.source import CAP
from cellfuse.codegen.kernels import Kernel, Store
from cellfuse.codegen.loops import update_in_place
from cellfuse.ir.symbolic import Var, maximum, minimum

MAX_PIECES = 8  # of the products, each as long as the state


@dataclass(frozen=True)
class Rotated:
    cell: Cell
    tail: Kernel  # runs after the loop, if it has any stores
    guard: s.Conditions  # where the tail runs


def rotated(cell: Cell) -> Rotated | None:
    *gates, last = cell.phases
    if not gates or not last.products or any(kernel.folds() for kernel in cell.setup):
        return None
    if any(x.kernel.folds() or [axis.extent for axis in x.kernel.axes] != [last.units] for x in gates):
        return None
    if any(x.length % last.units for x in last.products):
        return None
    if sum(x.length for x in last.products) > MAX_PIECES * last.units:
        return None
    try:
        return _Rotation(cell).result()
    except EntangledError:
        return None


class _Rotation:
    def __init__(self, cell: Cell) -> None:
        self.cell, self.last, self.loop = cell, cell.phases[-1], with_swapped_carries(cell.loop)
        *self.gates, self.closing = kernels_of(self.loop.body)
        self.unit, self.inliner = self.last.unit, Inliner(self.loop, self.gates)
        self.row_start = (self.loop.row.expr if self.loop.row else 0) * self.last.units
        self.own = self.row_start + self.unit.expr  # the thread's element of any carry
        self.kept: dict[s.Scalar, tuple[s.Buffer, s.Buffer]] = {}  # values that the next step reads
        self.term = Var("k", self.last.units)
        self.at_the_end = -self.loop.remaining.expr

    def result(self) -> Rotated:
        loop, current = self.loop, {following: current for current, following in self.loop.swaps}
        finals = [x for x in self.closing.stores if x.buffer not in loop.state]
        closed = {current.get(x.buffer): x for x in self.closing.stores if x.buffer in loop.state}
        read = [x.buffer for x in self.closing.loads() if x.buffer in loop.state]
        if any(self.at_the_end not in x.when for x in finals) or any(
            x in current or x in current.values() for x in read
        ):
            raise EntangledError
        starts, is_first = Inliner(loop, kernels_of(loop.setup)), s.holds([-loop.step.expr])
        values = {}
        for buffer, store in closed.items():
            if buffer is None or store.offset != self.own or store.when:
                raise EntangledError
            load = s.load(buffer, self.own)
            values[load] = s.apply("where", is_first, starts(load), self._put_off(store.value))
        stores = [x for kernel in self.gates for x in self._stores(kernel, read if finals else [])]
        stores += [Store(following, self.own, value) for value, (_, following) in self.kept.items()]
        fused = replace(self.closing, stores=tuple(stores))
        if any(
            x in loop.state and (at != self.own or when) for x, at, when in fused.accesses() if x not in read
        ):
            raise EntangledError
        swaps = (*(pair for pair in loop.swaps if pair[0] not in closed), *self.kept.values())
        zeros = [Store(x, self.own, s.literal(0, x.dtype)) for x, _ in self.kept.values()]
        setup = [
            replace(kernel, stores=tuple(x for x in kernel.stores if x.buffer not in closed))
            for kernel in kernels_of(loop.setup)
        ]
        turned = replace(
            loop,
            setup=(*(x for x in setup if x.stores), replace(fused, stores=tuple(zeros))),
            body=(fused.rewritten(s.Substitution({}, values)),),
            state=tuple(buffer for pair in swaps for buffer in pair),
            swaps=swaps,
        )
        cell = Cell.of(update_in_place(turned))
        if cell is None or not cell.phases[0].products:
            raise EntangledError
        length = minimum(loop.length_of(loop.row.expr if loop.row else 0), CAP.expr)
        last = maximum(length - 1, 0)
        clock = {loop.step: last, loop.remaining: 0, loop.time: 0 if loop.reverse else last}
        tail = replace(self.closing, stores=tuple(finals)).rewritten(s.Substitution(clock))
        return Rotated(cell, tail, s.simplified([length - 1]) or ())

    def _stores(self, kernel: Kernel, for_the_tail: list[s.Buffer]) -> list[Store]:
        """The gates' stores, but for their intermediate values. The tail gets those of the last step."""
        kernel = kernel.rewritten(s.Substitution({kernel.axes[-1]: self.unit.expr})).rewritten(self.inliner)
        lasting = {following for _, following in self.loop.swaps}
        return [
            replace(x, when=(*x.when, self.at_the_end)) if x.buffer in for_the_tail else x
            for x in kernel.stores
            if x.buffer in (*lasting, *for_the_tail) or x.buffer not in self.loop.state
        ]

    def _carried(self, value: s.Scalar) -> s.Buffer:
        """A carry that holds what the value was in the step before."""
        new = partial(s.Buffer, "temporary", value.dtype, self.loop.rows * self.last.units)
        return self.kept.setdefault(self.inliner(value), (new(), new()))[0]

    def _put_off(self, value: s.Scalar) -> s.Scalar:
        """The same value, as the next step computes it."""
        products = {x.fold: x for x in self.last.products}
        parts: dict[s.Scalar, s.Scalar] = {}
        late = set[s.Scalar]()  # those that need a product
        for x in s.walk([value], into_folds=False):
            if x in products:
                parts[x] = reduce(partial(s.apply, "add"), self._pieces(products[x]))
                late.add(x)
            elif isinstance(x, s.Fold) or not late.isdisjoint(s.lookups(x.indices)):
                raise EntangledError
            elif not late.isdisjoint(x.operands):
                late.add(x)
        clock = {self.loop.step, self.loop.time, self.loop.remaining}
        between = [x for x in s.walk([value], into_folds=False) if x in late and x not in products]
        for early in (value, *(operand for x in between for operand in x.operands)):
            changes = any(map(self.cell.is_state, s.walk([early]))) or not early.leaves.isdisjoint(clock)
            if changes and early not in late:
                parts[early] = s.load(self._carried(early), self.own)
        return s.Substitution({}, parts)(value)

    def _pieces(self, product: Product) -> list[s.Scalar]:
        """The product as sums over the units, each of one gate."""
        fold, units, pieces = product.fold, self.last.units, list[s.Scalar]()
        (axis,), source = fold.axes, product.operand
        for first in range(0, product.length, units):
            gate = self._carried(s.Substitution({axis: first + self.unit.expr})(source))
            old = s.load(gate, self.row_start + self.term.expr)
            body = s.Substitution({axis: first + self.term.expr}, {source: old})(fold.body)
            pieces.append(s.Fold("add", (self.term,), body))
        return pieces
