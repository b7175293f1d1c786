"""Chooses each kernel's vector axis, register tile and loop order, by an estimate of their cycles."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from cellfuse.codegen import scalars as s
from cellfuse.codegen.axes import indices_of
from cellfuse.codegen.cpu.machine import CACHE_LINE, FAR_BYTES, SHUFFLED_STRIDE, VECTOR_DOUBLES, Machine
from cellfuse.codegen.cpu.schedule.nest import Nest, Slide, Surroundings, is_crowded, lanes_for
from cellfuse.codegen.kernels import Kernel, Store
from cellfuse.ir.functions import FLOATS, FUNCTIONS
from cellfuse.ir.graph import FLOAT32, HALVES
from cellfuse.ir.narrow import RESULT_TYPES
from cellfuse.ir.scope import estimate
from cellfuse.ir.symbolic import Atom, Binary, Dim, Var, atoms_of, bounds, leaves, stride

_ONE_INSTRUCTION = ("floor", "ceil", "round")
_MANY_ROWS = 48  # a symbolic axis is tiled for this extent as much as for the one at hand
_MOST_ROWS = 12  # of a tile
_SHORT_FOLD = 16
_FOLDS_A_LOOP = 4
_STREAMED_WIDTH = 6
_SLIDING_TAPS, _SLIDING_BODY = 8, 128  # the most taps and accumulations that are written out
_SLIGHT = 2000  # instructions whose price exceeds all the cycles of a kernel that hardly matters
_COPY = 6  # cycles to write a vector to a far cache and read it back


def choose_nest(kernel: Kernel, machine: Machine, around: Surroundings) -> Nest:
    kernel = _with_folds_apart(kernel)

    def best(least: int) -> Nest:
        options = []
        for across in (False, True) if kernel.folds() else (False,):
            tiler = _Tiler(_with_ordered_folds(kernel, across), machine, around, least)
            lanes = [] if across else [axis for axis in kernel.axes if _can_be_lane(kernel, axis)]
            options += [tiler.best(lane, across) for lane in (*lanes, None)]
        return min(options, key=lambda option: option[0])[1]

    nest = best(1)
    if nest.lane or nest.across or isinstance(kernel.points * (kernel.fold_terms + 1), int):
        return nest
    # The call at hand may be too small for vectors, but later ones need not be.
    return replace(best(_MANY_ROWS), cycles=nest.cycles)


def _can_be_lane(kernel: Kernel, axis: Var) -> bool:
    """A scatter with vectors along an outer axis would go through all its memory once for each update."""
    if not kernel.serial or kernel.folds():
        return axis not in kernel.serial
    store = kernel.stores[0]
    step = stride(store.offset, axis)
    is_far = step is not None and abs(estimate(step)) * store.buffer.dtype.itemsize >= CACHE_LINE
    is_outer = kernel.axes.index(axis) < min(map(kernel.axes.index, kernel.serial))
    return axis not in kernel.serial and not (is_far and is_outer)


def compact_nest(kernel: Kernel, machine: Machine, around: Surroundings) -> Nest:
    """One vector along the last axis at a time: the least code, for a kernel whose points are large."""
    tiler = _Tiler(_with_ordered_folds(kernel, False), machine, around, 1)
    return tiler.best(kernel.axes[-1], False, is_compact=True)[1]


def distance(offset: Dim, axis: Var) -> float:
    step = stride(offset, axis)
    return math.inf if step is None else abs(estimate(step))


def _with_folds_apart(kernel: Kernel) -> Kernel:
    """Gives folds that share no operand separate loops, as many in one leave registers for few rows."""
    counts, moved = Counter(fold.axes for fold in kernel.folds()), {}
    fresh: dict[tuple[s.Scalar, tuple[Var, ...]], tuple[Var, ...]] = {}
    for fold in kernel.folds():
        if counts[fold.axes] > _FOLDS_A_LOOP and fold.factors:
            shared = min(
                fold.factors, key=lambda side: isinstance(side, s.Load) and side.buffer.data is not None
            )
            axes = fresh.setdefault((shared, fold.axes), tuple(Var(x.name, x.extent) for x in fold.axes))
            renamed = s.Substitution({old: new.expr for old, new in zip(fold.axes, axes, strict=True)})
            moved[fold] = s.Fold(fold.function, axes, renamed(fold.body))
    return kernel.rewritten(s.Substitution({}, moved)) if len(fresh) == 2 else kernel


def _with_ordered_folds(kernel: Kernel, across: bool) -> Kernel:
    """Orders each fold's axes: small strides innermost, and masked axes outside to be tested rarely."""
    if all(len(fold.axes) == 1 for fold in kernel.folds()):
        return kernel
    loads = [load for load in kernel.loads() if load.buffer.data is None]

    def rank(axis: Var) -> tuple[bool, float]:
        masked = any(axis in leaves(condition) for load in loads for condition in load.mask)
        nearest = min((distance(x.offset, axis) for x in loads if axis in x.leaves), default=math.inf)
        return masked and not across, nearest

    orders = {fold: tuple(sorted(fold.axes, key=rank, reverse=True)) for fold in kernel.folds()}
    moved = {x: s.Fold(x.function, axes, x.body) for x, axes in orders.items() if axes != x.axes}
    return kernel.rewritten(s.Substitution({}, moved)) if moved else kernel


@dataclass
class _Phase:
    """A fold's loop, or the rest of a kernel: the cost of one step, by the axes that it depends on."""

    steps: float = 1
    memory: dict[frozenset[Atom], float] = field(default_factory=lambda: defaultdict(float))
    arithmetic: dict[frozenset[Atom], float] = field(default_factory=lambda: defaultdict(float))
    strided: list[tuple[s.Load | Store, float]] = field(default_factory=list)  # and their part of `memory`
    copying: float = 0  # in all, to lay out operands that are not constant
    is_far: bool = False  # whether its vectors overflow the nearest cache
    sums: int = 0
    streams: int = 0  # vector loads that a tile's rows may share


class _Tiler:
    def __init__(self, kernel: Kernel, machine: Machine, around: Surroundings, least: int) -> None:
        self.kernel, self.machine, self.around = kernel, machine, around
        self.groups = kernel.fold_groups()
        self.fold_axes = {axis for axes in self.groups for axis in axes}
        self.extents = {
            x: max(estimate(x.extent), min(least, x.high + 1)) for x in (*kernel.axes, *self.fold_axes)
        }
        self.scalars = kernel.scalars()
        computed = [x.dtype for x in self.scalars if x.dtype.kind == "f"] or [
            x.value.dtype for x in kernel.stores
        ]
        self.dtype = max(computed, key=lambda dtype: dtype.itemsize)
        self.irregular = {
            leaf
            for index in indices_of(kernel)
            for atom in atoms_of(index)
            if isinstance(atom, Binary | s.Lookup)
            for leaf in atom.leaves
        }
        self.masked = {leaf for x in kernel.loads() for condition in x.mask for leaf in leaves(condition)}

    def size(self, scalar: s.Scalar) -> int:
        return math.prod(self.extents.get(leaf, 1) for leaf in scalar.leaves if isinstance(leaf, Var))

    def best(self, lane: Var | None, across: bool, is_compact: bool = False) -> tuple[float, Nest]:
        lanes = lanes_for(lane.extent, self.dtype, self.machine) if lane else 1
        if lane and self._moves_only_bytes(lane):
            lanes = self.machine.vector_bytes
        to_pack: list[s.Load] = []
        phases = [self._fold_phase(axes, lane, lanes, across, to_pack) for axes in self.groups]
        phases.append(self._last_phase(lane, lanes, across, to_pack))
        free = [axis for axis in self.kernel.axes if axis is not lane and axis not in self.kernel.serial]
        whole = self._written_out(free)
        tilings = [
            tiling
            for row in [None, *(axis for axis in free if axis not in whole)]
            if not row or self.groups or _turned(phases[-1], row)
            for tiling in self._tilings(phases, lane, lanes, row, math.prod(whole.values()), across)
        ]
        score, cycles, vectors, row, rows = min(
            tilings[:1] if is_compact else tilings, key=lambda tiling: tiling[0]
        )
        weights = [
            x for x in self.kernel.loads() if lane in x.leaves and not self.fold_axes.isdisjoint(x.leaves)
        ]
        weight_bytes = sum(self.size(x) * x.dtype.itemsize for x in weights)
        blocks: dict[Var, tuple[int, ...]] = {
            axis: (whole.get(axis, 1),) for axis in self._order(lane, weights, weight_bytes)
        }
        if lane:
            blocks[lane] = (vectors * lanes,)
        if row:
            # On an axis that is long by nature, the few rows that are left over do not deserve much code.
            is_long = bounds(row.extent)[0] >= _MOST_ROWS // 2 and self.extents[row] >= 8 * _MANY_ROWS
            is_slight = cycles * self.around.repeats < _SLIGHT * self.around.code_price
            smaller = (1,) if is_long or is_slight else (4, 2, 1) if self.around.repeats > 1 else (3, 1)
            blocks[row] = (rows, *(size for size in smaller if size < rows))
        nest = Nest(self.kernel, blocks, lane, lanes, across, tuple(dict.fromkeys(to_pack)))
        turned = tuple(x for x, _ in _turned(phases[-1], row) if isinstance(x, s.Load))
        return score, replace(
            nest,
            turned=turned,
            cycles=cycles,
            weight_bytes=weight_bytes,
            slide=None if whole else self._slide(lane, row),
        )

    def _moves_only_bytes(self, lane: Var) -> bool:
        """Whether a vector may be all bytes, as in logic on a long mask. Otherwise a lane has 32 bits."""
        return (
            all(x.dtype.itemsize == 1 for x in self.scalars)
            and not self.groups
            and bounds(lane.extent)[0] >= 4 * self.machine.vector_bytes
            and all(stride(at, lane) in (0, 1) and not mask for _, at, mask in self.kernel.accesses())
        )

    def _slide(self, lane: Var | None, row: Var | None) -> Slide | None:
        """How the rows overlap in a depthwise convolution or a pooling, whose loads outweigh its sums."""
        if not lane or not row or sum(map(len, self.groups.values())) != 1:
            return None
        loads = (x for x in self.scalars if isinstance(x, s.Load) and x.leaves & self.fold_axes)
        moving = [x for x in loads if lane in x.leaves and row in x.leaves]
        for tap in next(iter(self.groups)) if len(moving) == 1 else ():
            apart, along = (stride(moving[0].offset, axis) for axis in (row, tap))
            if isinstance(tap.extent, int) and along is not None and along != 0:
                taps = -(-tap.extent // -(-tap.extent // _SLIDING_TAPS))
                if step := next((n for n in range(1, taps) if apart == n * along), None):
                    return Slide(row, tap, step, taps)
        return None

    def _written_out(self, axes: Sequence[Var]) -> dict[Var, int]:
        """A very short axis whose divisions vanish if the tile spans it, as the phase of an upsampling."""
        if all(math.prod(self.extents[axis] for axis in group) <= _SHORT_FOLD for group in self.groups):
            for axis in reversed(axes):
                if isinstance(axis.extent, int) and axis.extent <= 4 and axis in self.irregular:
                    return {axis: axis.extent}
        return {}

    def _order(self, lane: Var | None, weights: Sequence[s.Load], weight_bytes: int) -> list[Var]:
        kernel = self.kernel
        if kernel.serial:
            return sorted(kernel.axes, key=lambda axis: axis is lane)
        offset = kernel.stores[0].offset
        order = sorted(kernel.axes, key=lambda axis: (axis is lane, -distance(offset, axis)))
        if weight_bytes > (self.machine.l1_bytes if self.around.repeats > 1 else self.machine.l2_bytes // 3):
            # Each block of weights is then fetched once, and serves all rows from a near cache.
            order.sort(key=lambda axis: not any(axis in load.leaves for load in weights))
        return order

    # What one step costs, in cycles of the load and the arithmetic units

    def _fold_phase(
        self, axes: tuple[Var, ...], lane: Var | None, lanes: int, across: bool, to_pack: list[s.Load]
    ) -> _Phase:
        folds = self.groups[axes]
        phase = _Phase(math.prod(self.extents[axis] for axis in axes), sums=len(folds))
        if across:
            lane, lanes = axes[-1], lanes_for(axes[-1].extent, folds[0].dtype, self.machine)
            phase.steps *= -(-self.extents[lane] // lanes) / self.extents[lane]
        for fold in folds:
            phase.arithmetic[fold.leaves] += _accumulating(fold)
        for x in s.walk([side for fold in folds for side in fold.factors or [fold.body]]):
            if not x.leaves.isdisjoint(axes):
                self._count(phase, x, lane, lanes, to_pack)
                phase.streams += isinstance(x, s.Load) and lane in x.leaves
        return phase

    def _last_phase(self, lane: Var | None, lanes: int, across: bool, to_pack: list[s.Load]) -> _Phase:
        phase = _Phase()
        for x in self.scalars:
            if isinstance(x, s.Fold):
                phase.arithmetic[x.leaves] += 4 if across else 0
            elif self.fold_axes.isdisjoint(x.leaves):
                self._count(phase, x, lane, lanes, to_pack)
        for store in self.kernel.stores:
            cost = 2 * self._access(store.offset, store.when, lane, lanes, 2)
            # The final state is stored in one step only.
            rare = any(not self.around.clock.isdisjoint(leaves(condition)) for condition in store.when)
            phase.memory[frozenset(self.kernel.axes)] += cost / self.around.repeats if rare else cost
            if lane and not store.when and stride(store.offset, lane) not in (None, -1, 0, 1):
                phase.strided.append((store, cost))
        return phase

    def _access(self, offset: Dim, mask: Sequence[Dim], lane: Var | None, lanes: int, near: int) -> float:
        if lane is None:
            return 0.5
        step, masked = stride(offset, lane), any(lane in leaves(condition) for condition in mask)
        if step in (0, 1) and not (masked and step == 0):
            return 0.5 if not masked else 1.5 if self.machine.vector_bytes > 16 else lanes * 2
        if masked and step == 2 and near > 2 and self.machine.vector_bytes > 16:
            return 4
        if step is None or masked:
            return lanes * 2.0
        return 1.0 + abs(step) / 2 if isinstance(step, int) and abs(step) <= near else lanes * 0.8

    def _count(self, phase: _Phase, x: s.Scalar, lane: Var | None, lanes: int, to_pack: list[s.Load]) -> None:
        width = lanes if lane in x.leaves else 1
        if not isinstance(x, s.Load):
            phase.arithmetic[x.leaves] += _arithmetic_cycles(x, width)
            return
        cost = self._access(x.offset, x.mask, lane, lanes, SHUFFLED_STRIDE)
        in_fold = not self.fold_axes.isdisjoint(x.leaves)
        is_plain = not x.mask and not s.lookups([x.offset])
        if width > 1 and is_plain and self.around.is_steady(x):
            uses = math.prod(self.extents[axis] for axis in self.kernel.axes if axis not in x.leaves)
            uses *= self.around.repeats
            if self._is_tabulable(x) and (in_fold or cost > 0.5):
                to_pack.append(x)
                cost = 0.5
            elif in_fold and (0.5 + (cost + _COPY) / uses < cost or self._is_crowded(x, uses)):
                to_pack.append(x)
                phase.copying += self.size(x) / lanes * (cost + _COPY) / self.around.repeats
                cost = 0.5
        is_far = self.size(x) * x.dtype.itemsize * phase.sums > self.machine.l1_bytes
        if in_fold and width == 1 and is_far:
            nearest = min(distance(x.offset, axis) for axis in self.fold_axes & x.leaves)
            cost += 1.5 * (nearest * x.dtype.itemsize >= CACHE_LINE)  # a new line in every step
        elif in_fold and is_far:
            phase.is_far = True
            cost += 0.5 * width * x.dtype.itemsize / self.machine.vector_bytes
        elif not in_fold and cost > 3 and is_plain and lane and stride(x.offset, lane) is not None:
            phase.strided.append((x, cost))
        phase.memory[x.leaves] += cost

    def _is_crowded(self, load: s.Load, uses: int) -> bool:
        is_large = self.size(load) * load.dtype.itemsize >= self.machine.l2_bytes // 4
        return is_large and any(is_crowded(load, axis, uses) for axis in self.fold_axes)

    def _is_tabulable(self, load: s.Load) -> bool:
        fixed = all(
            leaf in self.extents and isinstance(getattr(leaf, "extent", None), int) for leaf in load.leaves
        )
        return load.buffer.data is not None and fixed and self.size(load) <= 2 * load.buffer.data.size + 4096

    # Tiles

    def _tilings(
        self, phases: list[_Phase], lane: Var | None, lanes: int, row: Var | None, copies: int, across: bool
    ) -> Iterator[tuple[float, float, int, Var | None, int]]:
        """The tiles worth trying, each as its score, cycles, vectors, row axis and rows."""
        tables = [
            (x.steps, _by_class(x.memory, lane, row), _by_class(x.arithmetic, lane, row)) for x in phases
        ]
        others = math.prod(self.extents[axis] for axis in self.kernel.axes if axis not in (lane, row))
        width, height = -(-self.extents[lane] // lanes) if lane else 1, self.extents[row] if row else 1
        copying, real_height = sum(phase.copying for phase in phases), height
        sums = max(phase.sums for phase in phases) * copies
        streams = max(phase.streams for phase in phases)
        # The bytes that a tile reads for each vector of its width, if other tiles read them too.
        panel = sum(x.steps * x.streams for x in phases) * lanes * 4 if row and height > _MOST_ROWS else 0
        # Where rows differ in their masks, a tap in the padding is computed instead of skipped.
        waste = 1 + 0.5 / height if row in self.masked else 1
        # Rows that are far apart share no loads, and each is a stream for the prefetcher to follow.
        offset = self.kernel.stores[0].offset
        nearer = [a for a in self.kernel.axes if row and distance(offset, a) < distance(offset, row)]
        waste *= 1.1 if math.prod(self.extents[axis] for axis in nearer if axis is not lane) > 4 else 1
        turned = _turned(phases[-1], row)
        lines = sum(cost for _, cost in turned)
        tables[-1][1][3] -= lines
        if slide := self._slide(lane, row) if copies == 1 else None:
            # All but the accumulation is done once for each element of the window, not for each row and tap.
            for costs, own in zip(tables[0][1:], (0, _accumulating(self.kernel.folds()[0])), strict=True):
                saved = (costs[3] - own) * (1 - slide.step / slide.taps)
                costs[1], costs[3] = costs[1] + saved, costs[3] - saved

        def tile(vectors: int, rows: int) -> tuple[float, float]:
            """Cycles and instructions."""
            cycles, size = 8.0 if self.groups else 1.0, 0.0
            for steps, m, a in tables:
                memory = m[0] + m[1] * vectors + (m[2] + m[3] * vectors) * rows
                arithmetic = a[0] + a[1] * vectors + (a[2] + a[3] * vectors) * rows
                cycles += steps * (max(memory, arithmetic) + 0.2 * min(memory, arithmetic) + 0.2)
                size += 2 * (memory + arithmetic)
            # Weights that do not stay in the second cache come from afar for each tile of rows again.
            if panel * vectors > self.machine.l2_bytes * 5 // 8:
                cycles = max(cycles, panel * vectors / FAR_BYTES)
            rounds = (rows - 1).bit_length()
            moves = vectors * (lines * rows.bit_count() + len(turned) * 0.5 * (rounds << rounds))
            return cycles + moves, size + 2 * moves

        def total(vectors: int, rows: int, height: int) -> tuple[float, float]:
            cycles = size = 0.0
            for v, across_count in _pieces(width, vectors):
                for r, down_count in _pieces(height, rows):
                    time, instructions = tile(v, r)
                    cycles, size = cycles + time * across_count * down_count, size + instructions
            return cycles * others * waste + copying * height / real_height, size * copies

        # Weights that few rows share come from a far cache, which serves narrow tiles best.
        is_streamed = height * others <= 2 and any(phase.is_far for phase in phases)
        widest = max(_STREAMED_WIDTH // sums, 1) if is_streamed else 8 if self.groups else 4
        for vectors in range(1, min(width, widest) + 1):
            spare = self.machine.registers - 2 - (min(streams * vectors, 8) if row else 0)
            if slide:  # the weights of all its taps stay in registers
                spare = self.machine.registers - 2 - slide.taps * max((streams - 1) * vectors, 1)
                spare = min(spare, _SLIDING_BODY // slide.taps)
            most = spare // (max(sums, 1) * vectors)
            if most < 1 + bool(row) and (vectors > 1 or row):
                break
            square = {n for n in (2, 4, 8, 16) if turned and n <= min(most, lanes, height)}
            for rows in square | self._row_counts(row, min(most, 4 if across else _MOST_ROWS)):
                cycles, size = total(vectors, rows, height)
                score = cycles
                if row and not isinstance(row.extent, int):
                    score = (cycles + total(vectors, rows, _MANY_ROWS)[0] * height / _MANY_ROWS) / 2
                    size = size * 2
                # Code costs time to fetch, and to compile.
                price = (0.7 + self.around.code_price) / self.around.repeats
                yield score * (1 + size * 1e-5) + size * price, cycles, vectors, row, rows

    def _row_counts(self, row: Var | None, most: int) -> set[int]:
        if row is None:
            return {1}
        if row in self.irregular or not isinstance(row.extent, int):
            most = min(most, 6 if row in self.irregular else 8)  # such rows each need a pointer
        if not isinstance(row.extent, int):
            return {most}
        even = -(-row.extent // -(-row.extent // most))
        return {even, min(most, row.extent), *(n for n in range(2, most + 1) if row.extent % n == 0)}


def _turned(phase: _Phase, row: Var | None) -> list[tuple[s.Load | Store, float]]:
    """The strided accesses that a tile with these rows makes as blocks."""
    return [(x, cost) for x, cost in phase.strided if row and stride(x.offset, row) == 1]


def _pieces(total: int, size: int) -> list[tuple[int, int]]:
    return [piece for piece in ((size, total // size), (total % size, 1)) if all(piece)]


def _by_class(costs: dict[frozenset[Atom], float], lane: Var | None, row: Var | None) -> list[float]:
    """Four sums: the costs that depend on neither axis, on the lane axis, on the row axis, and on both."""
    classes = [0.0] * 4
    for depends_on, cost in costs.items():
        classes[(lane in depends_on) + 2 * (row in depends_on)] += cost
    return classes


def _accumulating(fold: s.Fold) -> float:
    return 0.5 if fold.function in ("add", "mul") else 1


def _arithmetic_cycles(x: s.Scalar, lanes: int) -> float:
    if not isinstance(x, s.Apply):
        return 0 if isinstance(x, s.Literal) else 1 + lanes / 8
    if x.function == "cast":
        return 4 if x.dtype in HALVES else 0.5
    if x.function in RESULT_TYPES:
        return 1 if x.function == "pair" else 0
    if x.function in ("div", "rem", "sqrt"):
        return 4 if x.dtype.kind == "f" else 6 * lanes
    if x.function in _ONE_INSTRUCTION or FUNCTIONS[x.function].kinds != FLOATS:
        return 0.4
    return 7 if x.dtype == FLOAT32 or x.function in VECTOR_DOUBLES else 30 * lanes
