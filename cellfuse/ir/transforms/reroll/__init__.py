"""Re-rolling: a step that a graph repeats, as an exporter or a Python loop unrolled it, becomes a `Scan`.

It works on the tensor IR, where shape arithmetic has been folded away and all frontends look alike.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import cellfuse.ir.passes  # noqa: F401 (before its modules, or threads that import at once can deadlock)
from cellfuse.ir import closure
from cellfuse.ir.control import LoopOp
from cellfuse.ir.graph import Graph, Node, Value, all_nodes
from cellfuse.ir.primitives import ScaleGradient
from cellfuse.ir.transforms.reroll.building import Builder
from cellfuse.ir.transforms.reroll.numbering import Numbering
from cellfuse.ir.transforms.reroll.search import MIN_STEPS, Search

_FEWEST_NODES = 2 * MIN_STEPS
_FEWEST_IN_A_LOOP = 1000  # a loop with another inside is no longer one persistent kernel, nor split by rows

_is_off = ContextVar("re-rolling is off", default=False)


@contextmanager
def left_unrolled() -> Iterator[None]:
    """Around a trace that is to show a graph as it was written."""
    token = _is_off.set(True)
    try:
        yield
    finally:
        _is_off.reset(token)


def rerolled(values: Sequence[Value], after: int = -1, known: Collection[object] = ()) -> list[Value]:
    """The same values, computed by loops where that pays. Without a repeated step, they are returned as is.

    Nodes up to the watermark `after` are left alone. A first state may have been any constant in `known`.
    """
    if _is_off.get():
        return list(values)
    nodes, _ = closure.cut(values, lambda x: x.node.serial <= after or _is_watched(x))
    if len(nodes) >= _FEWEST_NODES:
        graph = Numbering(nodes, values)
        if places := Search(graph, known).run():
            return rerolled(Builder(graph, places).results(), after)  # the loops may repeat in turn

    def build(node: Node, operands: Sequence[Value]) -> Sequence[Value]:
        bodies = tuple(_rerolled_body(node, body) for body in node.op.bodies)
        is_same = tuple(operands) == node.inputs and bodies == node.op.bodies
        return (node if is_same else Node(node.op.with_bodies(bodies), operands)).outputs

    images = closure.rebuild(nodes, {}, build) if any(node.op.bodies for node in nodes) else {}
    return [images.get(x, x) for x in values]


def _is_watched(value: Value) -> bool:
    """Whether a gradient may yet be taken by the value, which has to stay the very same for that."""
    return isinstance(value.op, ScaleGradient) and value.op.scale == 1


def _rerolled_body(node: Node, body: Graph) -> Graph:
    if isinstance(node.op, LoopOp) and sum(1 for _ in all_nodes(body)) < _FEWEST_IN_A_LOOP:
        return body
    results = tuple(rerolled(body.results))
    return body if results == body.results else Graph(body.parameters, results)
