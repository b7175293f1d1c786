"""How large a file is once its functions are expanded, found without expanding them."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, SparseTensorProto

from cellfuse import limits

FunctionKey = tuple[str, str, str]


def domain_name(name: str) -> str:
    return "" if name == "ai.onnx" else name


def functions_of(model: ModelProto) -> dict[FunctionKey, FunctionProto]:
    return {(domain_name(f.domain), f.name, f.overload): f for f in model.functions}


@dataclass
class _Count:
    nodes: int = 0
    sparse_elements: int = 0
    nesting: int = 0
    references: int = 0  # to the attributes of the call

    def add(self, inner: _Count, times: int = 1) -> None:
        self.nodes += inner.nodes * times
        self.sparse_elements += inner.sparse_elements * times
        self.nesting = max(self.nesting, inner.nesting + 1)
        self.references += inner.references * times


def check_size(model: ModelProto) -> None:
    count = _Census(functions_of(model)).graph(model.graph, 0)
    _check_nesting(count.nesting)
    if count.nodes > limits.MAX_NODES:
        fix = "export its recurrences as loops rather than unrolled"
        raise limits.exceeded("with its functions expanded, the model", f"{limits.MAX_NODES:,} nodes", fix)
    if count.sparse_elements > limits.MAX_SPARSE_ELEMENTS:
        limit = f"{limits.MAX_SPARSE_ELEMENTS:,} elements"
        raise limits.exceeded("the full size of the model's sparse tensors", limit, "store them dense")


def _check_nesting(depth: int) -> None:
    if depth > limits.MAX_NESTING:
        fix = "flatten the model; no function may call itself"
        raise limits.exceeded("the nesting of subgraphs and functions", limits.MAX_NESTING, fix)


def _elements(tensor: SparseTensorProto) -> int:
    return math.prod(max(size, 1) for size in tensor.dims)


class _Census:
    def __init__(self, functions: dict[FunctionKey, FunctionProto]) -> None:
        self.functions, self.known = functions, dict[FunctionKey, _Count]()

    def graph(self, graph: GraphProto, depth: int) -> _Count:
        count = self.nodes(graph.node, depth)
        count.sparse_elements += sum(map(_elements, graph.sparse_initializer))
        return count

    def nodes(self, nodes: Iterable[NodeProto], depth: int) -> _Count:
        _check_nesting(depth)
        count = _Count()
        for node in nodes:
            count.nodes += 1
            called = self.function((domain_name(node.domain), node.op_type, node.overload), depth + 1)
            # A function may use an attribute of its call at each of its references.
            uses = 1 + called.references if called else 1
            if called:
                count.add(_Count(called.nodes, called.sparse_elements, called.nesting))
            for attribute in node.attribute:
                count.references += uses * bool(attribute.ref_attr_name)
                if attribute.type == attribute.GRAPH:
                    count.add(self.graph(attribute.g, depth + 1), uses)
                elif attribute.type == attribute.SPARSE_TENSOR:
                    count.sparse_elements += uses * _elements(attribute.sparse_tensor)
        return count

    def function(self, key: FunctionKey, depth: int) -> _Count | None:
        if key in self.functions and key not in self.known:
            function = self.functions[key]
            count = self.known[key] = self.nodes(function.node, depth)
            defaults = self.nodes([NodeProto(attribute=function.attribute_proto)], depth)
            count.nodes += (defaults.nodes - 1) * count.references
            count.sparse_elements += defaults.sparse_elements * count.references
        return self.known.get(key)
