"""Rewrites of loops: rows in order of length, and independent loops side by side."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from cellfuse.codegen import scalars
from cellfuse.codegen.kernels import Kernel, Loop, Step, must_follow
from cellfuse.codegen.scalars import Buffer, Substitution
from cellfuse.ir.scope import Scope, estimate
from cellfuse.ir.symbolic import Dim, Symbol, Var, bounds, minimum


def over_pieces(piece: Var, body: Sequence[Step], origins: tuple[str, ...]) -> Loop:
    """A plain counted loop, with no state and no rows."""
    time, remaining = Var("time", piece.extent), Var("remaining", piece.extent)
    return Loop(piece, time, remaining, False, (), tuple(body), (), (), None, None, origins)


def late_size(name: str, hint: int, limit: Dim) -> Symbol:
    """A size that the generated code works out for itself."""
    return Scope().symbol(name, hint, low=0, high=max(bounds(limit)[1], 1))


PART, PARTS = late_size("part", 0, 1023), Scope().symbol("parts", 1, high=1024)  # of a step shared by threads


@dataclass(frozen=True)
class Rows:
    """The rows of a loop that one thread takes. Its kernels run over the first `active` of them."""

    count: Dim
    active: Symbol
    length: Callable[[Dim], Dim] | None  # by rank: the longest come first


class _ToRanks(Substitution):
    """Stores a loop's state in order of length, so that the rows of a tile are adjacent in memory."""

    def __init__(self, variables: dict[Var, Dim], state: Sequence[Buffer], row: Var, slot: Dim) -> None:
        super().__init__(variables)
        self.state, self.row, self.slot = state, row, slot

    def access(self, buffer: Buffer, offset: Dim) -> tuple[Buffer, Dim]:
        if buffer not in self.state:
            return buffer, self.index(offset)
        share = buffer.size // self.row.extent
        return buffer, self.index(offset - self.row.expr * share) + self.slot * share


def by_rank(loop: Loop, order: Buffer | None, threads: int) -> tuple[Loop, Rows]:
    """The loop over one thread's rows. `order` lists all rows, longest first, to be dealt out in turn."""
    assert loop.row
    row, part, parts = loop.row, *((PART.expr, PARTS.expr) if threads > 1 else (0, 1))
    first = part * (loop.rows // parts) + minimum(part, loop.rows % parts)

    def row_at(rank: Dim) -> Dim:
        if order is None:
            return first + rank
        return scalars.as_index(scalars.load(order, rank * parts + part), loop.rows)

    def length_at(rank: Dim) -> Dim:
        return loop.length_of(row_at(rank))

    active = late_size("active", -(-estimate(loop.rows) // threads), loop.rows)
    rank = Var("rank", active.expr)
    variables = {row: row_at(rank.expr), **loop.clock(length_at(rank.expr), loop.step.expr)}
    change = _ToRanks(variables, loop.state, row, first + rank.expr)
    setup, body = (
        tuple(x.rewritten(change, (rank, *x.axes[1:])) for x in steps if isinstance(x, Kernel))
        for steps in (loop.setup, loop.body)
    )
    rows = Rows((loop.rows - part + parts - 1) // parts, active, length_at if loop.lengths else None)
    return replace(loop, setup=setup, body=body), rows


def side_by_side(steps: Sequence[Step], suits: Callable[[list[Loop], Loop], bool]) -> Iterator[list[Step]]:
    """Groups the loops that can run side by side, putting one off to join a later one that `suits`."""
    pending = list(steps)
    while pending:
        step = pending.pop(0)
        group = [step] if isinstance(step, Loop) else []
        position = 0
        while group and position < len(pending) and not must_follow([pending[position]], group):
            later = pending[position]
            position += 1
            if isinstance(later, Loop):
                if not suits(group, later):
                    break
                yield from ([passed] for passed in pending[: position - 1])
                group, pending, position = [*group, later], pending[position:], 0
        yield [*group] or [step]


def interleaved(loops: Sequence[Loop]) -> Loop:
    """Dense loops of one length as one loop, whose chains of dependent instructions then overlap.

    Loops over the same pieces share their `step`, and the loops inside them end up side by side.
    """
    first, body = loops[0], []
    for loop in loops:
        change = Substitution(loop.clock(loop.steps, first.step.expr) | {loop.step: first.step.expr})
        body += [step.rewritten(change) if isinstance(step, Kernel) else step for step in loop.body]
    return replace(
        first,
        setup=tuple(step for loop in loops for step in loop.setup),
        body=tuple(body),
        state=tuple(buffer for loop in loops for buffer in loop.state),
        swaps=tuple(pair for loop in loops for pair in loop.swaps),
        row=None,
        origins=tuple(dict.fromkeys(origin for loop in loops for origin in loop.origins)),
    )
