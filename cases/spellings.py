"""One LSTM, written in each of the ways that exporters write it."""

from __future__ import annotations

import numpy as np
import onnx
from onnx import TensorProto, helper

from cases.building import make_model, node

FEATURES = 40


def _step() -> list[onnx.NodeProto]:
    """From `xt` and `h` to `h_next` and `yt`, with the reset applied after the recurrent product."""
    return [
        node("MatMul", "xt kernel", "xw"),
        node("Add", "xw input_bias", "from_x"),
        node("MatMul", "h recurrent", "hr"),
        node("Add", "hr recurrent_bias", "from_h"),
        node("Split", "from_x", "xz xr xn", axis=1),
        node("Split", "from_h", "hz hr_ hn", axis=1),
        node("Add", "xz hz", "z_sum"),
        node("Sigmoid", "z_sum", "z"),
        node("Add", "xr hr_", "r_sum"),
        node("Sigmoid", "r_sum", "r"),
        node("Mul", "r hn", "memory"),
        node("Add", "xn memory", "n_sum"),
        node("Tanh", "n_sum", "n"),
        node("Mul", "z h", "kept"),
        node("Sub", "one z", "share"),
        node("Mul", "share n", "added"),
        node("Add", "kept added", "h_next"),
        node("Identity", "h_next", "yt"),
    ]


def _body(nodes: list[onnx.NodeProto], inputs: dict[str, int], outputs: dict[str, int]) -> onnx.GraphProto:
    sides = ([helper.make_tensor_value_info(*x, None) for x in side.items()] for side in (inputs, outputs))
    return helper.make_graph(nodes, "step", *sides)


def _keras_loop() -> list[onnx.NodeProto]:
    """It counts in int32, compares as floats, and passes the step count and the weights as state."""
    floats, int32, flag = TensorProto.FLOAT, TensorProto.INT32, TensorProto.BOOL
    passed = {"limit": int32} | dict.fromkeys(["kernel", "recurrent", "input_bias", "recurrent_bias"], floats)
    body = _body(
        [
            node("Gather", "by_time t", "xt"),
            *_step(),
            node("Add", "t increment", "t_next"),
            node("Cast", "t_next", "done", to=floats),
            node("Cast", "limit", "wanted", to=floats),
            node("Less", "done wanted", "go_on"),
            *(node("Identity", name, f"{name}_next") for name in passed),
        ],
        {"trip": TensorProto.INT64, "going": flag, "t": int32, "h": floats, **passed},
        {"go_on": flag, "t_next": int32, "h_next": floats}
        | {f"{name}_next": kind for name, kind in passed.items()}
        | {"yt": floats},
    )
    weights = [f"outer_{name}" for name in list(passed)[1:]]
    return [
        node("Gather", "shape first", "trips"),
        node("Cast", "trips", "steps", to=int32),
        node("Less", "start steps", "begin"),
        node(
            "Loop",
            ["trips", "begin", "start", "h0", "steps", *weights],
            ["t_last", "h_last", *(f"{name}_last" for name in passed), "ys"],
            body=body,
        ),
    ]


def spellings(hidden: int) -> dict[str, onnx.ModelProto]:
    """Models with the same weights, from x [batch, time, FEATURES] to y [batch, time, hidden]."""
    rng = np.random.default_rng(0)
    shapes = {"kernel": (FEATURES,), "recurrent": (hidden,), "input_bias": (), "recurrent_bias": ()}
    weights = {
        name: (rng.uniform(-1, 1, (*shape, 3 * hidden)) / np.sqrt(hidden)).astype(np.float32)
        for name, shape in shapes.items()
    }
    packed = {
        "W": weights["kernel"].T[None],
        "R": weights["recurrent"].T[None],
        "B": np.concatenate([weights["input_bias"], weights["recurrent_bias"]])[None],
    }
    small = {"one": np.float32(1), "second": np.int64([1]), "width": np.int64([hidden])}
    counting = {"first": np.int64(0), "start": np.int32(0), "increment": np.int32(1)}
    zero_state = [
        node("Shape", "by_time", "shape"),
        node("Gather", "shape second", "rows"),
        node("Concat", "rows width", "state_shape", axis=0),
        node("ConstantOfShape", "state_shape", "h0"),
    ]
    gru = [
        node("GRU", "by_time W R B", "Y", hidden_size=hidden, linear_before_reset=1),
        node("Squeeze", "Y second", "ys"),
    ]
    body = _body(_step(), *(dict.fromkeys(x, TensorProto.FLOAT) for x in (["h", "xt"], ["h_next", "yt"])))
    scan = [node("Scan", "h0 by_time", "h_last ys", body=body, num_scan_inputs=1)]
    outer = {f"outer_{name}": array for name, array in weights.items()}
    parts = {
        "node": (gru, packed),
        "scan": (zero_state + scan, weights),
        "keras loop": (zero_state + _keras_loop(), outer | counting),
    }
    return {
        name: make_model(
            [
                node("Transpose", "x", "by_time", perm=[1, 0, 2]),
                *nodes,
                node("Transpose", "ys", "y", perm=[1, 0, 2]),
            ],
            {"x": (np.float32, ["batch", "time", FEATURES])},
            {"y": (np.float32, ["batch", "time", hidden])},
            small | own,
        )
        for name, (nodes, own) in parts.items()
    }
