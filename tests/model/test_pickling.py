"""Pickles and deep copies of models."""

import copy
import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest

import cellfuse
from cellfuse.runtime.cpu import jit
from tests.support import TARGETS, assert_matches, run_onnxruntime, single_node_model
from tests.support.examples import TAGGER, tagger_feed

FEEDS = [tagger_feed(), tagger_feed([3, 5]), tagger_feed([9, 2, 2, 7])]
X = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


def repickled(model):
    return pickle.loads(pickle.dumps(model))


@pytest.fixture(scope="module")
def warm():
    """A model with exact and general code, and its results."""
    model = cellfuse.compile(TAGGER, threads=1)
    return model, [model(feed) for feed in FEEDS]


@pytest.mark.parametrize("target", [*TARGETS, "auto"])
def test_a_copy_keeps_the_target_and_the_pins(target):
    proto = single_node_model("CumSum", {"x": (np.float32, ["batch", "time", 4]), "axis": np.array(0)})
    model = cellfuse.compile(proto, target, 1, {"batch": 2}, {"axis": 1})
    unused = repickled(model)
    model(x=X)
    for other in (unused, copy.deepcopy(model)):
        assert (other.target, other.get_inputs()) == (target, model.get_inputs())
        assert_matches(other(x=X)["y"], X.cumsum(1))
        with pytest.raises(cellfuse.InputError, match="axis 0 the size 2"):
            other(x=X[:1])


def test_a_copy_computes_in_float64_if_the_model_did():
    model = cellfuse.compile(single_node_model("Tanh", {"x": X}), "numpy", float64=True)
    assert_matches(repickled(model)(x=X)["y"], np.tanh(X.astype(float)), 1e-15)


def test_a_gradient_model_and_one_that_has_streamed_pickle_too():
    model = cellfuse.compile(single_node_model("Mul", {"x": X, "h": X}, {"h_out": X}), "numpy")
    model.stream().run({"x": X[None]})
    assert_matches(repickled(model).stream().step({"x": X})["h_out"], 0 * X)
    assert_matches(repickled(model.grad("h_out", ["x"]))(x=X, h=X + 1)["x_grad"], X + 1)


def test_a_pickle_needs_none_of_the_model_s_files(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(onnx.load(TAGGER), path, save_as_external_data=True, location="weights", size_threshold=0)
    data = pickle.dumps(cellfuse.compile(path, "numpy"))
    for file in list(tmp_path.iterdir()):
        file.unlink()
    assert_matches(pickle.loads(data)(FEEDS[0]), run_onnxruntime(TAGGER, FEEDS[0]))


def test_code_survives_any_number_of_pickles_and_gives_the_same_bits(warm):
    model, expected = warm
    other = repickled(copy.deepcopy(repickled(model)))
    for feed, outputs in reversed(list(zip(FEEDS, expected, strict=True))):
        assert_matches(other(feed), outputs, 0)
        assert other.memory(feed) == model.memory(feed)
    assert other.compilations == 0


def test_another_process_starts_without_onnx_or_the_compiler(warm):
    script = (
        "import pickle, sys; model, feeds = pickle.load(sys.stdin.buffer); results = list(map(model, feeds));"
        "pickle.dump((results, list(sys.modules)), sys.stdout.buffer)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps((warm[0], FEEDS)))
    results, modules = pickle.loads(printed)
    for outputs, expected in zip(results, warm[1], strict=True):
        assert_matches(outputs, expected, 0)
    assert not {"onnx", "cellfuse.codegen.lower"} & set(modules)


@pytest.mark.skipif(not jit.host().is_x86, reason="poses as an older x86 processor")
def test_other_hardware_recompiles(warm, monkeypatch):
    data, older = pickle.dumps(warm[0]), replace(jit.host(), cpu="nehalem", features="+sse4.2")
    monkeypatch.setattr(jit, "host", lambda: older)
    other = pickle.loads(data)
    assert_matches(other(FEEDS[0]), warm[1][0], 1e-5)
    assert other.compilations == 1
