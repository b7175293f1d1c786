"""A model with gradients, as an ONNX model of its own: it is cached, saved and pickled like any other."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Sequence

import onnx
from onnx import helper

from cellfuse.base.seeds import SEED_INPUT
from cellfuse.base.tensor_info import TensorInfo
from cellfuse.errors import InputError
from cellfuse.frontend.body import GRADIENT_DOMAIN
from cellfuse.frontend.onnx.model import OnnxModel
from cellfuse.frontend.tensors import numpy_dtype, value_info


def _copied(model: OnnxModel) -> onnx.ModelProto:
    proto = onnx.ModelProto()
    proto.CopyFrom(model.proto)
    proto.ir_version = max(proto.ir_version, 4)  # from which an input may have a default
    return proto


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for attribute in (x for node in graph.node for x in node.attribute if x.HasField("g")):
        yield from _graphs(attribute.g)


def _weights(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    """The graph's own initializers and Constant nodes."""
    constants = (node for node in graph.node if node.op_type == "Constant" and node.domain in ("", "ai.onnx"))
    tensors = {node.output[0]: x.t for node in constants for x in node.attribute if x.name == "value"}
    inputs = {x.name for x in graph.input}
    return tensors | {x.name: x for x in graph.initializer if x.name not in inputs}


def with_weights_as_inputs(model: OnnxModel, names: Collection[str]) -> OnnxModel:
    """The model in which the weights among `names` may be fed. Those in subgraphs move to the main graph."""
    if not (wanted := set(names).difference(model.body.inputs)):
        return model
    proto = _copied(model)
    graphs, moved = list(_graphs(proto.graph)), []
    definitions = Counter(
        name
        for graph in graphs
        for name in {
            *(x.name for x in (*graph.input, *graph.initializer)),
            *(y for x in graph.node for y in x.output),
        }
    )
    for graph in graphs[::-1]:
        weights = {name: x for name, x in _weights(graph).items() if name in wanted}
        for name, tensor in weights.items():
            if definitions[name] > 1 and graph is not graphs[0]:
                raise InputError(
                    f"{definitions[name]} graphs of the model each have a tensor named {name!r}. "
                    "Fix: rename them in the file, so that the name means one."
                )
            moved.append(onnx.TensorProto())
            moved[-1].CopyFrom(tensor)
            moved[-1].name = name
        for items, is_moved in (
            (graph.initializer, [x.name in weights for x in graph.initializer]),
            (graph.node, [not weights.keys().isdisjoint(x.output) for x in graph.node]),
        ):
            for position in reversed([n for n, flag in enumerate(is_moved) if flag]):
                del items[position]
    moved.sort(key=lambda x: list(names).index(x.name))
    proto.graph.initializer.extend(moved)
    proto.graph.input.extend(value_info(x.name, numpy_dtype(x.data_type), x.dims) for x in moved)
    return OnnxModel(proto) if moved else model


def with_gradients(model: OnnxModel, of: str, wrt: Sequence[TensorInfo], suffix: str) -> onnx.ModelProto:
    """Adds a Gradient node and its outputs, and lists the initializers in `wrt` as inputs."""
    proto = _copied(model)
    if all(opset.domain != GRADIENT_DOMAIN for opset in proto.opset_import):
        proto.opset_import.append(helper.make_opsetid(GRADIENT_DOMAIN, 1))
    graph, xs = proto.graph, [info.name for info in wrt]
    zs = [info.name for info in model.inputs if info.name not in xs and info != SEED_INPUT]
    outputs = [name + suffix for name in xs]
    graph.node.append(
        helper.make_node("Gradient", xs + zs, outputs, domain=GRADIENT_DOMAIN, y=of, xs=xs, zs=zs or None)
    )
    graph.input.extend(value_info(x.name, x.dtype, x.shape) for x in wrt if x.name not in model.body.inputs)
    graph.output.extend(value_info(x.name + suffix, x.dtype, x.shape) for x in wrt)
    return proto
