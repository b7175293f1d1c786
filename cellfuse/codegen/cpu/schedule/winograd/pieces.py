"""The kernels that work on a few patches: the two transforms, the products, and the direct form."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from cellfuse.codegen import scalars
from cellfuse.codegen.axes import normalise, row_major
from cellfuse.codegen.cpu.machine import CACHE_LINE
from cellfuse.codegen.cpu.schedule.loops import PART
from cellfuse.codegen.cpu.schedule.winograd.convolutions import Convolution, Corner, points_of, store_at
from cellfuse.codegen.cpu.schedule.winograd.endings import Ending, position_in
from cellfuse.codegen.kernels import Kernel, Store
from cellfuse.codegen.scalars import Buffer, Fold, Load, Scalar, Substitution
from cellfuse.ir.graph import FLOAT32, INT32, INT64
from cellfuse.ir.narrow import PAIRS, pair
from cellfuse.ir.symbolic import Dim, Var

# Each row makes one value from those along an axis: from 4 inputs, from 3 taps, and from 4 products.
_INPUT = ((1, 0, -1, 0), (0, 1, 1, 0), (0, -1, 1, 0), (0, 1, 0, -1))
_FILTER = ((1, 0, 0), (0.5, 0.5, 0.5), (0.5, -0.5, 0.5), (0, 0, 1))
_OUTPUT = ((1, 1, 1, 0), (0, 1, -1, -1))

# A patch is trusted while its products' magnitudes add up to at most _HARMLESS, or to no more than that plus
# _CANCELLING times its smallest result and _HUGE.
_HARMLESS, _CANCELLING, _HUGE = 2.0**9, 2.0**13, 2.0**20


class Piece:
    """The steps for up to `size` patches. Each of `copies` threads has its own memory for them."""

    def __init__(
        self, conv: Convolution, ending: Ending, patch: Mapping[Var, Dim], row: Var, size: int, copies: int
    ) -> None:
        self.conv, self.ending, self.patch, self.row = conv, ending, patch, row
        self.size, self.copies, self.corners = size, copies, _corners(4, len(conv.taps))
        *outer, last = conv.channels
        self.terms = [*outer, Var("word", last.extent // 2) if conv.is_rounded else last]
        self.inputs = self._planes(self.terms, INT32 if conv.is_rounded else FLOAT32)
        self.products = self._planes(conv.filters)
        columns = [*conv.groups, *conv.filters]
        buffer, start = self._memory(FLOAT32, points_of(columns) + -points_of(columns) % (CACHE_LINE // 4))
        self.doubts = Load(buffer, start + row_major(columns), ())  # 1 where a patch's sum cannot be trusted
        self.flag = Load(*self._memory(INT64, CACHE_LINE // 8), ())  # whether that is so for any

    def _memory(self, dtype: np.dtype, size: int) -> tuple[Buffer, Dim]:
        return Buffer("temporary", dtype, size * self.copies), PART.expr * size if self.copies > 1 else 0

    def _planes(self, columns: Sequence[Var], dtype: np.dtype = FLOAT32) -> Callable[[Dim, Var], Load]:
        """A new table of [plane, patch, group, column], as a function of the first two."""
        line, axes = CACHE_LINE // 4, [*self.conv.groups, *columns]
        width = points_of(axes) + line * (
            points_of(axes) % 256 == 0
        )  # or rows compete for a few sets of the cache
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
            seen[corner] = Substitution(position_in(conv, self.patch, tuple(n // 3 for n in corner)) | taps)(
                conv.seen
            )
        mixed = _transformed(seen, _INPUT)
        if conv.is_rounded:
            word = self.terms[-1]
            low, high = (Substitution({conv.channels[-1]: word.expr + n}) for n in (0, word.extent))
            mixed = {corner: scalars.apply("pair", low(x), high(x)) for corner, x in mixed.items()}
        stores = [store_at(self.inputs(n, self.row), mixed[corner]) for n, corner in enumerate(self.corners)]
        return self._kernel([*conv.groups, *self.terms], stores)

    def multiply(self, rows: Dim) -> Kernel:
        """Multiplies each plane by its own matrix of transformed weights."""
        conv = self.conv
        table = functools.reduce(np.kron, [np.array(_FILTER, FLOAT32)] * len(conv.taps)) @ conv.table.reshape(
            len(conv.table), -1
        )
        if conv.is_rounded:
            halves = table.reshape(-1, 2, points_of([self.terms[-1], *conv.filters]))
            table = pair(halves[:, 0], halves[:, 1])
        weights = Buffer("constant", table.dtype, table.size, table.ravel())
        plane, row = Var("plane", len(self.corners)), Var("patch", rows)
        weight = Load(weights, row_major([plane, *conv.groups, *self.terms, *conv.filters]), ())
        term = scalars.apply(PAIRS.term if conv.is_rounded else "mul", self.inputs(plane.expr, row), weight)
        fold = Fold("add", tuple(self.terms), term)
        store = store_at(self.products(plane.expr, row), fold)
        return self._kernel([plane, *conv.groups, row, *conv.filters], [store])

    def gather(self) -> Kernel:
        """Transforms one patch's products into results, and notes those that are in doubt."""
        products = {corner: self.products(n, self.row) for n, corner in enumerate(self.corners)}
        sums = _transformed(products, _OUTPUT)
        doubt = store_at(self.doubts, _doubt(list(products.values()), list(sums.values())))
        axes = [*self.conv.groups, *self.conv.filters]
        return self._kernel(axes, [*self.ending.stores(self.patch, sums), doubt])

    def flagging(self) -> Kernel:
        """Sets `flag` if any result of one patch is in doubt."""
        count = Fold("add", (*self.conv.groups, *self.conv.filters), self.doubts)
        in_doubt = scalars.apply("lt", scalars.literal(0, FLOAT32), count)
        return self._kernel([], [store_at(self.flag, scalars.cast(in_doubt, INT64))])

    def direct(self) -> Kernel:
        """Computes one patch in the direct form."""
        conv = self.conv
        sums = {
            x: Substitution(position_in(conv, self.patch, x))(conv.fold) for x in _corners(2, len(conv.taps))
        }
        return self._kernel([*conv.groups, *conv.filters], self.ending.stores(self.patch, sums))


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
