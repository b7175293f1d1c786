"""Cuts a graph into segments while it is being traced. A segment ends where a size is computed from data.

It has to run before the trace can go on, so it hands on whatever the frontend may still ask for.
A value that was not foreseen is computed again, so the foresight decides the speed but never the result.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import cellfuse.ir.passes  # noqa: F401 (before its modules, or threads that import at once can deadlock)
from cellfuse.ir import closure, ops
from cellfuse.ir.graph import Graph, Node, Value, watermark
from cellfuse.ir.passes.rewriting import merging
from cellfuse.ir.primitives import Conv, Dot, Parameter
from cellfuse.ir.scope import Scope, forced_sizes
from cellfuse.ir.substitution import with_sizes
from cellfuse.ir.transforms.reroll import rerolled

Name = Any  # an input's name, or the number of a value that is handed on


@dataclass(frozen=True, eq=False)
class Segment:
    """A part of a graph, compiled on its own. It takes all the inputs, and the values handed on to it.

    Unless it is the last, its first result holds the computed sizes, and the others are handed on.
    """

    graph: Graph
    position: int
    takes: tuple[Name, ...]
    makes: tuple[Name, ...] = ()
    drops: tuple[Name, ...] = ()  # which no later segment takes
    is_last: bool = True


def is_heavy(node: Node) -> bool:
    return bool(node.op.bodies) or isinstance(node.op, Dot | Conv)


@dataclass(frozen=True)
class Cutter:
    """The state between two segments. Values that compute the same are one value here."""

    scope: Scope
    held: Mapping[Value, int] = field(default_factory=dict)  # what has been handed on, with its name
    position: int = 0
    next_name: int = 0
    merged: Any = field(default_factory=merging)
    ended: int = -1  # the watermark of the last cut. Older nodes must stay, for `held` to be found among them
    known: Sequence[Value] = ()  # constants, any of which may be an unrolled loop's first state

    def last(self, graph: Graph) -> Segment:
        """The segment that gives the graph's results."""
        results = self.merged(graph.results)
        return Segment(self._graph(graph.parameters, results), self.position, self._names(graph.parameters))

    def cut(self, inputs: Sequence[Value], numbers: Value, live: Iterable[Value]) -> tuple[Segment, Cutter]:
        """The segment that computes `numbers`, and the state after it. Only `live` will be needed later."""
        numbers, *live = self.merged([numbers, *live])
        costly = self._costly(closure.cut([numbers], self.held.__contains__)[0])
        _, needed = closure.cut(live, lambda x: x in self.held or x.node in costly)
        new, kept = (
            [x for x in needed if x not in self.held],
            {x: self.held[x] for x in needed if x in self.held},
        )
        made = {value: self.next_name + n for n, value in enumerate(new)}
        dropped = tuple(name for value, name in self.held.items() if value not in kept)
        graph, names = self._graph(inputs, [numbers, *new]), self._names(inputs)
        segment = Segment(graph, self.position, names, tuple(made.values()), dropped, is_last=False)
        return segment, Cutter(
            self.scope, kept | made, self.position + 1, self.next_name + len(new), self.merged, watermark()
        )

    def _costly(self, nodes: Sequence[Node]) -> set[Node]:
        """The nodes worth handing on. Views and index arithmetic are better seen through by each reader."""
        data: set[Node] = set()
        for node in nodes:
            from_data = any(x.node in data or x in self.held for x in node.inputs)
            if from_data or isinstance(node.op, Parameter) or is_heavy(node):
                data.add(node)
        return {node for node in data if not isinstance(node.op, (Parameter, *closure.FREE))}

    def _names(self, inputs: Sequence[Value]) -> tuple[Name, ...]:
        return *(x.op.name for x in inputs if isinstance(x.op, Parameter)), *self.held.values()

    def _graph(self, inputs: Sequence[Value], results: Sequence[Value]) -> Graph:
        """Sizes that the guards tie together become one, since tracing again would compile twice."""
        given = {value: ops.parameter(value.type) for value in self.held}
        nodes, _ = closure.cut(results, given.__contains__)
        images = closure.rebuild(nodes, dict(given)) if given else {}
        rolled = rerolled([images.get(x, x) for x in results], known=self.known)
        graph = Graph((*inputs, *given.values()), tuple(rolled))
        forced = forced_sizes(self.scope.guards, self.scope.symbols)
        return with_sizes(graph, forced) if forced else graph
