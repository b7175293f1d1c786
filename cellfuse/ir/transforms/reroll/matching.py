"""Comparing a guessed step with the graph's nodes. A loop stands only for steps that match exactly."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Container, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from cellfuse.ir import closure, ops
from cellfuse.ir.folding import apply, as_array
from cellfuse.ir.graph import Node, Value, behind
from cellfuse.ir.passes.arithmetic import drop_neutral
from cellfuse.ir.primitives import Sizes, View
from cellfuse.ir.transforms.reroll.numbering import Numbering
from cellfuse.ir.transforms.reroll.step import Step, copied

Match: TypeAlias = "dict[Value, Value]"  # the graph's value for each of a step's
Roots: TypeAlias = Sequence[tuple[Value, Value]]

_MOST_FIRST_STATES = 64  # that are tried for a first step
_MOST_CONSTANTS = 4  # that are tried for one carry


@dataclass(frozen=True, eq=False)
class Repetition:
    """A step, and the graph's values each time that it is taken, in order."""

    step: Step
    matches: list[Match]

    def column(self, value: Value) -> list[Value]:
        return [match[value] for match in self.matches]

    @property
    def initial(self) -> list[Value]:
        return [self.matches[0][carry] for carry in self.step.carries]

    @property
    def inputs(self) -> list[Value]:
        return [*self.step.shared, *self.initial, *(x for name in self.step.xs for x in self.column(name))]

    def computed(self) -> Iterator[Value]:
        """The graph's values that the steps compute."""
        own = [x for node in self.step.nodes for x in node.outputs]
        return (match[x] for match in self.matches for x in own if x in match)

    def results(self) -> Iterator[tuple[Value, Value, int]]:
        """The graph's values that the loop takes over, each with the step's value for it and the time.

        What needs no carry is left to the graph as well, since another loop may need it too.
        """
        step = self.step
        own = [x for node in step.nodes for x in node.outputs if x in step.recurrent or x is step.result]
        for time, match in enumerate(self.matches):
            yield from ((match[x], x, time) for x in own if x in match)


class Matcher:
    """A first state may have been any constant in `known`, before folding changed the step that used it."""

    def __init__(self, graph: Numbering, rolled: Container[Value], known: Collection[object]) -> None:
        self.graph, self.rolled, self.known = graph, rolled, known

    def repetition(self, step: Step, results: Sequence[Value], is_stacked: bool, least: float) -> Repetition:
        """As many steps as match, going back from the one that gives the last of `results`.

        If they are stacked, each step has to give the one before. If not, the carries alone lead back.
        """
        kinds = [(node, self.graph.kind(node)) for node in reversed(step.nodes)]
        matches: list[Match] = []
        while not is_stacked or len(matches) < len(results):
            roots = [(step.result, results[-1 - len(matches)])] if is_stacked or not matches else []
            roots += [(new, matches[-1][old]) for old, new in step.carries.items() if matches]
            match = self._match(step, kinds, roots)
            if match and self._is_complete(step, match):
                matches.append(match)
                continue
            if len(matches) + 1 >= least and step.carries and (match := self._first_step(step, roots)):
                matches.append(match)
            break
        for node, kind in reversed(kinds) if matches else ():  # the last step's carries may be used too
            operands = tuple(matches[0].get(x, x) for x in node.inputs)
            if node.outputs[0] not in matches[0] and (made := self.graph.made.get((kind, operands))):
                matches[0].update(zip(node.outputs, made.outputs, strict=True))
        return Repetition(step, matches[::-1])

    def _match(self, step: Step, kinds: Sequence[tuple[Node, int]], roots: Roots) -> Match | None:
        graph, match = self.graph, {x: x for x in step.shared}
        if any(match.setdefault(ours, theirs) is not theirs for ours, theirs in roots):
            return None
        for node, kind in kinds:
            found = match.get(node.outputs[0]) or next(filter(None, map(match.get, node.outputs)), None)
            if found is None:
                continue
            if graph.kinds.get(found.node) != kind or found in self.rolled:
                return None
            ours, theirs = node.outputs + node.inputs, found.node.outputs + graph.operands[found.node]
            if tuple(map(match.setdefault, ours, theirs)) != theirs or len(ours) != len(theirs):
                return None
        return match

    def _is_complete(self, step: Step, match: Match) -> bool:
        """Whether every parameter has a value of its type, and each x is an input like that in the guess."""
        if any(x not in match or match[x].type != x.type for x in (*step.carries, *step.xs)):
            return False
        graph = self.graph
        return all(
            example in self.rolled
            or (
                graph.source(match[x]) is source
                if (source := graph.source(example))
                else graph.is_given(match[x])
            )
            for x, example in step.xs.items()
        )

    def _first_step(self, step: Step, roots: Roots) -> Match | None:
        """Looks for a constant state from which the step folds to just what the graph computes."""
        choices = itertools.product(*map(self._first_states, step.carries))
        for states in itertools.islice(choices, _MOST_FIRST_STATES):
            given = {carry: x for carry, x in zip(step.carries, states, strict=True) if x}
            changed = step.following(given)
            for build in (_folded, _simplified) if given else ():
                images = closure.rebuild(
                    [x for x in step.nodes if x.outputs[0] in changed], dict(given), build
                )
                match = self._folded_match(step, images, roots)
                if match is not None and self._is_complete(step, match | given):
                    return match | given
        return None

    def _first_states(self, carry: Value) -> list[Value | None]:
        """Zeros, none for a state that is not constant, and constants of the right type."""
        alike = (x for x in self.known if isinstance(x, Value) and x.type == carry.type)
        arrays = {array.tobytes(): x for x in alike if (array := as_array(x)) is not None and array.any()}
        return [ops.full(carry.shape, 0, carry.dtype), None, *list(arrays.values())[:_MOST_CONSTANTS]]

    def _folded_match(self, step: Step, images: Match, roots: Roots) -> Match | None:
        folded = [(images.get(ours, ours), theirs) for ours, theirs in roots]
        nodes, ends = closure.cut(
            [ours for ours, _ in folded],
            lambda x: x in step.shared or x in step.carries or x in step.xs or as_array(x) is not None,
        )
        match = self._match(step, [(node, self.graph.kind(node)) for node in reversed(nodes)], folded)
        if match is None:
            return None
        for end in ends:
            if (ours := as_array(end)) is not None and end not in step.shared:
                theirs = as_array(found := match.pop(end))
                if theirs is None or found.type != end.type or not np.array_equal(ours, theirs):
                    return None
        pairs = ((x, images.get(x, x)) for node in step.nodes for x in node.outputs)
        computed = {x: match[y] for x, y in pairs if y in match and y not in ends}
        return computed | {x: match[x] for x in (*step.carries, *step.xs) if x in match}


def _folded(node: Node, operands: Sequence[Value]) -> Sequence[Value]:
    """Leaves sizes alone, since a mere guess must not cost a guard."""
    has_sizes = any(isinstance(behind(x, View).op, Sizes) for x in operands)
    return copied(node, operands) if has_sizes else apply(node.op, operands)


def _simplified(node: Node, operands: Sequence[Value]) -> Sequence[Value]:
    """Also drops `+ 0` and the like, as some exporters do."""
    results = _folded(node, operands)
    simpler = drop_neutral.function(results[0], {}) if results else None
    return [simpler] if isinstance(simpler, Value) else results
