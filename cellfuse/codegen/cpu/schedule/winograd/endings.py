"""What becomes of a patch's sums: the rest of the kernel, and perhaps the pooling that follows it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from cellfuse.codegen import scalars
from cellfuse.codegen.axes import row_major
from cellfuse.codegen.cpu.schedule.tiling import distance
from cellfuse.codegen.cpu.schedule.winograd.convolutions import Convolution, Corner
from cellfuse.codegen.kernels import Kernel, Store, touched
from cellfuse.codegen.scalars import Scalar, Substitution
from cellfuse.ir.symbolic import Dim, Var, ceildiv, minimum, stride, volume


@dataclass(frozen=True)
class Ending:
    """What is stored for one patch. `counts` says how many patches lie along each sliding axis."""

    origins: tuple[str, ...]
    counts: dict[Var, Dim]
    stores: Callable[[Mapping[Var, Dim], Mapping[Corner, Scalar]], list[Store]]  # given its place and sums


def position_in(conv: Convolution, patch: Mapping[Var, Dim], corner: Corner) -> dict[Var, Dim]:
    """The position of one of a patch's results. One beyond the end is the last, which is safe to read."""
    at = dict(patch)
    for axis, n in zip(conv.taps, corner, strict=True):
        at[axis] = 2 * patch[axis] + n
        if n and axis.extent % 2 != 0:
            at[axis] = minimum(at[axis], axis.extent - 1)
    return at


def plain_ending(conv: Convolution) -> Ending:
    def stores(patch: Mapping[Var, Dim], sums: Mapping[Corner, Scalar]) -> list[Store]:
        result = []
        for corner, total in sums.items():
            beyond = [x for x, n in zip(conv.taps, corner, strict=True) if n and x.extent % 2 != 0]
            inside = [axis.extent - 2 - 2 * patch[axis] for axis in beyond]
            for store in conv.kernel.rewritten(
                Substitution(position_in(conv, patch, corner), {conv.fold: total})
            ).stores:
                if (when := scalars.simplified([*store.when, *inside])) is not None:
                    result.append(replace(store, when=when))
        return result

    return Ending(conv.kernel.origins, {axis: ceildiv(axis.extent, 2) for axis in conv.taps}, stores)


def pooled_ending(conv: Convolution, pool: Kernel) -> Ending | None:
    """The ending that does the next kernel's work too, if each of its points pools exactly one patch."""
    (store, *others), groups = conv.kernel.stores, pool.fold_groups()
    loads = [x for x in pool.loads() if x.buffer is store.buffer]
    if others or store.when or pool.serial or len(groups) != 1 or len(loads) != 1 or loads[0].mask:
        return None
    if not touched([pool])[1].keys().isdisjoint(touched([conv.kernel, pool])[0]):
        return None
    ((window, folds),), (load,) = groups.items(), loads
    if [k.extent for k in window] != [2] * len(conv.taps):
        return None
    counts = {axis: axis.extent // 2 for axis in conv.taps}
    own = {x: Var(x.name, counts.get(x, x.extent)) for x in conv.kernel.axes}
    pending = sorted(own, key=lambda axis: distance(store.offset, axis))
    places: dict[Var, Dim] = {}
    for axis in sorted(pool.axes, key=lambda axis: distance(load.offset, axis)):
        merged: list[Var] = []
        while pending and volume(merged) != axis.extent:
            merged.insert(0, own[pending.pop(0)])
        if volume(merged) != axis.extent:
            return None
        places[axis] = row_major(merged)
    steps = {stride(load.offset, k): k for k in window}
    ks = [steps[step] for axis in conv.taps if (step := stride(store.offset, axis)) in steps]
    if len(set(ks)) != len(window) or volume([own[x] for x in pending]) != 1:
        return None
    within = {axis: 2 * own[axis].expr + k.expr for axis, k in zip(conv.taps, ks, strict=True)}
    written = Substitution({x: new.expr if new.extent != 1 else 0 for x, new in own.items()} | within)
    ones = Substitution({x: 0 for x in own.values() if x.extent == 1})
    if ones.index(written.index(store.offset) - Substitution(places).index(load.offset)) != 0:
        return None

    def stores(patch: Mapping[Var, Dim], sums: Mapping[Corner, Scalar]) -> list[Store]:
        here = Substitution({new: patch.get(axis, axis.expr) for axis, new in own.items()})
        point = {axis: here.index(place) for axis, place in places.items()}
        terms = []
        for corner, total in sums.items():
            value = Substitution(position_in(conv, patch, corner), {conv.fold: total})(store.value)
            terms.append(Substitution(point | dict(zip(ks, corner, strict=True)), {load: value}))
        pooled = {
            x: functools.reduce(
                functools.partial(scalars.apply, x.function), [term(x.body) for term in terms]
            )
            for x in folds
        }
        return list(pool.rewritten(Substitution(point, pooled)).stores)

    return Ending(tuple(dict.fromkeys(conv.kernel.origins + pool.origins)), counts, stores)
