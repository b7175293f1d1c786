"""The invariants of a graph, checked after every pass."""

from __future__ import annotations

from typing import NoReturn

from cellfuse.errors import InternalError
from cellfuse.ir.graph import Graph, Node, ShapeError, TensorType
from cellfuse.ir.primitives import Parameter
from cellfuse.ir.printer import graph_lines
from cellfuse.ir.scope import same_shape

CONTEXT_LINES = 6


class Verifier:
    """Checks graphs. Nodes are immutable, so one that has passed is not typed again in a later graph."""

    def __init__(self) -> None:
        self.typed: set[Node] = set()

    def check(self, graph: Graph, stage: str, like: Graph | None = None) -> None:
        """Raises an `InternalError` that names `stage`. `like` is a graph with the same signature."""
        if like is not None:
            ours, theirs = ([x.type for x in g.parameters + g.results] for g in (graph, like))
            if len(ours) != len(theirs) or not all(map(_same_type, ours, theirs)):
                _fail(graph, None, stage, f"the signature changed from {theirs} to {ours}")
        parameters = {value.node for value in graph.parameters}
        if len(parameters) < len(graph.parameters) or any(type(n.op) is not Parameter for n in parameters):
            _fail(graph, None, stage, "the parameters are not distinct parameter nodes")
        for node in graph.nodes:
            if isinstance(node.op, Parameter) and node not in parameters:
                user = next((n for n in graph.nodes if node.outputs[0] in n.inputs), None)
                _fail(graph, user, stage, f"the graph is not closed: it uses another's {node.op.type}")
            if node not in self.typed:
                if fault := self._fault(node):
                    _fail(graph, node, stage, fault)
                for body in node.op.bodies:
                    self.check(body, stage)
                self.typed.add(node)

    def _fault(self, node: Node) -> str | None:
        if any(value.node.serial >= node.serial for value in node.inputs):
            return "a value is used before its definition"
        if node.is_copy:
            return None
        try:
            inferred = node.op.infer(*(value.type for value in node.inputs))
        except ShapeError as error:
            return str(error)
        types = [inferred] if isinstance(inferred, TensorType) else list(inferred)
        if types != [value.type for value in node.outputs]:
            return f"the type rule gives {types}"
        return None


def _same_type(a: TensorType, b: TensorType) -> bool:
    return a == b or (a.dtype == b.dtype and same_shape(a.shape, b.shape))


def _fail(graph: Graph, node: Node | None, stage: str, cause: str) -> NoReturn:
    lines = list(graph_lines(graph))
    at = next((number for number, (shown, _) in enumerate(lines) if shown is node), 0)
    nearby = [
        ("> " if number == at else "  ") + line
        for number, (_, line) in enumerate(lines)
        if abs(number - at) <= CONTEXT_LINES
    ]
    raise InternalError("\n".join([f"invalid IR after {stage}: {cause}", *nearby]))
