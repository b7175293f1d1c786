"""Copies of a model that also give out its inner tensors, those inside loops and branches included."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from cellfuse.frontend.body import Body, Step
from cellfuse.frontend.onnx.reading import graphs
from cellfuse.frontend.tensors import value_info

RECURRENT = ("RNN", "GRU", "LSTM")
_LISTED_CHANGES = 5
_OTHER_BRANCH = {"then_branch": "else_branch", "else_branch": "then_branch"}


@dataclass(frozen=True, eq=False)
class Site:
    """Where a node stands: in the subgraph `attribute` of the node at `outer`, or else at the top."""

    step: Step
    position: int
    outer: Site | None = None
    attribute: str = ""

    @property
    def path(self) -> list[Site]:
        """The nodes around it, outermost first, and then itself."""
        return [*(self.outer.path if self.outer else ()), self]

    @property
    def loops(self) -> list[Site]:
        return [site for site in self.path[:-1] if site.step.op_type != "If"]


@dataclass(frozen=True, eq=False)
class Tap:
    """A node's result. It comes out with one more axis in front for each loop around it."""

    site: Site
    output: int
    dtype: np.dtype
    shape: tuple[int, ...]


def sites(body: Body, wanted: Sequence[str], outer: Site | None = None, within: str = "") -> Iterator[Site]:
    """The nodes that lead to `wanted`, each after those inside it."""
    for position, step in enumerate(body.needed(wanted)[0]):
        site = Site(step, position, outer, within)
        for attribute, value in step.attributes.items():
            if isinstance(value, Body) and step.op_type in ("If", "Loop", "Scan"):
                yield from sites(value, value.outputs, site, attribute)
        yield site


class Nodes:
    """Finds a site's node in a model, which may be another one that names things alike."""

    def __init__(self, proto: onnx.ModelProto) -> None:
        self.proto = proto
        self._indices: dict[tuple[Site | None, str], tuple[Any, dict[str, Any]]] = {}

    def _index(self, site: Site) -> tuple[Any, dict[str, Any]]:
        """The graph that it would be in, and that graph's nodes by their results."""
        key = site.outer, site.attribute
        if key not in self._indices:
            node = site.outer and self.node(site.outer)
            graph = node and subgraph(node, site.attribute) if site.outer else self.proto.graph
            nodes = graph.node if graph else ()
            self._indices[key] = graph, {name: node for node in nodes for name in node.output if name}
        return self._indices[key]

    def graph(self, site: Site) -> Any:
        return self._index(site)[0]

    def node(self, site: Site) -> Any:
        """The matching node, or None. Exporters number tensors, so a result's name alone is no match."""
        step, makers = site.step, self._index(site)[1]
        namesakes = (makers[name] for name in step.outputs if name in makers)
        return next(
            (x for x in namesakes if x.op_type == step.op_type or step.inputs[:1] == (*x.input[:1],)), None
        )


def subgraph(node: onnx.NodeProto, attribute: str) -> Any:
    return next((x.g for x in node.attribute if x.name == attribute), None)


class Tapped:
    """A copy of a model, to which outputs are added."""

    def __init__(self, proto: onnx.ModelProto, keep_outputs: bool = True) -> None:
        self.proto = onnx.ModelProto()
        self.proto.CopyFrom(proto)
        if not keep_outputs:
            del self.proto.graph.output[:]
        self._nodes, self._count = Nodes(self.proto), 0

    def _new_name(self) -> str:
        self._count += 1
        return f"cellfuse.tap.{self._count}"

    def expose(self, taps: Sequence[Tap]) -> dict[Tap, str]:
        """The new outputs' names. Taps that this model has no counterpart of are left out."""
        names = {}
        for tap in taps:
            node = self._nodes.node(tap.site)
            if node is None or tap.output >= len(node.output):
                continue
            node.output[tap.output] = node.output[tap.output] or self._new_name()
            graph = self._nodes.graph(tap.site)
            name = self._give_out(graph, "Identity", [node.output[tap.output]], tap.dtype, len(tap.shape))
            names[tap] = self._pass_up(tap.site.outer, tap.site.attribute, name, tap.dtype, tap.shape)
        return names

    def mark(self, site: Site, branch: str) -> str:
        """Names a new output that is non-zero wherever this side of an If has run."""
        dtype, graph = np.dtype(np.float32), subgraph(self._nodes.node(site), branch)
        name = self._give_out(
            graph, "Constant", [], dtype, 0, value=numpy_helper.from_array(np.ones((), dtype))
        )
        return self._pass_up(site, branch, name, dtype, ())

    def _give_out(
        self, graph: Any, op_type: str, inputs: list[str], dtype: np.dtype, rank: int, **attributes: Any
    ) -> str:
        name = self._new_name()
        graph.node.append(helper.make_node(op_type, inputs, [name], **attributes))
        graph.output.append(value_info(name, dtype, [None] * rank))
        return name

    def _pass_up(
        self, site: Site | None, attribute: str, name: str, dtype: np.dtype, shape: tuple[int, ...]
    ) -> str:
        """Carries the last output of a node's subgraph to the top. A branch that is not taken gives zeros."""
        while site is not None:
            node = self._nodes.node(site)
            if node.op_type == "If":
                zeros = numpy_helper.from_array(np.zeros(shape, dtype))
                other = subgraph(node, _OTHER_BRANCH[attribute])
                self._give_out(other, "Constant", [], dtype, len(shape), value=zeros)
            else:
                shape = (1, *shape)
            for per_output in node.attribute:
                if per_output.name in ("scan_output_axes", "scan_output_directions"):
                    per_output.ints.append(0)
            count = len(subgraph(node, attribute).output) - (node.op_type == "Loop")
            node.output.extend(self._new_name() for _ in range(count - len(node.output)))
            name = node.output[-1]
            self._nodes.graph(site).output.append(value_info(name, dtype, [None] * len(shape)))
            attribute, site = site.attribute, site.outer
        return name


def without_functions(proto: onnx.ModelProto) -> onnx.ModelProto:
    """The model with its own functions inlined, so that the nodes inside them can be tapped."""
    from onnx import inliner

    return inliner.inline_local_functions(proto)


class Definitions:
    """What each node of a model is given besides data, to tell how two models' nodes were changed."""

    def __init__(self, proto: onnx.ModelProto, from_data: set[str]) -> None:
        self.nodes, self.from_data = Nodes(proto), from_data
        every = list(graphs(proto.graph))
        self.makers = {name: node for graph in every for node in graph.node for name in node.output}
        self.weights = {tensor.name: tensor for graph in every for tensor in graph.initializer}
        for name, node in self.makers.items():
            if node.op_type == "Constant" and node.attribute[0].HasField("t"):
                self.weights[name] = node.attribute[0].t

    def _constants_behind(self, names: Sequence[str]) -> list[str]:
        found, pending = dict[str, None](), list(names)
        while pending:
            if (name := pending.pop()) and name not in found and name not in self.from_data:
                found[name] = None
                pending += self.makers[name].input if name in self.makers else ()
        return list(found)[::-1]

    def changes(self, other: Definitions, site: Site) -> list[str]:
        """How the other model's node at this site differs from ours, or what prepares its weights does."""
        ours, theirs = self.nodes.node(site), other.nodes.node(site)
        if ours is None or theirs is None:
            return []
        found = _changed_settings(ours, theirs)
        for name in self._constants_behind(ours.input):
            if name in self.weights and name in other.weights:
                a, b = (numpy_helper.to_array(x.weights[name]) for x in (self, other))
                if a.shape != b.shape or a.tobytes() != b.tobytes():
                    found.append(f"the weights {name!r} {'differ' if b.any() else 'are all zero there'}")
            elif name in self.makers and name in other.makers:
                changed = _changed_settings(self.makers[name], other.makers[name])
                found += [f"in the node {self.makers[name].name or name!r} before it, {x}" for x in changed]
        return found[:_LISTED_CHANGES]


def _changed_settings(ours: onnx.NodeProto, theirs: onnx.NodeProto) -> list[str]:
    here, there = _settings(ours), _settings(theirs)
    return [
        f"{key} is {here.get(key, 'not set')} here and {there.get(key, 'not set')} there"
        for key in here | there
        if here.get(key) != there.get(key)
    ]


def _settings(node: onnx.NodeProto) -> dict[str, str]:
    """A node's inputs and plain attributes, as text."""
    formal = []
    if not node.domain and onnx.defs.has(node.op_type):
        formal = [x.name for x in onnx.defs.get_schema(node.op_type).inputs]
    labels = formal if len(formal) >= len(node.input) else range(len(node.input))
    settings = {"the operator": repr(node.op_type)}
    settings |= {f"the input {x}": repr(name) for x, name in zip(labels, node.input, strict=False) if name}
    for attribute in node.attribute:
        if attribute.type not in (attribute.GRAPH, attribute.TENSOR, attribute.SPARSE_TENSOR):
            key = attribute.name if attribute.name.isidentifier() else repr(attribute.name)
            settings[key] = repr(helper.get_attribute_value(attribute))
    return settings
