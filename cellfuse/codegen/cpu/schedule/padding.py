"""Products that run over a list of the positions that are not padding."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

from cellfuse.codegen import scalars
from cellfuse.codegen.axes import row_major
from cellfuse.codegen.cpu.schedule.loops import late_size
from cellfuse.codegen.kernels import Kernel, Loop, Prefix, Step, Store, must_follow, touched
from cellfuse.codegen.scalars import Apply, Buffer, Checked, Conditions, Fold, Load, Scalar, Substitution
from cellfuse.ir.graph import INT64
from cellfuse.ir.scope import estimate
from cellfuse.ir.symbolic import (
    Dim,
    Symbol,
    Var,
    lies_in,
    nonnegative,
    stride,
    total,
    unflatten,
    volume,
)

Counts: TypeAlias = "dict[Symbol, tuple[Scalar, Dim]]"  # sizes in memory, each with a guess

_WORTH_LISTING = 1024  # multiply-adds for one row and step, from which it pays to list those not in padding


def without_padding(steps: Sequence[Step], counts: Counts) -> list[Step]:
    """The steps, with products that skip padding. `counts` receives the length of each list."""
    return _Selects(counts).rewritten(_unread_rows_left_out(steps, counts))


class _Live:
    """The list of the values of `at` at which the conditions hold. `position` is its entry `nth`."""

    def __init__(self, at: Var, is_live: Conditions, counts: Counts, origins: tuple[str, ...]) -> None:
        size = at.extent
        ranks, live = Buffer("temporary", INT64, size), Buffer("temporary", INT64, size + 1)
        rank = scalars.load(ranks, at.expr)
        listing = Store(live, scalars.as_index(rank, size + 1), scalars.index_value(at.expr), is_live)
        count = late_size("live", estimate(size) // 2 + 1, size)
        counts[count] = scalars.load(live, 0), size // 2
        self.nth = Var("nth", count.expr)
        self.position = scalars.as_index(scalars.load(live, self.nth.expr + 1), size)
        self.steps: list[Step] = [
            Prefix((), at, Store(ranks, at.expr, scalars.cast(scalars.holds(is_live), INT64)), "add", False),
            Kernel((at,), (listing, Store(live, 0, rank, (at.expr + 1 - size,))), origins, (at,)),
        ]


def _unread_rows_left_out(steps: Sequence[Step], counts: Counts) -> list[Step]:
    """Makes a product that only a ragged loop reads skip the positions that the loop does not read."""
    steps = list(steps)
    for loop in [step for step in steps if isinstance(step, Loop) and step.row and step.lengths]:
        for kernel in [step for step in steps[: steps.index(loop)] if isinstance(step, Kernel)]:
            buffer = kernel.stores[0].buffer
            if len(kernel.stores) > 1 or buffer.kind != "temporary" or buffer not in touched(loop.body)[0]:
                continue
            others = [step for step in steps if step not in (kernel, loop)]
            between = steps[steps.index(kernel) + 1 : steps.index(loop)]
            private = all(buffer not in side for side in touched([*others, *loop.setup]))
            movable = private and not must_follow(between, [kernel])
            if movable and (replacement := _over_live_rows(kernel, loop, counts)):
                steps.remove(kernel)
                steps[steps.index(loop) : steps.index(loop)] = replacement
    return steps


def _over_live_rows(kernel: Kernel, loop: Loop, counts: Counts) -> list[Step]:
    assert loop.row and loop.lengths
    (store,), size = kernel.stores, loop.steps * loop.rows
    width = store.buffer.size // size
    if (
        not isinstance(width, int)
        or store.buffer.size != size * width
        or estimate(kernel.fold_terms) * width < _WORTH_LISTING
    ):
        return []

    start = (loop.time.expr * loop.rows + loop.row.expr) * width
    loads = [
        x for step in loop.body if isinstance(step, Kernel) for x in step.loads() if x.buffer is store.buffer
    ]
    strides = {axis: stride(store.offset, axis) for axis in kernel.axes}
    outer = {axis: step // width for axis, step in strides.items() if step is not None and step % width == 0}
    if not (
        all(lies_in(load.offset - start, 0, width - 1) for load in loads)
        and lies_in(store.offset - total(a.expr * step * width for a, step in outer.items()), 0, width - 1)
        and volume(outer) == size
        and all(nonnegative(step - 1) for step in outer.values())
        and not any(isinstance(scalar, Checked) for scalar in kernel.scalars())
    ):
        return []

    at = Var("at", size)
    is_live = loop.length_of(at.expr % loop.rows) - 1 - at.expr // loop.rows
    live, largest = _Live(at, (is_live,), counts, kernel.origins), max(outer.values(), key=estimate)
    change = {
        a: live.position // step if step == largest else live.position // step % a.extent
        for a, step in outer.items()
    }
    axes = (live.nth, *(axis for axis in kernel.axes if axis not in outer))
    return [*live.steps, kernel.rewritten(Substitution(change), axes)]


class _Selects:
    """Makes products skip the rows that a gradient masks out, as in `where(t < length, x, 0)`."""

    def __init__(self, counts: Counts) -> None:
        self.counts, self.steps = counts, list[Step]()
        self.positions: dict[Dim, Var] = {}  # one variable for each number of rows, so that masks compare
        self.lists: dict[tuple[Var, Scalar], _Live] = {}
        self.selected: dict[Buffer, tuple[Var, Scalar]] = {}  # zero in the rows where the mask is false
        self.stacked: set[Buffer] = set()  # by a ragged loop, and so zero in its padding

    def rewritten(self, steps: Sequence[Step]) -> list[Step]:
        for step in steps:
            if isinstance(step, Loop) and step.lengths:
                self.stacked.update(touched(step.body)[1])
            if isinstance(step, Kernel) and not step.serial:
                for store in step.stores:
                    self._note(step, store)
                shorter = self._with_short_sums(step)
                step = self._over_kept_rows(step) if shorter is step else shorter
            self.steps.append(step)
        return self.steps

    def _rows(self, kernel: Kernel, store: Store) -> tuple[list[Var], Var, Scalar] | None:
        """The row axes, one variable for them all and the mask in it, if the store selects whole rows."""
        match store.value:
            case Apply("where", (mask, _, zero)) if zero is scalars.literal(0, zero.dtype) and not store.when:
                rows = [axis for axis in kernel.axes if axis in mask.leaves]
                if 0 < len(rows) < len(kernel.axes) and all(map(_is_plain, scalars.walk([mask]))):
                    size = volume(rows)
                    at = self.positions.setdefault(size, Var("at", size))
                    return rows, at, _spread(at.expr, rows)(mask)
        return None

    def _note(self, kernel: Kernel, store: Store) -> None:
        if (found := self._rows(kernel, store)) and not store.buffer.overwritten:
            rows, at, mask = found
            width = store.buffer.size // at.extent
            within = store.offset - row_major(rows) * width
            if store.buffer.size == kernel.points and lies_in(within, 0, width - 1):
                self.selected[store.buffer] = at, mask

    def _live(self, at: Var, mask: Scalar, kernel: Kernel) -> _Live:
        if (at, mask) not in self.lists:
            self.lists[at, mask] = _Live(at, (_as_number(mask) - 1,), self.counts, kernel.origins)
            self.steps += self.lists[at, mask].steps
        return self.lists[at, mask]

    def _with_short_sums(self, kernel: Kernel) -> Kernel:
        """Makes a weight gradient's sum skip the rows in which both of its factors are padding."""
        shorter: dict[Scalar, Scalar] = {}
        for fold in kernel.folds() if estimate(kernel.points) >= _WORTH_LISTING else ():
            buffers = [x.buffer for x in fold.factors or () if isinstance(x, Load)]
            if len(fold.axes) > 1 or sum(x in self.selected or x in self.stacked for x in buffers) < 2:
                continue
            for load in fold.factors or ():
                if isinstance(load, Load) and load.buffer in self.selected:
                    (k,), (at, mask) = fold.axes, self.selected[load.buffer]
                    width = load.buffer.size // at.extent
                    if k.extent == at.extent and lies_in(load.offset - k.expr * width, 0, width - 1):
                        live = self._live(at, mask, kernel)
                        shorter[fold] = Fold("add", (live.nth,), Substitution({k: live.position})(fold.body))
                        break
        return kernel.rewritten(Substitution({}, shorter)) if shorter else kernel

    def _over_kept_rows(self, kernel: Kernel) -> Kernel:
        """Makes an input gradient's product skip the rows that are then masked out."""
        found = self._rows(kernel, kernel.stores[0]) if len(kernel.stores) == 1 else None
        if not found or any(isinstance(x, Checked) for x in kernel.scalars()):
            return kernel
        (rows, at, mask), (store,) = found, kernel.stores
        others = [axis for axis in kernel.axes if axis not in rows]
        if estimate(kernel.fold_terms) * estimate(volume(others)) < _WORTH_LISTING:
            return kernel
        assert isinstance(store.value, Apply)
        (condition, value, zero), live = store.value.arguments, self._live(at, mask, kernel)
        self.steps.append(
            replace(kernel, stores=(replace(store, value=zero, when=(-_as_number(condition),)),))
        )
        kept = replace(kernel, stores=(replace(store, value=value),))
        return kept.rewritten(_spread(live.position, rows), (live.nth, *others))


def _is_plain(x: Scalar) -> bool:
    """Whether it is cheap and lasting. Rows that data has picked are seldom padding."""
    if isinstance(x, Load):
        return not x.buffer.overwritten and not scalars.lookups(x.indices)
    return not isinstance(x, Fold | Checked)


def _as_number(mask: Scalar) -> Dim:
    return scalars.as_index(scalars.cast(mask, INT64), 2)


def _spread(position: Dim, axes: Sequence[Var]) -> Substitution:
    """Puts for each axis its part of a row-major position."""
    return Substitution(dict(zip(axes, unflatten(position, [axis.extent for axis in axes]), strict=True)))
