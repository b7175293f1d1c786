"""Runs a chain of steps piece by piece, so that what passes between them stays in cache at any length.

A symbolic axis counts as long, whatever the call at hand shows, so that memory does not depend on that call.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from cellfuse.codegen.cpu.machine import Machine
from cellfuse.codegen.cpu.schedule.loops import PART, PARTS, late_size, over_pieces
from cellfuse.codegen.kernels import Kernel, Loop, Step, touched
from cellfuse.codegen.scalars import Buffer, Substitution, lookups
from cellfuse.ir.scope import estimate
from cellfuse.ir.symbolic import (
    Atom,
    Dim,
    Var,
    bounds,
    ceildiv,
    flatten,
    leaves,
    lies_in,
    maximum,
    minimum,
    product,
    stride,
    substitute,
    terms,
    total,
    unflatten,
    volume,
)

_SMALL = 4 << 10  # bytes of results, too few to start a chain
_LONGEST_CHAIN = 32  # finding one takes time that grows with the square of its length
_LONG_ROW = 2 << 10  # bytes, in all the buffers of a chain
_WHOLE_TILES = 24  # rows that the usual tiles divide

Rings = dict[Buffer, tuple[Buffer, Dim]]  # for a temporary, the buffer that holds one piece, and its offset


class _Span(NamedTuple):
    """The part of one axis that a piece covers."""

    extent: Dim
    start: Dim
    length: Dim


@dataclass(frozen=True)
class _Link:
    """A step of a chain, and its axes along which the chain is cut, outermost first."""

    step: Kernel | Loop
    axes: tuple[Var, ...]

    @property
    def kernels(self) -> list[Kernel]:
        steps = self.step.body if isinstance(self.step, Loop) else [self.step]
        return [step for step in steps if isinstance(step, Kernel)]

    def is_aligned(self, buffer: Buffer) -> bool:
        """Whether each point of the axes has an equal share of the buffer to itself, and no condition."""
        return all(
            (share := stride(offset, axis)) is not None
            and share * volume(self.axes[: n + 1]) == buffer.size
            and not lookups([offset, *conditions])
            and not any(axis in leaves(condition) for condition in conditions)
            for kernel in self.kernels
            for touched_buffer, offset, conditions in kernel.accesses()
            if touched_buffer is buffer
            for n, axis in enumerate(self.axes)
        )


class _Cut(Substitution):
    """Moves a step to one piece. A buffer in `rings` holds only that piece, from the given offset."""

    def __init__(self, variables: dict[Var, Dim], inside: dict[Var, Dim], rings: Rings) -> None:
        super().__init__(variables)
        self.inside, self.rings = inside, rings

    def access(self, buffer: Buffer, offset: Dim) -> tuple[Buffer, Dim]:
        if buffer not in self.rings:
            return buffer, self.index(offset)
        ring, start = self.rings[buffer]
        return ring, start + self.index(substitute(offset, self.inside))


class Chunker:
    """Cuts chains of steps into pieces. It serves only a program's top level, where it sees all uses."""

    def __init__(
        self, steps: Sequence[Step], machine: Machine, threads: int, guesses: dict[Atom, Dim]
    ) -> None:
        self.machine, self.threads, self.guesses = machine, threads, guesses
        self.named: dict[Var, dict[Atom, Dim]] = {}  # what the loop over each piece must work out
        self.uses = {step: touched([step]) for step in steps}
        self.users: dict[Buffer, list[Step]] = {}
        for step, (reads, writes) in self.uses.items():
            for buffer in reads | writes:
                self.users.setdefault(buffer, []).append(step)
        self.chains: set[Loop] = set()  # the loops over pieces that threads may share
        self.enough = max(16, 4 * threads)  # units for the threads to share
        self.pieces: list[Var] = []
        self.rings: set[Buffer] = set()  # each is written anew for every piece

    def before_loops(self, steps: Sequence[Step]) -> list[Step]:
        """Computes a loop's input product some steps at a time, just before the loop needs them."""
        result: list[Step] = []
        for step in steps:
            if isinstance(step, Loop) and not step.lengths and result and isinstance(result[-1], Kernel):
                chain = [x for x in _starts(result[-1]) if len(x.axes) == 1][:1]
                link = _Link(step, (step.time,))
                plain = len(link.kernels) == len(step.body) and not self._passed(chain, step.setup)
                if chain and plain and self._joins(chain, link) and (cut := self._cut_loop(chain[0], link)):
                    result[-1] = cut
                    continue
            result.append(step)
        return result

    def between_kernels(self, kernels: Sequence[Kernel]) -> list[Step]:
        result: list[Step] = []
        pending = list(kernels)
        while pending:
            written = _bytes(store.buffer for store in pending[0].stores)
            is_small = isinstance(written, int) and written < _SMALL
            starts = _starts(pending[0]) if not is_small or self._reads_much(pending[0]) else []
            chains = (self._grown([start], pending[1:_LONGEST_CHAIN]) for start in starts)
            chain = next((x for x in chains if len(x) > 1), [])
            cut = self._cut_kernels(chain) if chain else None
            result.append(cut or pending[0])
            del pending[: len(chain) if cut else 1]
        return result

    def stays_within(self, buffer: Buffer, steps: Sequence[Step]) -> bool:
        """Whether the buffer is a temporary that no other step uses."""
        return buffer.kind == "temporary" and all(step in steps for step in self.users.get(buffer, ()))

    def _reads_much(self, kernel: Kernel) -> bool:
        """Whether it reduces a large tensor, which the next kernels may well read again, as in a softmax."""
        read = _bytes(self.uses[kernel][0])
        return bounds(read)[1] >= self.machine.l2_bytes and not any(fold.factors for fold in kernel.folds())

    def _grown(self, chain: list[_Link], kernels: Sequence[Kernel]) -> list[_Link]:
        for kernel in kernels:
            longer = ([*chain, x] for x in _links(kernel) if self._joins(chain, x))
            grown = next(filter(_is_fine, longer), None)
            # The weights must stay in cache from piece to piece.
            if grown is None or _constant_bytes(grown) > self.machine.l2_bytes // 3:
                break
            chain = grown
        return chain

    def _passed(self, chain: Sequence[_Link], steps: Iterable[Step]) -> set[Buffer]:
        """The buffers that tie the steps to the chain."""
        (reads, writes), (new_reads, new_writes) = touched(x.step for x in chain), touched(steps)
        return (writes.keys() & (new_reads | new_writes)) | (reads.keys() & new_writes)

    def _joins(self, chain: Sequence[_Link], new: _Link) -> bool:
        passed, longer = self._passed(chain, [new.step]), [*chain, new]
        units = _units(longer)
        enough = not isinstance(units, int) or units >= self.enough
        if not enough and self.threads == 1 and _streamed(longer):
            enough = bounds(_unit_bytes(longer))[1] <= self.machine.l2_bytes // 3
        return bool(passed) and enough and all(x.is_aligned(buffer) for x in longer for buffer in passed)

    def _private(self, chain: Sequence[_Link]) -> list[Buffer]:
        steps = [link.step for link in chain]
        return [
            buffer
            for buffer in touched(steps[:-1])[1]
            if self.stays_within(buffer, steps) and all(link.is_aligned(buffer) for link in chain)
        ]

    def _rings(self, chain: Sequence[_Link], units: Dim, size: Dim, copies: int) -> Rings:
        size = minimum(size, units)
        shares = {buffer: buffer.size // units * size for buffer in self._private(chain)}
        part = PART.expr if copies > 1 else 0
        rings = {b: (replace(b, size=share * copies), part * share) for b, share in shares.items()}
        self.rings.update(ring for ring, _ in rings.values())
        return rings

    def _cut_loop(self, producer: _Link, link: _Link) -> Loop | None:
        loop, units = link.step, volume(link.axes)
        assert isinstance(loop, Loop)
        step_bytes = _bytes(self._private([producer, link])) // units
        piece_bytes = self.machine.l2_bytes  # enough to make up for fetching both sets of weights anew
        if _units([producer, link]) != units or bounds(step_bytes * units)[1] < 4 * piece_bytes:
            return None
        size = (piece_bytes // 12 // (step_bytes + 1) + 1) * 12  # even, so that carries end where they began
        extent = ceildiv(units, size)
        # Loops with equal pieces share the variable, so that `interleaved` can pair them.
        piece = next((x for x in self.pieces if x.extent == extent), Var("piece", extent))
        done, count = piece.expr * size, minimum(size, units - piece.expr * size)
        start = units - done - count if loop.reverse else done
        step, time, remaining = (Var(x.name, count) for x in (loop.step, loop.time, loop.remaining))
        rings = self._rings([producer, link], units, size, 1)
        clock = {
            loop.time: start + time.expr,
            loop.step: done + step.expr,
            loop.remaining: units - 1 - done - step.expr,
        }
        change = _Cut(clock, {loop.time: time.expr}, rings)
        body = tuple(kernel.rewritten(change) for kernel in link.kernels)
        inner = replace(loop, step=step, time=time, remaining=remaining, setup=(), body=body)
        outer = self._over(
            piece, [_restricted(producer, [_Span(units, start, count)], rings), inner], loop.origins
        )
        return replace(outer, setup=loop.setup, state=loop.state)

    def _cut_kernels(self, chain: Sequence[_Link]) -> Loop | None:
        units, unit_bytes = _units(chain), _unit_bytes(chain)
        piece_bytes = self.machine.l2_bytes // 3
        least = 8 * piece_bytes
        if streamed := _streamed(chain):  # the pieces may then be as small as the nearest cache
            unit_bytes, piece_bytes, least = (
                _bytes(streamed) // units,
                self.machine.l1_bytes,
                2 * self.machine.l2_bytes,
            )
        if bounds(unit_bytes * units)[1] < least:
            return None
        if isinstance(unit_bytes, int):
            most = max(piece_bytes // unit_bytes, 1)
            near = range(most // 3 + 1, most + most // 2 + 1)
            even = [n for n in near if isinstance(units, int) and units % n == 0]
            if even and estimate(units) // even[0] >= 4 * self.threads:  # equal pieces keep the sizes fixed
                units, most = units // min(even, key=lambda n: (-math.gcd(n, _WHOLE_TILES), abs(n - most))), 1
            size: Dim = most - most % _WHOLE_TILES if most > _WHOLE_TILES else most
        else:
            size = maximum(piece_bytes // _WHOLE_TILES // (unit_bytes + 1), 1) * _WHOLE_TILES
        threads = self.threads
        if not isinstance(units, int) and estimate(units) < self.enough:
            threads, size = 1, maximum(size, self.enough)  # too few to deal out, so each kernel is shared
        piece, spans = self._spans(chain, units, size, threads)
        rings = self._rings(chain, units, size, threads)
        if streamed and bounds(unit_bytes)[0] > self.machine.l1_bytes:
            chain = _in_place(chain, rings)
        origins = dict.fromkeys(origin for link in chain for origin in link.step.origins)
        loop = self._over(piece, [_restricted(x, spans, rings) for x in chain], tuple(origins))
        if threads == self.threads:
            self.chains.add(loop)
        return loop

    def _spans(self, chain: Sequence[_Link], units: Dim, size: Dim, threads: int) -> tuple[Var, list[_Span]]:
        """One thread's pieces, of up to `size` adjacent units, and what each covers of the nested axes."""
        part, parts = (PART.expr, PARTS.expr) if threads > 1 else (0, 1)
        outer = max((link.axes[:-1] for link in chain), key=len)
        if not outer:
            first, stop = units * part // parts, units * (part + 1) // parts
            piece = Var("piece", ceildiv(stop - first, size))
            start = first + piece.expr * size
            return piece, [_Span(units, start, 1 if size == 1 else minimum(size, stop - start))]
        named: dict[Atom, Dim] = {}

        def name(value: Dim, limit: Dim, guess: Dim = 1) -> Dim:
            """A symbol for the value, whose formula would make every index long. Work counts as one piece."""
            symbol = late_size("span", estimate(value), limit)
            named[symbol], self.guesses[symbol] = value, guess
            return symbol.expr

        extents = [*(axis.extent for axis in outer), units // volume(outer)]
        size = name(minimum(size, ceildiv(units, parts)), size)
        sizes = [
            name(maximum(size // maximum(product(extents[n + 1 :]), 1), 1), size) for n in range(len(extents))
        ]
        counts = [name(maximum(ceildiv(a, b), 1), a + 1) for a, b in zip(extents, sizes, strict=True)]
        first, stop = (product(counts) * n // parts for n in (part, part + 1))
        piece, spans = Var("piece", stop - first), []
        self.named[piece] = named
        for extent, most, n in zip(extents, sizes, unflatten(first + piece.expr, counts), strict=True):
            start = name(n * most, extent)
            spans.append(
                _Span(extent, start, name(minimum(most, extent - start), minimum(most, extent), extent))
            )
        return piece, spans

    def _over(self, piece: Var, body: Sequence[Step], origins: tuple[str, ...]) -> Loop:
        self.pieces.append(piece)
        self.guesses[piece] = 0
        return over_pieces(piece, body, origins)


def without_tails(steps: Sequence[Step]) -> list[Step]:
    """Drops the last rows of a tensor if the next pooling would leave them over, so that both can be cut."""
    result = list(steps)
    for n in range(len(result) - 1):
        writer, reader = result[n : n + 2]
        if not (isinstance(writer, Kernel) and isinstance(reader, Kernel) and len(writer.stores) == 1):
            continue
        old = writer.stores[0].buffer
        offsets = [x.offset for x in reader.loads() if x.buffer is old]
        for link, row in itertools.product(_starts(writer) if offsets else (), reader.axes):
            axis, step = link.axes[-1], stride(offsets[0], row)
            rows, share = axis.extent, old.size // volume(link.axes)
            window = 0 if step is None else step // share
            if not (isinstance(window, int) and window > 1) or rows % window == 0:
                continue
            outer = [_multiples(x, rows * share) for x in (writer.stores[0].offset, offsets[0])]
            if (
                (rows // window, window * share) == (row.extent, step)
                and all(
                    lies_in(x - outer[1] - row.expr * window * share, 0, window * share - 1) for x in offsets
                )
                and old.kind == "temporary"
                and not any(old in side for side in touched(result[:n] + result[n + 2 :]))
            ):
                kept = window * row.extent
                new = replace(old, size=old.size // rows * kept)
                pair = _restricted(_Link(writer, (axis,)), [_Span(rows, 0, kept)], {}), reader
                cuts = (_Cut({}, {}, {old: (new, x // rows * (kept - rows))}) for x in outer)
                result[n : n + 2] = map(Kernel.rewritten, pair, cuts)
                break
    return result


def _in_place(chain: Sequence[_Link], rings: Rings) -> Sequence[_Link]:
    """Puts a temporary where the last kernel stores, if that reads each element only to replace it.

    The result's memory is then fetched while an earlier kernel computes, rather than by one that only waits.
    """
    (last,) = chain[-1].kernels
    store, *others = last.stores
    reads, writes = touched(link.step for link in chain[:-1])
    result, loads = store.buffer, last.loads()
    is_fresh = result not in (*reads, *writes, *(x.buffer for x in loads))
    if others or store.when or last.folds() or last.points != result.size or not is_fresh:
        return chain
    for buffer in rings:
        offsets = {x.offset for x in loads if x.buffer is buffer}
        if (buffer.dtype, buffer.size, offsets) == (result.dtype, result.size, {store.offset}):
            change = _Cut({}, {}, {buffer: (result, 0)})
            return [replace(link, step=link.kernels[0].rewritten(change)) for link in chain]
    return chain


def _multiples(offset: Dim, size: Dim) -> Dim:
    """The part of an offset that moves in multiples of the size."""
    steps = ((x, stride(offset, x)) for x in leaves(offset) if isinstance(x, Var))
    return total(x.expr * step for x, step in steps if step is not None and step % size == 0)


def _links(kernel: Kernel) -> list[_Link]:
    """The axes along which the kernel may be cut. Packed weights need theirs whole."""
    weights = [x for x in kernel.loads() if x.buffer.data is not None and not lookups([x.offset])]
    free = [axis for axis in kernel.axes if not any(axis in load.leaves for load in weights)]
    is_scatter = kernel.serial or lookups(x.offset for x in kernel.stores)
    depths = () if is_scatter else (1,) if isinstance(kernel.points, int) else (1, 2, 3)
    return [_Link(kernel, axes) for depth in depths for axes in itertools.combinations(free, depth)]


def _starts(kernel: Kernel) -> list[_Link]:
    return [link for link in _links(kernel) if link.is_aligned(kernel.stores[0].buffer)]


def _is_fine(chain: Sequence[_Link]) -> bool:
    """Whether the links' axes nest alike, and a unit has a fixed size or is a row that some link reduces."""
    outer = [{volume(x.axes[:n]) for n in range(1, len(x.axes))} for x in chain]
    deepest, units = max(outer, key=len), _units(chain)
    if any(not x <= deepest for x in outer) or any(units % x != 0 for x in deepest):
        return False
    is_coarser = len(chain) > 2 and _units(chain[:-1]) != units
    rows = {atoms for x in chain for atoms, _ in terms(x.kernels[0].fold_terms) if not is_coarser}
    return all(not atoms or atoms in rows for atoms, _ in terms(_unit_bytes(chain)))


def _streamed(chain: Sequence[_Link]) -> set[Buffer]:
    """The buffers that the chain runs through, if it has no product or transpose that needs tall tiles."""
    found: set[Buffer] = set()
    for link in chain:
        for kernel in link.kernels:
            moving = {x for x, offset, _ in kernel.accesses() if not leaves(offset).isdisjoint(link.axes)}
            if any(fold.factors for fold in kernel.folds()) or not all(map(link.is_aligned, moving)):
                return set()
            found |= moving
    # Vectors may lie across short rows, and then need many of them.
    return found if bounds(_bytes(found) // _units(chain))[0] >= _LONG_ROW else set()


def _units(chain: Sequence[_Link]) -> Dim:
    """The most pieces that all the axes can be cut into."""
    extents = list(dict.fromkeys(volume(link.axes) for link in chain))
    numbers = [math.gcd(*(factor for _, factor in terms(extent))) for extent in extents]
    rests = [extent // number for extent, number in zip(extents, numbers, strict=True)]
    shared = (rest for rest in rests if all(other % rest == 0 for other in rests))
    return math.gcd(*numbers) * next(shared, 1)


def _unit_bytes(chain: Sequence[_Link]) -> Dim:
    """What passes between the steps for one unit of the axis."""
    reads, writes = touched(link.step for link in chain)
    return _bytes(reads.keys() & writes.keys()) // _units(chain)


def _constant_bytes(chain: Sequence[_Link]) -> int:
    return sum(x.data.nbytes for x in touched(link.step for link in chain)[0] if x.data is not None)


def _bytes(buffers: Iterable[Buffer]) -> Dim:
    return total(buffer.size * buffer.dtype.itemsize for buffer in buffers)


def _restricted(link: _Link, spans: Sequence[_Span], rings: Rings) -> Kernel:
    (kernel,), inside, moved = link.kernels, {}, {}
    for axis in link.axes:
        ends = (n for n in range(len(spans)) if product(x.extent for x in spans[:n]) == axis.extent)
        end = len(spans) if axis is link.axes[-1] else next(ends)
        (extents, starts, lengths), spans = zip(*spans[:end], strict=True), spans[end:]
        scale = axis.extent // product(extents)
        inside[axis] = Var(axis.name, product(lengths) * scale)
        moved[axis] = flatten(starts, extents) * scale + inside[axis].expr
    change = _Cut(moved, {axis: new.expr for axis, new in inside.items()}, rings)
    return kernel.rewritten(change, [new for x in kernel.axes if (new := inside.get(x, x)).extent != 1])
