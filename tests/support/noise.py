"""Tiny models with random nodes."""

import numpy as np
from onnx import TensorProto, helper

from tests.support import make_model, node
from tests.support.loops import body

X = {"x": np.zeros(8, np.float32)}
LIKE = node("RandomUniformLike", "x", "y")


def noisy(*nodes, outputs="y", opset=17, **constants):
    return make_model(list(nodes), {"x": (np.float32, ["n"])}, outputs.split(), constants, opset)


def everything():
    nodes = [
        LIKE,
        node("RandomNormalLike", "x", "normal"),
        node("RandomNormal", "", "wide", shape=[3, 5], dtype=TensorProto.DOUBLE, seed=2.5),
        node("Bernoulli", "y", "coin"),
        node("Multinomial", "wide", "classes", sample_size=9),
        node("Dropout", ["normal", "", "yes"], "dropped"),
    ]
    return noisy(*nodes, outputs="y normal wide coin classes dropped", yes=True)


def in_loops():
    """Draws that depend on nothing in their loops: in a Loop, and in a Scan inside a Scan."""
    draw = node("RandomUniform", "", "draw", shape=[3])
    loop = node("Loop", "four yes", "y", body=body("i go", [draw, node("Not", "no", "again")], "again draw"))
    inner = node("Scan", "x", "row", body=body("b", [draw], "draw"), num_scan_inputs=1)
    outer = node("Scan", "x", "grid", body=body("a", [inner], "row"), num_scan_inputs=1)
    return noisy(loop, outer, outputs="y grid", four=np.int64(4), yes=True, no=False)


def walk():
    nodes = [LIKE, node("Add", "h y", "moved"), node("Add", "moved x", "h_out")]
    return make_model(nodes, X | {"h": X["x"]}, {"y": X["x"], "h_out": X["x"]})


def in_functions():
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("mine", 1)]
    inner = helper.make_function("mine", "Inner", ["x"], ["y"], [LIKE], opsets)
    outer = helper.make_function(
        "mine", "Outer", ["x"], ["y"], [node("Inner", "x", "y", domain="mine")], opsets
    )
    branch = body("", [node("RandomUniformLike", "x", "inside")], "inside")
    nodes = [node("Outer", "x", name, domain="mine") for name in "ab"]
    nodes += [node("If", "yes", name, then_branch=branch, else_branch=branch) for name in "cd"]
    model = noisy(*nodes, LIKE, node("RandomUniformLike", "x", "z"), outputs="a b c d y z", yes=True)
    model.functions.extend([outer, inner])
    model.ir_version = 8
    return model


def by_chance():
    """A loop that goes on while its draws are below 0.8, and counts those."""
    step = [
        node("RandomUniform", "", "draw", shape=[1]),
        node("Less", "draw most", "low"),
        node("Squeeze", "low", "again"),
        node("Cast", "again", "gain", to=TensorProto.INT64),
        node("Add", "j gain", "count"),
    ]
    loop = node("Loop", ["", "yes", "zero"], "total y", body=body("i go j", step, "again count draw"))
    outputs = {"total": np.int64(0), "y": (np.float32, ["steps", 1])}
    return make_model([loop], {}, outputs, {"yes": True, "zero": np.int64(0), "most": np.float32(0.8)})
