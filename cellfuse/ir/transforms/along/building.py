"""Builds a block from the rules. It goes back to find the steps that are read, and forward to compute them.

A sequence with a negative delay is ahead of the input: padding has made its first steps before the stream
starts. Those come from an opening, which is a block of nothing before the first.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from functools import reduce

from cellfuse.ir import closure, ops
from cellfuse.ir import primitives as p
from cellfuse.ir.folding import apply
from cellfuse.ir.graph import Node, Value, originating_from
from cellfuse.ir.transforms.along.block import ANY_TIME, Block, Read, Span, Timing
from cellfuse.ir.transforms.along.rules import Rule


class Builder:
    """`rules` has every node but the parameters, in order, with None for those that do not meet time."""

    def __init__(
        self, block: Block, rules: Mapping[Node, Rule | None], timings: Mapping[Value, Timing]
    ) -> None:
        self.block, self.rules, self.timings = block, rules, timings

    def build(self, asked: Iterable[tuple[Value, Span]]) -> None:
        """Gives the block an image of each value, with at least the steps that are `asked` for."""
        block, ahead = self.block, self._ahead()
        kept = {x for x, rule in self.rules.items() if rule and (rule.timing.is_steady or rule.moment.ends)}
        kept |= {x for x in ahead if not isinstance(x.op, p.Pad | p.Concat | p.View)}
        spans, wanted = self._spans(self.rules, kept, asked)
        early = [x for x in wanted if x.node in kept & ahead and wanted[x].start < spans[x.node].start]
        opened = self._opened(early, wanted) if early else {}
        for x in wanted:
            if x.node not in self.rules:
                block.hold(x, block.images[x], self.timings[x], self.timings[x].newest, wanted[x])
        self._compute(self.rules, spans, wanted, opened)

    def _ahead(self) -> set[Node]:
        """The nodes that are ahead of the input, and whose first steps depend on nothing in it."""
        ahead: set[Node] = set()
        from_data: set[Node] = set()  # such as padding that repeats the first step
        for node, rule in self.rules.items():
            is_mixed = rule and not all(x in self.timings for x in node.outputs)
            operands = (x for x in node.inputs if x not in self.timings or not self.timings[x].is_steady)
            if is_mixed or any(x.node in from_data for x in operands):
                from_data.add(node)
            elif rule and ANY_TIME < rule.timing.delay < 0:
                ahead.add(node)
        return ahead

    def _spans(
        self, nodes: Iterable[Node], kept: Collection[Node], asked: Iterable[tuple[Value, Span]]
    ) -> tuple[dict[Node, Span], dict[Value, Span]]:
        """The steps that each node computes, and those of each sequence that are read.

        A node that is `kept` computes its newest steps, and any other all that are read.
        """
        spans: dict[Node, Span] = {}
        wanted: dict[Value, Span] = {}

        def want(pairs: Iterable[tuple[Value, Span]]) -> None:
            for x, span in pairs:
                wanted[x] = span.union(wanted.get(x, span))

        want(asked)
        for node in reversed(list(nodes)):
            read = [wanted[x] for x in node.outputs if x in wanted]
            if (rule := self.rules[node]) and (read or node in kept):
                spans[node] = span = rule.timing.newest if node in kept else reduce(Span.union, read)
                want((x.value, x.span(span)) for x in rule.reads)
        return spans, wanted

    def _compute(
        self,
        nodes: Iterable[Node],
        spans: Mapping[Node, Span],
        wanted: Mapping[Value, Span],
        opened: Mapping[Value, tuple[Value, Value]],
    ) -> None:
        block = self.block
        for node in nodes:
            with originating_from(node.origin):
                if not (rule := self.rules[node]):
                    results = apply(node.op, [block.images[x] for x in node.inputs])
                    block.images.update(zip(node.outputs, results, strict=True))
                elif span := spans.get(node):
                    parts = [block.read(read, span) for read in rule.reads]
                    for x, image in zip(node.outputs, rule.build(span, parts), strict=True):
                        block.images[x] = image
                        if x in wanted:
                            block.hold(x, image, self.timings[x], span, wanted[x], opened.get(x))

    def _opened(self, early: list[Value], wanted: Mapping[Value, Span]) -> dict[Value, tuple[Value, Value]]:
        """The state that holds each `early` sequence's history, and that history in this block."""
        block, timings = self.block, self.timings
        # The steps that the first block wants from before its own are the last of the opening.
        pasts = {
            x: Span(timings[x].rate, wanted[x].start + timings[x].rate, -timings[x].delay) for x in early
        }
        nodes, _ = closure.cut(early, lambda x: x in timings and timings[x].is_steady)
        inside = [node for node in nodes if node in self.rules]
        spans, read = self._spans(inside, (), pasts.items())
        states = [
            block.state(block.zeros(x, timings[x], -timings[x].delay - wanted[x].start).type) for x in early
        ]

        def opening() -> list[Value]:
            with block.opening():
                for x, span in read.items():
                    if timings[x].is_steady:
                        block.hold(x, block.zeros(x, timings[x], block.count(span)), timings[x], span, span)
                self._compute(inside, spans, read, {})
                return [block.read(Read(x), span) for x, span in pasts.items()]

        histories = closure.cond(ops.equal(block.position, 0), opening, lambda: states)
        return dict(zip(early, zip(states, histories, strict=True), strict=True))
