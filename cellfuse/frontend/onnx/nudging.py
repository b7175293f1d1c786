"""Changes of the last bits of floats, which show how much a model amplifies rounding."""

from __future__ import annotations

import numpy as np
from onnx import ModelProto, TensorProto, numpy_helper

from cellfuse.frontend.onnx.reading import graphs


def nudged(x: np.ndarray, most: int, rng: np.random.Generator) -> np.ndarray:
    """Moves float32 numbers by up to `most` units in the last place.

    Round numbers, such as 0, an exponent or the factor of a Resize, are meant exactly, and stay.
    """
    if x.dtype != np.float32:
        return x
    bits = x.view(np.int32)
    moved = np.asarray(bits + rng.integers(-most, most + 1, x.shape, np.int32)).view(np.float32)
    return np.where((bits & 0xFF != 0) & np.isfinite(moved), moved, x)


def with_nudged_weights(model: ModelProto, most: int, rng: np.random.Generator) -> ModelProto:
    copy = ModelProto()
    copy.CopyFrom(model)
    for graph in graphs(copy.graph):
        constants = (x.t for node in graph.node if node.op_type == "Constant" for x in node.attribute)
        for tensor in (*graph.initializer, *constants):
            if tensor.data_type == TensorProto.FLOAT:
                array = nudged(numpy_helper.to_array(tensor), most, rng)
                tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    return copy
