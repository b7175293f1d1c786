"""The optimised IR of a few tiny models, pinned as text. `pytest --update-golden` rewrites the files."""

from pathlib import Path

import numpy as np
import pytest

import cellfuse
from cases.cells import cell_case
from cellfuse.frontend.onnx import load
from cellfuse.ir.passes import optimise
from cellfuse.ir.printer import format_graph
from cellfuse.ir.scope import Scope
from tests.support import assert_matches, make_model, node, run_onnxruntime


def cell(name, **options):
    case = cell_case(name, hidden=3, inputs=4, **options)
    return case.model, case.feed


def cached_convolution():
    """One frame of a causal convolution with batch norm, which writes its history back by ScatterND."""
    rng = np.random.default_rng(0)
    feed = {"x": rng.random((1, 2, 1), np.float32), "cache": rng.random((1, 2, 5), np.float32)}
    weights = {name: rng.random(9, np.float32) for name in ("scale", "shift", "mean", "variance")}
    weights["w"] = rng.random((9, 2, 3), np.float32)
    weights |= {str(n): np.int64([n]) for n in range(4)}
    weights["box"] = np.stack(np.indices((1, 2, 2)), -1).astype(np.int64)
    nodes = [
        node("Slice", "cache 0 2 2", "history"),
        node("Concat", "history x", "window", axis=2),
        node("Conv", "window w", "filtered"),
        node("BatchNormalization", "filtered scale shift mean variance", "y"),
        node("Slice", "window 1 3 2", "newest"),
        node("ScatterND", "cache box newest", "cache_out"),
    ]
    return make_model(nodes, feed, ["y", "cache_out"], weights), feed


CASES = {
    "ragged_gru": lambda: cell("GRU", lengths=True, linear_before_reset=1, optional=["B"], outputs=["Y"]),
    "lstm_step": lambda: cell("LSTM", steps=1, batch=1, outputs=["Y_h", "Y_c"]),
    "cached_convolution": cached_convolution,
}


@pytest.mark.parametrize("name", CASES)
def test_structure(name, request):
    proto, feed = CASES[name]()
    graph = load(proto).to_graph(Scope(), {key: array.shape for key, array in feed.items()}).graph
    text, path = format_graph(optimise(graph), origins=False), Path(__file__).parent / "golden" / f"{name}.ir"
    if request.config.getoption("--update-golden"):
        path.write_text(text, encoding="utf-8")
    assert text == path.read_text(encoding="utf-8")


@pytest.mark.parametrize("name", CASES)
def test_values(name):
    proto, feed = CASES[name]()
    assert_matches(cellfuse.compile(proto, target="cpu")(feed), run_onnxruntime(proto, feed), 1e-5)
