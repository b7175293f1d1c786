"""Finds the values that feed a step function, such as `floor`. There, a change in the last bit is a jump."""

from __future__ import annotations

from collections import defaultdict

from cellfuse.ir import primitives as p
from cellfuse.ir.control import crossings
from cellfuse.ir.folding import as_scalar
from cellfuse.ir.functions import FUNCTIONS
from cellfuse.ir.graph import Graph, Node, Value, all_nodes, behind, is_float
from cellfuse.ir.walks import reached_from

_STEPS = ("floor", "ceil", "round", "rem")
_KEEP_ZERO = ("neg", "abs", "sqrt", "expm1", "tanh", "add", "sub", "max", "min")


def _vanishes_with(x: Value, value: Value, depth: int = 4) -> bool:
    """Whether `value` goes to 0 as `x` does."""
    if value is x or as_scalar(value) == 0:
        return True
    match value if depth else None:
        case Value(p.Elementwise("mul"), factors):
            return any(_vanishes_with(x, factor, depth - 1) for factor in factors)
        case Value(p.Elementwise(function), operands) if function in _KEEP_ZERO:
            return all(_vanishes_with(x, operand, depth - 1) for operand in operands)
    return False


def _is_kink(comparison: Value, reader: Node) -> bool:
    """Whether the reader selects by a sign between two sides that meet at 0, as a leaky ReLU does."""
    return reader.op == p.Elementwise("where") and any(
        as_scalar(zero) == 0 and all(_vanishes_with(x, side) for side in reader.inputs[1:])
        for x, zero in (comparison.inputs, comparison.inputs[::-1])
    )


def _is_comparison(value: Value) -> bool:
    match value:
        case Value(p.Elementwise(function), [a, b]) if function in FUNCTIONS and FUNCTIONS[function].compares:
            return is_float(a.dtype) and a is not b  # `x != x` only looks for NaN
    return False


def _rounds(node: Node) -> bool:
    match node:
        case Node(p.Elementwise(function), [x, *_]):
            return function in _STEPS and is_float(x.dtype)
        case Node(p.Cast(dtype), [x]):
            return is_float(x.dtype) and not is_float(dtype)
    return isinstance(node.op, p.ArgSort)


def cast_to_integers(graph: Graph) -> set[Value]:
    """The floats that only stand in for integers, as a product that counts or looks up an index does."""
    casts = (node.inputs[0] for node in graph.nodes if isinstance(node.op, p.Cast) and _rounds(node))
    return {behind(x, p.View) for x in casts}


def feeding_steps(graph: Graph) -> set[Value]:
    """All that a step function depends on, in the graph and its bodies.

    A loop or branch counts as a whole. So a rewrite that spares these values rebuilds none of them.
    """
    nodes = list(all_nodes(graph))
    results = [*graph.results, *(x for node in nodes for body in node.op.bodies for x in body.results)]
    pending = list(filter(_is_comparison, results))
    sources: dict[Value, list[Value]] = defaultdict(list)
    for node in nodes:
        pending += [x for x in node.inputs if _rounds(node) or (_is_comparison(x) and not _is_kink(x, node))]
        for x in node.outputs:
            sources[x] += [*node.inputs, *(y for body in node.op.bodies for y in body.results)]
        for crossing in crossings(node):
            for x in crossing.receivers:
                sources[x] += crossing.senders
    return reached_from(pending, sources.__getitem__)
