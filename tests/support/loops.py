"""Builders of tiny models with ONNX's Loop."""

import numpy as np
from onnx import TensorProto, helper

from tests.support import make_model, node
from tests.support.differential import declared, floats, weights

INPUTS = {"x": floats("t", "b", 3), "h0": floats("b", 3)}
CONSTANTS = {
    "w": weights(3, 3),
    "zero": np.int64(0),
    "one": np.int64(1),
    "yes": True,
    "first": [0],
    "ones": [1],
}
STEPS = [node("Shape", "x", "shape"), node("Gather", "shape zero", "steps")]
TYPES = {"i": TensorProto.INT64, "j": TensorProto.INT64, "go": TensorProto.BOOL, "again": TensorProto.BOOL}


def body(inputs, nodes, outputs):
    def declare(names):
        return [
            helper.make_tensor_value_info(x, TYPES[x], [])
            if x in TYPES
            else helper.make_empty_tensor_value_info(x)
            for x in names.split()
        ]

    return helper.make_graph(nodes, "body", declare(inputs), declare(outputs))


def cell(x, h, result):
    return [
        node("MatMul", [h, "w"], [f"{result}_product"]),
        node("Add", [x, f"{result}_product"], [f"{result}_sum"]),
        node("Tanh", [f"{result}_sum"], [result]),
    ]


def model_of(nodes, outputs, inputs=INPUTS, **constants):
    return make_model(STEPS + nodes, declared(inputs), outputs.split(), CONSTANTS | constants)


def for_loop(nodes, carried="h0", inputs="h", outputs="new y", results="last ys", limit="steps"):
    """The nodes make `new`. `y` is its copy."""
    graph = body(
        f"i go {inputs}",
        [*nodes, node("Identity", "new", "y"), node("Identity", "go", "again")],
        f"again {outputs}",
    )
    return node("Loop", f"{limit} yes {carried}", results, name="loop", body=graph)


def keras_loop(limit):
    """An int32 counter, comparisons in float, and weights passed as a carried value."""
    step = [
        node("Gather", "x time", "frame"),
        node("MatMul", "h weights", "product"),
        node("Add", "frame product", "total"),
        node("Tanh", "total", "new"),
        node("Identity", "new", "y"),
        node("Identity", "weights", "same"),
        node("Add", "time one32", "next"),
        node("Cast", "next", "next_float", to=TensorProto.FLOAT),
        node("Less", "next_float steps_float", "again"),
    ]
    graph = body("i go time h weights", step, "again next new same y")
    nodes = [
        node("Cast", "steps", "steps_float", to=TensorProto.FLOAT),
        node("Loop", [limit, "yes", "zero32", "h0", "w"], "count last kept ys", body=graph),
    ]
    return model_of(
        nodes, "count last ys", zero32=np.int32(0), one32=np.int32(1), endless=np.int64(2**63 - 1)
    )
