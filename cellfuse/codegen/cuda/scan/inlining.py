"""Computes a step's intermediate values where they are read, so that no thread waits for another's."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from cellfuse.codegen import scalars as s
from cellfuse.codegen.cuda.sweep import memory_order
from cellfuse.codegen.kernels import Kernel, Loop, Step, Store, touched
from cellfuse.ir.positions import is_tangled
from cellfuse.ir.symbolic import Dim, Symbol, Var, leaves, nonnegative, recombine, stride, substitute

MAX_LOOKUPS = 400  # each shifted read multiplies the work behind it
MAX_DEPTH = 256  # of an expression, since those are rebuilt by recursion


class EntangledError(Exception):
    """A value cannot be computed where it is read."""


def kernels_of(steps: Iterable[Step]) -> list[Kernel]:
    return [step for step in steps if isinstance(step, Kernel)]


def within_row(loop: Loop, offset: Dim) -> Dim:
    return substitute(offset, {loop.row: 0})


def own_axes(loop: Loop, kernel: Kernel) -> tuple[Var, ...]:
    return tuple(axis for axis in kernel.axes if axis is not loop.row)


def with_swapped_carries(loop: Loop) -> Loop:
    """The loop with two buffers for every carry, so that each buffer has one value in a step."""
    paired = {buffer for pair in loop.swaps for buffer in pair}
    in_place = set(loop.state).intersection(touched(loop.setup)[1]) - paired
    body, following = [], dict[s.Buffer, s.Buffer]()
    for kernel in kernels_of(loop.body):
        stores = kernel.rewritten(s.Substitution({}, buffers=following)).stores
        following |= {x.buffer: replace(x.buffer) for x in stores if x.buffer in in_place}
        stores = tuple(replace(x, buffer=following.get(x.buffer, x.buffer)) for x in stores)
        body.append(replace(kernel, stores=stores))
    state, swaps = (*loop.state, *following.values()), (*loop.swaps, *following.items())
    return replace(loop, body=tuple(body), state=state, swaps=swaps)


class Moved(s.Substitution):
    """Evaluates scalars at other coordinates. Where `mask` fails, they touch no memory."""

    def __init__(self, coordinates: Mapping[Var, Dim], mask: s.Conditions = ()) -> None:
        super().__init__(coordinates)
        self.mask = mask

    def index(self, value: Dim) -> Dim:
        if is_tangled([moved := super().index(value)]):
            raise EntangledError
        return recombine(moved)

    def _rebuild(self, scalar: s.Scalar) -> s.Scalar:
        if isinstance(scalar, s.Fold):
            outer = [*self.mask, *(at for axis, at in self.variables.items() if axis in scalar.leaves)]
            if any(not leaves(at).isdisjoint(scalar.axes) for at in outer):
                raise EntangledError  # each term of one fold needs a whole other fold
        if isinstance(scalar, s.Checked) and self.mask:
            raise EntangledError
        moved = super()._rebuild(scalar)
        if isinstance(moved, s.Load) and self.mask:
            return s.load(moved.buffer, moved.offset, (*moved.mask, *self.mask))
        return moved


class Inliner(s.Substitution):
    """Replaces each load of a loop's state that `kernels` write by the value that they would store there."""

    def __init__(self, loop: Loop, kernels: Sequence[Kernel]) -> None:
        super().__init__({})
        self.loop, self.lookups = loop, itertools.count()
        if sum(map(_depth, kernels)) > MAX_DEPTH:
            raise EntangledError
        self.writers: dict[s.Buffer, list[tuple[Kernel, Store]]] = {}
        for kernel in kernels:
            for store in kernel.stores:
                if store.buffer in loop.state:
                    self.writers.setdefault(store.buffer, []).append((kernel, store))

    def _rebuild(self, scalar: s.Scalar) -> s.Scalar:
        load = super()._rebuild(scalar)
        if not isinstance(load, s.Load) or load.buffer not in self.writers:
            return load
        if next(self.lookups) > MAX_LOOKUPS:
            raise EntangledError
        value, writers = None, self.writers[load.buffer]
        for kernel, store in writers:
            coordinates, inside = self._source(kernel, store, load.offset)
            # What is read has been written, so a buffer's only store needs no test.
            conditions = s.simplified([*load.mask, *(inside if len(writers) > 1 else ())])
            if conditions is not None:
                piece = self(Moved(coordinates, conditions)(store.value))
                if value is None and not load.mask:
                    value = piece
                else:
                    value = s.apply("where", s.holds(conditions), piece, value or s.literal(0, load.dtype))
        return value or s.literal(0, load.dtype)

    def _source(self, kernel: Kernel, store: Store, offset: Dim) -> tuple[dict[Var, Dim], list[Dim]]:
        """The point of the kernel that stores this element, and the conditions for there being one."""
        axes, target = memory_order(own_axes(self.loop, kernel), store.offset), store.offset
        start = within_row(self.loop, substitute(target, dict.fromkeys(axes, 0)))
        rest = within_row(self.loop, offset) - start
        coordinates: dict[Var, Dim] = {}
        inside, room = [rest], None
        for axis in axes:
            step = stride(target, axis)
            if step is None or not (_is_size(step) and nonnegative(step - 1)):
                raise EntangledError
            if room is not None and not nonnegative(room - step * axis.extent):
                raise EntangledError
            coordinates[axis], rest, room = rest // step, rest % step, step
            inside.append(axis.extent - 1 - coordinates[axis])
        if not _is_size(start) or is_tangled(list(coordinates.values())):
            raise EntangledError
        return coordinates, [*inside, -rest, *map(Moved(coordinates).index, store.when)]


def _depth(kernel: Kernel) -> int:
    depths: dict[s.Scalar, int] = {}
    for x in kernel.scalars():
        depths[x] = 1 + max((depths[y] for y in (*x.operands, *s.lookups(x.indices))), default=0)
    return max(depths.values(), default=0)


def _is_size(value: Dim) -> bool:
    return all(isinstance(leaf, Symbol) for leaf in leaves(value))


def without_intermediates(loop: Loop) -> Loop:
    """The loop with a body that stores only carries and results. Its carries must be swapped ones."""
    body, following = kernels_of(loop.body), {buffer for _, buffer in loop.swaps}
    inliner, kept = Inliner(loop, body), []
    for kernel in body:
        stores = tuple(x for x in kernel.stores if x.buffer in following or x.buffer not in loop.state)
        kept += [replace(kernel, stores=stores).rewritten(inliner)] if stores else []
    return replace(loop, body=tuple(kept), state=tuple(buffer for pair in loop.swaps for buffer in pair))
