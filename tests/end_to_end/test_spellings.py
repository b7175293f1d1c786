"""However a GRU is written, it is compiled to the same work."""

import numpy as np
import pytest

import cellfuse
from cases.spellings import FEATURES, spellings
from cellfuse.frontend.onnx import load
from cellfuse.ir.passes import optimise
from cellfuse.ir.scope import Scope
from tests.support import assert_matches, run_onnxruntime
from tests.support.graphs import census, only_scan

MODELS = spellings(hidden=13)


@pytest.mark.parametrize("name", MODELS)
def test_a_spelling_is_one_hoisted_product_and_one_scan(name):
    scope = Scope()
    shape = [scope.symbol("batch", 3).expr, scope.symbol("time", 6).expr, FEATURES]
    graph = optimise(load(MODELS[name]).to_graph(scope, {"x": shape}).graph)
    assert census(graph) == {"dot": 1, "scan": 1}
    assert census(only_scan(graph).body) == {"dot": 1, "add": 6, "mul": 3, "sub": 1, "sigmoid": 2, "tanh": 1}
    feed = {"x": np.random.default_rng(0).standard_normal((3, 6, FEATURES), np.float32)}
    assert_matches(cellfuse.compile(MODELS[name])(feed), run_onnxruntime(MODELS["node"], feed), 1e-5)
