"""Building a graph again, with a loop in place of each repetition."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from cellfuse.ir import closure, ops
from cellfuse.ir import primitives as p
from cellfuse.ir.batch import batch
from cellfuse.ir.closure import Values
from cellfuse.ir.folding import apply
from cellfuse.ir.graph import Node, Value, originating_from
from cellfuse.ir.transforms.reroll.matching import Repetition
from cellfuse.ir.transforms.reroll.numbering import Numbering, Piece
from cellfuse.ir.transforms.reroll.search import Place
from cellfuse.ir.transforms.reroll.stacking import goes_backwards, joined, stacked
from cellfuse.ir.transforms.reroll.step import copied
from cellfuse.ir.walks import in_order


class Builder:
    def __init__(self, graph: Numbering, places: Mapping[Value, Place]) -> None:
        self.graph, self.places = graph, places
        self._joins = {node: x for node, x in graph.joins.items() if any(y.value in places for y in x)}
        self._ys: dict[Repetition, dict[Value, None]] = defaultdict(dict)  # what has to be stacked
        self._images: dict[Value, Value] = {}
        self._finals: dict[Value, Value] = {}  # by the step's value, as the next two are
        self._stacks: dict[Value, Value] = {}
        self._reversed: set[Repetition] = set()

    def results(self) -> list[Value]:
        needs: dict[Node | Repetition, list[Node | Repetition]] = {}
        pending = self._makers(self.graph.results, ())
        while pending:
            if (item := pending.pop()) not in needs:
                needs[item] = self._needs(item)
                pending += needs[item]
        ranks = {
            item: n
            for n, item in enumerate([*self.graph.kinds, *(x for x in needs if type(x) is Repetition)])
        }
        for item in in_order(needs, ranks.__getitem__):
            if isinstance(item, Repetition):
                with originating_from(item.step.origin):
                    self._build_loop(item)
            else:
                with originating_from(item.origin):
                    self._build_node(item)
        return list(map(self._image, self.graph.results))

    def _needs(self, item: Node | Repetition) -> list[Node | Repetition]:
        if isinstance(item, Repetition):
            columns = [x for name in item.step.xs for x in item.column(name)]
            return self._makers([*item.step.shared, *item.initial], columns)
        if item in self._joins:
            return self._makers((), [piece.value for piece in self._joins[item]])
        return self._makers(self.graph.operands[item], ())

    def _makers(self, single: Sequence[Value], in_columns: Sequence[Value]) -> list[Node | Repetition]:
        """The nodes and loops that give these values. Notes what the loops have to stack for them."""
        for value in [*(x for x in single if not self._is_final(x)), *in_columns]:
            if place := self.places.get(value):
                self._ys[place.repetition][place.value] = None
        values = [x for x in (*single, *in_columns) if x.node in self.graph.kinds]
        return list({self.places[x].repetition if x in self.places else x.node for x in values})

    def _is_final(self, value: Value) -> bool:
        if (place := self.places.get(value)) is None:
            return False
        found = place.repetition
        return place.time == len(found.matches) - 1 and place.value in found.step.carries.values()

    def _image(self, value: Value) -> Value:
        return self._finals[self.places[value].value] if self._is_final(value) else self._row(value)

    def _row(self, value: Value) -> Value:
        """The value's image, which is part of a stack if a loop computes it."""
        if (place := self.places.get(value)) is None:
            return self._images.get(value, value)
        stack, is_reversed = self._stacks[place.value], place.repetition in self._reversed
        return ops.index_axis(stack, 0, stack.shape[0] - 1 - place.time if is_reversed else place.time)

    def _part(self, piece: Piece, axis: int) -> Value:
        return ops.slice_axis(self._row(piece.value), axis, piece.start, piece.size)

    def _build_node(self, node: Node) -> None:
        if node in self._joins and isinstance(node.op, p.Concat):
            parts = [self._part(piece, node.op.axis) for piece in self._joins[node]]
            self._images[node.outputs[0]] = joined(parts, node.op.axis)
        elif (operands := tuple(map(self._image, self.graph.operands[node]))) != node.inputs:
            self._images.update(zip(node.outputs, copied(node, operands), strict=True))

    def _build_loop(self, found: Repetition) -> None:
        step, count = found.step, len(found.matches)
        ys = sorted(self._ys[found], key=lambda x: (x.node.serial, x.index))
        columns = [list(map(self._row, found.column(x))) for x in step.xs]
        if reverse := any(map(goes_backwards, columns)):
            self._reversed.add(found)
        xs = [stacked(column[::-1] if reverse else column) for column in columns]
        shared = {x: self._image(x) for x in step.shared}

        def run(carries: Values, at: Values) -> tuple[Values, Values]:
            given = dict(zip([*step.carries, *step.xs], [*carries, *at], strict=True))
            images = closure.rebuild(step.nodes, shared | given, _for_any_step)
            return [images[x] for x in step.carries.values()], [images[y] for y in ys]

        if step.carries:
            initial = list(map(self._image, found.initial))
            finals, stacks = closure.scan(run, initial, xs, steps=count, reverse=reverse)
            self._finals.update(zip(step.carries.values(), finals, strict=True))
        else:
            consts, body = closure.closed_over(at := [ops.parameter(x.type) for x in step.xs], run((), at)[1])
            stacks = batch(body, count, [*consts, *xs], [False] * len(consts) + [True] * len(xs))
        self._stacks.update(zip(ys, stacks, strict=True))


def _for_any_step(node: Node, operands: Sequence[Value]) -> Sequence[Value]:
    """Copies a node into a loop's body, where a failed check may belong to another step's node."""
    op = node.op
    if isinstance(op, p.Bounded) and node.origin and op.subject.startswith(f"{node.origin}:"):
        op = replace(
            op, subject=op.subject.replace(node.origin, f"{node.origin}, or its like in an earlier step", 1)
        )
    return apply(op, operands)
