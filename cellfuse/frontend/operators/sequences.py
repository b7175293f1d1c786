"""The Sequence operators. A sequence exists only during the import: the IR sees its tensors."""

from __future__ import annotations

from collections.abc import Sequence

from cellfuse import limits
from cellfuse.frontend.body import TensorList
from cellfuse.frontend.operators.pointwise import as_one_number
from cellfuse.frontend.operators.shapes import checked_shape
from cellfuse.frontend.probes import Prober
from cellfuse.frontend.table import DType, Flag, Int, lowering, only
from cellfuse.ir import ops, scope
from cellfuse.ir.folding import as_array, sizes
from cellfuse.ir.graph import FLOAT32, Value
from cellfuse.ir.primitives import require
from cellfuse.ir.symbolic import total


def _items(sequence: TensorList) -> list[Value]:
    counts = [scope.specialise(piece.shape[0]) for piece in sequence.pieces]
    if sum(counts) > limits.MAX_ITEMS:
        fix = "export it with one tensor in place of the list"
        raise limits.exceeded("a sequence that has to be taken apart", f"{limits.MAX_ITEMS:,} tensors", fix)
    return [
        ops.index_axis(x, 0, k)
        for x, count in zip(sequence.pieces, counts, strict=True)
        for k in range(count)
    ]


def _pieces(items: Sequence[Value]) -> tuple[Value, ...]:
    return tuple(ops.unsqueeze(item, 0) for item in items)


def _check_position(position: int, count: int, last: int) -> None:
    require(-count <= position <= last, f"position {position} is outside a sequence of {count} tensors")


@lowering("SequenceEmpty")
def empty(*, dtype: DType = FLOAT32) -> TensorList:
    return TensorList(dtype)


@lowering("SequenceConstruct", keeps_halves=True)
def construct(*items: Value) -> TensorList:
    return TensorList(items[0].dtype, _pieces(items))


@lowering("SequenceLength")
def length(sequence: TensorList) -> Value:
    return sizes(total(piece.shape[0] for piece in sequence.pieces))


def extend(sequence: TensorList, stacked: Value) -> TensorList:
    require(stacked.dtype == sequence.dtype, f"cannot add {stacked.dtype} to a sequence of {sequence.dtype}")
    return sequence if stacked.shape[0] == 0 else TensorList(sequence.dtype, (*sequence.pieces, stacked))


@lowering("SequenceInsert", keeps_halves=True)
def insert(sequence: TensorList, item: Value, position: Int | None = None) -> TensorList:
    appended = extend(sequence, ops.unsqueeze(item, 0))
    if position is None:
        return appended
    items = _items(sequence)
    _check_position(position, len(items), len(items))
    items.insert(position, item)
    return TensorList(sequence.dtype, _pieces(items))


@lowering("SequenceErase", keeps_halves=True)
def erase(sequence: TensorList, position: Int = -1) -> TensorList:
    items = _items(sequence)
    _check_position(position, len(items), len(items) - 1)
    del items[position]
    return TensorList(sequence.dtype, _pieces(items))


@lowering("SequenceAt", keeps_halves=True)
def item_at(sequence: TensorList, position: Value, *, prober: Prober) -> Value:
    pieces, position = sequence.pieces, as_one_number(position, "the position")
    symbolic = not all(isinstance(piece.shape[0], int) for piece in pieces)
    if len({piece.shape[1:] for piece in pieces}) == 1 and (
        symbolic or len(pieces) == 1 or as_array(position) is None
    ):
        stacked = ops.concat(pieces, 0)
        return ops.gather(stacked, [ops.checked_index(position, stacked.shape[0])])
    items, number = _items(sequence), only(prober.ints(position))
    _check_position(number, len(items), len(items) - 1)
    return items[number]


def join_items(stacked: Value, axis: int) -> Value:
    """Concatenates along their own `axis` the items that are stacked on the first axis."""
    count, *shape = stacked.shape
    axis = ops.axis_index(axis, len(shape))
    shape[axis] = shape[axis] * count
    return ops.reshape(ops.move_axis(stacked, 0, axis), shape)


@lowering("ConcatFromSequence", keeps_halves=True)
def concatenate(sequence: TensorList, *, axis: int, new_axis: Flag = 0) -> Value:
    require(bool(sequence.pieces), "the sequence is empty, so the result has no shape")
    return ops.concat(
        [ops.move_axis(x, 0, axis) if new_axis else join_items(x, axis) for x in sequence.pieces], axis
    )


@lowering("SplitToSequence", keeps_halves=True)
def split(
    x: Value, split: Value | None = None, *, axis: int = 0, keepdims: Flag = 1, prober: Prober
) -> TensorList:
    axis = ops.axis_index(axis, x.rank)
    if split is not None and split.rank:
        return TensorList(x.dtype, _pieces(ops.split(x, checked_shape(prober.dims(split)), axis)))
    part = 1 if split is None else only(prober.ints(split))
    if part == 1 and not keepdims:  # the standard ignores keepdims beside a split, but PyTorch relies on it
        return extend(TensorList(x.dtype), ops.move_axis(x, axis, 0))
    require(part > 0, f"cannot split into parts of {part}")
    count, rest = checked_shape([x.shape[axis] // part, x.shape[axis] % part])
    whole = ops.reshape(
        ops.slice_axis(x, axis, 0, count * part), (*x.shape[:axis], count, part, *x.shape[axis + 1 :])
    )
    sequence = extend(TensorList(x.dtype), ops.move_axis(whole, axis, 0))
    return sequence if rest == 0 else insert(sequence, ops.slice_axis(x, axis, count * part, rest))
