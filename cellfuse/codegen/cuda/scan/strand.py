"""Finds the strands of a loop: small parts of its state that never meet, so that each fits in registers.

A strand is one element of each carry, or a few that feed each other, as the halves of a complex number do.
If the step folds over a short axis of the state, as Mamba's does, a strand spans that axis.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from cellfuse.base.concurrency import cached_property
from cellfuse.codegen import scalars as s
from cellfuse.codegen.axes import row_major
from cellfuse.codegen.cuda.scan.inlining import EntangledError, Inliner, Moved, kernels_of, own_axes
from cellfuse.codegen.cuda.sizing import likely
from cellfuse.codegen.cuda.sweep import memory_order
from cellfuse.codegen.kernels import Kernel, Loop, Store
from cellfuse.ir.symbolic import Dim, Var, leaves, minimum, nonnegative, unflatten, volume

MAX_CARRIES = 16  # elements of the state at one point of a strand
MAX_TERMS = 256


@dataclass(frozen=True, eq=False)
class Strand:
    """One step of a loop at a point of `axes` and `term`. It reads no state but the loads in `carries`."""

    loop: Loop
    axes: tuple[Var, ...]  # they number the strands, and include the row
    term: Var  # the axis of every fold. Its extent is 1 if there is none
    carries: dict[s.Scalar, s.Scalar]  # each load of the state, and its next value
    starts: dict[s.Scalar, s.Scalar]
    stores: tuple[Store, ...]  # of the loop's results
    setup: tuple[Kernel, ...]  # what `starts` leaves to launches of its own

    @cached_property
    def scalars(self) -> list[s.Scalar]:
        indices = [index for store in self.stores for index in (store.offset, *store.when)]
        return s.walk([*self.carries.values(), *(store.value for store in self.stores)], indices)

    @cached_property
    def folds(self) -> list[s.Fold]:
        return [x for x in self.scalars if isinstance(x, s.Fold)]

    @cached_property
    def sequential(self) -> set[s.Scalar]:
        """The scalars that depend on the state, or on other threads."""
        found = {*self.carries, *self.folds}
        for x in self.scalars:
            if not found.isdisjoint([*x.operands, *s.lookups(x.indices)]):
                found.add(x)
        return found

    @cached_property
    def inputs(self) -> list[s.Scalar]:
        """The loads that can be made ahead of their step."""
        return [x for x in self.scalars if isinstance(x, s.Load) and x not in self.sequential]

    def changes(self, scalar: s.Scalar) -> bool:
        return not scalar.leaves.isdisjoint([self.loop.step, self.loop.time, self.loop.remaining])


def find_strand(loop: Loop) -> Strand | None:
    """The loop's carries must be swapped ones."""
    try:
        return _strand(loop)
    except EntangledError:
        return None


def _strand(loop: Loop) -> Strand:
    body = kernels_of(loop.body)
    lengths = {volume(fold.axes) for kernel in body for fold in kernel.folds()}
    if len(lengths) > 1 or not isinstance(terms := next(iter(lengths), 1), int) or not 0 < terms <= MAX_TERMS:
        raise EntangledError
    term = Var("term", terms)
    body = [_over(term, kernel) for kernel in body]
    widest = max(body, key=lambda k: (bool(k.folds()), likely(k.points), len(k.axes)))
    order = _in_state_order(loop, widest, term)
    inliner, stores = Inliner(loop, body), list[Store]()
    for kernel in body:
        if results := tuple(store for store in kernel.stores if store.buffer not in loop.state):
            placed = _placed(loop, replace(kernel, stores=results), order, term)
            stores += placed.rewritten(inliner).stores
    following, carries = dict(loop.swaps), dict[s.Scalar, s.Scalar]()
    pending = list(Kernel((), tuple(stores)).scalars())
    for x in pending:
        if isinstance(x, s.Load) and x.buffer in loop.state and x not in carries:
            if x.buffer not in following or x.mask or len(carries) == MAX_CARRIES:
                raise EntangledError
            carries[x] = inliner(s.load(following[x.buffer], x.offset))
            pending += s.walk([carries[x]])
    axes = (*filter(None, [loop.row]), *(axis for axis in order if axis is not term))
    starts, setup = _starts(loop, list(carries))
    strand = Strand(loop, axes, term, carries, starts, tuple(stores), setup)
    if any(isinstance(x, s.Load) and (strand.changes(x) or s.lookups([x.offset])) for x in carries):
        raise EntangledError
    return strand


def _over(term: Var, kernel: Kernel) -> Kernel:
    """The kernel with `term` as the only axis of each fold."""
    folds = {x: s.Fold(x.function, (term,), _at(x.axes, term.expr)(x.body)) for x in kernel.folds()}
    return kernel.rewritten(s.Substitution({}, folds))


def _at(axes: Sequence[Var], position: Dim) -> Moved:
    return Moved(dict(zip(axes, unflatten(position, [axis.extent for axis in axes]), strict=True)))


def _in_state_order(loop: Loop, kernel: Kernel, term: Var) -> list[Var]:
    """The kernel's axes and `term`, as the state lies along them."""
    axes = [*own_axes(loop, kernel), term]
    offsets = [offset for buffer, offset, _ in kernel.accesses() if buffer in loop.state]
    whole = [x for x in offsets if all(a.extent == 1 or a in leaves(x) for a in axes)]
    return memory_order(axes, *whole[:1])


def _placed(loop: Loop, kernel: Kernel, order: Sequence[Var], term: Var) -> Kernel:
    """The kernel with each of its points given to one point of a strand."""
    axes = memory_order(own_axes(loop, kernel), kernel.stores[0].offset)
    size, across = volume(axes), [axis for axis in order if axis is not term]
    hosts, once = (across, [-term.expr]) if nonnegative(volume(across) - size) else (list(order), [])
    if size != volume(hosts) and not (nonnegative(volume(hosts) - size) and nonnegative(size - 1)):
        raise EntangledError
    if set(axes) == set(hosts):
        moved, when = kernel, once
    else:
        position = row_major(hosts)
        moved, when = kernel.rewritten(_at(axes, minimum(position, size - 1))), [*once, size - 1 - position]
    kept = s.simplified(when) or ()
    return replace(moved, stores=tuple(replace(x, when=x.when + kept) for x in moved.stores))


def _starts(loop: Loop, carries: Sequence[s.Scalar]) -> tuple[dict[s.Scalar, s.Scalar], tuple[Kernel, ...]]:
    """The carries' first values, and the kernels of the setup that must still run."""
    setup = kernels_of(loop.setup)
    if any(kernel.folds() for kernel in setup):
        return {x: x for x in carries}, tuple(setup)
    inliner = Inliner(loop, setup)
    rest = [replace(k, stores=tuple(x for x in k.stores if x.buffer not in loop.state)) for k in setup]
    return {x: inliner(x) for x in carries}, tuple(kernel for kernel in rest if kernel.stores)
