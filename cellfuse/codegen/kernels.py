"""The kernel IR: what a model computes, fused and indexed, before any target has scheduled it.

A kernel evaluates scalar expressions at every point of its axes. A product, a convolution, a pooling and
a reduction are all a `Fold` inside such an expression, so an LSTM step is one kernel over (row, unit)
with four folds that share their axis. Loop order, tiling, vectors and threads are left to the targets.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from cellfuse.base.concurrency import cached_property
from cellfuse.codegen import scalars
from cellfuse.codegen.scalars import Buffer, Conditions, Fold, Load, Scalar, Substitution, walk
from cellfuse.ir.graph import TensorType
from cellfuse.ir.primitives import Bounded
from cellfuse.ir.symbolic import Dim, Symbol, Var, bounds, evaluate, leaves, lies_in, stride, total, volume


@dataclass(frozen=True, eq=False)
class Store:
    """`buffer[offset] = value`, where every condition in `when` holds."""

    buffer: Buffer
    offset: Dim
    value: Scalar
    when: Conditions = ()


@dataclass(frozen=True, eq=False)
class Kernel:
    """Does its stores at every point of `axes`. At a point, all loads come before all stores.

    Points are independent, except that those which differ only along `serial` axes may touch the same
    element (a scatter that accumulates) and must run one after another, in order.
    No axis has the extent 1, but a symbolic extent may be 0.
    """

    axes: tuple[Var, ...]
    stores: tuple[Store, ...]
    origins: tuple[str, ...] = ()  # the model's nodes that it computes
    serial: tuple[Var, ...] = ()

    @property
    def points(self) -> Dim:
        return volume(self.axes)

    @property
    def fold_terms(self) -> Dim:
        """The terms of all the folds at one point."""
        return total(volume(fold.axes) for fold in self.folds())

    def scalars(self) -> Sequence[Scalar]:
        """Every scalar once, operands first, those inside offsets and conditions included."""
        return self._scalars

    @cached_property
    def _scalars(self) -> Sequence[Scalar]:
        return walk([s.value for s in self.stores], [d for s in self.stores for d in (s.offset, *s.when)])

    def loads(self) -> list[Load]:
        return [scalar for scalar in self.scalars() if isinstance(scalar, Load)]

    def folds(self) -> list[Fold]:
        return [scalar for scalar in self.scalars() if isinstance(scalar, Fold)]

    def fold_groups(self) -> dict[tuple[Var, ...], list[Fold]]:
        """The folds by their axes. Those of a group can share one loop."""
        groups: dict[tuple[Var, ...], list[Fold]] = {}
        for fold in self.folds():
            groups.setdefault(fold.axes, []).append(fold)
        return groups

    def accesses(self) -> list[tuple[Buffer, Dim, Conditions]]:
        """The buffer and offset of every load and store, and the conditions under which it happens."""
        loads = [(x.buffer, x.offset, x.mask) for x in self.loads()]
        return loads + [(x.buffer, x.offset, x.when) for x in self.stores]

    def rewritten(self, change: Substitution, axes: Sequence[Var] | None = None) -> Kernel:
        stores = []
        for store in self.stores:
            when = change.conditions(store.when)
            if when is not None:
                buffer, offset = change.access(store.buffer, store.offset)
                stores.append(Store(buffer, offset, change(store.value), when))
        return Kernel(self.axes if axes is None else tuple(axes), tuple(stores), self.origins, self.serial)


@dataclass(frozen=True, eq=False)
class Prefix:
    """A running sum or product of `store.value` along `along`, at every point of `axes`."""

    axes: tuple[Var, ...]
    along: Var
    store: Store  # its value holds no fold
    function: str
    exclusive: bool
    origins: tuple[str, ...] = ()
    start: Scalar | None = None  # what precedes each line; set only by a target that splits long lines

    @property
    def kernel(self) -> Kernel:
        """A kernel that touches the same memory."""
        extra = [Store(self.store.buffer, self.store.offset, self.start)] if self.start else []
        return Kernel((*self.axes, self.along), (self.store, *extra), self.origins)


@dataclass(frozen=True, eq=False)
class Sort:
    """Fills `order` (int64) with the `ArgSort` of `keys`. Both are row-major [rows, length]."""

    keys: Buffer
    order: Buffer
    rows: Dim
    length: Dim
    descending: bool
    origins: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Loop:
    """A scan: runs `setup` once, then `body` for each `step`.

    `time` is the position in the sequences: `step`, or `length - 1 - step` in reverse. `remaining` is
    `length - 1 - step`; the final state is stored where it is 0. `length` is `steps`, or the row's entry
    in `lengths` (int64, within 0..steps), and a row takes no part once its steps are done.

    `state` lists the buffers that only this loop touches. Each pair in `swaps` is a carry's current and
    next value, which trade places after every step; a carry that is updated in place has no pair.

    If `row` is set, rows are independent. `setup` and `body` then hold only kernels, each with `row` as
    its first axis, and row `r` touches only the `r`-th equal share of each buffer in `state`.
    A loop of one row has no `row`.
    """

    step: Var
    time: Var
    remaining: Var
    reverse: bool
    setup: tuple[Step, ...]
    body: tuple[Step, ...]
    state: tuple[Buffer, ...]
    swaps: tuple[tuple[Buffer, Buffer], ...]
    row: Var | None
    lengths: Buffer | None
    origins: tuple[str, ...] = ()

    @property
    def steps(self) -> Dim:
        return self.step.extent

    @property
    def rows(self) -> Dim:
        return self.row.extent if self.row else 1

    def length_of(self, row: Dim) -> Dim:
        if self.lengths is None:
            return self.steps
        return scalars.as_index(scalars.load(self.lengths, row), self.steps + 1)

    def clock(self, length: Dim, step: Dim) -> dict[Var, Dim]:
        """What to put for `time` and `remaining`, in a row of this length."""
        return {self.time: length - 1 - step if self.reverse else step, self.remaining: length - 1 - step}


@dataclass(frozen=True, eq=False)
class Branch:
    flag: Buffer  # one bool
    if_true: tuple[Step, ...]
    if_false: tuple[Step, ...]


@dataclass(frozen=True, eq=False)
class Repeat:
    """Runs `body` as long as `flag`, one bool that the body updates, is true."""

    flag: Buffer
    body: tuple[Step, ...]


Step: TypeAlias = Kernel | Prefix | Sort | Loop | Branch | Repeat


@dataclass(frozen=True, eq=False)
class Program:
    """A whole model. Inputs and outputs are row-major and belong to the caller."""

    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    output_types: tuple[TensorType, ...]
    symbols: tuple[Symbol, ...]
    steps: tuple[Step, ...]
    checks: tuple[Bounded, ...] = ()  # `Checked.check` is a position in this


def nested(step: Step) -> tuple[Step, ...]:
    match step:
        case Loop():
            return step.setup + step.body
        case Branch():
            return step.if_true + step.if_false
        case Repeat():
            return step.body
    return ()


def with_nested(step: Step, change: Callable[[Sequence[Step]], tuple[Step, ...]]) -> Step:
    """The step with `change` applied to each side of a branch, or to the body of a repeat."""
    if isinstance(step, Branch):
        return Branch(step.flag, change(step.if_true), change(step.if_false))
    return Repeat(step.flag, change(step.body)) if isinstance(step, Repeat) else step


def all_steps(steps: Iterable[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        yield from all_steps(nested(step))


def touched(steps: Iterable[Step], inner: bool = True) -> tuple[dict[Buffer, None], dict[Buffer, None]]:
    """The buffers that the steps read and those that they write, each as an ordered set.

    Without `inner`, the steps inside loops and branches are left out.
    """
    reads: list[Buffer] = []
    writes: list[Buffer] = []
    for step in all_steps(steps) if inner else steps:
        match step.kernel if isinstance(step, Prefix) else step:
            case Kernel() as kernel:
                reads += [load.buffer for load in kernel.loads()]
                writes += [store.buffer for store in kernel.stores]
            case Sort(keys, order):
                reads.append(keys)
                writes.append(order)
            case Loop(lengths=Buffer() as buffer) | Branch(flag=buffer) | Repeat(flag=buffer):
                reads.append(buffer)
    return dict.fromkeys(reads), dict.fromkeys(writes)


def must_follow(later: Iterable[Step], earlier: Iterable[Step]) -> bool:
    """Whether the order of two groups of steps matters. If not, they may swap places or run side by side.

    Both may write one buffer that is not `overwritten`, since each then writes other elements of it.
    """
    (early_reads, early_writes), (late_reads, late_writes) = touched(earlier), touched(later)
    needs_result = any(x in late_reads or (x.overwritten and x in late_writes) for x in early_writes)
    return needs_result or any(x in late_writes for x in early_reads)


def stays_in_share(buffer: Buffer, offset: Dim, conditions: Conditions, axis: Var) -> bool:
    """Whether each step of the axis touches only its own equal share of the buffer.

    An access that happens at every step is in range at every step, so if it moves by a whole share, it stays
    in its own. One that is masked at some steps may reach for a neighbour's, as a padded window does.
    """
    share = stride(offset, axis)
    if share is None or share * axis.extent != buffer.size:
        return False
    within = offset - axis.expr * share
    at_every_step = not any(axis in leaves(condition) for condition in conditions)
    return at_every_step or lies_in(within, 0, share - 1)


def tabulate(load: Load, axes: Sequence[Var]) -> np.ndarray:
    """What a load of a constant gives at every point of these axes, which are fixed. It may be a view."""
    data, shape = load.buffer.data, [bounds(axis.extent)[1] for axis in axes]
    assert data is not None and not load.mask
    steps = [step for axis in axes if isinstance(step := stride(load.offset, axis), int)]
    if len(steps) < len(axes):
        grid = dict(zip(axes, np.indices(shape, sparse=True), strict=True))
        return data[np.broadcast_to(evaluate(load.offset, grid), shape)]
    start = evaluate(load.offset, dict.fromkeys(axes, 0)) * data.itemsize
    strides = [step * data.itemsize for step in steps]
    return np.ndarray(shape, data.dtype, np.ascontiguousarray(data).view(np.uint8), start, strides)
