"""Finds the convolutions in a kernel, and moves copies of their inputs and results out of it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from cellfuse.base.concurrency import cached_property
from cellfuse.codegen import scalars
from cellfuse.codegen.axes import normalise, row_major
from cellfuse.codegen.cpu.schedule.tiling import distance
from cellfuse.codegen.kernels import Kernel, Store, tabulate
from cellfuse.codegen.scalars import Apply, Buffer, Fold, Load, Scalar, Substitution
from cellfuse.ir.graph import BFLOAT16, FLOAT32
from cellfuse.ir.scope import estimate
from cellfuse.ir.symbolic import Dim, Var, ceildiv, product, stride, volume

Corner = tuple[int, ...]  # a position within a patch, with a number for each sliding axis


@dataclass(frozen=True)
class Convolution:
    """A fold that multiplies a sliding window by constant weights, and the role of each axis in it."""

    kernel: Kernel
    fold: Fold
    seen: Load
    weights: Load
    taps: dict[Var, Var]  # for each axis of the kernel along which the window slides

    @property
    def is_rounded(self) -> bool:
        return self.weights.dtype == BFLOAT16

    def _own(self, sees: bool, weighs: bool) -> list[Var]:
        roles = {x: (x in self.seen.leaves, x in self.weights.leaves) for x in self.kernel.axes}
        return [axis for axis, role in roles.items() if role == (sees, weighs)]

    @property
    def positions(self) -> list[Var]:
        return sorted(self._own(True, False), key=lambda axis: -distance(self.seen.offset, axis))

    @property
    def groups(self) -> list[Var]:
        return self._own(True, True)

    @property
    def filters(self) -> list[Var]:
        return self._own(False, True)

    @property
    def channels(self) -> list[Var]:
        """The axes that are still summed over."""
        rest = [axis for axis in self.fold.axes if axis not in self.taps.values()]
        return sorted(rest, key=lambda axis: -distance(self.seen.offset, axis))

    @property
    def patches(self) -> Dim:
        return product(ceildiv(x.extent, 2) if x in self.taps else x.extent for x in self.positions)

    @property
    def reads_across(self) -> bool:
        """Whether the input's channels lie apart, so that it must be copied first."""
        return stride(self.seen.offset, self.channels[-1]) != 1

    @property
    def writes_across(self) -> bool:
        """Whether the rest of the kernel needs a kernel of its own, to turn results or for other folds."""
        kernel, lane = self.kernel, self.filters[-1]
        offsets = [x.offset for x in kernel.stores]
        offsets += [x.offset for x in kernel.loads() if x not in (self.seen, self.weights)]
        return len(kernel.folds()) > 1 or any(stride(offset, lane) not in (0, 1) for offset in offsets)

    @cached_property
    def table(self) -> np.ndarray:
        """The weights as [tap, group, channel, filter]."""
        parts = [list(self.taps.values()), self.groups, self.channels, self.filters]
        table = tabulate(self.weights, [axis for part in parts for axis in part])
        return table.astype(FLOAT32, copy=False).reshape([*map(points_of, parts)])


def points_of(axes: Sequence[Var]) -> int:
    return estimate(volume(axes))


def _slides(seen: Load, axis: Var, tap: Var) -> bool:
    """Whether the next result's tap reads what this result's next tap does."""
    return all(
        stride(x, axis) is not None and stride(x, axis) == stride(x, tap) for x in (seen.offset, *seen.mask)
    )


def _factors(kernel: Kernel, fold: Fold) -> tuple[Load, Load] | None:
    """The input and the weights, if the fold is a float32 product with a table that may be rearranged."""
    match fold:
        case Fold(
            "add",
            (_, _, *_),
            Apply(
                "mul",
                (Load() as seen, Load() as weights) | (Load() as seen, Apply("cast", (Load() as weights,))),
            ),
        ):
            axes = {axis for axis in (*kernel.axes, *fold.axes) if isinstance(axis.extent, int)}
            is_table = weights.buffer.data is not None and not weights.mask
            if (
                is_table
                and seen.dtype == FLOAT32
                and (
                    weights.dtype == BFLOAT16 or (weights.dtype == FLOAT32 and not weights.buffer.feeds_step)
                )
                and set(fold.axes) <= weights.leaves <= axes
                and set(kernel.axes) <= weights.leaves | seen.leaves
                and not scalars.lookups(seen.indices)
            ):
                return seen, weights
    return None


def convolutions_in(kernel: Kernel) -> list[Convolution]:
    """The ways to see one of the kernel's folds as a convolution."""
    # A patch may be computed twice, so the kernel must not read what it writes.
    if kernel.serial or any(x.buffer is store.buffer for x in kernel.loads() for store in kernel.stores):
        return []
    found = []
    for fold in kernel.folds():
        if (factors := _factors(kernel, fold)) is None:
            continue
        seen, weights = factors
        pairs = [
            (axis, tap)
            for axis, tap in itertools.product(kernel.axes, fold.axes)
            if tap.extent == 3 and axis not in weights.leaves and _slides(seen, axis, tap)
        ]
        for chosen in (*itertools.combinations(pairs, 1), *itertools.combinations(pairs, 2)):
            each = Convolution(kernel, fold, seen, weights, dict(chosen))
            if (
                len({x for pair in chosen for x in pair}) == 2 * len(chosen)
                and each.channels
                and each.filters
                and not (each.is_rounded and points_of(each.channels[-1:]) % 4)
            ):
                found.append(each)
    return found


def may_mix(conv: Convolution) -> bool:
    """Whether the weights are finite when mixed, and no filter has a tap masked, as causal ones do."""
    table = conv.table
    unused = ~table.any(-2)
    return bool(table.max() < 2.0**64 and table.min() > -(2.0**64) and (unused.all(0) == unused.any(0)).all())


def with_channels_last(conv: Convolution) -> tuple[Convolution, Kernel]:
    """The convolution of a copy of all that the window sees, padding included, and the kernel that copies."""
    wider = {axis: Var(axis.name, axis.extent + 2) for axis in conv.taps}
    old = [*conv.positions, *conv.groups, *conv.channels]
    axes = [wider.get(axis, axis) for axis in old]
    change = {axis: new.expr for axis, new in wider.items()} | dict.fromkeys(conv.taps.values(), 0)
    copy = Store(Buffer("temporary", FLOAT32, volume(axes)), row_major(axes), Substitution(change)(conv.seen))
    back = Substitution({new: axis.expr + conv.taps[axis].expr for axis, new in wider.items()})
    seen = Load(copy.buffer, back.index(copy.offset), ())
    fold = Fold("add", conv.fold.axes, scalars.apply("mul", seen, scalars.cast(conv.weights, FLOAT32)))
    kernel = conv.kernel.rewritten(Substitution({}, {conv.fold: fold}))
    copying = normalise(Kernel(tuple(axes), (copy,), kernel.origins))
    return replace(conv, kernel=kernel, fold=fold, seen=seen), copying


def with_sums_apart(conv: Convolution) -> tuple[Convolution, list[Kernel]]:
    """The convolution as a kernel that only stores its sums, and a kernel that does the rest with them."""
    axes = [*conv.positions, *conv.groups, *conv.filters]
    sums = Load(Buffer("temporary", FLOAT32, volume(axes)), row_major(axes), ())
    rest = conv.kernel.rewritten(Substitution({}, {conv.fold: sums}))
    return replace(conv, kernel=replace(conv.kernel, stores=(store_at(sums, conv.fold),))), [normalise(rest)]


def store_at(place: Load, value: Scalar) -> Store:
    return Store(place.buffer, place.offset, value)
