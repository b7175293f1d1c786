"""Small models that each need one of check's guesses, and damaged copies of models."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from cellfuse.frontend.onnx.reading import graphs
from tests.support import make_model, node

F32 = np.float32


def weights(*shape, seed=0):
    return np.random.default_rng(seed).uniform(-0.6, 0.6, shape).astype(F32)


def subgraph(nodes, inputs, outputs):
    """`inputs` and `outputs` map names to (dtype, shape)."""
    return make_model(nodes, inputs, outputs).graph


def branching(condition, inputs, initializers=None):
    """`y` is tanh(x) where the `condition` nodes make `go` true, and sigmoid(x) elsewhere."""
    sides = {
        f"{side}_branch": subgraph([node(op, "x", side, name=side)], {}, {side: (F32, None)})
        for side, op in (("then", "Tanh"), ("else", "Sigmoid"))
    }
    nodes = [*condition, node("If", "go", "y", name="choice", **sides)]
    return make_model(nodes, {"x": (F32, ["n", 4])} | inputs, {"y": (F32, ["n", 4])}, initializers)


def looping(kind):
    """A plain cell as a Loop, a Scan, or a Scan whose body is a function's call."""
    state, step = (F32, ["batch", 8]), (F32, ["batch", 8])
    cell = [
        node("MatMul", "h R", "product", name="recurrence"),
        node("Add", "product x_t", "sum", name="join"),
        node("Tanh", "sum", "next", name="squash"),
        node("Identity", "next", "shown"),
    ]
    if kind == "Loop":
        cell += [node("Identity", "going", "still")]
        counters = {"t": (np.int64, []), "going": (bool, [])}
        body = subgraph(
            [node("Gather", "x t", "x_t"), *cell],
            counters | {"h": state},
            {"still": (bool, []), "next": state, "shown": state},
        )
        loop = [
            node("Shape", "x", "shape"),
            node("Gather", "shape zero", "steps"),
            node("Loop", ["steps", "", "start"], "last y", name="cell", body=body),
        ]
    else:
        body = subgraph(cell, {"h": state, "x_t": step}, {"next": state, "shown": state})
        loop = [
            node("Scan", "start x", "last y", name="cell", body=body, num_scan_inputs=1, scan_output_axes=[0])
        ]
    start = [node("Gather", "x zero", "first"), node("Sub", "first first", "start")]
    sequence = (F32, ["time", "batch", 8])
    return make_model(
        [*start, *loop], {"x": sequence}, {"y": sequence}, {"R": weights(8, 8), "zero": np.int64(0)}
    )


def stepping(state_names=("h",)):
    """One frame of a plain cell for each state. Only "h" has an output whose name is a hint."""
    outputs = {name: f"{name}_out" if name == "h" else f"{n}" for n, name in enumerate(state_names)}
    nodes = []
    for name, output in outputs.items():
        nodes += [
            node("MatMul", [name, "R"], f"{name}_product", name=f"{name}_recurrence"),
            node("Add", f"{name}_product projected", f"{name}_sum"),
            node("Tanh", f"{name}_sum", output),
        ]
    nodes += [
        node("MatMul", "x W", "projected"),
        node("Sum", list(outputs.values()), "all"),
        node("MatMul", "all V", "y"),
    ]
    state = (F32, [1, 8])
    return make_model(
        [nodes[-3], *nodes[:-3], *nodes[-2:]],
        {"x": (F32, [1, 5])} | dict.fromkeys(outputs, state),
        {"y": (F32, [1, 2])} | dict.fromkeys(outputs.values(), state),
        {"W": weights(5, 8), "R": weights(8, 8, seed=1), "V": weights(8, 2, seed=2)},
    )


def every_node(model):
    return [each for graph in graphs(model.graph) for each in graph.node]


def named(model, name):
    return next(each for each in every_node(model) if each.name == name)


def scale_weights(model, name, factor):
    """Those that the tensor `name` is, or is cut from."""
    makers = {output: each for each in every_node(model) for output in each.output}
    tensors = {tensor.name: tensor for graph in graphs(model.graph) for tensor in graph.initializer}
    tensors |= {name: each.attribute[0].t for name, each in makers.items() if each.op_type == "Constant"}
    while name not in tensors:
        name = makers[name].input[0]
    tensor = tensors[name]
    tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor) * F32(factor), tensor.name))


def zero_recurrent_weights(model, cell):
    scale_weights(model, cell.input[2], 0)


def flip_linear_before_reset(model, cell):
    old = [x for x in cell.attribute if x.name == "linear_before_reset"]
    cell.attribute.append(helper.make_attribute("linear_before_reset", 1 - sum(x.i for x in old)))
    for attribute in old:
        cell.attribute.remove(attribute)


def drop_lengths(model, cell):
    cell.input[4] = ""


def saved(model, folder, name="copy.onnx"):
    onnx.save(model, folder / name)
    return folder / name
