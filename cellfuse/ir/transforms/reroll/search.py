"""Choosing where to look for a repeated step, and which of those found become loops."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from cellfuse.ir.graph import Value
from cellfuse.ir.scope import estimate
from cellfuse.ir.transforms.reroll.matching import Matcher, Repetition
from cellfuse.ir.transforms.reroll.numbering import Numbering
from cellfuse.ir.transforms.reroll.step import POINTWISE, Guesser, NeedsLaterStep, Step
from cellfuse.ir.walks import reached_from

MIN_STEPS = 8
MIN_LIGHT_STEPS = 64  # where the state meets only pointwise ops, which also compile quickly

_FEWEST_ALIKE = MIN_STEPS - 2  # the first step may look different, and the last leave its carries unused
_MOST_USES = 4  # of one weight in one step, as in a Runge-Kutta step
_LOOKS_PER_NODE = 32
_LARGEST_LIGHT_STATE = 1024  # elements, which a loop writes and reads again in every step


class Place(NamedTuple):
    """Where a loop computes one of the graph's values."""

    repetition: Repetition
    value: Value  # of its step
    time: int


class Search:
    """Finds loops that do not overlap, and of which no two need each other's results."""

    def __init__(self, graph: Numbering, known: Collection[object]) -> None:
        self.graph, self.places, size = graph, dict[Value, Place](), len(graph.kinds)
        self._guesser = Guesser(graph, self.places, 2 * size // MIN_STEPS, _LOOKS_PER_NODE * size)
        self._matcher = Matcher(graph, self.places, known)
        self._matched: set[Value] = set()  # what the loops compute, whether or not they take it over
        self._oldest: int | None = None  # the serial of the first node that a loop has taken over

    def run(self) -> dict[Value, Place]:
        """Starts from the latest values, so that a loop has all that its steps do."""
        joins = [x for x in reversed(self.graph.joins.values()) if len(x) >= MIN_STEPS]
        stacks = [[piece.value for piece in pieces] for pieces in joins]
        groups = sorted(self.graph.lookalikes(_FEWEST_ALIKE), key=lambda x: -x[-1].node.serial)
        count = -1
        while count < (count := len(self.places)):  # a layer has to wait for both directions below it
            for stack in stacks:
                self._search(stack, is_stacked=True)
                self._search(stack[::-1], is_stacked=True)
            for group in groups:
                self._search([x for x in group if x not in self._matched], is_stacked=False)
        for stack in stacks if self.places else ():
            self._search(stack, is_stacked=True, has_carries=False)
        return self.places

    def _search(self, values: Sequence[Value], is_stacked: bool, has_carries: bool = True) -> None:
        end, jump = len(values), 1
        with suppress(NeedsLaterStep):
            while end >= (MIN_STEPS if is_stacked else _FEWEST_ALIKE):
                if values[end - 1] in self._matched and (values[end - 1] in self.places or not is_stacked):
                    end -= 1
                elif found := self._repetition(values[:end], is_stacked, has_carries):
                    self._adopt(found)
                    end, jump = end - 1, 1
                else:
                    end, jump = end - jump, 2 * jump

    def _repetition(self, values: Sequence[Value], is_stacked: bool, has_carries: bool) -> Repetition | None:
        for counterpart in values[-2::-1][: 1 if is_stacked else _MOST_USES]:
            step = self._guesser.step(values[-1], counterpart, has_carries)
            if not step or step.has_own_weights:
                continue
            if not has_carries and self._matched.isdisjoint([*step.xs.values(), *values[-1].inputs]):
                continue  # it has nothing to do with any loop
            if not is_stacked and step.result.node not in step.leading_to(step.carries.values()):
                continue
            least = self._least_steps(step, is_stacked)
            found = self._matcher.repetition(step, values, is_stacked, least)
            self._guesser.spare -= len(found.matches) * len(step.nodes)
            if len(found.matches) >= least:
                return found
            if 2 * len(found.matches) >= MIN_STEPS:  # its other values would lead to the same short loop
                self._matched.update(found.computed())
        return None

    def _least_steps(self, step: Step, is_stacked: bool) -> float:
        """How many make a loop pay. Unrolled, a chain of pointwise ops is one kernel that stores no state."""
        costly = {node.outputs[0] for node in step.nodes if not isinstance(node.op, POINTWISE)}
        if any(x in self.places for x in step.xs.values()) or not step.carries:
            return MIN_STEPS
        if costly and (is_stacked or not costly.isdisjoint(step.recurrent)):
            return MIN_STEPS
        is_large = sum(estimate(x.size) for x in step.carries) > _LARGEST_LIGHT_STATE
        if step.has_windows or (is_large and not costly):
            return math.inf
        return MIN_LIGHT_STEPS

    def _adopt(self, found: Repetition) -> None:
        """Notes what a loop computes, unless it would need one of its own results before it starts."""
        places = {x: Place(found, value, time) for x, value, time in found.results() if x not in self.places}
        oldest = min(x.node.serial for x in places)
        oldest = oldest if self._oldest is None else min(oldest, self._oldest)

        def needs(item: Value | Repetition) -> Iterable[Value | Repetition]:
            if isinstance(item, Repetition):
                return item.inputs
            if item in self.places:
                return [self.places[item].repetition]
            return self.graph.operands.get(item.node, ()) if item.node.serial > oldest else ()

        before: set[Value | Repetition] = reached_from([found], needs)
        self._guesser.spare -= len(before) // _LOOKS_PER_NODE
        if not before.isdisjoint(places):
            raise NeedsLaterStep
        self.places.update(places)
        self._matched.update(found.computed())
        self._oldest = oldest
