"""A gradient's graph for a call in which some outputs have no cotangent.

A zero would not do in its place: zero times an infinite derivative is NaN. The graph is linear in its
cotangents, so whatever only the absent ones reach is exactly zero, and is not computed.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from cellfuse.ir import closure, ops
from cellfuse.ir.control import Cond, Scan
from cellfuse.ir.folding import apply
from cellfuse.ir.graph import Graph, Node, Value, is_float

Flags = Sequence[bool]


def without_cotangents(
    graph: Graph, cotangents: Sequence[Value], absent: Collection[Value]
) -> tuple[Graph, Flags]:
    """The graph without the `absent` parameters, and for each result whether only they reached it."""
    linear = [x in cotangents for x in graph.parameters]
    present = [x in cotangents and x not in absent for x in graph.parameters]
    reached, kept = _reached(graph, linear), _reached(graph, present)
    pruned = _pruned(graph, linear, present)
    parameters = tuple(x for x in graph.parameters if x not in absent)
    return Graph(parameters, pruned.results), [y in reached and y not in kept for y in graph.results]


def _reached(graph: Graph, sources: Flags) -> set[Value]:
    """The values that depend on the flagged parameters."""
    found = {x for x, flag in zip(graph.parameters, sources, strict=True) if flag}
    for node in graph.nodes:
        if found.isdisjoint(node.inputs):
            continue
        if not isinstance(node.op, Scan | Cond):
            found.update(node.outputs)
            continue
        inner = _inner_flags(node, found)
        for body in node.op.bodies:
            inside = _reached(body, inner)
            found.update(y for y, result in zip(node.outputs, body.results, strict=True) if result in inside)
        if isinstance(node.op, Scan):  # a row with no steps keeps its first carry
            carries = node.op.roles(inner).carries
            found.update(y for y, flag in zip(node.outputs, carries, strict=False) if flag)
    return found


def _inner_flags(node: Node, found: set[Value]) -> list[bool]:
    """Which parameters of the node's bodies depend on the values found, in any step."""
    op, flags = node.op, [x in found for x in node.inputs]
    if not isinstance(op, Scan):
        return flags[1:]
    flags, carries = flags[: len(op.body.parameters)], slice(op.const_count, op.const_count + op.carry_count)
    while True:
        inside = _reached(op.body, flags)
        following = [flag or y in inside for flag, y in zip(flags[carries], op.body.results, strict=False)]
        if following == flags[carries]:
            return flags
        flags[carries] = following


def _pruned(graph: Graph, linear: Flags, present: Flags) -> Graph:
    reached, kept = _reached(graph, linear), _reached(graph, present)
    values = [*graph.parameters, *(x for node in graph.nodes for x in node.outputs)]
    zeros = {
        x: ops.full(x.shape, 0, x.dtype)
        for x in values
        if x in reached and x not in kept and is_float(x.dtype)
    }

    def build(node: Node, operands: list[Value]) -> list[Value]:
        if isinstance(op := node.op, Scan | Cond):
            flags = _inner_flags(node, reached), _inner_flags(node, kept)
            op = op.with_bodies([_pruned(body, *flags) for body in op.bodies])
        return [zeros.get(y, result) for y, result in zip(node.outputs, apply(op, operands), strict=True)]

    images = closure.rebuild(graph.nodes, dict(zeros), build)
    return Graph(graph.parameters, tuple(images.get(y, y) for y in graph.results))
