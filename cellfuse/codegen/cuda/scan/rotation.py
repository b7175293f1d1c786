"""Turns a cell that ends in its product into one that starts with it.

A backward scan computes its gates first, and then multiplies them by the weights. Every block of a team would
repeat those gates. If the product is put off until the next step, they become its epilogue, as they are in a
forward cell: each thread computes its own, from inputs that it has loaded ahead. The last step's product is
left for a kernel after the loop.
"""

from __future__ import annotations

from collections.abc import Mapping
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
        self.last, self.loop = cell.phases[-1], with_swapped_carries(cell.loop)
        *gates, last = kernels_of(self.loop.body)
        self.closing = replace(last, stores=tuple(x for x in last.stores if Kernel((), (x,)).folds()))
        self.gates = [
            *gates,
            replace(last, stores=tuple(x for x in last.stores if x not in self.closing.stores)),
        ]
        self.unit, self.inliner = self.last.unit, Inliner(self.loop, self.gates)
        self.row_start = (self.loop.row.expr if self.loop.row else 0) * self.last.units
        self.own = self.row_start + self.unit.expr  # the thread's element of any carry
        self.kept: dict[s.Scalar, tuple[s.Buffer, s.Buffer]] = {}  # values that the next step reads
        swapped = Cell.of(self.loop)
        assert swapped
        self.is_state, self.products = swapped.is_state, swapped.phases[-1].products
        self.term = Var("k", self.last.units)
        self.at_the_end = -self.loop.remaining.expr

    def result(self) -> Rotated:
        loop, currents = self.loop, {following: current for current, following in self.loop.swaps}
        finals = tuple(x for x in self.closing.stores if x.buffer not in loop.state)
        closed = {currents.get(x.buffer): x for x in self.closing.stores if x.buffer in loop.state}
        kept_pairs = [pair for pair in loop.swaps if pair[0] not in closed]
        # The tail finds what it reads where the plain schedule would have it.
        needed = [x.buffer for x in self.closing.loads() if x.buffer in loop.state and finals]
        if any(self.at_the_end not in x.when for x in finals) or any(
            x in pair for x in needed for pair in kept_pairs
        ):
            raise EntangledError
        values = self._late_values(closed)
        stores = [x for kernel in self.gates for x in self._stores(kernel, needed)]
        stores += [Store(following, self.own, value) for value, (_, following) in self.kept.items()]
        stores += [Store(x.buffer, self.own, x, (self.at_the_end,)) for x in values if x.buffer in needed]
        fused = replace(self.closing, stores=tuple(stores))
        accesses = replace(fused, stores=tuple(x for x in stores if x.buffer not in needed)).accesses()
        accesses += [(x.buffer, x.offset, x.mask) for x in fused.loads()]
        if any(x in loop.state and (at != self.own or when) for x, at, when in accesses):
            raise EntangledError  # one unit needs another's gates
        zeros = replace(
            fused, stores=tuple(Store(x, self.own, s.literal(0, x.dtype)) for x, _ in self.kept.values())
        )
        setup = [
            replace(kernel, stores=tuple(x for x in kernel.stores if x.buffer not in closed))
            for kernel in kernels_of(loop.setup)
        ]
        swaps = (*kept_pairs, *self.kept.values())
        turned = replace(
            loop,
            setup=(*(x for x in setup if x.stores), zeros),
            body=(fused.rewritten(s.Substitution({}, values)),),
            state=tuple(buffer for pair in swaps for buffer in pair),
            swaps=swaps,
        )
        cell = Cell.of(update_in_place(turned))
        if cell is None or not cell.phases[0].products:
            raise EntangledError
        length = minimum(loop.length_of(loop.row.expr if loop.row else 0), CAP.expr)
        last = maximum(length - 1, 0)
        clock = s.Substitution({loop.step: last, loop.remaining: 0, loop.time: 0 if loop.reverse else last})
        tail = replace(self.closing, stores=finals).rewritten(clock)
        return Rotated(cell, tail, s.simplified([length - 1]) or ())

    def _late_values(self, closed: Mapping[s.Buffer | None, Store]) -> dict[s.Load, s.Scalar]:
        """For each carry that the product makes, its value as the step that reads it now computes it."""
        starts, is_first = Inliner(self.loop, kernels_of(self.loop.setup)), s.holds([-self.loop.step.expr])
        values = {}
        for buffer, store in closed.items():
            if buffer is None or store.offset != self.own or store.when:
                raise EntangledError
            load = s.Load(buffer, self.own, ())
            values[load] = s.apply("where", is_first, starts(load), self._put_off(store.value))
        return values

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
        products = {x.fold: x for x in self.products}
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
            changes = any(map(self.is_state, s.walk([early]))) or not early.leaves.isdisjoint(clock)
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
