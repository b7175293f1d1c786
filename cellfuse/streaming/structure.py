"""What a graph's structure says about its state: which value takes which one's place in the next call."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import numpy as np

from cellfuse.base.concurrency import cached_property
from cellfuse.frontend.probes import Imported
from cellfuse.ir import primitives as p
from cellfuse.ir.control import Scan
from cellfuse.ir.graph import Value, following, reachable
from cellfuse.ir.symbolic import Dim
from cellfuse.streaming.cells import Cell, find_cells
from cellfuse.streaming.copies import Numbering, copied, is_copy_of_inputs, only_rounds, originals

Step = tuple[np.ndarray, np.ndarray]  # numbered elements, and those that succeed them


class Structure:
    def __init__(self, imported: Imported) -> None:
        self.graph, self.cells = imported.graph, find_cells(imported.graph)
        self._numbers = Numbering(imported.scope)
        self._inputs_behind: dict[Value, set[Value]] = {}

    def are_same(self, a: Value, b: Value) -> bool:
        if a.type != b.type or not np.array_equal(self._numbers[a], self._numbers[b]):
            return False
        ours, theirs = (set(filter(only_rounds, following([x], copied))) for x in (a, b))
        return ours == theirs

    def inputs_behind(self, value: Value) -> set[Value]:
        if value not in self._inputs_behind:
            found = {x.outputs[0] for x in reachable([value]) if isinstance(x.op, p.Parameter)}
            self._inputs_behind[value] = found
        return self._inputs_behind[value]

    def starts_a_cell(self, parameter: Value) -> bool:
        return any(parameter in originals(start) for cell in self.cells for start in cell.memory)

    def is_record(self, value: Value) -> bool:
        """Whether the value is taken from a loop's record: an output that it stacks step by step."""
        return any(isinstance(x.op, Scan) and x.index >= x.op.carry_count for x in originals(value))

    def succeeds(self, result: Value, parameter: Value) -> bool:
        """Whether cells and caches take every element of the parameter to its own place in the result."""
        reached, wanted = self._numbers[parameter].flatten(), self._numbers[result].ravel()
        if reached.size != wanted.size:
            return False
        has_arrived = np.zeros(reached.shape, bool)
        for old, new in self._steps:
            places = np.searchsorted(old, reached).clip(max=old.size - 1)
            moves = old[places] == reached
            reached[moves] = new[places[moves]]
            has_arrived |= moves & (reached == wanted)
        return bool(has_arrived.size and has_arrived.all())

    def restarting(self, unfed: Collection[Value] = ()) -> list[Cell]:
        """The cells with memory that starts from constants, or from a copy of the `unfed` parameters."""

        def restarts(start: Value) -> bool:
            return not self.inputs_behind(start) or all(x in unfed for x in originals(start))

        return [cell for cell in self.cells if any(map(restarts, cell.memory))]

    @cached_property
    def _steps(self) -> list[Step]:
        """The updates of all cells and caches in the order in which they run, each sorted by old number."""
        carries = [carry for cell in self.cells for carry in cell.carries]
        steps = [(self._numbers[start], self._numbers[end]) for start, end in carries]
        steps = [(old.ravel(), new.ravel()) for old, new in [*steps, *self._shifts()]]
        orders = [(old, new, np.argsort(old)) for old, new in steps if old.size == new.size > 0]
        return [(old[order], new[order]) for old, new, order in orders]

    def _shifts(self) -> Iterator[Step]:
        """The updates of caches. A cache is joined to newer data and used, and its oldest part is dropped."""
        readers: dict[Value, list[Value]] = {}
        for value in (x for node in self.graph.nodes for x in node.outputs[:1] if not copied(x)):
            for joined in following(value.inputs, copied):
                if isinstance(joined.op, p.Concat):
                    readers.setdefault(joined, []).append(value)
        for joined, values in readers.items():
            for end in (0, -1):  # where the oldest data is
                if is_copy_of_inputs(joined.inputs[end]):
                    yield from self._shift(joined, end, values)

    def _shift(self, joined: Value, end: int, readers: list[Value]) -> Iterator[Step]:
        assert isinstance(joined.op, p.Concat)
        axis, cache = joined.op.axis, joined.inputs[end]

        def oldest_first(value: Value) -> np.ndarray:
            return np.moveaxis(self._numbers[value], axis, 0)[:: -1 if end else 1]

        old, whole = oldest_first(cache), oldest_first(joined)
        added = len(whole) - len(old)
        is_cut_first = isinstance(cache.op, p.Slice) and cache.inputs[0].type == joined.type
        if is_cut_first and np.array_equal(oldest_first(cache.inputs[0])[added:], old):
            yield oldest_first(cache.inputs[0]), whole
        # A cache that is replaced whole looks like data, unless a window needs exactly its length.
        elif added < len(old) or any(_looks_back(x, joined.shape[axis], len(old)) for x in readers):
            yield old, whole[added:]


def one_step_cells(imported: Imported) -> list[str]:
    """The origins of the cells that take one step from a constant state."""
    return list(dict.fromkeys(x.origin for x in Structure(imported).restarting() if x.steps == 1))


def forgetful_cells(imported: Imported) -> list[str]:
    """A warning for each of the `one_step_cells`."""
    return [
        f"{origin} takes one step from a constant state, so it forgets every earlier call. "
        "Fix: give it whole sequences, or export its state as an input and an output."
        for origin in one_step_cells(imported)
    ]


def _looks_back(reader: Value, length: Dim, steps: int) -> bool:
    """Whether the reader has a window, along an axis of this length, that needs so many earlier steps."""
    if not isinstance(reader.op, p.Conv | p.ReduceWindow):
        return False
    axes = zip(reversed(reader.op.windows), reversed(reader.inputs[0].shape), strict=False)
    return any(size == length and steps in (x.reach - 1, x.reach - x.stride) for x, size in axes)
