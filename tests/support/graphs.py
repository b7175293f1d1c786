"""Looking into IR graphs."""

from collections import Counter

from cellfuse.ir import primitives as p
from cellfuse.ir.control import Scan


def census(graph):
    """How often each op occurs, bodies, constants and views apart."""
    return Counter(
        node.op.function if isinstance(node.op, p.Elementwise) else type(node.op).__name__.lower()
        for node in graph.nodes
        if not isinstance(node.op, p.Parameter | p.Const | p.View | p.Sizes | p.Iota)
    )


def only_scan(graph):
    (op,) = [node.op for node in graph.nodes if isinstance(node.op, Scan)]
    return op
