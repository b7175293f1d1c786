"""Writes tagger.onnx: an embedding, a bidirectional GRU over rows of differing lengths, and a loss.

    python examples/make_tagger.py [OUT.onnx]

The weights are random, from a fixed seed. The model shows how cellfuse is used, and tags nothing well.
"""

import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

VOCABULARY, EMBEDDING, HIDDEN, TAGS = 50, 12, 20, 7
PADDING_LABEL = -100


def make_tagger() -> onnx.ModelProto:
    rng = np.random.default_rng(0)
    shapes = {
        "embedding": (VOCABULARY, EMBEDDING),
        "W": (2, 3 * HIDDEN, EMBEDDING),
        "R": (2, 3 * HIDDEN, HIDDEN),
        "B": (2, 6 * HIDDEN),
        "head": (2 * HIDDEN, TAGS),
        "head_bias": (TAGS,),
    }
    weights = {name: rng.uniform(-0.4, 0.4, shape).astype(np.float32) for name, shape in shapes.items()}
    weights["both_directions"] = np.array([0, 0, 2 * HIDDEN], np.int64)
    nodes = [
        helper.make_node("Transpose", ["tokens"], ["by_time"], "time_first"),
        helper.make_node("Gather", ["embedding", "by_time"], ["embedded"], "embed"),
        helper.make_node(
            "GRU",
            ["embedded", "W", "R", "B", "lengths"],
            ["states"],
            "encoder",
            hidden_size=HIDDEN,
            direction="bidirectional",
            linear_before_reset=1,
        ),
        helper.make_node("Transpose", ["states"], ["by_row"], "batch_first", perm=[2, 0, 1, 3]),
        helper.make_node("Reshape", ["by_row", "both_directions"], ["features"], "join_directions"),
        helper.make_node("MatMul", ["features", "head"], ["product"], "head"),
        helper.make_node("Add", ["product", "head_bias"], ["scores"], "head_bias"),
        helper.make_node("Transpose", ["scores"], ["by_tag"], "tags_second", perm=[0, 2, 1]),
        helper.make_node(
            "SoftmaxCrossEntropyLoss", ["by_tag", "labels"], ["loss"], "loss", ignore_index=PADDING_LABEL
        ),
    ]
    inputs = [
        helper.make_tensor_value_info("tokens", TensorProto.INT64, ["batch", "time"]),
        helper.make_tensor_value_info("lengths", TensorProto.INT32, ["batch"]),
        helper.make_tensor_value_info("labels", TensorProto.INT64, ["batch", "time"]),
    ]
    outputs = [
        helper.make_tensor_value_info("scores", TensorProto.FLOAT, ["batch", "time", TAGS]),
        helper.make_tensor_value_info("loss", TensorProto.FLOAT, []),
    ]
    initializers = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    graph = helper.make_graph(nodes, "tagger", inputs, outputs, initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


if __name__ == "__main__":
    path = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).with_name("tagger.onnx")
    onnx.save(make_tagger(), path)
    print(f"wrote {path}")
