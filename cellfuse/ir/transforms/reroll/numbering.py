"""A graph in which equal computations are one value, so that what all steps share shows as identity."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from cellfuse.base.concurrency import cached_property
from cellfuse.ir import primitives as p
from cellfuse.ir.graph import Graph, Node, Value
from cellfuse.ir.symbolic import Dim

_LARGE_CONSTANT = 1024  # elements, from which comparing the bytes costs more than comparing the address


class Piece(NamedTuple):
    """A range of a value, along the axis of the concat that it is part of."""

    value: Value
    start: int
    size: int


class Numbering:
    """The given nodes without duplicates. Values from other nodes stay as they are, and are not looked into.

    Two nodes of one `kind` give the same results for the same operands.
    """

    def __init__(self, nodes: Sequence[Node], results: Sequence[Value]) -> None:
        self.kinds: dict[Node, int] = {}  # of the nodes that remain, operands first
        self.operands: dict[Node, tuple[Value, ...]] = {}
        self.made: dict[tuple[int, tuple[Value, ...]], Node] = {}  # by kind and operands
        self._kinds: dict[Hashable, int] = {}
        self._addresses: dict[Hashable, int] = {}
        self._starts: dict[Value, dict[Dim, Value]] = {}
        same: dict[Value, Value] = {}
        for node in nodes:
            operands = tuple([same.get(x, x) for x in node.inputs])
            if piece := self._whole_piece(node, operands):
                same[node.outputs[0]] = piece
            elif (first := self.made.setdefault((kind := self.kind(node), operands), node)) is node:
                self.kinds[node], self.operands[node] = kind, operands
            else:
                same.update(zip(node.outputs, first.outputs, strict=True))
        self.results = [same.get(x, x) for x in results]

    def kind(self, node: Node) -> int:
        op = node.op
        if isinstance(op, p.Const) and op.array.size >= _LARGE_CONSTANT:
            address = op.array.ctypes.data, op.array.strides, node.outputs[0].type
            if address not in self._addresses:
                self._addresses[address] = self._kinds.setdefault(op, len(self._kinds))
                self._kinds[node] = -1  # keeps the array alive, so that no other takes its address
            return self._addresses[address]
        key: object = op
        if isinstance(op, p.Bounded):
            key = op.low, op.high, op.subject.removeprefix(node.origin), op.fix
        elif op.bodies:
            key = type(op), *(self._structure(x) if isinstance(x, Graph) else x for x in vars(op).values())
        return self._kinds.setdefault(key, len(self._kinds))

    def _structure(self, body: Graph) -> Hashable:
        places = {x: n for n, x in enumerate(body.parameters)}
        lines = []
        for node in body.nodes:
            if not isinstance(node.op, p.Parameter):
                lines.append((self.kind(node), *(places[x] for x in node.inputs)))
                places.update({x: len(places) + x.index for x in node.outputs})
        return tuple(x.type for x in body.parameters), tuple(lines), tuple(places[x] for x in body.results)

    def is_given(self, value: Value) -> bool:
        """Whether it is a constant, a parameter or anything else that no step can have computed."""
        return not self.operands.get(value.node)

    def source(self, value: Value) -> Value | None:
        """What it is a slice of."""
        return self.operands.get(value.node, value.inputs)[0] if isinstance(value.op, p.Slice) else None

    def _whole_piece(self, node: Node, operands: Sequence[Value]) -> Value | None:
        """The piece of a concat that a slice takes out again, as when a step reads the last one's output."""
        if not isinstance(node.op, p.Slice) or not isinstance(concat := operands[0].op, p.Concat):
            return None
        (whole,), (part,) = operands, node.outputs
        if whole not in self._starts:
            self._starts[whole] = {at: x for x, at in concat.starts(self.operands.get(whole.node, ()))}
        piece = self._starts[whole].get(node.op.starts[concat.axis])
        return piece if piece and piece.type == part.type and _cuts_only(part, concat.axis) else None

    @cached_property
    def joins(self) -> dict[Node, list[Piece]]:
        """The pieces of each concat. A chain that appends or overwrites them one at a time is one concat."""
        readers: dict[Value, list[Node | None]] = defaultdict(list, {x: [None] for x in self.results})
        for node, operands in self.operands.items():
            for value in operands:
                readers[value].append(node)

        def is_inner(value: Value, axis: int) -> bool:
            match readers[value]:
                case [Node(p.Concat(outer))]:
                    return outer == axis
                case [_] | [_, _] if isinstance(value.op, p.Concat):
                    parts = [x.outputs[0] for x in readers[value] if x and isinstance(x.op, p.Slice)]
                    fit = [_cuts_only(x, axis) and is_inner(x, axis) for x in parts]
                    return fit == [True] * len(readers[value])
            return False

        concats = {
            node.outputs[0]: node.op.axis
            for node in self.kinds
            if isinstance(node.op, p.Concat) and all(type(x.shape[node.op.axis]) is int for x in node.inputs)
        }
        inner = {x: axis for x, axis in concats.items() if is_inner(x, axis)}
        return {x.node: self._pieces(x, axis, inner) for x, axis in concats.items() if x not in inner}

    def _pieces(self, whole: Value, axis: int, inner: dict[Value, int]) -> list[Piece]:
        def parts(concat: Value) -> list[Piece]:
            return [Piece(x, 0, int(x.shape[axis])) for x in self.operands[concat.node]]  # type: ignore[arg-type]

        pieces, pending = list[Piece](), parts(whole)[::-1]
        for _ in range(len(pending) + 4 * len(self.kinds)):  # slices that overlap could double at each level
            if not pending:
                return pieces
            value, start, size = piece = pending.pop()
            if isinstance(value.op, p.Slice) and inner.get(source := self.source(value) or value) == axis:
                pending.append(Piece(source, start + int(value.op.starts[axis]), size))  # type: ignore[arg-type]
            elif inner.get(value) == axis:
                overlaps = []
                for x, _, length in parts(value):
                    overlaps.append(Piece(x, max(start, 0), min(start + size, length) - max(start, 0)))
                    start -= length
                pending += [x for x in reversed(overlaps) if x.size > 0]
            else:
                pieces.append(piece)
        return pieces if not pending else parts(whole)

    def lookalikes(self, least: int) -> list[list[Value]]:
        """Groups of at least `least` values that may be one value's versions in successive steps.

        Each is computed by the same ops from one tensor that they all share, such as a weight.
        """
        kinds = {x: -1 if isinstance(x.op, p.Slice) else kind for x, kind in self.kinds.items()}
        counts = Counter([(x, kinds[node]) for node, operands in self.operands.items() for x in operands])
        shared = {x for (x, _), count in counts.items() if count >= least and not self._is_number(x)}
        labels: dict[Value, tuple[int, int]] = {}  # how far the shared tensor is, and the way to it
        ways: dict[Hashable, int] = {}
        groups: dict[int, list[Value]] = defaultdict(list)
        for node, operands in self.operands.items() if shared else ():
            way: Hashable
            if not shared.isdisjoint(operands):
                distance, way = 0, (kinds[node], *(x if x in shared else None for x in operands))
            elif near := [(labels[x][0], n, labels[x][1]) for n, x in enumerate(operands) if x in labels]:
                distance, *before = min(near)
                way = (self.kinds[node], tuple(before))
            else:
                continue
            for value in node.outputs:
                labels[value] = distance + 1, ways.setdefault((way, value.index), len(ways))
                groups[labels[value][1]].append(value)
        return [group for group in groups.values() if len(group) >= least]

    @staticmethod
    def _is_number(value: Value) -> bool:
        return (value.inputs[0] if isinstance(value.op, p.Broadcast) else value).size == 1


def _cuts_only(part: Value, axis: int) -> bool:
    """Whether a slice takes a fixed, unbroken range of this axis, and all of every other."""
    assert isinstance(part.op, p.Slice)
    sides = enumerate(zip(part.op.starts, part.shape, part.inputs[0].shape, strict=True))
    return set(part.op.steps) == {1} and all(
        type(start) is type(size) is int if n == axis else (start, size) == (0, whole)
        for n, (start, size, whole) in sides
    )
