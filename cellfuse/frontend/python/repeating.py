"""Whether a scan's function does the same each time that it runs. One trace of it stands for every step."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Sequence

from cellfuse.errors import InputError
from cellfuse.frontend.python.trace import current
from cellfuse.ir.graph import Node, Value, reachable, watermark
from cellfuse.ir.primitives import Const, Parameter
from cellfuse.ir.printer import format_graph


def changing_steps(cause: str) -> InputError:
    return InputError(
        f"a scan's function {cause}, but it is traced once for all steps. Fix: drop elements with "
        "cellfuse.nn.dropout, pass other random numbers as xs, and keep what changes in the carry."
    )


def repeated(run: Callable[[], Sequence[Value]], needs_proof: Callable[[], bool]) -> Sequence[Value]:
    """Returns the results of `run`. If `needs_proof` then says so, a second run has to compute the same."""
    trace, start, draws = current(), watermark(), current().draws
    results = run()
    if needs_proof():
        forget_probes, trace.draws = trace.prober.checkpoint(), draws
        again = run()
        forget_probes()
        needs_proof()  # which may now refuse
        classes = _classes(reachable([*results, *again], after=start))
        if _named(results, classes) != _named(again, classes):
            raise changing_steps("computes something else when it is run again")
    return results


def _classes(nodes: Sequence[Node]) -> dict[Node, int]:
    """Numbers that are equal for nodes that compute the same."""
    numbers: dict[Hashable, int] = {}
    classes: dict[Node, int] = {}
    for node in nodes:
        classes[node] = numbers.setdefault((_described(node), *_named(node.inputs, classes)), len(numbers))
    return classes


def _named(values: Sequence[Value], classes: dict[Node, int]) -> list[Hashable]:
    return [(classes.get(x.node, x.node), x.index) for x in values]


def _described(node: Node) -> Hashable:
    trace = current()
    if isinstance(node.op, Parameter) and trace.prober.arrays and node.op.name in trace.prober.arrays:
        return Const(trace.prober.arrays[node.op.name])  # an array from outside
    if isinstance(node.op, Const):
        return node.op
    fields = [format_graph(x, origins=False) if x in node.op.bodies else x for x in vars(node.op).values()]
    text = re.sub(r"computed\d+", "", repr(fields))  # each run has its own sizes from data
    return type(node.op).__name__, text
