"""Rules that remove copies: a concat or a scatter is stored, where a slice costs nothing. All are exact."""

from __future__ import annotations

from cellfuse.ir import ops
from cellfuse.ir import primitives as p
from cellfuse.ir.folding import as_scalar
from cellfuse.ir.graph import Value
from cellfuse.ir.passes.rewriting import Replacement, Uses, rule
from cellfuse.ir.passes.views import Range, ranges, take
from cellfuse.ir.symbolic import Dim, nonnegative

_MOST_OPENED = 64  # pieces of an inner concat, or appending one at a time would take quadratic time


def _overlap(part: Range, offset: Dim, size: Dim) -> Range | None:
    """What `part` takes of the piece at `offset`, in the piece's terms. None if that cannot be proved."""
    start = part.start - offset
    end = start + (part.size - 1) * part.step
    low, high = (start, end) if part.step > 0 else (end, start)
    if nonnegative(-high - 1) or nonnegative(low - size):
        return Range(0, 0)
    if nonnegative(low) and nonnegative(size - 1 - high):
        return Range(start, part.size, part.step)
    first = start if nonnegative(start) else 0 if nonnegative(-start) else None
    last = end if nonnegative(size - 1 - end) else size - 1 if nonnegative(end - size + 1) else None
    if part.step != 1 or first is None or last is None or not nonnegative(last - first + 1):
        return None
    return Range(first, last - first + 1)


@rule(p.Slice)
def slice_of_concat(value: Value, uses: Uses) -> Replacement:
    """Slices a concat's pieces and not the whole, if that leaves one out or nothing else needs the whole."""
    (whole,) = value.inputs
    if not isinstance(whole.op, p.Concat) or value.size == 0:
        return None
    axis, parts = whole.op.axis, ranges(value)
    wanted = parts.get(axis, Range(0, whole.shape[axis]))
    kept: list[tuple[Value, Range]] = []
    for piece, offset in whole.op.starts(whole.inputs):
        overlap = _overlap(wanted, offset, piece.shape[axis])
        if overlap is None:
            return None
        if overlap.size != 0:
            kept.append((piece, overlap))
    if not kept or (len(kept) == len(whole.inputs) and uses[whole] > 1):
        return None
    return ops.concat([take(piece, parts | {axis: overlap}) for piece, overlap in kept], axis)


def _joined(a: Value, b: Value, axis: int) -> Value | None:
    """One value for two neighbours in a concat, if they are neighbours in another tensor too."""
    if not isinstance(a.op, p.Slice) or not isinstance(b.op, p.Slice) or a.inputs != b.inputs:
        return None
    left, right = ranges(a), ranges(b)
    first, second = left.pop(axis, None), right.pop(axis, None)
    if first is None or second is None or left != right or (first.step, second.step) != (1, 1):
        return None
    if first.start + first.size != second.start:
        return None
    return take(a.inputs[0], left | {axis: Range(first.start, first.size + second.size)})


@rule(p.Concat)
def tidy_concat(value: Value, uses: Uses) -> Replacement:
    """Drops empty pieces, opens inner concats, and joins slices that were cut apart."""
    assert isinstance(value.op, p.Concat)
    axis = value.op.axis
    pieces: list[Value] = []
    for outer in value.inputs:
        opens = outer.op == value.op and uses[outer] <= 1 and len(outer.inputs) < _MOST_OPENED
        for piece in outer.inputs if opens else [outer]:
            if pieces and (joined := _joined(pieces[-1], piece, axis)):
                pieces[-1] = joined
            elif piece.shape[axis] != 0:
                pieces.append(piece)
    if not pieces:
        return value.inputs[0]
    fills = {None if (fill := as_scalar(piece)) is None else fill.tobytes() for piece in pieces}
    if len(fills) == 1 and None not in fills:
        return ops.full(value.shape, as_scalar(pieces[0]), value.dtype)
    return ops.concat(pieces, axis) if len(pieces) == 1 or tuple(pieces) != value.inputs else None


RULES = [slice_of_concat, tidy_concat]
