"""A copy of a model that reads its noise from tables, so that two engines can be given the same.

It holds only standard operators. Each random node reads a run of a table, from a place that `seeding.py`
derives for that node and step.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper, version_converter

from cellfuse.base.seeds import SEED
from cellfuse.errors import BackendError
from cellfuse.frontend.onnx.census import domain_name
from cellfuse.frontend.onnx.reading import graphs
from cellfuse.frontend.onnx.seeding import RANDOM_OPERATORS, is_random, with_seeds
from cellfuse.frontend.onnx.taps import without_functions
from cellfuse.frontend.table import OWN_DOMAIN

_LEAST_OPSET = 11  # which has Range, Mod and CumSum
_LENGTH = 65521  # of a table. It is prime, so no axis is in step with it
_UNIFORM, _NORMAL = "uniform noise", "normal noise"


def with_fixed_noise(model: ModelProto, seed: int) -> ModelProto:
    """The copy, or the model itself if it draws nothing."""
    if not is_random(model):
        return model
    model = without_functions(model) if model.functions else model
    if any(not domain_name(x.domain) and x.version < _LEAST_OPSET for x in model.opset_import):
        try:
            model = version_converter.convert_version(model, _LEAST_OPSET)
        except (RuntimeError, version_converter.ConvertError) as error:
            raise BackendError(
                f"both sides cannot be given the same noise, since the opset cannot be raised ({error}). "
                f"Fix: export the model at opset {_LEAST_OPSET} or later."
            ) from None
    dtypes = _element_types(model)
    fixed, rng = with_seeds(model), np.random.default_rng(seed)
    del fixed.graph.input[-1], fixed.opset_import[-1]
    tables: dict[str, np.ndarray] = {
        SEED: np.array(0, np.int64),
        _UNIFORM: rng.random(_LENGTH, np.float32),
        _NORMAL: rng.standard_normal(_LENGTH, np.float32),
    }
    _Rewriter(dtypes, itertools.count()).rewrite(fixed.graph, [_constant(*x) for x in tables.items()])
    return fixed


def _element_types(model: ModelProto) -> dict[str, int]:
    every = list(graphs(onnx.shape_inference.infer_shapes(model).graph))
    values = (x for graph in every for x in (*graph.input, *graph.value_info, *graph.output))
    found = {x.name: x.type.tensor_type.elem_type for x in values if x.type.tensor_type.elem_type}
    return found | {x.name: x.data_type for graph in every for x in graph.initializer}


def _constant(name: str, array: np.ndarray) -> NodeProto:
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(array))


class _Rewriter:
    """Writes the nodes of one graph. Here the seeds are one int64, which is a place in the tables."""

    def __init__(self, dtypes: dict[str, int], numbers: itertools.count[int]) -> None:
        self.dtypes, self.numbers = dtypes, numbers

    def rewrite(self, graph: GraphProto, first: Sequence[NodeProto] = ()) -> None:
        self.nodes = list(first)

        def was_added(node: NodeProto) -> bool:
            return node.op_type != "Scan" and any(name.startswith(SEED) for name in node.output)

        for node in sorted(graph.node, key=was_added, reverse=True):  # those came last, and are needed first
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    _Rewriter(self.dtypes, self.numbers).rewrite(attribute.g)
            is_seeded = node.op_type in RANDOM_OPERATORS and any(x.startswith(SEED) for x in node.input)
            if is_seeded or node.domain == OWN_DOMAIN:
                for result, name in zip(self.replacement(node), node.output, strict=False):
                    self.nodes += [helper.make_node("Identity", [result], [name])] * bool(name)
            else:
                self.nodes.append(node)
        written = GraphProto(node=self.nodes)
        del graph.node[:]
        graph.node.extend(written.node)

    def add(self, op_type: str, *inputs: Any, **attributes: Any) -> str:
        """An input that is no name is a constant: float32 for a float, and otherwise int64."""
        names = []
        for x in inputs:
            names.append(x if isinstance(x, str) else f"noise {next(self.numbers)}")
            if not isinstance(x, str):
                self.nodes.append(_constant(names[-1], np.array(x, "f4" if isinstance(x, float) else "i8")))
        result = f"noise {next(self.numbers)}"
        self.nodes.append(helper.make_node(op_type, names, [result], **attributes))
        return result

    def floats(self, x: str) -> str:
        return self.add("Cast", x, to=TensorProto.FLOAT)

    def noise(self, table: str, shape: Any, place: str) -> str:
        add = self.add
        positions = add("Range", 0, add("Size", add("ConstantOfShape", shape)), 1)
        return add("Reshape", add("Gather", table, add("Mod", add("Add", positions, place), _LENGTH)), shape)

    def replacement(self, node: NodeProto) -> list[str]:
        add, given = self.add, {x.name: helper.get_attribute_value(x) for x in node.attribute}
        if node.domain == OWN_DOMAIN:
            place, *step = node.input
            number = add("Reshape", step[0], []) if step else given["number"]
            return [add("Mod", add("Mul", add("Add", add("Mul", place, 75), number), 40503), _LENGTH)]
        x, place = node.input[0], node.input[-1]
        # Inference knows the type of all but what other domains' operators make, which is nearly always this.
        dtype = given.get("dtype", self.dtypes.get(x, TensorProto.FLOAT))
        shape = given["shape"] if "shape" in given else add("Shape", x)
        others = []
        if node.op_type.startswith("RandomNormal"):
            scaled = add("Mul", self.noise(_NORMAL, shape, place), given.get("scale", 1.0))
            y = add("Add", scaled, given.get("mean", 0.0))
        elif node.op_type.startswith("RandomUniform"):
            low, high = given.get("low", 0.0), given.get("high", 1.0)
            y = add("Add", add("Mul", self.noise(_UNIFORM, shape, place), high - low), low)
        elif node.op_type == "Bernoulli":
            y = add("Less", self.noise(_UNIFORM, shape, place), self.floats(x))
        elif node.op_type == "Multinomial":
            shape = add("Concat", add("Gather", shape, [0]), [given.get("sample_size", 1), 1], axis=0)
            ends = add("Reshape", add("CumSum", add("Softmax", self.floats(x), axis=1), 1), [0, 1, -1])
            beyond = self.floats(add("Greater", ends, self.noise(_UNIFORM, shape, place)))
            y, dtype = add("ArgMax", beyond, axis=2, keepdims=0), given.get("dtype", TensorProto.INT32)
        else:
            ratio = add(
                "Mul", self.floats(node.input[1]) if node.input[1] else 0.5, self.floats(node.input[2])
            )
            others = [kept := add("Not", add("Less", self.noise(_UNIFORM, shape, place), ratio))]
            y = add("Where", kept, add("Div", self.floats(x), add("Sub", 1.0, ratio)), 0.0)
        return [add("Cast", y, to=dtype), *others]
