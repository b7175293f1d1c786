"""The valid models that are mutated, each as a name, a ModelProto and a feed."""

import os

import numpy as np
import onnx

from cases.cells import random_cell_case
from tests.support import EXPORTS, MODELS, export_case, make_model, model_case, node
from tests.support.differential import draw
from tests.support.examples import TAGGER, tagger_feed
from tests.support.loops import INPUTS, cell, for_loop, keras_loop, model_of
from tests.support.node_cases import all_cases, as_array


def _front_end():
    nodes = [
        node("Pad", "x pads", "padded", mode="reflect"),
        node("Conv", "padded w", "bands", strides=[2], pads=[1, 1]),
        node("MaxPool", "bands", "peaks", kernel_shape=[2]),
        node("Slice", "peaks start end axis", "late"),
        node("Transpose", "late", "frames", perm=[2, 0, 1]),
        node("Reshape", "frames shape", "rows"),
        node("Softmax", "rows", "y"),
    ]
    weights = {"w": np.ones((4, 2, 3), np.float32), "pads": [0, 0, 2, 0, 0, 2], "shape": [-1, 4]}
    weights |= {"start": [1], "end": [99], "axis": [2]}
    model = make_model(nodes, {"x": (np.float32, ["b", 2, "t"])}, {"y": (np.float32, None)}, weights)
    return model, {"x": np.ones((2, 2, 16), np.float32)}


def own():
    feed = draw(INPUTS, {"b": 2, "t": 3})
    reading = for_loop([node("Gather", "x i", "frame"), *cell("frame", "h", "new")])
    cells = [random_cell_case(seed, hidden=3) for seed in range(3)]
    return [
        ("tagger", onnx.load(TAGGER), tagger_feed()),
        ("front end", *_front_end()),
        ("keras loop", keras_loop("steps"), feed),
        ("counted loop", model_of([reading], "last ys"), feed),
        *((case.cell, case.model, case.feed) for case in cells),
    ]


def operators():
    """ONNX's node tests. Those with small inputs come again with those as weights, to be mutated."""
    found = []
    for case in all_cases():
        values = case.data_sets[0][0]
        if "expanded" in case.name or not all(isinstance(x, np.ndarray | np.generic) for x in values):
            continue
        feed = {x.name: as_array(value) for x, value in zip(case.model.graph.input, values, strict=True)}
        found.append((case.name, case.model, feed))
        pinned = onnx.ModelProto()
        pinned.CopyFrom(case.model)
        for value in list(pinned.graph.input):
            if feed[value.name].size <= 16:
                pinned.graph.initializer.append(onnx.numpy_helper.from_array(feed[value.name], value.name))
                pinned.graph.input.remove(value)
        found.append((f"{case.name} with weights", pinned, feed))
    return found


def real():
    if not os.environ.get("CELLFUSE_SHARED"):
        raise SystemExit("CELLFUSE_SHARED does not name the folder of real models")
    cases = [export_case(name) for name in EXPORTS if not name.startswith("invalid")]
    cases += [case for case in map(model_case, MODELS) if case.kind == "stream"]
    return [(case.path.stem, onnx.load(case.path), case.feed) for case in cases]
