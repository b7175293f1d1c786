"""Applying local rules until none fires. Duplicates are merged on the way, and constants folded."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias
from weakref import WeakSet

from cellfuse.errors import InternalError
from cellfuse.ir.closure import rebuild
from cellfuse.ir.folding import reapply
from cellfuse.ir.graph import Graph, Node, Op, Value, originating_from
from cellfuse.ir.primitives import Bounded, Parameter
from cellfuse.ir.walks import reached_from

Pass: TypeAlias = Callable[[Graph], Graph]
Replacement: TypeAlias = "Value | Sequence[Value] | None"
Image: TypeAlias = Callable[[Value], Value]
Uses: TypeAlias = Mapping[Value, int]  # a guide to what pays, never to what is valid

MAX_DEPTH = 50  # of replacements that are themselves replaced

_merged: WeakSet[Graph] = WeakSet()


@dataclass(frozen=True)
class Rule:
    """A local rewrite. Given a node's first result and the counts of uses, it gives the replacement."""

    op_types: tuple[type[Op], ...]
    function: Callable[[Value, Uses], Replacement]


def rule(*op_types: type[Op]) -> Callable[[Callable[[Value, Uses], Replacement]], Rule]:
    return lambda function: Rule(op_types, function)


def count_uses(graph: Graph) -> Counter[Value]:
    return Counter([*graph.results, *(value for node in graph.nodes for value in node.inputs)])


def rewrite(*rules: Rule) -> Pass:
    """The pass that applies these rules, the first that fits first."""
    table: dict[type[Op], list[Rule]] = defaultdict(list)
    for each in rules:
        for op_type in each.op_types:
            table[op_type].append(each)

    def run(graph: Graph) -> Graph:
        if is_merged(graph) and not any(type(node.op) in table for node in graph.nodes):
            return graph
        _merged.add(graph := _Rewriter(table, count_uses(graph)).run(graph))
        return graph

    return run


def is_merged(graph: Graph) -> bool:
    """Whether the graph is known to have no duplicates, so that only a rule could change it."""
    return graph in _merged


def merging() -> Callable[[Sequence[Value]], list[Value]]:
    """A function that gives one and the same value for any that compute the same, in all its calls."""
    return _Rewriter({}, Counter()).rewritten


def replace_nodes(graph: Graph, replace: Callable[[Node, Image], Mapping[Value, Value] | None]) -> Graph:
    """Rebuilds a graph, asking `replace` about each node. That also gets the images of earlier values.

    It may give images for the node's results, and need give none for a result that nothing uses.
    """
    images: dict[Value, Value] = {}
    for node in graph.nodes:
        with originating_from(node.origin):
            replaced = replace(node, lambda value: images.get(value, value))
        if replaced is not None:
            images.update(replaced)
        elif not images.keys().isdisjoint(node.inputs):
            rebuild([node], images)
    return Graph(graph.parameters, tuple(images.get(x, x) for x in graph.results)) if images else graph


def merge_groups(
    graph: Graph, groups: Iterable[list[Node]], merge: Callable[[list[Node], Image], Mapping[Value, Value]]
) -> Graph:
    """Replaces each group of several nodes, at its first, by the images that `merge` gives their results."""
    group_of = {node: group for group in groups if len(group) > 1 for node in group}

    def replace(node: Node, image: Image) -> Mapping[Value, Value] | None:
        if node not in group_of:
            return None
        return merge(group_of[node], image) if node is group_of[node][0] else {}

    return replace_nodes(graph, replace)


class _Rewriter:
    def __init__(self, rules: Mapping[type[Op], list[Rule]], uses: Counter[Value]) -> None:
        self.rules, self.uses = rules, uses
        self.images: dict[Value, Value] = {}  # a value that is final is its own image
        self.firing: list[tuple[Rule, tuple[Value, ...]]] = []  # their replacements are being rewritten
        self.seen: dict[tuple[Any, ...], Sequence[Value]] = {}

    def run(self, graph: Graph) -> Graph:
        for node in graph.nodes:
            self.record(node, self.visit(node))
        results = tuple(self.images[x] for x in graph.results)
        return graph if results == graph.results else Graph(graph.parameters, results)

    def rewritten(self, values: Sequence[Value]) -> list[Value]:
        images = self.images
        fresh = {
            x.node for x in reached_from(values, lambda x: () if x in images else x.inputs) if x not in images
        }
        for node in sorted(fresh, key=lambda node: node.serial):
            self.record(node, self.visit(node))
        return [images[value] for value in values]

    def finished(self, values: Sequence[Value]) -> list[Value]:
        """`rewritten`, without the search where the values are those of one new node on final operands."""
        if values and values[0].node.is_copy and values[0] not in self.images:
            self.record(values[0].node, self.visit(values[0].node))
            return [self.images[value] for value in values]
        return self.rewritten(values)

    def record(self, node: Node, results: Sequence[Value]) -> None:
        for old, new in zip(node.outputs, results, strict=True):
            self.images.setdefault(old, new)
            if new is not old:
                self.uses[new] = self.uses.get(new, 0) + self.uses.get(old, 0)

    def visit(self, node: Node) -> Sequence[Value]:
        if isinstance(node.op, Parameter):
            return node.outputs
        inputs = tuple(map(self.images.__getitem__, node.inputs))
        # Two checks of one range are one check. The first node's name goes in the message.
        key = ((node.op.low, node.op.high) if isinstance(node.op, Bounded) else node.op, inputs)
        is_same = inputs == node.inputs
        if is_same and type(node.op) not in self.rules:
            return self.seen.setdefault(key, node.outputs)
        if (results := self.seen.get(key)) is None:
            with originating_from(node.origin):
                results = self.improve(node) if is_same else self.finished(reapply(node, inputs))
            self.seen[key] = results
        return results

    def improve(self, node: Node) -> Sequence[Value]:
        for each in self.rules.get(type(node.op), ()) if node.outputs else ():
            replacement = each.function(node.outputs[0], self.uses)
            if replacement is None:
                continue
            if len(self.firing) >= MAX_DEPTH:
                if (each, node.inputs[:1]) in self.firing:
                    raise InternalError(
                        f"the rule {each.function.__name__} never stops firing at {node.origin}"
                    )
                break  # it is working its way up a very long chain, and the rest can stay as it is
            self.firing.append((each, node.inputs[:1]))
            results = self.rewritten([replacement] if isinstance(replacement, Value) else replacement)
            self.firing.pop()
            return results
        return node.outputs
