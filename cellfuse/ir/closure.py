"""Building loops and branches from Python functions that freely use values from outside."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from cellfuse.ir import ops
from cellfuse.ir.control import Cond, Scan, While
from cellfuse.ir.folding import apply, as_array, reapply, varies
from cellfuse.ir.graph import Graph, Node, TensorType, Value, originating_from, reachable, watermark
from cellfuse.ir.primitives import Const, Iota, Parameter, Sizes, View
from cellfuse.ir.scope import VaryingError, counters
from cellfuse.ir.symbolic import Dim
from cellfuse.ir.walks import reached_from

Values = Sequence[Value]

FREE = (View, Const, Sizes, Iota)  # these belong inside a body, where kernels can see through them


def rebuild(
    nodes: Iterable[Node],
    mapping: dict[Value, Value],
    build: Callable[[Node, list[Value]], Values] = reapply,
) -> dict[Value, Value]:
    """Builds `nodes` afresh, each on the images of its operands. Extends and returns `mapping`."""
    for node in nodes:
        if not isinstance(node.op, Parameter):
            with originating_from(node.origin):
                results = build(node, [mapping.get(value, value) for value in node.inputs])
            mapping.update(zip(node.outputs, results, strict=True))
    return mapping


def call(graph: Graph, arguments: Values) -> list[Value]:
    """Inlines a graph: its results, as new nodes on top of `arguments`."""
    mapping = rebuild(graph.nodes, dict(zip(graph.parameters, arguments, strict=True)))
    return [mapping[value] for value in graph.results]


def cut(results: Iterable[Value], stops: Callable[[Value], bool]) -> tuple[list[Node], list[Value]]:
    """The nodes between `results` and the values at which the search `stops`, and those values, in order."""
    values = reached_from(results, lambda x: () if stops(x) else x.inputs)
    ends = set(filter(stops, values))
    nodes = {value.node for value in values - ends}
    return sorted(nodes, key=lambda x: x.serial), sorted(ends, key=lambda x: (x.node.serial, x.index))


def _close(inside: set[Node], results: Values) -> tuple[list[Value], list[Value], list[Value]]:
    """Cuts the nodes `inside` out: gives the values they use, a parameter for each, and the new results.

    Views and constants cost nothing, so they are copied in rather than passed.
    """

    def is_outer(value: Value) -> bool:
        return varies(value.op) or not (isinstance(value.op, FREE) or value.node in inside)

    nodes, outer = cut(results, is_outer)
    parameters = [ops.parameter(value.type) for value in outer]
    mapping = rebuild(nodes, dict(zip(outer, parameters, strict=True)))
    return outer, parameters, [mapping.get(value, value) for value in results]


def dependents(sources: Values, results: Values) -> set[Node]:
    """The nodes between `sources` and `results`, the sources' own included."""
    found = {value.node for value in sources}
    for node in reachable(results, after=min((node.serial for node in found), default=watermark())):
        if any(value.node in found for value in node.inputs):
            found.add(node)
    return found


def closed_over(parameters: Values, results: Values) -> tuple[list[Value], Graph]:
    """A graph of the results, and its first operands: what they need that depends on no parameter."""
    consts, const_parameters, results = _close(dependents(parameters, results), results)
    return consts, Graph((*const_parameters, *parameters), tuple(results))


def scan(
    step: Callable[[Values, Values], tuple[Values, Values]],
    carries: Values,
    xs: Values,
    *,
    steps: Dim | None = None,
    reverse: bool = False,
    lengths: Value | None = None,
) -> tuple[list[Value], list[Value]]:
    """Builds a `Scan` of `step(carries, xs) -> (carries, ys)`. Gives the final carries and the stacked ys.

    `lengths` must have been checked to lie in 0..steps.
    """
    steps = xs[0].shape[0] if steps is None else steps
    carry_parameters = [ops.parameter(carry.type) for carry in carries]
    x_parameters = [ops.parameter(TensorType(x.dtype, x.shape[1:])) for x in xs]
    new_carries, ys = step(carry_parameters, x_parameters)
    if counters(steps):
        raise VaryingError
    if steps == 0:
        return list(carries), [ops.full((0, *y.shape), 0, y.dtype) for y in ys]
    consts, body = closed_over(carry_parameters + x_parameters, [*new_carries, *ys])
    op = Scan(body, len(consts), len(carries), steps, reverse, ragged=lengths is not None)
    results = apply(op, [*consts, *carries, *xs, *([] if lengths is None else [lengths])])
    return list(results[: len(carries)]), list(results[len(carries) :])


def masked_step(results: Values, carries: Values, active: Value) -> list[Value]:
    """A ragged step as a dense one, in which rows that have ended keep their state and give zeros."""
    idle: list[Value | int] = [*carries, *[0] * (len(results) - len(carries))]
    return [
        ops.where(ops.unsqueeze(active, range(1, new.rank)), new, old)
        for new, old in zip(results, idle, strict=True)
    ]


def while_loop(step: Callable[[Values], Values], carries: Values) -> list[Value]:
    """Builds a `While` of `step(carries) -> carries`, which runs as long as the first carry is true."""

    def loop() -> Values:
        parameters = [ops.parameter(carry.type) for carry in carries]
        consts, body = closed_over(parameters, step(parameters))
        return apply(While(body, len(consts)), [*consts, *carries])

    # What the steps share is computed before them, and may check an index. Without a step, it must not.
    return cond(carries[0], loop, lambda: carries)


def cond(predicate: Value, if_true: Callable[[], Values], if_false: Callable[[], Values]) -> list[Value]:
    """Builds a `Cond`, or just the branch taken if the predicate is known."""
    if (known := as_array(predicate)) is not None:
        return list(if_true() if known else if_false())
    start = watermark()
    true_results = if_true()
    both = [*true_results, *if_false()]
    outer, parameters, both = _close(set(reachable(both, after=start)), both)
    count = len(true_results)
    op = Cond(Graph(tuple(parameters), tuple(both[:count])), Graph(tuple(parameters), tuple(both[count:])))
    return list(apply(op, [predicate, *outer]))
