"""Models that `onnxruntime.quantization` has quantised dynamically."""

import logging

import numpy as np
import onnx
import pytest

from tests.support import TARGETS, make_model, node
from tests.support.differential import SIZES, check_model, declared, floats, weights

# A value that lands on the other side of a rounding boundary moves by one of 256 levels.
TOLERANCE = 1e-3


def quantised(model, folder, signed, **options):
    from onnxruntime.quantization import QuantType, quantize_dynamic

    logging.disable(logging.WARNING)
    try:
        quantize_dynamic(
            model, folder / "q.onnx", weight_type=QuantType.QInt8 if signed else QuantType.QUInt8, **options
        )
    finally:
        logging.disable(logging.NOTSET)
    return onnx.load(folder / "q.onnx")


def lstm(direction, ragged):
    count = 1 + (direction == "bidirectional")
    inputs = {
        "x": floats("t", "b", 6),
        "h": (np.float32, [count, "b", 7], lambda rng, shape, sizes: rng.uniform(-1, 1, shape)),
    }
    if ragged:
        inputs["lengths"] = (np.int32, ["b"], lambda rng, shape, sizes: rng.integers(1, sizes["t"], shape))
    operands = ["x", "w", "r", "bias", "lengths" if ragged else "", "h"]
    constants = {"w": weights(count, 28, 6), "r": weights(count, 28, 7), "bias": weights(count, 56)}
    cell = node("LSTM", operands, "y last_h last_c", name="cell", hidden_size=7, direction=direction)
    outputs = dict.fromkeys(["y", "last_h", "last_c"], (np.float32, None))
    return make_model([cell], declared(inputs), outputs, constants), inputs


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("per_channel", [False, True])
def test_lstm_variations(tmp_path, direction, ragged, per_channel):
    model, inputs = lstm(direction, ragged)
    model = quantised(model, tmp_path, signed=per_channel, per_channel=per_channel, reduce_range=True)
    assert [x.op_type for x in model.graph.node] == ["DynamicQuantizeLSTM"]
    check_model(model, inputs, "numpy", tolerance=TOLERANCE)


@pytest.mark.parametrize("target", TARGETS)
def test_lstm_on_every_target(tmp_path, target):
    model, inputs = lstm("bidirectional", ragged=True)
    check_model(
        quantised(model, tmp_path, True, reduce_range=True), inputs, target, SIZES[:2], tolerance=TOLERANCE
    )


@pytest.mark.parametrize("target", TARGETS)
def test_convolution_and_product(tmp_path, target):
    inputs = {"x": floats("b", 4, "t")}
    nodes = [
        node("Conv", "x filters bias", "features", name="conv", pads=[1, 1]),
        node("Transpose", "features", "frames", perm=[0, 2, 1]),
        node("MatMul", "frames w", "y", name="product"),
    ]
    constants = {"filters": weights(6, 4, 3) / 8, "bias": weights(6), "w": weights(6, 5) / 4}
    model = quantised(
        make_model(nodes, inputs, {"y": floats("b", "t", 5)}, constants), tmp_path, signed=False
    )
    assert {"ConvInteger", "MatMulInteger", "DynamicQuantizeLinear"} <= {x.op_type for x in model.graph.node}
    check_model(model, inputs, target, SIZES[:2], tolerance=TOLERANCE)
