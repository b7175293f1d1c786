"""NumPy's indexing of traced arrays."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from cellfuse.errors import InputError
from cellfuse.frontend.operators import indexing, slicing
from cellfuse.frontend.python import trees
from cellfuse.frontend.python.array import (
    NeedsContentsError,
    TracedArray,
    implements,
    is_array,
    value_of,
    widened,
)
from cellfuse.frontend.python.sizes import to_size
from cellfuse.frontend.python.trace import current
from cellfuse.frontend.python.ufuncs import promoted
from cellfuse.ir import ops, scope
from cellfuse.ir.folding import as_sizes
from cellfuse.ir.graph import BOOL, INT64, Value
from cellfuse.ir.primitives import require
from cellfuse.ir.symbolic import Dim


def _sliced(x: Value, axis: int, item: slice) -> Value:
    length, step = x.shape[axis], 1 if item.step is None else scope.specialise(to_size(item.step))
    require(step != 0, "a slice's step cannot be 0")
    start = (0 if step > 0 else -1) if item.start is None else to_size(item.start)
    stop = (length if step > 0 else -length - 1) if item.stop is None else to_size(item.stop)
    if step < 0 and not scope.at_least(start + length, 0):  # where ONNX would begin at the first element
        return ops.slice_axis(x, axis, 0, 0)
    return slicing.slice_(x, [start], [stop], [axis], [step])


def _position(index: Value, length: Dim) -> Dim | None:
    """Of an integer that is known from sizes alone."""
    if index.rank or (known := as_sizes(index)) is None:
        return None
    position = known.item() if scope.at_least(known.item(), 0) else known.item() + length
    fits = scope.at_least(position, 0) and scope.at_least(length, position + 1)
    require(fits, f"the index {known.item()} is outside an axis of {length}")
    return position


def _is_plain(item: Any) -> bool:
    return isinstance(item, np.ndarray | list | tuple) and not any(
        isinstance(leaf, TracedArray) for leaf in trees.flatten(item)[0]
    )


def _true_coordinates(mask: Value) -> list[Value]:
    trace = current()
    if not trace.prober.can_probe(mask := trace.actual(mask)):
        raise NeedsContentsError(
            "a mask that changes with a scan's steps cannot select, for each step would have other sizes. "
            "Fix: use np.where(mask, x, 0)."
        )
    return indexing.true_coordinates(mask, trace.prober.count(mask))


def _items(index: Any, x: Value) -> list[Any]:
    """None, slices, integer values and one ellipsis. A mask becomes its positions."""
    items: list[Any] = []
    masks: list[tuple[int, tuple[Dim, ...]]] = []
    for item in index if isinstance(index, tuple) else [index]:
        if item is None or item is ... or isinstance(item, slice):
            items.append(item)
        elif _is_plain(item) and (mask := np.asarray(item)).dtype == BOOL and mask.ndim:
            masks.append((len(items), mask.shape))
            items += map(value_of, mask.nonzero())
        elif isinstance(item, np.integer) or (isinstance(item, list) and not item):
            items.append(value_of(int(item) if isinstance(item, np.integer) else np.zeros(0, INT64)))
        else:
            require(
                is_array(item) or isinstance(item, TracedArray | int | list | tuple | range),
                f"{item!r} is no index",
            )
            value = value_of(item)
            if value.dtype == BOOL and value.rank:
                masks.append((len(items), value.shape))
                items += _true_coordinates(value)
            else:
                items.append(value)
    for value in (item for item in items if isinstance(item, Value)):
        require(value.dtype.kind in "iu", f"an index must be an integer, not {value.dtype}")
    used = sum(item is not None and item is not ... for item in items)
    require(used <= x.rank and items.count(...) <= 1, f"{used} indices are too many for {x.type}")
    items += [] if ... in items else [...]
    for at, shape in masks:
        first = sum(x.rank - used if item is ... else item is not None for item in items[:at])
        fits = scope.same_shape(shape, x.shape[first : first + len(shape)])
        require(fits, f"a mask of {list(shape)} does not fit {x.type} from axis {first}")
    return items


def _selected(x: Value, items: list[Any]) -> Value:
    places = [n for n, item in enumerate(items) if isinstance(item, Value)]
    has_arrays = any(items[n].rank for n in places)
    skipped = x.rank - sum(item is not None and item is not ... for item in items)
    picks: dict[int, Value] = {}
    axis = 0
    for item in items:
        if item is ...:
            axis += skipped
            continue
        if item is None:
            x = ops.unsqueeze(x, axis)
        elif isinstance(item, slice):
            x = _sliced(x, axis, item)
        elif has_arrays:
            _position(item, x.shape[axis])  # which checks an integer even if nothing is selected
            picks[axis] = item
        else:
            position = _position(item, x.shape[axis])
            x = indexing.gather(x, item, axis=axis) if position is None else ops.index_axis(x, axis, position)
            continue
        axis += 1
    if len(picks) < 2:
        return indexing.gather(x, picks[min(picks)], axis=min(picks)) if picks else x
    checked = [ops.checked_index(item, x.shape[axis]) for axis, item in picks.items()]
    if places[-1] - places[0] < len(places):
        return ops.gather(x, checked, min(picks))
    # Arrays of indices with something between them put their axes first.
    return ops.gather(ops.transpose(x, [*picks, *(a for a in range(x.rank) if a not in picks)]), checked)


@implements("getitem")
def getitem(x: TracedArray, index: Any) -> TracedArray:
    return TracedArray(_selected(x.value, _items(index, x.value)))


@implements("at")
@dataclass(frozen=True)
class Updater:
    array: TracedArray
    index: Any = ()

    def __getitem__(self, index: Any) -> Updater:
        return Updater(self.array, index)

    def set(self, values: Any) -> TracedArray:
        """As `x[index] = values` does to a copy. Where an index is repeated, the last value counts."""
        x = self.array.value
        if isinstance(values, list | tuple) and _is_plain(values):
            values = np.array(values, x.dtype)  # which refuses a number that does not fit
        return TracedArray(_scattered(x, _items(self.index, x), value_of(values, x.dtype), None))

    def add(self, values: Any) -> TracedArray:
        """As `x[index] += values` does to a copy, except that an index that is repeated adds each time."""
        x, terms = self.array.value, promoted([self.array, values])[1]
        if not np.can_cast(widened(terms).dtype, widened(x).dtype, "same_kind"):
            raise InputError(
                f"{terms.dtype} cannot be added into an array of {x.dtype}. Fix: convert one with astype."
            )
        items, wide = _items(self.index, x), INT64 if x.dtype == BOOL else widened(x).dtype
        terms = ops.cast(terms, wide)
        if wide != x.dtype and _picks_each_once(items):  # only the selection need be widened
            old = ops.cast(_selected(x, items), wide)
            sums = old + ops.broadcast(terms, old.shape)
            return TracedArray(_scattered(x, items, ops.cast(sums, x.dtype), None))
        return TracedArray(ops.cast(_scattered(ops.cast(x, wide), items, terms, "add"), x.dtype))


def _picks_each_once(items: list[Any]) -> bool:
    return all(item.size == 1 for item in items if isinstance(item, Value))


def _one_row(x: Value, items: list[Any]) -> tuple[int, int] | None:
    """The axis and the position, if the index is a fixed number among whole axes, as in `ys[:, t]`."""
    match [(n, item) for n, item in enumerate(items) if item is not ... and item != slice(None)]:
        case [(n, Value() as item)]:
            axis = n if ... not in items[:n] else n + x.rank - len(items)
            position = _position(item, x.shape[axis])
            return (axis, position) if isinstance(position, int) else None
    return None


def _scattered(x: Value, items: list[Any], updates: Value, function: str | None) -> Value:
    positions = _selected(ops.reshape(ops.iota(x.size), x.shape), items)
    if function is None:  # NumPy drops leading axes of size 1 from what it assigns
        updates = ops.squeeze(updates, range(updates.rank - positions.rank))
    updates, flat = ops.broadcast(updates, positions.shape), ops.reshape(x, [x.size])
    if function is None and (row := _one_row(x, items)):
        return ops.replace_slice(x, *row, ops.unsqueeze(updates, row[0]))
    return ops.reshape(ops.scatter(flat, [positions], updates, 0, function, _picks_each_once(items)), x.shape)
