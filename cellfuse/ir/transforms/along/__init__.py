"""Turns a graph over whole sequences into one that takes a block of time, and state.

Each sequence has a rate and a delay, and each node reads windows of its operands (`rules.py`). A sequence
keeps as much history as its readers look back. Steps before its start and after its end hold no meaning, so
whatever pads a sequence puts its padding there itself. That is why the edges are exact.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace

from cellfuse.ir import closure, ops
from cellfuse.ir.control import Scan
from cellfuse.ir.graph import Graph, Node, Value, following, originating_from
from cellfuse.ir.passes import simplify
from cellfuse.ir.primitives import Parameter
from cellfuse.ir.scope import Guard
from cellfuse.ir.symbolic import Symbol
from cellfuse.ir.transforms.along.block import Block, Read, Timing
from cellfuse.ir.transforms.along.building import Builder
from cellfuse.ir.transforms.along.framewise import resized
from cellfuse.ir.transforms.along.lengths import Lengths, NotStreamableError
from cellfuse.ir.transforms.along.rules import Rule, Rules
from cellfuse.ir.transforms.along.tidying import tidied

__all__ = ["NotStreamableError", "Streamed", "Timing", "streamed"]


@dataclass(frozen=True)
class Streamed:
    """A graph for a block of `hops` times `hop` steps.

    After its own parameters and results, it has those of its state: the count of hops so far, then the
    whole length plus 1, which is 0 until it is known, and then the rest. State starts from zeros.
    """

    graph: Graph
    hops: Symbol
    hop: int
    outputs: list[Timing | None]  # None for a result without an axis of time
    ends: list[Timing]  # the sequences that must have passed before every result is whole
    guards: list[Guard]  # on the whole length
    reads_ports: bool  # whether the ports count in later blocks too


def streamed(
    graph: Graph,
    time: Symbol,
    ports: Mapping[int, int],
    once: Collection[int] = (),
    shares_scales: bool = False,
) -> Streamed:
    """The graph for blocks along the axes of size `time`. Raises `NotStreamableError`.

    `ports` has the parameters that the caller feeds back, each with the result that it gets.
    These count as they are in the first block, and so do the parameters `once`.
    If a convolution `shares_scales` among its steps, as in int8, it sees zeros outside its sequence.
    """
    with _blaming("the model"):
        lengths = Lengths(graph, time)
    graph, block = tidied(lengths), Block(lengths)
    shown = [x for n, x in enumerate(graph.results) if n not in ports.values()] or graph.results
    continued = _continued(graph, ports, lengths)
    rules = Rules(block, set(following(shown, lambda x: x.inputs)), continued, shares_scales)
    parameters = tuple(
        ops.parameter(resized(x.type, lengths, block.hops.expr * lengths.hop)) for x in graph.parameters
    )
    for n, (x, image) in enumerate(zip(graph.parameters, parameters, strict=True)):
        if (axis := lengths.axis(x)) is not None:
            rules.timings[x] = Timing(axis, time.expr, lengths.hop, 0)
        block.images[x] = block.latched(image) if n in once or (n in ports and not continued) else image
    found: dict[Node, Rule | None] = {}
    for node in graph.nodes:
        if not isinstance(node.op, Parameter):
            with _blaming(node.origin):
                found[node] = rules.add(node)
    outputs = [_output(x, rules) for x in graph.results]
    with _blaming("the model"):
        longest = lengths.longest()
        lengths.require_an_end()
    asked = ((x, timing.newest) for x, timing in zip(graph.results, outputs, strict=True) if timing)
    Builder(block, found, rules.timings).build(asked)
    results = [_result(x, timing, block) for x, timing in zip(graph.results, outputs, strict=True)]
    position = block.position + block.hops.expr
    if longest is not None:
        steps = ops.minimum(position * lengths.hop, block.total)
        steps = ops.bounded(steps, 0, longest, "the length of the stream", "reset the stream before that")
        position = ops.maximum(position, ops.minimum(steps, 0))  # a check that nothing reads would be dropped
    used = set(following(results, lambda x: [*x.inputs, block.following.get(x, x)]))
    state = {block.position: position, block.ending: block.ending}
    state |= {x: after for x, after in block.following.items() if x in used}
    moments = [rules.moments[x] for x in shown if x in rules.moments]
    return Streamed(
        Graph((*parameters, *state), (*results, *state.values())),
        block.hops,
        lengths.hop,
        outputs,
        [*filter(None, outputs), *(end for moment in moments for end in moment.ends)],
        list(dict.fromkeys(lengths.guards)),
        bool(continued),
    )


@contextmanager
def _blaming(origin: str) -> Iterator[None]:
    try:
        yield
    except NotStreamableError as error:
        raise NotStreamableError(origin or "the model", str(error)) from None


def _continued(graph: Graph, ports: Mapping[int, int], lengths: Lengths) -> set[Value]:
    """The final values of the carries that start from the ports, if each comes back through them unchanged.

    If there is none, or anything else reads a port, the stream keeps all state itself.
    """
    given = {graph.parameters[n]: graph.results[result] for n, result in ports.items()}
    scans = [x for x in graph.nodes if isinstance(x.op, Scan) and lengths.varies(x.op.steps)]
    carries = {
        y: x
        for n in scans
        if isinstance(n.op, Scan)
        for x, y in zip(n.op.roles(n.inputs).carries, n.outputs, strict=False)
    }

    def sources(values: Collection[Value]) -> set[Value]:
        return set(closure.cut(values, lambda x: x in given or x.node in scans)[1])

    fed = {y: x for y, x in carries.items() if sources([x]) & given.keys()}
    others = [x for n in scans for x in n.inputs if x not in fed.values() or n.inputs.count(x) > 1]
    if not fed or sources([*graph.results, *others]) & given.keys():
        return set()
    finals = {y: ops.parameter(y.type) for n in scans for y in n.outputs}
    after = closure.rebuild(closure.cut(given.values(), finals.__contains__)[0], dict(finals))
    nodes = closure.cut(fed.values(), lambda x: x in given or x in finals)[0]
    again = closure.rebuild(nodes, {x: after.get(y, y) for x, y in given.items()})
    returned = simplify(Graph((), tuple(again[x] for x in fed.values()))).results
    return set(fed) if returned == tuple(finals[y] for y in fed) else set()


def _output(x: Value, rules: Rules) -> Timing | None:
    with _blaming(x.node.origin):
        if x in rules.moments and rules.moments[x].ready > 1:
            raise NotStreamableError("it reads a fixed number of steps, as a loop traced at one length does")
        if x not in rules.timings:
            return None
        timing = rules.plain(x)
        return replace(timing, delay=max(timing.steady_delay, rules.settled(timing)))


def _result(x: Value, timing: Timing | None, block: Block) -> Value:
    if timing is None:
        return block.images[x]
    with originating_from(x.node.origin):
        y, begun = block.read(Read(x), timing.newest), block.inside(timing.newest, timing.length, ends=False)
        return block.masked(y, timing, begun, 0) if begun else y
