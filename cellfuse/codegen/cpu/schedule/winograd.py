"""Convolutions with fewer multiplications: Winograd's F(2, 3), along each axis on which three taps slide.

Two neighbouring results take four products instead of six, so a *patch* of 2 x 2 results takes 16 instead of
36. Larger patches would save more, but only in this one is each result made from its own window alone.

A kernel becomes three: one transforms the input, one multiplies, and one transforms back and does the rest.
They run on a few patches at a time, so that what passes between them stays in cache.

The products mix the taps, so a huge input that a zero weight should hide cancels only up to rounding, and an
infinite one gives NaN. So each patch checks its products, and is computed directly if they are too large.

Weights in bfloat16 show that `precision=` permits rounding. The transformed operands are then rounded too.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from cellfuse.base.concurrency import cached_property
from cellfuse.codegen import scalars
from cellfuse.codegen.axes import normalise, row_major
from cellfuse.codegen.cpu.machine import CACHE_LINE, FAR_BYTES, LEAST_PART, Machine
from cellfuse.codegen.cpu.schedule.loops import PART, PARTS, late_size, over_pieces
from cellfuse.codegen.cpu.schedule.padding import Counts
from cellfuse.codegen.cpu.schedule.tiling import distance
from cellfuse.codegen.kernels import Kernel, Loop, Step, Store, tabulate, touched
from cellfuse.codegen.scalars import Apply, Buffer, Fold, Load, Scalar, Substitution
from cellfuse.ir.graph import BFLOAT16, FLOAT32, INT32, INT64
from cellfuse.ir.narrow import PAIRS, pair
from cellfuse.ir.scope import estimate
from cellfuse.ir.symbolic import Atom, Dim, Var, ceildiv, minimum, product, stride, unflatten, volume

# Each row makes one value from those along an axis: from 4 inputs, from 3 taps, and from 4 products.
_INPUT = ((1, 0, -1, 0), (0, 1, 1, 0), (0, -1, 1, 0), (0, 1, 0, -1))
_FILTER = ((1, 0, 0), (0.5, 0.5, 0.5), (0.5, -0.5, 0.5), (0, 0, 1))
_OUTPUT = ((1, 1, 1, 0), (0, 1, -1, -1))

# A patch is trusted while its products' magnitudes add up to at most _HARMLESS, or to no more than that plus
# _CANCELLING times its smallest result and _HUGE.
_HARMLESS, _CANCELLING, _HUGE = 2.0**9, 2.0**13, 2.0**20

_TILE, _WHOLE_TILES = 6, 12  # rows of the commonest tile, and rows that the usual tiles divide
_MOVE = 2  # cycles to store a vector in the second cache, or to load it from there
_MARGIN = 0.85  # of the direct form's cycles that the estimate must be under

Corner = tuple[int, ...]  # a position within a patch, with a number for each sliding axis
Level = Literal["top", "piece", "part"]  # outside loops, in a loop over pieces, or in one thread's part of it


@dataclass(frozen=True)
class _Convolution:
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
        return table.astype(FLOAT32, copy=False).reshape([*map(_count, parts)])


def _count(axes: Sequence[Var]) -> int:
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


def _convolutions(kernel: Kernel) -> list[_Convolution]:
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
            each = _Convolution(kernel, fold, seen, weights, dict(chosen))
            if (
                len({x for pair in chosen for x in pair}) == 2 * len(chosen)
                and each.channels
                and each.filters
                and not (each.is_rounded and _count(each.channels[-1:]) % 4)
            ):
                found.append(each)
    return found


def _share_of_cycles(conv: _Convolution, machine: Machine, threads: int, deals: bool) -> float:
    """The estimated time as a share of the direct form's. Threads take patches if `deals`, or else planes."""
    lanes, rank = machine.vector_bytes // 4, len(conv.taps)
    positions, patches = max(_count(conv.positions), 1), estimate(conv.patches)
    groups, depth, width = map(_count, (conv.groups, conv.channels, conv.filters))
    inputs, outputs = (_count(x[:-1]) * -(-_count(x[-1:]) // lanes) for x in (conv.channels, conv.filters))

    def multiplying(rows: float, terms: int) -> float:
        return terms * depth * (rows * outputs / 2 + width * 4 / FAR_BYTES)

    # A tap in the padding is skipped in the direct form.
    padded = [x for x in conv.taps if any(stride(condition, x) != 0 for condition in conv.seen.mask)]
    direct = multiplying(
        positions * math.prod(1 - 2 / 3 / max(estimate(x.extent), 1) for x in padded), 3**rank
    )
    threads = max(min(threads, int(groups * direct // LEAST_PART)), 1)
    rows = -(-patches // (threads * _TILE)) * _TILE if deals else patches
    moves = rows * 4**rank * 2 * (inputs + outputs)
    moves += positions * 4 * (inputs * conv.reads_across + outputs * conv.writes_across) // threads
    products = multiplying(rows, 4**rank) / (1 if deals else threads) / (2 if conv.is_rounded else 1)
    return (products + moves * _MOVE) * threads / direct


def _may_mix(conv: _Convolution) -> bool:
    """Whether the weights are finite when mixed, and no filter has a tap masked, as causal ones do."""
    unused = (conv.table == 0).all(-2)
    return bool(np.abs(conv.table).max() < 2.0**64 and (unused.all(0) == unused.any(0)).all())


def _transformed(values: Mapping[Corner, Scalar], matrix: Sequence[Sequence[int]]) -> dict[Corner, Scalar]:
    """The values with a matrix of signs applied along each axis."""
    result = dict(values)
    for _ in next(iter(values)):
        before, result = result, {}
        for rest, (n, row) in itertools.product(dict.fromkeys(x[1:] for x in before), enumerate(matrix)):
            first, *others = sorted((k for k, sign in enumerate(row) if sign), key=lambda k: -row[k])
            total = before[first, *rest]
            for k in others:
                total = scalars.apply("add" if row[k] > 0 else "sub", total, before[k, *rest])
            result[*rest, n] = total
    return result


def _corners(size: int, rank: int) -> list[Corner]:
    return list(itertools.product(range(size), repeat=rank))


def _with_channels_last(conv: _Convolution) -> tuple[_Convolution, Kernel]:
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


@dataclass(frozen=True)
class _Ending:
    """What is stored for one patch. `counts` says how many patches lie along each sliding axis."""

    origins: tuple[str, ...]
    counts: dict[Var, Dim]
    stores: Callable[[Mapping[Var, Dim], Mapping[Corner, Scalar]], list[Store]]  # given its place and sums


def _at(conv: _Convolution, patch: Mapping[Var, Dim], corner: Corner) -> dict[Var, Dim]:
    """The position of one of a patch's results. One beyond the end is the last, which is safe to read."""
    at = dict(patch)
    for axis, n in zip(conv.taps, corner, strict=True):
        at[axis] = 2 * patch[axis] + n
        if n and axis.extent % 2 != 0:
            at[axis] = minimum(at[axis], axis.extent - 1)
    return at


def _plain_ending(conv: _Convolution) -> _Ending:
    def stores(patch: Mapping[Var, Dim], sums: Mapping[Corner, Scalar]) -> list[Store]:
        result = []
        for corner, total in sums.items():
            beyond = [x for x, n in zip(conv.taps, corner, strict=True) if n and x.extent % 2 != 0]
            inside = [axis.extent - 2 - 2 * patch[axis] for axis in beyond]
            for store in conv.kernel.rewritten(
                Substitution(_at(conv, patch, corner), {conv.fold: total})
            ).stores:
                if (when := scalars.simplified([*store.when, *inside])) is not None:
                    result.append(replace(store, when=when))
        return result

    return _Ending(conv.kernel.origins, {axis: ceildiv(axis.extent, 2) for axis in conv.taps}, stores)


def _pooled_ending(conv: _Convolution, pool: Kernel) -> _Ending | None:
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
            value = Substitution(_at(conv, patch, corner), {conv.fold: total})(store.value)
            terms.append(Substitution(point | dict(zip(ks, corner, strict=True)), {load: value}))
        pooled = {
            x: functools.reduce(
                functools.partial(scalars.apply, x.function), [term(x.body) for term in terms]
            )
            for x in folds
        }
        return list(pool.rewritten(Substitution(point, pooled)).stores)

    return _Ending(tuple(dict.fromkeys(conv.kernel.origins + pool.origins)), counts, stores)


class Winograd:
    """Rewrites the convolutions for which that pays. `counts` receives the sizes that lie in memory."""

    def __init__(self, machine: Machine, threads: int, counts: Counts) -> None:
        self.machine, self.threads, self.counts = machine, threads, counts
        self.guesses: dict[Atom, Dim] = {}
        self.compact: set[Kernel] = set()  # those whose points are so large that tiles would only add code
        self.named: dict[Var, dict[Atom, Dim]] = {}  # what the loop over each variable must work out
        self.dealt: set[Loop] = set()  # the loops over pieces that threads may share

    def rewritten(self, steps: Sequence[Step], stays: Callable[[Buffer], bool], level: Level) -> list[Step]:
        """The steps that do the same work. `stays` tells whether a buffer is used by these steps alone."""
        result: list[Step] = []
        pending = list(steps)
        while pending:
            step = pending.pop(0)
            if not isinstance(step, Kernel) or (chosen := self._chosen(step, level)) is None:
                result.append(step)
                continue
            conv, deals = chosen
            rest: list[Kernel] = []
            ending, buffer = None, conv.kernel.stores[0].buffer
            if conv.reads_across:
                conv, copy = _with_channels_last(conv)
                result.append(copy)
            if conv.writes_across:
                conv, rest = _apart(conv)
            elif pending and isinstance(pool := pending[0], Kernel) and stays(buffer):
                others = touched(x for x in steps if x not in (step, pool))
                if not any(buffer in side for side in others) and (ending := _pooled_ending(conv, pool)):
                    pending.pop(0)
            result += [*self._steps(conv, ending or _plain_ending(conv), level, deals), *rest]
        return result

    def _chosen(self, kernel: Kernel, level: Level) -> tuple[_Convolution, bool] | None:
        """The fastest form if that is not the direct one, and whether threads should take its pieces."""
        # The size of a piece varies, so inside one there is no buffer for a copy.
        fitting = [x for x in _convolutions(kernel) if level == "top" or not x.reads_across + x.writes_across]
        fitting = [x for x in fitting if self.machine.multiplies_pairs or not x.is_rounded]
        threads = 1 if level == "part" else self.threads
        options = itertools.product(fitting, (True, False) if level == "top" and threads > 1 else (False,))
        shares = [(_share_of_cycles(x, self.machine, threads, deals), x, deals) for x, deals in options]
        share, conv, deals = min(shares, key=lambda option: option[0], default=(1, None, False))
        return (conv, deals) if conv and share < _MARGIN and _may_mix(conv) else None

    def _piece_size(self, conv: _Convolution, patches: Dim, threads: int) -> int:
        """The patches of a piece. Weights that overflow the cache are fetched anew for each, so need many."""
        planes = 4 ** len(conv.taps) * _count(conv.groups)
        depth, width = _count(conv.channels), _count(conv.filters)
        are_far = planes * depth * width * 4 > self.machine.l2_bytes // 2
        fitting = self.machine.l2_bytes // 4 // (planes * (depth + width) * 4)
        most = max(fitting // _WHOLE_TILES, 4 if are_far else 1) * _WHOLE_TILES
        if not isinstance(patches, int):
            return most
        # A short last piece costs as much as a whole one, and fetching the weights as some more patches.
        fetching = _WHOLE_TILES if are_far else 0.1
        sizes = range(most + most // 2, 0, -_TILE)
        return min(patches, min(sizes, key=lambda size: -(-patches // (size * threads)) * (size + fetching)))

    def _steps(self, conv: _Convolution, ending: _Ending, level: Level, deals: bool) -> list[Step]:
        extents = [ending.counts.get(axis, axis.extent) for axis in conv.positions]
        patches = product(extents)
        size = self._piece_size(conv, patches, self.threads if deals else 1)
        part, parts = (PART.expr, PARTS.expr) if deals else (0, 1)
        first, stop = (ceildiv(patches, size) * n // parts for n in (part, part + 1))
        number = Var("piece", stop - first)
        start = 0 if number.extent == 1 else (first + number.expr) * size
        row = Var("patch", size if patches % size == 0 else minimum(size, patches - start))
        # A patch's position is given by symbols, since its formulas would make every index long.
        patch: dict[Var, Dim] = dict.fromkeys(conv.positions, 0)
        self.named[row] = {}
        for axis, extent, at in zip(
            conv.positions, extents, unflatten(start + row.expr, extents), strict=True
        ):
            if extent != 1:
                symbol = late_size("at", 0, extent - 1)
                patch[axis], self.named[row][symbol] = symbol.expr, at
        piece = _Piece(conv, ending, patch, row, size, self.threads if deals or level == "part" else 1)
        again = late_size("again", 1, 1)
        self.counts[again] = piece.flag, 0
        self.guesses |= {number: 0, again: 0}
        spread, gather, direct = piece.spread(), piece.gather(), piece.direct()
        self.compact |= {spread, gather, direct}
        repeat = functools.partial(over_pieces, origins=ending.origins)
        steps: list[Step] = [
            repeat(row, [spread]),
            # Rows are independent, so those that a short last piece has not filled do no harm.
            piece.multiply(size if isinstance(patches, int) else row.extent),
            repeat(row, [gather, piece.flagging(), repeat(Var("again", again.expr), [direct])]),
        ]
        if number.extent == 1:
            return steps
        loop = repeat(number, steps)
        if deals:
            self.dealt.add(loop)
        return [loop]


class _Piece:
    """The steps for up to `size` patches. Each of `copies` threads has its own memory for them."""

    def __init__(
        self, conv: _Convolution, ending: _Ending, patch: Mapping[Var, Dim], row: Var, size: int, copies: int
    ) -> None:
        self.conv, self.ending, self.patch, self.row = conv, ending, patch, row
        self.size, self.copies, self.corners = size, copies, _corners(4, len(conv.taps))
        *outer, last = conv.channels
        self.terms = [*outer, Var("word", last.extent // 2) if conv.is_rounded else last]
        self.inputs = self._planes(self.terms, INT32 if conv.is_rounded else FLOAT32)
        self.products = self._planes(conv.filters)
        columns = [*conv.groups, *conv.filters]
        buffer, start = self._memory(FLOAT32, _count(columns) + -_count(columns) % (CACHE_LINE // 4))
        self.doubts = Load(buffer, start + row_major(columns), ())  # 1 where a patch's sum cannot be trusted
        self.flag = Load(*self._memory(INT64, CACHE_LINE // 8), ())  # whether that is so for any

    def _memory(self, dtype: np.dtype, size: int) -> tuple[Buffer, Dim]:
        return Buffer("temporary", dtype, size * self.copies), PART.expr * size if self.copies > 1 else 0

    def _planes(self, columns: Sequence[Var], dtype: np.dtype = FLOAT32) -> Callable[[Dim, Var], Load]:
        """A new table of [plane, patch, group, column], as a function of the first two."""
        line, axes = CACHE_LINE // 4, [*self.conv.groups, *columns]
        width = _count(axes) + line * (_count(axes) % 256 == 0)  # or rows compete for a few sets of the cache
        area = (-(-self.size * width // line) | 1) * line  # as planes would, with an even count of lines
        buffer, start = self._memory(dtype, area * len(self.corners))
        return lambda plane, row: Load(buffer, start + plane * area + row.expr * width + row_major(axes), ())

    def _kernel(self, axes: Sequence[Var], stores: Sequence[Store]) -> Kernel:
        return normalise(Kernel(tuple(axes), tuple(stores), self.ending.origins))

    def spread(self) -> Kernel:
        """Transforms the input of one patch."""
        conv, seen = self.conv, {}
        for corner in self.corners:
            taps = {tap: min(n, 2) for tap, n in zip(conv.taps.values(), corner, strict=True)}
            seen[corner] = Substitution(_at(conv, self.patch, tuple(n // 3 for n in corner)) | taps)(
                conv.seen
            )
        mixed = _transformed(seen, _INPUT)
        if conv.is_rounded:
            word = self.terms[-1]
            low, high = (Substitution({conv.channels[-1]: word.expr + n}) for n in (0, word.extent))
            mixed = {corner: scalars.apply("pair", low(x), high(x)) for corner, x in mixed.items()}
        stores = [_store(self.inputs(n, self.row), mixed[corner]) for n, corner in enumerate(self.corners)]
        return self._kernel([*conv.groups, *self.terms], stores)

    def multiply(self, rows: Dim) -> Kernel:
        """Multiplies each plane by its own matrix of transformed weights."""
        conv = self.conv
        table = functools.reduce(np.kron, [np.array(_FILTER, FLOAT32)] * len(conv.taps)) @ conv.table.reshape(
            len(conv.table), -1
        )
        if conv.is_rounded:
            halves = table.reshape(-1, 2, _count([self.terms[-1], *conv.filters]))
            table = pair(halves[:, 0], halves[:, 1])
        weights = Buffer("constant", table.dtype, table.size, table.ravel())
        plane, row = Var("plane", len(self.corners)), Var("patch", rows)
        weight = Load(weights, row_major([plane, *conv.groups, *self.terms, *conv.filters]), ())
        term = scalars.apply(PAIRS.term if conv.is_rounded else "mul", self.inputs(plane.expr, row), weight)
        fold = Fold("add", tuple(self.terms), term)
        store = _store(self.products(plane.expr, row), fold)
        return self._kernel([plane, *conv.groups, row, *conv.filters], [store])

    def gather(self) -> Kernel:
        """Transforms one patch's products into results, and notes those that are in doubt."""
        products = {corner: self.products(n, self.row) for n, corner in enumerate(self.corners)}
        sums = _transformed(products, _OUTPUT)
        doubt = _store(self.doubts, _doubt(list(products.values()), list(sums.values())))
        axes = [*self.conv.groups, *self.conv.filters]
        return self._kernel(axes, [*self.ending.stores(self.patch, sums), doubt])

    def flagging(self) -> Kernel:
        """Sets `flag` if any result of one patch is in doubt."""
        count = Fold("add", (*self.conv.groups, *self.conv.filters), self.doubts)
        in_doubt = scalars.apply("lt", scalars.literal(0, FLOAT32), count)
        return self._kernel([], [_store(self.flag, scalars.cast(in_doubt, INT64))])

    def direct(self) -> Kernel:
        """Computes one patch in the direct form."""
        conv = self.conv
        sums = {x: Substitution(_at(conv, self.patch, x))(conv.fold) for x in _corners(2, len(conv.taps))}
        return self._kernel([*conv.groups, *conv.filters], self.ending.stores(self.patch, sums))


def _store(place: Load, value: Scalar) -> Store:
    return Store(place.buffer, place.offset, value)


def _doubt(products: Sequence[Scalar], sums: Sequence[Scalar]) -> Scalar:
    """1 if the products are not finite, or so large that their rounding may swamp one of the sums."""
    sizes = [scalars.apply("abs", x) for x in products]
    while len(sizes) > 1:
        sizes = [*sizes[2:], scalars.apply("add", *sizes[:2])]
    zero, one, harmless, cancelling, ceiling = (
        scalars.literal(x, FLOAT32) for x in (0, 1, _HARMLESS, _CANCELLING, _HUGE / _CANCELLING)
    )
    least = ceiling
    for x in (scalars.apply("abs", total) for total in sums):
        least = scalars.apply("where", scalars.apply("lt", x, least), x, least)  # NaN shows in the sizes
    limit = scalars.apply("add", scalars.apply("mul", least, cancelling), harmless)
    return scalars.apply("where", scalars.apply("le", sizes[0], limit), zero, one)


def _apart(conv: _Convolution) -> tuple[_Convolution, list[Kernel]]:
    """The convolution as a kernel that only stores its sums, and a kernel that does the rest with them."""
    axes = [*conv.positions, *conv.groups, *conv.filters]
    sums = Load(Buffer("temporary", FLOAT32, volume(axes)), row_major(axes), ())
    rest = conv.kernel.rewritten(Substitution({}, {conv.fold: sums}))
    return replace(conv, kernel=replace(conv.kernel, stores=(_store(sums, conv.fold),))), [normalise(rest)]
