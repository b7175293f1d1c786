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
from collections.abc import Callable, Sequence
from typing import Literal

from cellfuse.codegen.cpu.machine import FAR_BYTES, LEAST_PART, Machine
from cellfuse.codegen.cpu.schedule.loops import PART, PARTS, late_size, over_pieces
from cellfuse.codegen.cpu.schedule.padding import Counts
from cellfuse.codegen.cpu.schedule.winograd.convolutions import (
    Convolution,
    convolutions_in,
    may_mix,
    points_of,
    with_channels_last,
    with_sums_apart,
)
from cellfuse.codegen.cpu.schedule.winograd.endings import Ending, plain_ending, pooled_ending
from cellfuse.codegen.cpu.schedule.winograd.pieces import Piece
from cellfuse.codegen.kernels import Kernel, Loop, Step, touched
from cellfuse.codegen.scalars import Buffer
from cellfuse.ir.scope import estimate
from cellfuse.ir.symbolic import Atom, Dim, Var, ceildiv, minimum, product, stride, unflatten

_TILE, _WHOLE_TILES = 6, 12  # rows of the commonest tile, and rows that the usual tiles divide
_MOVE = 2  # cycles to store a vector in the second cache, or to load it from there
_MARGIN = 0.85  # of the direct form's cycles that the estimate must be under

Level = Literal["top", "piece", "part"]  # outside loops, in a loop over pieces, or in one thread's part of it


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
                conv, copy = with_channels_last(conv)
                result.append(copy)
            if conv.writes_across:
                conv, rest = with_sums_apart(conv)
            elif pending and isinstance(pool := pending[0], Kernel) and stays(buffer):
                others = touched(x for x in steps if x not in (step, pool))
                if not any(buffer in side for side in others) and (ending := pooled_ending(conv, pool)):
                    pending.pop(0)
            result += [*self._steps(conv, ending or plain_ending(conv), level, deals), *rest]
        return result

    def _chosen(self, kernel: Kernel, level: Level) -> tuple[Convolution, bool] | None:
        """The fastest form if that is not the direct one, and whether threads should take its pieces."""
        # The size of a piece varies, so inside one there is no buffer for a copy.
        fitting = [
            x for x in convolutions_in(kernel) if level == "top" or not x.reads_across + x.writes_across
        ]
        fitting = [x for x in fitting if self.machine.multiplies_pairs or not x.is_rounded]
        threads = 1 if level == "part" else self.threads
        options = itertools.product(fitting, (True, False) if level == "top" and threads > 1 else (False,))
        shares = [(_share_of_cycles(x, self.machine, threads, deals), x, deals) for x, deals in options]
        share, conv, deals = min(shares, key=lambda option: option[0], default=(1, None, False))
        return (conv, deals) if conv and share < _MARGIN and may_mix(conv) else None

    def _piece_size(self, conv: Convolution, patches: Dim, threads: int) -> int:
        """The patches of a piece. Weights that overflow the cache are fetched anew for each, so need many."""
        planes = 4 ** len(conv.taps) * points_of(conv.groups)
        depth, width = points_of(conv.channels), points_of(conv.filters)
        are_far = planes * depth * width * 4 > self.machine.l2_bytes // 2
        fitting = self.machine.l2_bytes // 4 // (planes * (depth + width) * 4)
        most = max(fitting // _WHOLE_TILES, 4 if are_far else 1) * _WHOLE_TILES
        if not isinstance(patches, int):
            return most
        # A short last piece costs as much as a whole one, and fetching the weights as some more patches.
        fetching = _WHOLE_TILES if are_far else 0.1
        sizes = range(most + most // 2, 0, -_TILE)
        return min(patches, min(sizes, key=lambda size: -(-patches // (size * threads)) * (size + fetching)))

    def _steps(self, conv: Convolution, ending: Ending, level: Level, deals: bool) -> list[Step]:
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
        piece = Piece(conv, ending, patch, row, size, self.threads if deals or level == "part" else 1)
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


def _share_of_cycles(conv: Convolution, machine: Machine, threads: int, deals: bool) -> float:
    """The estimated time as a share of the direct form's. Threads take patches if `deals`, or else planes."""
    lanes, rank = machine.vector_bytes // 4, len(conv.taps)
    positions, patches = max(points_of(conv.positions), 1), estimate(conv.patches)
    groups, depth, width = map(points_of, (conv.groups, conv.channels, conv.filters))
    inputs, outputs = (
        points_of(x[:-1]) * -(-points_of(x[-1:]) // lanes) for x in (conv.channels, conv.filters)
    )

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
