"""Re-rolling: a step that a graph repeats, as an exporter or a Python loop unrolled it, becomes a `Scan`.

It works on the tensor IR, where shape arithmetic has been folded away and all frontends look alike.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import cellfuse.ir.passes  # noqa: F401 (before its modules, or threads that import at once can deadlock)
from cellfuse.ir import closure
from cellfuse.ir.folding import as_array
from cellfuse.ir.graph import Graph, Node, Value
from cellfuse.ir.primitives import ScaleGradient
from cellfuse.ir.transforms.reroll.building import Builder
from cellfuse.ir.transforms.reroll.numbering import Numbering
from cellfuse.ir.transforms.reroll.search import MIN_STEPS, Search

_FEWEST_NODES = 2 * MIN_STEPS
_LARGEST_STATE = 1 << 16  # elements


def is_possible_state(value: Value) -> bool:
    """Whether it is a constant that is worth keeping for `rerolled`."""
    return (array := as_array(value)) is not None and array.ndim > 0 and array.size <= _LARGEST_STATE


def rerolled(values: Sequence[Value], after: int = -1, constants: Iterable[Value] = ()) -> list[Value]:
    """The same values, computed by loops where that pays. Without a repeated step, they are returned as is.

    Nodes up to the watermark `after` are left alone. `constants` are what a first state may have been.
    """
    nodes, _ = closure.cut(values, lambda x: x.node.serial <= after or _is_watched(x))
    if len(nodes) >= _FEWEST_NODES:
        graph = Numbering(nodes, values)
        if places := Search(graph, constants).run():
            return rerolled(Builder(graph, places).results(), after)  # the loops may repeat in turn
    return _with_rerolled_bodies(nodes, values)


def _is_watched(value: Value) -> bool:
    """Whether a gradient may yet be taken by the value, which has to stay the very same for that."""
    return isinstance(value.op, ScaleGradient) and value.op.scale == 1


def _with_rerolled_bodies(nodes: Sequence[Node], values: Sequence[Value]) -> list[Value]:
    images: dict[Value, Value] = {}

    def build(node: Node, operands: Sequence[Value]) -> Sequence[Value]:
        results = [tuple(rerolled(body.results)) for body in node.op.bodies]
        if tuple(operands) == node.inputs and results == [body.results for body in node.op.bodies]:
            return node.outputs
        bodies = [Graph(body.parameters, new) for body, new in zip(node.op.bodies, results, strict=True)]
        return Node(node.op.with_bodies(bodies), operands).outputs

    if any(
        len(body.nodes) >= _FEWEST_NODES or any(x.op.bodies for x in body.nodes)
        for node in nodes
        for body in node.op.bodies
    ):
        closure.rebuild(nodes, images, build)
    return [images.get(x, x) for x in values]
