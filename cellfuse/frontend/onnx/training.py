"""A model with gradients, as an ONNX model of its own: it is cached, saved and pickled like any other."""

from __future__ import annotations

from collections.abc import Sequence

import onnx
from onnx import helper

from cellfuse.base.seeds import SEED_INPUT
from cellfuse.base.tensor_info import TensorInfo
from cellfuse.frontend.body import GRADIENT_DOMAIN
from cellfuse.frontend.onnx.model import OnnxModel
from cellfuse.frontend.tensors import value_info


def with_gradients(model: OnnxModel, of: str, wrt: Sequence[TensorInfo], suffix: str) -> onnx.ModelProto:
    """Adds a Gradient node and its outputs, and lists the initializers in `wrt` as inputs."""
    proto = onnx.ModelProto()
    proto.CopyFrom(model.proto)
    proto.ir_version = max(proto.ir_version, 4)  # from which an input may have a default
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
