"""Makes a model's random nodes pure, by passing seeds to each as a last input.

The seeds enter as one more input of the model. Every node, step of a loop and call of a function derives its
own from those around it. So nothing after parsing has to know that a node is random.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import onnx
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, helper

from cellfuse.base.seeds import SEED, SEED_INPUT
from cellfuse.frontend.onnx.census import FunctionKey, check_size, domain_name, functions_of
from cellfuse.frontend.table import OWN_DOMAIN
from cellfuse.frontend.tensors import value_info

# How many inputs ONNX gives each. The seeds follow them.
RANDOM_OPERATORS = {
    "RandomNormal": 0,
    "RandomUniform": 0,
    "RandomNormalLike": 1,
    "RandomUniformLike": 1,
    "Bernoulli": 1,
    "Multinomial": 1,
    "Dropout": 3,
}
_CONTROL_FLOW = ("If", "Loop", "Scan")
_NEXT, _INSIDE = 1, 2  # what derives the seeds of the next node, and of the nodes inside one


def with_seeds(model: ModelProto) -> ModelProto:
    """A copy that takes `SEED_INPUT`, or the model itself if it draws nothing."""
    if not is_random(model):
        return model
    seeded = ModelProto()
    seeded.CopyFrom(model)
    functions = _random_functions(seeded)
    has_batched_scans = any(domain_name(x.domain) == "" and x.version < 9 for x in model.opset_import)
    seeder = _Seeder(functions, has_batched_scans)
    seeder.pass_on(seeded.graph, SEED, set())
    seeded.graph.input.append(value_info(SEED, SEED_INPUT.dtype, SEED_INPUT.shape))
    seeded.opset_import.append(helper.make_opsetid(OWN_DOMAIN, 1))
    for function in functions.values():
        seeder.pass_on(function, SEED, set())
        function.input.insert(0, SEED)
    return seeded


def is_random(model: ModelProto) -> bool:
    return any(random_nodes(model.graph, _random_functions(model)))


def _random_functions(model: ModelProto) -> dict[FunctionKey, FunctionProto]:
    """The model's functions that draw, or call one that does."""
    functions, found = functions_of(model), dict[FunctionKey, FunctionProto]()
    if functions:
        check_size(model)  # which bounds how deep the calls go, and so the rounds below
    while more := {
        key: x for key, x in functions.items() if key not in found and any(random_nodes(x, found))
    }:
        found |= more
    return found


def _callee(node: NodeProto) -> FunctionKey:
    return domain_name(node.domain), node.op_type, node.overload


def _subgraphs(node: NodeProto) -> list[GraphProto]:
    is_control = node.op_type in _CONTROL_FLOW and not domain_name(node.domain)
    return [x.g for x in node.attribute if x.HasField("g")] if is_control else []


def _falses(graph: GraphProto | FunctionProto) -> set[str]:
    """The names of the graph's constants that are false. An initializer that may be fed is none."""
    tensors: dict[str, Any] = {
        x.output[0]: x.attribute[0].t
        for x in graph.node
        if x.op_type == "Constant" and x.attribute and x.output
    }
    if isinstance(graph, GraphProto):
        fed = {x.name for x in graph.input}
        tensors |= {x.name: x for x in graph.initializer if x.name not in fed}
    flags = {name: x for name, x in tensors.items() if x.data_type == onnx.TensorProto.BOOL}
    found = {name for name, x in flags.items() if not any(x.raw_data) and not any(x.int32_data)}
    for node in graph.node if found else ():
        if node.op_type in ("Identity", "Cast") and not found.isdisjoint(node.input):
            found.update(filter(None, node.output))
    return found


def random_nodes(
    graph: GraphProto | FunctionProto, functions: Collection[FunctionKey], falses: Iterable[str] = ()
) -> Iterator[NodeProto]:
    """The graph's own nodes that draw, hold a subgraph that does, or call one of `functions`."""
    kinds = {*RANDOM_OPERATORS, *_CONTROL_FLOW, *(name for _, name, _ in functions)}
    candidates = [node for node in graph.node if node.op_type in kinds]
    falses = {"", *falses, *_falses(graph)} if candidates else set()
    for node in candidates:
        is_idle = node.op_type == "Dropout" and falses.issuperset(node.input[2:3])
        draws = node.op_type in RANDOM_OPERATORS and not domain_name(node.domain) and not is_idle
        inner = (x for body in _subgraphs(node) for x in random_nodes(body, functions, falses))
        if draws or _callee(node) in functions or any(inner):
            yield node


def _label(node: NodeProto) -> dict[str, Any]:
    """What makes a new node one of ours, and shows it in a profile as this node's."""
    return {"domain": OWN_DOMAIN, "name": node.name or "".join(node.output[-1:])}


class _Seeder:
    def __init__(self, functions: Mapping[FunctionKey, FunctionProto], has_batched_scans: bool) -> None:
        self.functions, self.has_batched_scans, self.numbers = functions, has_batched_scans, itertools.count()

    def name(self) -> str:
        return f"{SEED} {next(self.numbers)}"

    def add(self, graph: GraphProto | FunctionProto, op_type: str, *inputs: str, **keywords: Any) -> str:
        """Adds a node at the graph's end, since the parser puts nodes in order. Gives its result's name."""
        name = self.name()
        graph.node.append(helper.make_node(op_type, inputs, [name], **keywords))
        return name

    def pass_on(self, graph: GraphProto | FunctionProto, seeds: str, falses: set[str]) -> None:
        """Each node's seeds follow from the last one's. So the steps of an unrolled loop stay alike."""
        falses = falses | _falses(graph)
        for node in list(random_nodes(graph, self.functions, falses)):
            seeds = self.add(graph, "SeedsOfNode", seeds, **_label(node), number=_NEXT)
            is_call = _callee(node) in self.functions
            if not is_call and node.op_type in RANDOM_OPERATORS:
                node.input.extend([""] * (RANDOM_OPERATORS[node.op_type] - len(node.input)) + [seeds])
                continue
            inner = self.add(graph, "SeedsOfNode", seeds, **_label(node), number=_INSIDE)
            if is_call:
                node.input.insert(0, inner)
            else:
                self.enter(graph, node, inner, falses)

    def enter(self, graph: GraphProto | FunctionProto, node: NodeProto, seeds: str, falses: set[str]) -> None:
        if node.op_type == "Scan" and self.has_batched_scans:
            return
        for body in _subgraphs(node):
            if node.op_type == "Scan":
                self.count_steps(graph, node, body)
            inner = seeds
            if node.op_type != "If" and body.input:
                inner = self.add(body, "SeedsOfStep", seeds, body.input[0].name, **_label(node))
            self.pass_on(body, inner, falses)

    def count_steps(self, graph: GraphProto | FunctionProto, scan: NodeProto, body: GraphProto) -> None:
        """Gives a Scan's body the number of its step as a first input, which a Loop's has anyway."""
        zero, one = (helper.make_tensor("", onnx.TensorProto.INT64, [], [n]) for n in range(2))
        scan.input.insert(0, self.add(graph, "Constant", value=zero))
        scan.output.insert(0, self.name())
        body.input.insert(0, onnx.ValueInfoProto(name=self.name()))
        following = self.add(body, "Add", body.input[0].name, self.add(body, "Constant", value=one))
        body.output.insert(0, onnx.ValueInfoProto(name=following))
