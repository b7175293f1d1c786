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
from cellfuse.ir.folding import apply
from cellfuse.ir.graph import Graph, Node, Value, following, originating_from
from cellfuse.ir.passes import arithmetic, indexing, simplify, views
from cellfuse.ir.passes.rewriting import rewrite
from cellfuse.ir.primitives import Broadcast, Parameter, Reshape, Transpose
from cellfuse.ir.scope import Guard
from cellfuse.ir.symbolic import Symbol
from cellfuse.ir.transforms.along.block import Block, Read, Span, Timing
from cellfuse.ir.transforms.along.framewise import resized
from cellfuse.ir.transforms.along.lengths import Lengths, NotStreamableError
from cellfuse.ir.transforms.along.rules import Rule, Rules

__all__ = ["NotStreamableError", "Streamed", "Timing", "streamed"]

# Makes indices and repeated values plain to see. Slices stay apart, as each tells the end it counts from.
_tidy = rewrite(
    views.drop_gradient_scale,
    views.drop_idle_view,
    replace(views.merge_views, op_types=(Reshape, Broadcast, Transpose)),
    views.view_of_one_element,
    *indexing.RULES,
    *arithmetic.RULES,
)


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


def streamed(graph: Graph, time: Symbol, ports: Mapping[int, int], once: Collection[int] = ()) -> Streamed:
    """The graph for blocks along the axes of size `time`. Raises `NotStreamableError`.

    `ports` has the parameters that the caller feeds back, each with the result that it gets.
    These count as they are in the first block, and so do the parameters `once`.
    """
    with _blaming("the model"):
        lengths = Lengths(graph, time)
    graph, block = _tidy(lengths.graph), Block(lengths)
    shown = [x for n, x in enumerate(graph.results) if n not in ports.values()] or graph.results
    continued = _continued(graph, ports)
    rules = Rules(block, set(following(shown, lambda x: x.inputs)), continued)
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
    _build(graph, found, outputs, rules)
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
    )


@contextmanager
def _blaming(origin: str) -> Iterator[None]:
    try:
        yield
    except NotStreamableError as error:
        raise NotStreamableError(origin or "the model", str(error)) from None


def _continued(graph: Graph, ports: Mapping[int, int]) -> set[Value]:
    """The final values of the carries that start from the ports, if each comes back through them unchanged.

    If there is none, or anything else reads a port, the stream keeps all state itself.
    """
    given = {graph.parameters[n]: graph.results[result] for n, result in ports.items()}
    scans = [x for x in graph.nodes if isinstance(x.op, Scan)]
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


def _build(
    graph: Graph, found: Mapping[Node, Rule | None], outputs: list[Timing | None], rules: Rules
) -> None:
    """Goes back to find which steps of each sequence a block reads, and then forward to compute them."""
    block, wanted, spans = rules.block, dict[Value, Span](), dict[Node, Span]()

    def want(x: Value, span: Span) -> None:
        wanted[x] = span.union(wanted.get(x, span))

    for x, timing in zip(graph.results, outputs, strict=True):
        if timing:
            want(x, timing.newest)
    for node, rule in reversed(list(found.items())):
        asked = [wanted[x] for x in node.outputs if x in wanted]
        if rule and (rule.timing.is_steady or rule.moment.ends):
            spans[node] = rule.timing.newest
        elif asked:
            spans[node] = Span(asked[0].rate, min(x.start for x in asked), max(x.end for x in asked))
        for read in rule.reads if rule and node in spans else ():
            want(read.value, read.span(spans[node]))
    for x in filter(wanted.__contains__, graph.parameters):
        block.hold(x, block.images[x], rules.timings[x], rules.timings[x].newest, wanted[x])
    for node, rule in found.items():
        with originating_from(node.origin):
            if not rule:
                results = apply(node.op, [block.images[x] for x in node.inputs])
                block.images.update(zip(node.outputs, results, strict=True))
            elif span := spans.get(node):
                parts = [block.read(read, span) for read in rule.reads]
                for x, image in zip(node.outputs, rule.build(span, parts), strict=True):
                    block.images[x] = image
                    if x in wanted:
                        block.hold(x, image, rules.timings[x], span, wanted[x])


def _result(x: Value, timing: Timing | None, block: Block) -> Value:
    if timing is None:
        return block.images[x]
    with originating_from(x.node.origin):
        y, begun = block.read(Read(x), timing.newest), block.inside(timing.newest, timing.length, ends=False)
        return block.masked(y, timing, begun, 0) if begun else y
