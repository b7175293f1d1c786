"""What importing a model shows: each node's results, and how the nodes use the inputs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from cellfuse.base.concurrency import cached_property
from cellfuse.base.tensor_info import TensorInfo
from cellfuse.frontend.body import Step
from cellfuse.ir import primitives as p
from cellfuse.ir.closure import dependents
from cellfuse.ir.control import Cond, Scan
from cellfuse.ir.folding import as_scalar
from cellfuse.ir.graph import Node, Value, behind, reachable
from cellfuse.ir.symbolic import Dim


@dataclass
class Uses:
    """What a model does with the values of one input."""

    may_be_lengths: bool  # it is a vector of integers
    leads_to_lengths: bool = False
    ranges: list[tuple[Dim, Dim]] = field(default_factory=list)  # that it is checked against, as an index
    strict_ranges: list[tuple[Dim, Dim]] = field(default_factory=list)  # those that no value is spared
    measures: list[Dim] = field(default_factory=list)  # the axes that it gives lengths along
    equals: list[Any] = field(default_factory=list)  # numbers that it is tested for
    thresholds: list[Any] = field(default_factory=list)


class Survey:
    """An import's observer. It keeps what it has seen even if the import then fails."""

    def __init__(self) -> None:
        self.results: dict[Step, list[Sequence[Any]]] = defaultdict(list)  # each time that it was traced
        self.conditions: list[tuple[Step, Value]] = []

    def __call__(self, step: Step, operands: Sequence[Any], results: Sequence[Any]) -> None:
        self.results[step].append(results)
        if step.op_type == "If":
            self.conditions.append((step, operands[0]))

    @cached_property
    def _nodes(self) -> list[Node]:
        traces = (trace for traces in self.results.values() for trace in traces)
        return reachable(x for trace in traces for x in trace if isinstance(x, Value))

    @cached_property
    def from_data(self) -> set[Node]:
        """The nodes that depend on more than weights and sizes."""
        values = [x for node in self._nodes for x in node.outputs]
        return dependents([x for x in values if isinstance(x.op, p.Parameter)], values)

    def uses(self, inputs: Mapping[str, TensorInfo]) -> dict[str, Uses]:
        uses = {name: Uses(x.dtype.kind in "iu" and len(x.shape or ()) == 1) for name, x in inputs.items()}
        sources: _Sources = {
            node.outputs[0]: {node.op.name: _Trail()}
            for node in self._nodes
            if isinstance(node.op, p.Parameter) and node.op.name in uses
        }
        _follow(self._nodes, sources, uses)
        return uses


@dataclass(frozen=True, order=True)
class _Trail:
    """What has happened to an input's values on the way to a tensor. The lesser of two is the more direct."""

    computed: bool = False  # they have been through more than the addition of `offset`
    distance: int = 0
    offset: int = 0
    filtered: bool = False  # a Where may have replaced some

    def after(self, node: Node, offset: int | None) -> _Trail:
        total, filtered = self.offset + (offset or 0), self.filtered or node.op == p.Elementwise("where")
        return _Trail(self.computed or offset is None, abs(total), total, filtered)


_Sources = dict[Value, Mapping[str, _Trail]]
_ON_LENGTHS = ("add", "sub", "mul", "div", "floor", "ceil", "min", "max")  # as for a strided convolution


def _follow(nodes: Iterable[Node], sources: _Sources, uses: Mapping[str, Uses]) -> None:
    """Follows inputs through the ops that pass their values on, and notes what they meet."""
    for node in nodes:
        if not any(x in sources for x in node.inputs):
            continue
        for body in node.op.bodies:
            operands = zip(body.parameters, node.inputs[isinstance(node.op, Cond) :], strict=False)
            _follow(body.nodes, {inner: sources[x] for inner, x in operands if x in sources}, uses)
        _note(node, sources, uses)
        trails: dict[str, _Trail] = {}
        for value, offset in _passed_on(node):
            for name, old in sources.get(value, {}).items():
                if not (new := old.after(node, offset)).computed or uses[name].may_be_lengths:
                    trails[name] = min(new, trails.get(name, new))
        if trails:
            sources[node.outputs[0]] = trails


def _passed_on(node: Node) -> list[tuple[Value, int | None]]:
    """The operands whose values the result holds, each with what is added to them, or None for other sums."""
    match node:
        case Node(p.View() | p.Cast() | p.Pad() | p.Gather() | p.Bounded() | p.ScaleGradient(), [x, *_]):
            return [(x, 0)]
        case Node(p.Concat(), pieces) | Node(p.Elementwise("where"), [_, *pieces]):
            return [(x, 0) for x in pieces]
        case Node(p.Elementwise("add" | "sub" as function), [a, b]) if a.dtype.kind in "iu":
            if (number := as_scalar(b)) is not None:
                return [(a, int(number) if function == "add" else -int(number))]
            if function == "add" and (number := as_scalar(a)) is not None:
                return [(b, int(number))]
    is_arithmetic = isinstance(node.op, p.Elementwise) and node.op.function in _ON_LENGTHS
    return [(x, None) for x in node.inputs if is_arithmetic]


def _note(node: Node, sources: _Sources, uses: Mapping[str, Uses]) -> None:
    match node:
        case Node(p.Bounded(low, high), [x]):
            for name, trail in sources[x].items():
                if not trail.computed:
                    uses[name].ranges.append((low - trail.offset, high - trail.offset))
                    uses[name].strict_ranges += [] if trail.filtered else uses[name].ranges[-1:]
                elif trail.offset == -1:  # the position of each row's last step
                    uses[name].leads_to_lengths = True
        case Node(Scan(ragged=True) as scan, [*_, lengths]):
            for name, trail in sources.get(lengths, {}).items():
                _note_measure(uses[name], trail, scan.steps)
        case Node(p.Elementwise("eq" | "ne" | "lt" | "le" as function), [a, b]):
            for x, other in ((a, b), (b, a)):
                for name, trail in sources.get(x, {}).items():
                    use, is_order = uses[name], function in ("lt", "le")
                    if is_order and (count := _counted(other)) is not None:
                        _note_measure(use, trail, count)
                    elif not trail.computed and (number := as_scalar(other)) is not None:
                        (use.thresholds if is_order else use.equals).append(number.item() - trail.offset)


def _note_measure(uses: Uses, trail: _Trail, steps: Dim) -> None:
    uses.leads_to_lengths = True
    uses.measures += [] if trail.computed or trail.offset else [steps]


def _counted(value: Value) -> Dim | None:
    """Gives how far the value counts, if it counts 0, 1, ... along an axis as in a mask of lengths."""
    value = behind(value, p.View, p.Cast)
    if isinstance(value.op, p.Const) and value.size > 1:  # type: ignore[operator]
        numbers = value.op.array.reshape(-1)
        row = numbers[: max(int(numbers[-1]), 1) + 1] if 0 <= numbers[-1] < numbers.size else numbers[:0]
        return len(row) if len(row) and row.tolist() == list(range(len(row))) else None
    return value.op.size if isinstance(value.op, p.Iota) else None
